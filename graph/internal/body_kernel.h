// The body of a loop or a branch, lowered and planned as it is given. It writes each result
// straight to where its caller points.
#pragma once

#include "tandem/graph/internal/arena_kernel.h"

namespace tandem::detail {

class BodyKernel : Pinned {
 public:
  static constexpr int none = -1;

  /// The results are laid out as `outputs`. `replaced` has, for each of the first, an argument
  /// whose memory it would like, or `none`. The arguments from `first_invariant` on are packed only
  /// once.
  BodyKernel(Graph graph, std::span<const Spec> outputs, std::span<const int> replaced,
             size_t first_invariant = SIZE_MAX);

  /// Whether this result may be written over the argument that it replaces.
  bool is_in_place(size_t result) const { return is_in_place_[result]; }
  /// A multiple of the device's alignment.
  int64_t workspace_bytes() const { return workspace_bytes_; }

  /// Any number of runs with the same invariant arguments, as part of one profiled kernel.
  class Runner {
   public:
    /// Takes a pointer for each argument, and packs the invariant ones.
    Runner(const BodyKernel& body, const void* const* given, std::byte* workspace);
    void run() const;

    void** arguments() { return pointers_.data(); }
    void** results() { return pointers_.data() + body_->schedule_.input_count; }

   private:
    const BodyKernel* body_;
    std::byte* workspace_;
    PoolVector<void*> pointers_;  // By slot.
  };

 private:
  struct Passed {
    size_t from_slot, to_slot;
    int64_t bytes;
  };

  void assign_slots();

  Schedule schedule_;
  std::optional<ArenaKernel> arena_;
  size_t argument_count_;
  std::vector<void*> constants_;  // Their slots follow the arguments', and those of packed forms.
  std::vector<int64_t> packed_offsets_;
  std::vector<Passed> passed_;  // Results that are the arguments which they replace.
  std::vector<bool> is_in_place_;
  int64_t workspace_bytes_ = 0;
};

/// Within one device. It does nothing if the two are the same.
void copy_bytes(void* target, const void* source, int64_t bytes, Device device);

}  // namespace tandem::detail
