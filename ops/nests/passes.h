// The rewrites of a procedure, in the order that they run. They may change the order of a
// reduction, and no other bit of a result.
#pragma once

#include <functional>

#include "tandem/ops/nests/nest.h"

namespace tandem::nests {

/// Runs them all.
void optimise(Procedure& procedure);

/// Writes out the axes of up to 4 points, unless they only lengthen another axis.
void unroll_short_axes(Procedure& procedure);

/// Cuts a temporary along each axis that no access steps along. So [256,3] becomes three of [256],
/// and a 4x4 matrix 16 variables.
void split_temporaries(Procedure& procedure);

/// Makes the writers of a temporary that is copied whole write the copy's target.
void remove_copies(Procedure& procedure);

/// Cuts the one reader of a temporary that is written in pieces, as a padded one is, along those.
void split_readers(Procedure& procedure);

/// Joins nests over the same points, so that values pass between them in registers.
void merge_nests(Procedure& procedure);

/// Drops the stores to temporaries that nothing loads, and then the steps that no store needs.
void remove_dead_stores(Procedure& procedure);

/// Where each turn of a loop ends by copying an array, makes two buffers take turns instead.
void alternate_buffers(Procedure& procedure);

/// Chooses the innermost axis of each temporary. A nest that reads a matrix again and again gets a
/// copy, if it wants another.
void choose_layouts(Procedure& procedure, int vector_bytes);

/// Chooses the order of each nest's axes, and which one its vectors lie along.
void order_axes(Procedure& procedure, int vector_bytes);

inline constexpr int no_axis = -1;

/// Roughly the instructions of a nest with vectors along `axis`, were that `length` long.
/// `is_even` says whether an access moves a whole vector at once.
double cost_of(const Nest& nest, int axis, int64_t length, int64_t lanes,
               const std::function<bool(const Access&)>& is_even);

/// Puts `parts(statement, depth)` in the place of each statement for which that gives any. It sees
/// them all before any moves.
void replace_statements(Statements& statements,
                        const std::function<Statements(const Statement&, int)>& parts);

/// Whether it only moves an array's elements.
bool is_copy(const Nest& nest);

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

struct Use {
  Access* access;
  Coordinates coordinates;
};

/// By buffer. Only a temporary array has any, and only if all its accesses let its layout change.
std::vector<std::vector<Use>> uses_of_free_arrays(Procedure& procedure);

}  // namespace tandem::nests
