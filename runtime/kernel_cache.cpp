#include "tandem/runtime/internal/kernel_cache.h"

#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/internal/routine_kernel.h"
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

const PreparedCall& KernelCache::search(uint64_t hash, const Op& op, Inputs inputs,
                                        const Attrs& attrs) {
  for (const int64_t word : attrs.words()) hash = quick_mix(hash, word);
  const auto has_spec = [](TensorRef input, const Spec& spec) {
    return is_same_spec(input->spec(), spec);
  };
  if (const KernelCache* cache = context.kernels; cache != nullptr) {
    for (size_t slot = hash % slot_count; cache->slots_[slot]; slot = (slot + 1) % slot_count) {
      const PreparedCall& entry = *cache->slots_[slot];
      if (entry.hash == hash && entry.op == &op && entry.settings == context.settings &&
          entry.attrs == attrs && std::ranges::equal(inputs, entry.inputs, has_spec))
        return entry;
    }
  }
  return insert(hash, op, inputs, attrs);
}

[[gnu::noinline]] const PreparedCall& KernelCache::insert(uint64_t hash, const Op& op,
                                                          Inputs inputs, const Attrs& attrs) {
  std::vector<Spec> specs;
  for (const TensorRef input : inputs) specs.push_back(input->spec());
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
  std::array<uint64_t, 2> short_key{};
  if (may_have_short_key(specs.size(), attrs) && std::ranges::all_of(specs, has_unique_hash))
    std::ranges::transform(specs, short_key.begin(), &Spec::hash);
  const auto* plain = dynamic_cast<const RoutineKernel*>(kernel.get());
  cache.slots_[slot] = std::make_unique<PreparedCall>(
      PreparedCall{&op, context.settings, short_key, plain != nullptr ? plain->routine : nullptr,
                   inline_bytes(outputs[0]), outputs[0], is_plain, std::move(kernel), outputs, hash,
                   attrs, specs});
  ++cache.entries_;
  return *cache.slots_[slot];
}

}  // namespace tandem::detail
