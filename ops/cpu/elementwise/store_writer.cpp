#include "tandem/ops/cpu/elementwise/store_writer.h"

#include <cstring>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/internal/routines.h"

namespace tandem::cpu_backend {
namespace {

Dims outer_axes(const nests::Store& store, bool reduced) {
  Dims axes;
  for (int axis = 0; axis + 1 < store.strides.size(); ++axis) {
    if ((store.strides[axis] == 0) == reduced) axes.push_back(axis);
  }
  return axes;
}

int64_t last_of(const Dims& dims) { return dims.empty() ? 1 : dims.back(); }

}  // namespace

StoreWriter::StoreWriter(const nests::Nest& nest, const nests::Store& store, DType dtype,
                         const Strides& values, const Strides& factors)
    : size_(size_of(dtype)),
      length_(last_of(nest.sizes)),
      stride_(last_of(store.strides)),
      value_stride_(last_of(values)),
      factor_stride_(last_of(factors)),
      width_(stride_ == 0 ? nest.partials : length_),
      kept_(nest.sizes, outer_axes(store, false), {values, factors, store.strides}),
      reduced_(nest.sizes, outer_axes(store, true), {values, factors}) {
  if (store.reducer == nullptr) return;
  combine_ = store.reducer->routine(dtype, dtype);
  start_ = bits_of(store.start, dtype);
}

template <class T, bool HasFma>
void StoreWriter::add_products(const T* values, const T* factors, T* __restrict totals) const {
  // With its strides known, the innermost loop vectorises.
  const auto add_rows = [&](auto value_stride, auto factor_stride) {
    reduced_.for_each_run<2>(0, reduced_.count(), [&](const auto& first, int64_t rows) {
      const T* a = values + first[0];
      const T* b = factors + first[1];
      for (; rows > 0; --rows, a += reduced_.stride(0), b += reduced_.stride(1)) {
        for (int64_t column = 0; column < length_; column += width_) {
          const int64_t count = std::min(width_, length_ - column);
#pragma omp simd
          for (int64_t i = 0; i < count; ++i) {
            const T x = a[(column + i) * value_stride];
            const T y = b[(column + i) * factor_stride];
            totals[i] = HasFma ? std::fma(x, y, totals[i]) : (x * y) + totals[i];
          }
        }
      }
    });
  };
  constexpr std::integral_constant<int64_t, 0> same;
  constexpr std::integral_constant<int64_t, 1> next;
  if (value_stride_ == 0 && factor_stride_ == 1) return add_rows(same, next);
  if (value_stride_ == 1 && factor_stride_ == 0) return add_rows(next, same);
  if (value_stride_ == 1 && factor_stride_ == 1) return add_rows(next, next);
  add_rows(value_stride_, factor_stride_);
}

template <class T>
[[gnu::flatten]] void StoreWriter::add_exact_products(const T* values, const T* factors,
                                                      T* totals) const {
  add_products<T, true>(values, factors, totals);
}

void StoreWriter::reduce(const std::byte* values, const std::byte* factors,
                         std::byte* totals) const {
  visit_bits(size_, [&]<class T>() {
    std::fill_n(reinterpret_cast<T*>(totals), width_, static_cast<T>(start_));
  });
  const auto combine = [&](const std::byte* terms, int64_t count) {
    combine_(std::array<const void*, 2>{totals, terms}.data(), totals, count);
  };
  const auto multiply = [&]<class T>(T* own) {
    const auto* const a = reinterpret_cast<const T*>(values);
    const auto* const b = reinterpret_cast<const T*>(factors);
    formulas::widest_vectors() == formulas::Vectors::baseline ? add_products<T, false>(a, b, own)
                                                              : add_exact_products(a, b, own);
  };
  if (factors != nullptr) {
    size_ == 8 ? multiply(reinterpret_cast<double*>(totals))
               : multiply(reinterpret_cast<float*>(totals));
  }
  for (int64_t row = 0; row < reduced_.count() && factors == nullptr; ++row) {
    const std::byte* const first = values + (reduced_.offset(0, row) * size_);
    for (int64_t column = 0; column < length_; column += width_)
      combine(first + (column * size_), std::min(width_, length_ - column));
  }
  for (int64_t half = stride_ == 0 ? width_ / 2 : 0; half > 0; half /= 2)
    combine(totals + (half * size_), half);
}

void StoreWriter::write(const std::byte* values, const std::byte* factors, std::byte* totals,
                        std::byte* target) const {
  for (int64_t row = 0; row < kept_.count(); ++row) {
    const std::byte* from = values + (kept_.offset(0, row) * size_);
    std::byte* const to = target + (kept_.offset(2, row) * size_);
    if (combine_ != nullptr) {
      reduce(std::exchange(from, totals),
             factors == nullptr ? nullptr : factors + (kept_.offset(1, row) * size_), totals);
    }
    if (stride_ <= 1) {
      std::memcpy(to, from, stride_ == 0 ? size_ : length_ * size_);
      continue;
    }
    visit_bits(size_, [&]<class T>() {
      for (int64_t i = 0; i < length_; ++i)
        std::memcpy(to + (i * stride_ * sizeof(T)), from + (i * sizeof(T)), sizeof(T));
    });
  }
}

}  // namespace tandem::cpu_backend
