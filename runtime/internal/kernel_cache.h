// Each thread's memory of the calls that it has seen. A hit replaces the shape rule, the choice of
// algorithm and the kernel's set-up with one look-up.
#pragma once

#include <array>
#include <bit>
#include <memory>
#include <vector>

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem::detail {

struct PreparedCall {
  const Op* op;
  Settings settings;
  /// With no attributes, and one or two inputs whose hashes are unique: those, which are then the
  /// rest of its key. Otherwise 0, which is no spec's hash.
  std::array<uint64_t, 2> short_key;
  Routine routine;  ///< Set if the kernel is only a call of this, on the output's elements.
  size_t first_output_bytes;
  Spec first_output;
  bool is_plain;  ///< One output, no packing and no workspace.
  KernelPtr kernel;
  std::vector<Spec> outputs;
  uint64_t hash;
  Attrs attrs;
  std::vector<Spec> inputs;
};

class KernelCache {
 public:
  /// A full cache starts over. Kernels follow from shapes alone, so that changes no result.
  static constexpr size_t max_entries = 4096;

  /// The result is valid until this thread's next look-up.
  [[gnu::always_inline]] static const PreparedCall& find(const Op& op, Inputs inputs,
                                                         const Attrs& attrs) {
    // Spec hashes are mixed already, and every cycle here delays the rest of the call.
    uint64_t hash = reinterpret_cast<uint64_t>(&op) / alignof(Op);
    for (const TensorRef input : inputs) hash = (3 * hash) + input->spec().hash();
    if (context.kernels != nullptr && may_have_short_key(inputs.size(), attrs)) [[likely]] {
      const PreparedCall* first = context.kernels->slots_[hash % slot_count].get();
      if (first != nullptr && has_short_key(*first, op, inputs)) [[likely]]
        return *first;
    }
    return search(hash, op, inputs, attrs);
  }

 private:
  static constexpr size_t slot_count = 2 * max_entries;

  static bool may_have_short_key(size_t inputs, const Attrs& attrs) {
    return (inputs == 1 || inputs == 2) && attrs.words().empty() && !attrs.payload;
  }

  static bool has_short_key(const PreparedCall& entry, const Op& op, Inputs inputs) {
    static_assert(std::has_unique_object_representations_v<Settings>);
    return entry.op == &op &&
           std::bit_cast<uint64_t>(entry.settings) == std::bit_cast<uint64_t>(context.settings) &&
           entry.short_key[0] == inputs[0]->spec().hash() &&
           entry.short_key[1] == (inputs.size() == 2 ? inputs[1]->spec().hash() : 0);
  }

  static const PreparedCall& search(uint64_t hash, const Op& op, Inputs inputs, const Attrs& attrs);
  static const PreparedCall& insert(uint64_t hash, const Op& op, Inputs inputs, const Attrs& attrs);

  size_t entries_ = 0;
  std::array<std::unique_ptr<PreparedCall>, slot_count> slots_;
};

}  // namespace tandem::detail
