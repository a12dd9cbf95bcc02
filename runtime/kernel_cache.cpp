#include "tandem/runtime/internal/kernel_cache.h"

#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/stream.h"

namespace tandem::detail {
namespace {

// Queued tasks point into the cache.
void replace_cache(KernelCache* fresh) {
  if (context.own_stream != nullptr) context.own_stream->drain();
  delete std::exchange(context.kernels, fresh);
}

struct FreeCacheAtThreadExit : Pinned {
  ~FreeCacheAtThreadExit() { replace_cache(nullptr); }
};

}  // namespace

bool KernelCache::has_same_specs(const PreparedCall& entry, Inputs inputs) {
  return std::ranges::equal(entry.inputs, inputs, {}, {},
                            [](TensorRef input) -> const Spec& { return input->spec(); });
}

const PreparedCall& KernelCache::insert(uint64_t hash, const Op& op, Inputs inputs,
                                        const Attrs& attrs) {
  std::vector<Spec> specs;
  std::vector<uint64_t> hashes;
  for (const TensorRef input : inputs) hashes.push_back(specs.emplace_back(input->spec()).hash());
  const Signature call{op, specs, attrs};
  std::vector<Spec> outputs = output_specs(call);
  KernelPtr kernel = prepare_kernel(call, outputs);

  static thread_local const FreeCacheAtThreadExit cleanup;
  if (context.kernels == nullptr || context.kernels->entries_ == max_entries) {
    replace_cache(new KernelCache);
  }
  KernelCache& cache = *context.kernels;
  size_t slot = hash % slot_count;
  while (cache.slots_[slot]) slot = (slot + 1) % slot_count;
  const bool is_plain = outputs.size() == 1 && !kernel->packing && kernel->workspace_bytes == 0;
  const bool has_unique_hashes =
      std::ranges::all_of(hashes, [](uint64_t own) { return (own & unique_hash_bit) != 0; });
  cache.slots_[slot] = std::make_unique<PreparedCall>(
      PreparedCall{hash, &op, context.settings, std::move(kernel), is_plain, has_unique_hashes,
                   inline_bytes(outputs[0]), outputs[0], outputs, std::move(hashes), attrs, specs});
  ++cache.entries_;
  return *cache.slots_[slot];
}

}  // namespace tandem::detail
