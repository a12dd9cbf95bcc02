// The caching allocator behind every tensor, tape and arena. A freed block waits in a list for its
// size class, so steady work asks the system for nothing.
#pragma once

#include <cstddef>
#include <vector>

#include "tandem/runtime/device.h"

namespace tandem {

/// Process-wide. Small blocks waiting in a thread's own list count as in use; trim_memory_cache
/// returns the caller's.
struct MemoryStats {
  size_t in_use_bytes = 0;
  size_t peak_bytes = 0;  ///< Most in use since reset_peak_memory.
  size_t cached_bytes = 0;
  size_t system_allocations = 0;
};

MemoryStats memory_stats(Device device = cpu());
void reset_peak_memory(Device device = cpu());

/// Bounds the CPU's bytes kept for reuse, and returns the bound before. It starts at a quarter of
/// the machine's memory, or of the container's.
size_t set_memory_cache_limit(size_t bytes);

/// Gives every cached block back to the system.
void trim_memory_cache(Device device = cpu());

namespace detail {

[[noreturn]] void throw_out_of_memory(size_t bytes, size_t in_use_bytes, Device device = cpu());

/// A 64-byte aligned block. Throws OutOfMemory when the system has none.
void* allocate(size_t bytes);
/// Any thread may free any block. `bytes` is the size that was asked for.
void deallocate(void* block, size_t bytes) noexcept;

template <class T>
struct PoolAllocator {
  using value_type = T;

  PoolAllocator() = default;
  template <class U>
  PoolAllocator(const PoolAllocator<U>& /*other*/) {}

  // NOLINTBEGIN(bugprone-sizeof-expression): T may be a pointer
  T* allocate(size_t count) { return static_cast<T*>(detail::allocate(count * sizeof(T))); }
  void deallocate(T* block, size_t count) noexcept {
    detail::deallocate(static_cast<void*>(block), count * sizeof(T));
  }
  // NOLINTEND(bugprone-sizeof-expression)
  friend bool operator==(PoolAllocator, PoolAllocator) = default;
};

}  // namespace detail

/// A vector that draws on the caching allocator, for lists built on every call.
template <class T>
using PoolVector = std::vector<T, detail::PoolAllocator<T>>;

}  // namespace tandem
