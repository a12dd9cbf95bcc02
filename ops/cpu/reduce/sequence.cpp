#include "tandem/ops/sequence.h"

#include <algorithm>
#include <ranges>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

KernelPtr prepare_cumsum(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  const int64_t length = x.shape().back();
  const int64_t rows = x.numel() / length;
  const int parts = useful_parts(request.threads, x.numel(), rows);
  const auto make = [&]<class T>() {
    return make_kernel([=, reverse = request.attrs[0] != 0](const Buffers& buffers) {
      parallel_for(parts, rows, [&](int64_t begin, int64_t end, int) {
        for (int64_t row = begin; row < end; ++row) {
          std::conditional_t<std::is_integral_v<T>, T, double> total = 0;
          for (int64_t i = 0; i < length; ++i) {
            const int64_t at = (row * length) + (reverse ? length - 1 - i : i);
            buffers.out<T>()[at] = static_cast<T>(total += buffers.in<T>(0)[at]);
          }
        }
      });
    });
  };
  return x.dtype() == i64 ? make.operator()<int64_t>() : visit_float(x.dtype(), make);
}

KernelPtr prepare_top_indices(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  const int64_t length = x.shape().back();
  const int64_t rows = x.numel() / length;
  const int64_t k = request.attrs[0];
  const int parts = useful_parts(request.threads, 4 * x.numel(), rows);
  return visit_computable(x.dtype(), [&]<class T>() {
    const auto body = [=, largest = request.attrs[1] != 0](const Buffers& buffers) {
      parallel_for(parts, rows, [&](int64_t begin, int64_t end, int) {
        for (int64_t row = begin; row < end; ++row) {
          const T* values = buffers.in<T>(0) + (row * length);
          std::ranges::partial_sort_copy(std::views::iota(int64_t{0}, length),
                                         std::span(buffers.out<int64_t>() + (row * k), k),
                                         [&](int64_t a, int64_t b) {
                                           if (beats(values[a], values[b])) return largest;
                                           return beats(values[b], values[a]) ? !largest : a < b;
                                         });
        }
      });
    };
    return make_kernel(body);
  });
}

}  // namespace

void add_sequences(KernelTable& table) {
  add(table, prepare_cumsum, {&ops::cumsum});
  add(table, prepare_top_indices, {&ops::top_indices});
}

}  // namespace tandem::cpu_backend
