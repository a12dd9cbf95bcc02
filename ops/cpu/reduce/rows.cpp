// The ops that take a row-major input one row at a time.
#include <ranges>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/math.h"
#include "tandem/ops/sequence.h"
#include "tandem/ops/softmax.h"

namespace tandem::cpu_backend {
namespace {

// Calls `body(x, y, length, rows)` with some rows of the input, and those of the output. An element
// is `cost` times the cheapest work.
template <class In, class Out = In>
KernelPtr band_kernel(const KernelRequest& request, int64_t cost, const auto& body) {
  const Spec& x = request.inputs[0];
  const int64_t length = x.shape().back();
  const int64_t pitch = request.outputs[0].shape().back();
  const int64_t rows = x.numel() / length;
  const int parts = useful_parts(request.threads, cost * x.numel(), rows);
  return make_kernel([=](const Buffers& buffers) {
    parallel_for(parts, rows, [&](int64_t begin, int64_t end, int) {
      body(buffers.in<In>(0) + (begin * length), buffers.out<Out>() + (begin * pitch), length,
           end - begin);
    });
  });
}

// The same with `body(x, y, length)` for each row.
template <class In, class Out = In>
KernelPtr row_kernel(const KernelRequest& request, int64_t cost, const auto& body) {
  const int64_t pitch = request.outputs[0].shape().back();
  return band_kernel<In, Out>(request, cost,
                              [=](const In* x, Out* y, int64_t length, int64_t rows) {
                                for (int64_t row = 0; row < rows; ++row)
                                  body(x + (row * length), y + (row * pitch), length);
                              });
}

// Takes a row's largest element from each, and gives it. A NaN may lose the search; it then reaches
// every result through the sum.
template <class T>
T shift_row(const T* x, T* y, int64_t length) {
  T largest = x[0];
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < length; ++i) largest = x[i] > largest ? x[i] : largest;
  for (int64_t i = 0; i < length; ++i) y[i] = x[i] - largest;
  return largest;
}

// `y` holds the exponentials of the shifted row.
template <class T>
void normalise_row(const T* x, T* y, int64_t length, T largest, bool logarithm, bool takes_limit) {
  if (takes_limit && largest == HUGE_VAL &&
      std::count_if(x, x + length, [&](T value) { return !(value < largest); }) == 1) {
    for (int64_t i = 0; i < length; ++i) y[i] = x[i] == largest ? 0 : -largest;
    return;
  }
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < length; ++i) total += y[i];
  if (logarithm) {
    const void* operand = &total;
    ops::log.routine(f64, f64)(&operand, &total, 1);
    const auto log_total = static_cast<T>(total);
    for (int64_t i = 0; i < length; ++i) y[i] = x[i] - largest - log_total;
  } else {
    const auto scale = static_cast<T>(1 / total);
    for (int64_t i = 0; i < length; ++i) y[i] *= scale;
  }
}

KernelPtr prepare_softmax(const KernelRequest& request) {
  const DType dtype = request.inputs[0].dtype();
  const Routine exp = ops::exp.routine(dtype, dtype);
  const bool logarithm = &request.op == &ops::log_softmax;
  const bool takes_limit = request.attrs[0] != 0;
  // Short rows share a call of `exp`, so that they fill its vectors.
  constexpr int64_t shared_elements = 512;
  const int64_t together = std::max<int64_t>(shared_elements / request.inputs[0].shape().back(), 1);
  return visit_float(dtype, [&]<class T>() {
    return band_kernel<T>(request, 4, [=](const T* x, T* y, int64_t length, int64_t rows) {
      std::array<T, shared_elements> largest;
      for (; rows > 0; rows -= together) {
        const int64_t count = std::min(rows, together);
        for (int64_t row = 0; row < count; ++row)
          largest[row] = shift_row(x + (row * length), y + (row * length), length);
        const void* shifted = y;
        exp(&shifted, y, count * length);
        for (int64_t row = 0; row < count; ++row, x += length, y += length)
          normalise_row(x, y, length, largest[row], logarithm, takes_limit);
      }
    });
  });
}

KernelPtr prepare_cumsum(const KernelRequest& request) {
  const DType dtype = request.inputs[0].dtype();
  const bool reverse = request.attrs[0] != 0;
  const auto make = [&]<class T>() {
    return row_kernel<T>(request, 1, [=](const T* x, T* y, int64_t length) {
      std::conditional_t<std::is_integral_v<T>, T, double> total = 0;
      for (int64_t i = 0; i < length; ++i) {
        const int64_t at = reverse ? length - 1 - i : i;
        y[at] = static_cast<T>(total += x[at]);
      }
    });
  };
  return dtype == i64 ? make.operator()<int64_t>() : visit_float(dtype, make);
}

KernelPtr prepare_top_indices(const KernelRequest& request) {
  const int64_t k = request.attrs[0];
  const bool largest = request.attrs[1] != 0;
  return visit_computable(request.inputs[0].dtype(), [&]<class T>() {
    return row_kernel<T, int64_t>(request, 4, [=](const T* x, int64_t* top, int64_t length) {
      const auto precedes = [&](int64_t a, int64_t b) {
        if (beats(x[a], x[b])) return largest;
        return beats(x[b], x[a]) ? !largest : a < b;
      };
      std::ranges::partial_sort_copy(std::views::iota(int64_t{0}, length), std::span(top, k),
                                     precedes);
    });
  });
}

}  // namespace

void add_rows(KernelTable& table) {
  add(table, prepare_softmax, {&ops::softmax, &ops::log_softmax});
  add(table, prepare_cumsum, {&ops::cumsum});
  add(table, prepare_top_indices, {&ops::top_indices});
}

}  // namespace tandem::cpu_backend
