// Moving elements between two layouts, at a cost that does not depend on the length of their rows.
#pragma once

#include "tandem/ops/internal/loops.h"

namespace tandem::cpu_backend {

/// Consecutive positions of a Loops: `steps` along one axis, each with all of the axes inside it.
/// So their offsets from the first are those of the positions from 0 on.
struct Box {
  int axis;
  int64_t steps, count;
};

/// The largest that starts at position `first` and has at most `most` positions.
inline Box box_at(const Loops& loops, int64_t first, int64_t most) {
  int axis = 0;
  int64_t inner = 1;
  for (;; inner *= loops.size(axis++)) {
    const int64_t size = loops.size(axis);
    const int64_t left = first == 0 ? size : size - (first % size);
    if (left * inner > most) {
      const int64_t steps = inner == 1 ? most : most / inner;
      return {axis, steps, steps * inner};
    }
    if (left < size || left * inner == most || axis + 1 == loops.rank())
      return {axis, left, left * inner};
    if (first != 0) first /= size;
  }
}

class StridedCopy {
 public:
  /// The operands of `loops` are the source and the target, which must not overlap. If it `adds`,
  /// the elements are f32 or f64, and are added to what the target holds.
  StridedCopy(Loops loops, int64_t element_bytes, bool adds = false);

  const Loops& loops() const { return loops_; }

  /// Moves positions [begin, end).
  void operator()(const void* source, void* target, int64_t begin, int64_t end) const;

  /// The steps of the source and the target along an axis, in bytes.
  struct Axis {
    int64_t size, from, to;
  };
  using MovePlane = void (*)(const std::byte* from, std::byte* to, Axis rows, Axis columns);

 private:
  Axis axis_of(int axis, int64_t size) const;
  void move_box(const std::byte* from, std::byte* to, int axis, int64_t steps) const;

  Loops loops_;
  int64_t element_bytes_;
  MovePlane move_rows_;  // Whole rows only.
  MovePlane move_part_;  // Any part of one row.
};

}  // namespace tandem::cpu_backend
