// A GPU's memory, and the way to it from the host's.
#pragma once

#include <mutex>
#include <unordered_map>

#include "tandem/ops/cuda/api.h"
#include "tandem/runtime/allocator.h"

namespace tandem::cuda_backend {

/// Keeps freed blocks by size class. All work is on one stream, so a block's next user is queued
/// behind its last, and it can be handed out again at once.
class BlockCache {
 public:
  BlockCache(int gpu, cudaStream_t stream) : gpu_(gpu), stream_(stream) {}

  void* allocate(size_t asked);
  void deallocate(void* block, size_t bytes);
  MemoryStats stats();
  void reset_peak();
  void trim();

 private:
  void free_cached();

  int gpu_;
  cudaStream_t stream_;
  std::mutex mutex_;
  std::unordered_map<size_t, std::vector<void*>> cached_;
  MemoryStats stats_;
};

/// Copies pass through a ring of pinned chunks, so an upload returns before the GPU has taken it.
/// The caller makes the GPU current.
class PinnedRing {
 public:
  explicit PinnedRing(cudaStream_t stream);

  void upload(void* target, const void* host, size_t bytes);
  void download(void* host, const void* source, size_t bytes);

 private:
  static constexpr size_t chunk_bytes = size_t{4} << 20U;

  struct Chunk {
    void* memory = nullptr;
    cudaEvent_t is_free = nullptr;
  };

  std::byte* reserve(size_t bytes);

  cudaStream_t stream_;
  std::mutex mutex_;
  std::array<Chunk, 4> chunks_;
  size_t current_ = 0, used_ = 0;
};

}  // namespace tandem::cuda_backend
