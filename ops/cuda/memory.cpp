#include "tandem/ops/cuda/memory.h"

#include <cstring>

#include "tandem/runtime/internal/pool.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::cuda_backend {
namespace {

size_t block_bytes(size_t bytes) {
  return detail::class_bytes(detail::size_class(std::max<size_t>(bytes, 512)));
}

}  // namespace

void* BlockCache::allocate(size_t asked) {
  const size_t bytes = block_bytes(asked);
  const std::scoped_lock lock(mutex_);
  void* block = nullptr;
  if (std::vector<void*>& list = cached_[bytes]; !list.empty()) {
    block = list.back();
    list.pop_back();
    stats_.cached_bytes -= bytes;
  } else {
    const CurrentGpu current(gpu_);
    cudaError_t status = cudaMalloc(&block, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      free_cached();
      status = cudaMalloc(&block, bytes);
    }
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      detail::throw_out_of_memory(asked, stats_.in_use_bytes,
                                  {DeviceKind::cuda, static_cast<uint8_t>(gpu_)});
    }
    check(status, "cudaMalloc");
    ++stats_.system_allocations;
  }
  stats_.in_use_bytes += bytes;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.in_use_bytes);
  return block;
}

void BlockCache::deallocate(void* block, size_t bytes) {
  bytes = block_bytes(bytes);
  const std::scoped_lock lock(mutex_);
  cached_[bytes].push_back(block);
  stats_.in_use_bytes -= bytes;
  stats_.cached_bytes += bytes;
}

MemoryStats BlockCache::stats() {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void BlockCache::reset_peak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_bytes = stats_.in_use_bytes;
}

void BlockCache::trim() {
  const CurrentGpu current(gpu_);
  const std::scoped_lock lock(mutex_);
  free_cached();
}

void BlockCache::free_cached() {
  check(cudaStreamSynchronize(stream_), "the queued work");  // It may still use them.
  stats_.cached_bytes = 0;
  for (const auto& [bytes, list] : std::exchange(cached_, {})) {
    for (void* block : list) check(cudaFree(block), "cudaFree");
  }
}

PinnedRing::PinnedRing(cudaStream_t stream) : stream_(stream) {
  for (Chunk& chunk : chunks_) {
    check(cudaMallocHost(&chunk.memory, chunk_bytes), "cudaMallocHost");
    chunk.is_free = new_event(cudaEventDisableTiming).release();
  }
}

std::byte* PinnedRing::reserve(size_t bytes) {
  if (used_ + bytes > chunk_bytes) {
    check(cudaEventRecord(chunks_[current_].is_free, stream_), "cudaEventRecord");
    current_ = (current_ + 1) % chunks_.size();
    used_ = 0;
    check(cudaEventSynchronize(chunks_[current_].is_free), "cudaEventSynchronize");
  }
  const size_t taken = round_up(static_cast<int64_t>(bytes), 64);
  return static_cast<std::byte*>(chunks_[current_].memory) + std::exchange(used_, used_ + taken);
}

void PinnedRing::upload(void* target, const void* host, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (size_t done = 0; done < bytes; done += chunk_bytes) {
    const size_t count = std::min(chunk_bytes, bytes - done);
    void* pinned = std::memcpy(reserve(count), static_cast<const std::byte*>(host) + done, count);
    check(cudaMemcpyAsync(static_cast<std::byte*>(target) + done, pinned, count,
                          cudaMemcpyHostToDevice, stream_),
          "an upload");
  }
}

void PinnedRing::download(void* host, const void* source, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (size_t done = 0; done < bytes; done += chunk_bytes) {
    const size_t count = std::min(chunk_bytes, bytes - done);
    void* pinned = reserve(count);
    check(cudaMemcpyAsync(pinned, static_cast<const std::byte*>(source) + done, count,
                          cudaMemcpyDeviceToHost, stream_),
          "a download");
    check(cudaStreamSynchronize(stream_), "the work before a download");
    std::memcpy(static_cast<std::byte*>(host) + done, pinned, count);
  }
}

}  // namespace tandem::cuda_backend
