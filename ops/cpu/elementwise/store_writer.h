// One store of an interpreted nest: it puts values in place, or reduces them in the nest's order.
#pragma once

#include "tandem/ops/internal/loops.h"
#include "tandem/ops/nests/nest.h"

namespace tandem::cpu_backend {

class StoreWriter {
 public:
  /// The values are row-major over the nest, unless the store has factors.
  StoreWriter(const nests::Nest& nest, const nests::Store& store, DType dtype,
              const Strides& values, const Strides& factors);

  /// `totals` has room for a row, or for the nest's partial results.
  void write(const std::byte* values, const std::byte* factors, std::byte* totals,
             std::byte* target) const;

 private:
  void reduce(const std::byte* values, const std::byte* factors, std::byte* totals) const;
  template <class T, bool HasFma>
  void add_products(const T* values, const T* factors, T* totals) const;
  template <class T>
#ifdef __x86_64__
  [[gnu::target("avx2,fma")]]
#endif
  void add_exact_products(const T* values, const T* factors, T* totals) const;

  int64_t size_;  // Of an element.
  // Along the last axis.
  int64_t length_, stride_, value_stride_, factor_stride_;
  int64_t width_;  // Of the totals.
  Loops kept_, reduced_;
  Routine combine_ = nullptr;
  uint64_t start_ = 0;
};

}  // namespace tandem::cpu_backend
