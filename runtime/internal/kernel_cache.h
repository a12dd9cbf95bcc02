// Each thread's memory of the calls that it has seen. A hit replaces the shape rule, the choice of
// algorithm and the kernel's set-up with one look-up.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem::detail {

struct PreparedCall {
  uint64_t hash;
  const Op* op;
  Settings settings;
  KernelPtr kernel;
  bool is_plain;           ///< One output, no packing and no workspace.
  bool has_unique_hashes;  ///< Then they stand for the inputs' specs.
  size_t first_output_bytes;
  Spec first_output;
  std::vector<Spec> outputs;
  std::vector<uint64_t> input_hashes;
  Attrs attrs;
  std::vector<Spec> inputs;
};

class KernelCache {
 public:
  /// A full cache starts over. Kernels follow from shapes alone, so that changes no result.
  static constexpr size_t max_entries = 4096;

  /// The result is valid until this thread's next look-up.
  static const PreparedCall& find(const Op& op, Inputs inputs, const Attrs& attrs) {
    // Spec hashes are mixed already, and every cycle here delays the rest of the call.
    uint64_t hash = reinterpret_cast<uint64_t>(&op) / alignof(Op);
    for (const TensorRef input : inputs) hash = (3 * hash) + input->spec().hash();
    for (const int64_t word : attrs.words()) hash = quick_mix(hash, word);
    if (const KernelCache* cache = context.kernels; cache != nullptr) {
      for (size_t slot = hash % slot_count; cache->slots_[slot]; slot = (slot + 1) % slot_count) {
        const PreparedCall& entry = *cache->slots_[slot];
        if (entry.hash == hash && matches(entry, op, inputs, attrs)) return entry;
      }
    }
    return insert(hash, op, inputs, attrs);
  }

 private:
  static constexpr size_t slot_count = 2 * max_entries;

  static bool matches(const PreparedCall& entry, const Op& op, Inputs inputs, const Attrs& attrs) {
    if (entry.op != &op || entry.settings != context.settings || entry.attrs != attrs ||
        entry.input_hashes.size() != inputs.size()) {
      return false;
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (entry.input_hashes[i] != inputs[i]->spec().hash()) return false;
    }
    return entry.has_unique_hashes || has_same_specs(entry, inputs);
  }

  static bool has_same_specs(const PreparedCall& entry, Inputs inputs);
  [[gnu::noinline]] static const PreparedCall& insert(uint64_t hash, const Op& op, Inputs inputs,
                                                      const Attrs& attrs);

  size_t entries_ = 0;
  std::array<std::unique_ptr<PreparedCall>, slot_count> slots_;
};

}  // namespace tandem::detail
