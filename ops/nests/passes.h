// The rewrites of a procedure, in the order that they run. Only the schedule, and the unrolling of
// short axes, choose the order of a reduction. No other bit of a result depends on them.
#pragma once

#include "tandem/ops/nests/nest.h"

namespace tandem::nests {

/// Runs them all.
void optimise(Procedure& procedure);

/// Copies each matrix that a loop reads again and again to a temporary, whose layout is free.
void copy_inputs_of_loops(Procedure& procedure);

/// Writes out the axes of up to 4 points, unless they only lengthen another axis.
void unroll_short_axes(Procedure& procedure);

/// Cuts a temporary along each axis that no access steps along. So [256,3] becomes three of [256],
/// and a 4x4 matrix 16 variables.
void split_temporaries(Procedure& procedure);

/// Makes the writers of a temporary that is copied whole write the copy's target.
void remove_copies(Procedure& procedure);

/// Joins nests over the same points, so that values pass between them in registers.
void merge_nests(Procedure& procedure);

/// Drops the stores to temporaries that nothing loads, and then the steps that no store needs.
void remove_dead_stores(Procedure& procedure);

/// Chooses the innermost axis of each temporary, and the order and the vector axis of each nest.
void schedule(Procedure& procedure, int vector_bytes);

/// An access, in terms of the axes of a dense buffer.
struct Coordinates {
  /// Each step of a nest's axis, or of a loop, is `step` along `axis`.
  struct Motion {
    int axis = 0;
    int64_t step = 0;
  };

  /// Nothing if some axis of the nest runs across several of the buffer's.
  static std::optional<Coordinates> of(const Access& access, const Shape& sizes,
                                       const Surroundings& around, const Spec& buffer);

  bool moves_along(int axis) const;
  /// Makes `access` see these elements of a tensor that is `first` and these strides.
  void place(Access& access, const Access& first, const Strides& strides) const;

  Dims begin;
  std::array<Motion, max_rank> by_axis{};
  std::array<Motion, max_depth> by_loop{};
};

/// One access of a nest. The coordinates are missing if the buffer's layout cannot change for it.
struct Use {
  Access* access;
  std::optional<Coordinates> coordinates;
};

/// For each temporary of more than one element.
std::vector<std::vector<Use>> uses_of_arrays(Procedure& procedure);

inline bool is_free(const std::vector<Use>& uses) {
  return !uses.empty() &&
         std::ranges::all_of(uses, [](const Use& use) { return use.coordinates.has_value(); });
}

}  // namespace tandem::nests
