// How an op runs on a whole batch of calls at once, for td::vmap.
#pragma once

#include "tandem/runtime/op.h"

namespace tandem::detail {

/// `size` calls that differ in some of their inputs. A rule gives all their results, stacked along
/// a new axis 0 in any layout, or an undefined tensor to have them run one by one.
struct BatchCall {
  const Op& op;
  const Attrs& attrs;
  int64_t size;
  /// One that varies has the batch as axis 0, and any layout. The others are as the op takes them.
  TensorList inputs;
  std::vector<bool> varies;
  Spec output;  ///< Of one call.
  /// Whether the rule is asked for the sum of the results, in place of their stack.
  bool is_summed = false;
};

}  // namespace tandem::detail
