#include "tandem/ops/softmax.h"

#include <algorithm>
#include <cmath>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/math.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

// A NaN may lose the search for the largest; it then reaches every result through the sum.
template <class T>
void softmax_row(const T* x, T* y, int64_t length, Routine exp, bool logarithm, bool takes_limit) {
  T largest = x[0];
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < length; ++i) largest = x[i] > largest ? x[i] : largest;
  if (takes_limit && largest == HUGE_VAL &&
      std::count_if(x, x + length, [&](T value) { return !(value < largest); }) == 1) {
    for (int64_t i = 0; i < length; ++i) y[i] = x[i] == largest ? 0 : -largest;
    return;
  }
  for (int64_t i = 0; i < length; ++i) y[i] = x[i] - largest;
  const void* shifted = y;
  exp(&shifted, y, length);
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < length; ++i) total += y[i];
  if (logarithm) {
    const auto log_total = static_cast<T>(std::log(total));
    for (int64_t i = 0; i < length; ++i) y[i] = x[i] - largest - log_total;
  } else {
    const auto scale = static_cast<T>(1 / total);
    for (int64_t i = 0; i < length; ++i) y[i] *= scale;
  }
}

KernelPtr prepare_softmax(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  const int64_t length = x.shape().back();
  const int64_t rows = x.numel() / length;
  const int parts = useful_parts(request.threads, 4 * x.numel(), rows);
  const Routine exp = ops::exp.routine(x.dtype(), x.dtype());
  const bool logarithm = &request.op == &ops::log_softmax;
  const bool takes_limit = request.attrs[0] != 0;
  return visit_float(x.dtype(), [&]<class T>() {
    return make_kernel([=](const Buffers& buffers) {
      parallel_for(parts, rows, [&](int64_t begin, int64_t end, int) {
        for (int64_t row = begin; row < end; ++row) {
          softmax_row(buffers.in<T>(0) + (row * length), buffers.out<T>() + (row * length), length,
                      exp, logarithm, takes_limit);
        }
      });
    });
  });
}

}  // namespace

void add_softmaxes(KernelTable& table) {
  add(table, prepare_softmax, {&ops::softmax, &ops::log_softmax});
}

}  // namespace tandem::cpu_backend
