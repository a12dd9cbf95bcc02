#pragma once

#include <cstdint>

namespace tandem {

/// The attributes of ops::assign_slice. Only a graph's lowering gives a role, so that a write in
/// place can be taken back if a later check fails.
struct AssignSliceAttrs {
  // NOLINTNEXTLINE(performance-enum-size): an attribute word
  enum class Role : int64_t {
    writes,
    keeps_old,  ///< It first saves what it overwrites, in its workspace.
    undoes,     ///< On that call's buffers, it puts that back.
  };

  int64_t axis;
  Role role;
};

}  // namespace tandem
