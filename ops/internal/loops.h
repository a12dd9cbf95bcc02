// Walking strided tensors with as few and as long loops as their layouts allow.
#pragma once

#include <array>
#include <vector>

#include "tandem/runtime/spec.h"

namespace tandem {

/// One index space, seen by several operands. Axes are put in the given order, and neighbours that
/// every operand steps through evenly are merged. There are always at least two.
class Loops {
 public:
  /// `order` lists the axes to walk, outermost first. It may leave some out.
  Loops(const Shape& shape, const Dims& order, const std::vector<Strides>& operands);

  int64_t count() const { return count_; }
  int rank() const { return sizes_.size(); }
  /// Axes count from the innermost, which is 0.
  int64_t size(int axis) const { return sizes_[axis]; }
  int64_t stride(size_t operand, int axis = 0) const { return strides_[operand][axis]; }

  /// The element offset of position `index` among the axes from `first_axis` outward.
  int64_t offset(size_t operand, int64_t index, int first_axis = 0) const {
    int64_t offset = 0;
    for (int axis = first_axis; axis < sizes_.size() && index != 0; ++axis) {
      offset += index % sizes_[axis] * strides_[operand][axis];
      index /= sizes_[axis];
    }
    return offset;
  }

  /// Calls `body(offsets, length)` for each innermost run among positions [begin, end).
  template <size_t Operands, class Body>
  void for_each_run(int64_t begin, int64_t end, const Body& body) const {
    std::array<int64_t, Operands> offsets;
    while (begin < end) {
      // Divisions find the start of a plane; its rows then follow by addition.
      for (size_t i = 0; i < Operands; ++i) offsets[i] = offset(i, begin);
      int64_t column = begin % size(0);
      for (int64_t row = begin / size(0) % size(1); row < size(1) && begin < end; ++row) {
        const int64_t length = std::min(size(0) - column, end - begin);
        body(offsets, length);
        for (size_t i = 0; i < Operands; ++i) offsets[i] += stride(i, 1) - (column * stride(i));
        begin += length;
        column = 0;
      }
    }
  }

 private:
  int64_t count_ = 1;
  Dims sizes_;
  std::vector<Strides> strides_;
};

}  // namespace tandem
