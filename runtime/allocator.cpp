#include "tandem/runtime/allocator.h"

#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <cstdlib>
#include <mutex>
#include <utility>

#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/host.h"
#include "tandem/runtime/internal/pool.h"
#include "tandem/runtime/internal/threads.h"

namespace tandem {
namespace detail {

[[gnu::tls_model("initial-exec")]] constinit thread_local LocalLists local_lists{};

namespace {

constexpr size_t huge_page_bytes = size_t{2} << 20U;
constexpr size_t local_bytes_per_class = size_t{128} << 10U;

// From this size on a block is mapped for itself, because malloc would keep it resident once freed.
// Every such class is whole pages of up to 16 KiB.
constexpr size_t least_mapped_bytes = size_t{64} << 10U;

void* system_allocate(size_t bytes, [[maybe_unused]] size_t asked) {
  if (bytes < least_mapped_bytes) return std::aligned_alloc(64, bytes);
  const size_t slack = bytes >= huge_page_bytes ? huge_page_bytes : 0;
  void* mapped =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return mapped;
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % huge_page_bytes;
  std::byte* block = static_cast<std::byte*>(mapped) + before;
  if (before != 0) munmap(mapped, before);
  munmap(block + bytes, slack - before);
#ifdef MADV_HUGEPAGE
  // A huge page that is only begun would be resident in full.
  madvise(block, asked / huge_page_bytes * huge_page_bytes, MADV_HUGEPAGE);
#endif
  return block;
}

void system_deallocate(void* block, size_t index) {
  const size_t bytes = class_bytes(index);
  if (bytes < least_mapped_bytes) {
    std::free(block);
  } else {
    munmap(fenced(block, index, bytes), bytes);
  }
}

// Between these sizes, blocks are cut from shared ranges of memory and join them again when freed.
// So what a training step frees early serves its other sizes later. A larger block stays whole: it
// may be a graph's arena, which a piece cut between two calls would force to move.
constexpr size_t first_cut_class = size_class(size_t{1} << 20U) + 1;
constexpr size_t last_cut_class = size_class(size_t{256} << 20U);

constexpr bool is_cut(size_t index) { return index >= first_cut_class && index <= last_cut_class; }

// Starts each free range, and lies before each block that is cut from one.
struct alignas(64) Extent {
  size_t bytes;
  Extent* next = nullptr;

  static Extent* at(void* place, size_t bytes) {
    return new (fenced(place, 0, sizeof(Extent))) Extent{bytes};
  }
  std::byte* begin() { return reinterpret_cast<std::byte*>(this); }
};

constexpr size_t range_bytes(size_t asked) {
  constexpr size_t largest_page = size_t{64} << 10U;
#if TANDEM_SANITIZE
  asked = class_bytes(size_class(asked));  // The fences reach that far.
#endif
  return (sizeof(Extent) + asked + largest_page - 1) / largest_page * largest_page;
}

// In the order of their addresses.
class FreeRanges {
 public:
  // From the start of the smallest that has room, so that untouched pages stay so. Null if none
  // has.
  Extent* cut(size_t bytes) {
    Extent** best = nullptr;
    for (Extent** link = &first_; *link != nullptr; link = &(*link)->next) {
      if ((*link)->bytes >= bytes && (best == nullptr || (*link)->bytes < (*best)->bytes))
        best = link;
    }
    if (best == nullptr) return nullptr;
    Extent* range = std::exchange(*best, (*best)->next);
    if (range->bytes != bytes) {
      Extent* rest = Extent::at(range->begin() + bytes, range->bytes - bytes);
      rest->next = std::exchange(*best, rest);
      range->bytes = bytes;
    }
    return range;
  }

  void join(Extent* range) {
    Extent* before = nullptr;
    Extent** link = &first_;
    for (; *link != nullptr && *link < range; link = &before->next) before = *link;
    range->next = std::exchange(*link, range);
    for (Extent* low : {range, before}) {
      if (low == nullptr || low->next == nullptr || low->begin() + low->bytes != low->next->begin())
        continue;
      low->bytes += low->next->bytes;
      low->next = low->next->next;
    }
  }

  // Gives the largest back to the system. The result is its size, or 0 if there is none.
  size_t unmap_largest() {
    size_t bytes = 0;
    for (const Extent* range = first_; range != nullptr; range = range->next)
      bytes = std::max(bytes, range->bytes);
    if (bytes == 0) return 0;
    void* range = cut(bytes);
#if TANDEM_SANITIZE
    ASAN_UNPOISON_MEMORY_REGION(range, bytes);
#endif
    munmap(range, bytes);
    return bytes;
  }

 private:
  Extent* first_ = nullptr;
};

struct SharedPool {
  std::mutex& mutex = mutex_across_forks<SharedPool>();
  std::array<FreeBlock*, size_class(size_t{1} << 62U)> heads{};
  FreeRanges ranges;
  size_t range_total = 0;  // Free or not.
  MemoryStats stats;
  size_t cache_limit = usable_memory_bytes() / 4;

  // Largest blocks go first: they give back the most for the fewest future misses.
  void shrink_to(size_t bytes) {
    for (size_t index = heads.size(); index-- > 0 && stats.cached_bytes > bytes;) {
      while (index == last_cut_class && stats.cached_bytes > bytes) {
        const size_t freed = ranges.unmap_largest();
        if (freed == 0) break;
        stats.cached_bytes -= freed;
        range_total -= freed;
      }
      while (heads[index] != nullptr && stats.cached_bytes > bytes) {
        system_deallocate(std::exchange(heads[index], heads[index]->next), index);
        stats.cached_bytes -= class_bytes(index);
      }
    }
  }

  // Null if the system has no more.
  void* take_whole(size_t index, size_t asked) {
    const size_t bytes = class_bytes(index);
    void* block = heads[index];
    if (block != nullptr) {
      heads[index] = heads[index]->next;
      stats.cached_bytes -= bytes;
    } else {
      block = system_allocate(bytes, asked);
      if (block == nullptr) return nullptr;
      ++stats.system_allocations;
    }
    stats.in_use_bytes += bytes;
    return block;
  }

  // With `has_spare`, a new range is a share of all so far, so that there are few of them.
  void* take_cut(size_t asked, bool has_spare) {
    const size_t bytes = range_bytes(asked);
    Extent* range = ranges.cut(bytes);
    if (range == nullptr) {
      const size_t room = cache_limit - std::min(cache_limit, stats.cached_bytes);
      const size_t spare = has_spare ? std::min(range_total / 4, room / 2) : 0;
      const size_t total = bytes + (spare / huge_page_bytes * huge_page_bytes);
      void* mapped = system_allocate(total, total);
      if (mapped == nullptr) return nullptr;
      ++stats.system_allocations;
      stats.cached_bytes += total;
      range_total += total;
      ranges.join(Extent::at(mapped, total));
      range = ranges.cut(bytes);
    }
    stats.cached_bytes -= bytes;
    stats.in_use_bytes += bytes;
    return range + 1;
  }

  void give(void* block, size_t index) {
    const std::scoped_lock lock(mutex);
    Extent* range = is_cut(index) ? static_cast<Extent*>(block) - 1 : nullptr;
    const size_t bytes = range != nullptr ? range->bytes : class_bytes(index);
    stats.in_use_bytes -= bytes;
    stats.cached_bytes += bytes;
    if (range != nullptr) {
      ranges.join(range);
    } else {
      heads[index] = new (block) FreeBlock{heads[index]};
    }
    if (stats.cached_bytes > cache_limit) shrink_to(cache_limit);
  }
};

// Never destroyed, because static tensors may be freed after it would be.
SharedPool& shared_pool() {
  static auto* const pool = new SharedPool;
  return *pool;
}

void flush_local_lists() {
  for (size_t index = 0; index < local_classes; ++index) {
    for (FreeBlock*& head = local_lists.heads[index]; head != nullptr; ++local_lists.room[index]) {
      shared_pool().give(std::exchange(head, head->next), index);
    }
  }
}

// Opens this thread's lists, and closes them when it exits.
struct LocalListsOwner : Pinned {
  LocalListsOwner() {
    for (size_t index = 0; index < local_classes; ++index) {
      local_lists.room[index] = static_cast<uint16_t>(local_bytes_per_class / class_bytes(index));
    }
  }
  ~LocalListsOwner() {
    flush_local_lists();
    local_lists.room = {};
  }
};

}  // namespace

void throw_out_of_memory(size_t bytes, size_t in_use_bytes, Device device) {
  throw OutOfMemory(fmt::format(
      "out of memory on {}: asked for {} bytes with {} in use; use a smaller batch or shape",
      to_string(device), bytes, in_use_bytes));
}

void* allocate_shared(size_t asked) {
  static thread_local const LocalListsOwner owner;
  SharedPool& pool = shared_pool();
  const size_t index = size_class(asked);
  const std::scoped_lock lock(pool.mutex);
  if (index >= pool.heads.size()) throw_out_of_memory(asked, pool.stats.in_use_bytes);
  const auto take = [&](bool has_spare) {
    return is_cut(index) ? pool.take_cut(asked, has_spare) : pool.take_whole(index, asked);
  };
  void* block = take(true);
  if (block == nullptr) {
    pool.shrink_to(0);
    block = take(false);
  }
  if (block == nullptr) throw_out_of_memory(asked, pool.stats.in_use_bytes);
  pool.stats.peak_bytes = std::max(pool.stats.peak_bytes, pool.stats.in_use_bytes);
  return block;
}

void deallocate_shared(void* block, size_t index) noexcept { shared_pool().give(block, index); }

void* allocate(size_t bytes) { return pool_allocate(bytes); }

void deallocate(void* block, size_t bytes) noexcept { pool_deallocate(block, bytes); }

}  // namespace detail

MemoryStats memory_stats(Device device) { return backend_of(device).memory_stats(); }
void reset_peak_memory(Device device) { backend_of(device).reset_peak_memory(); }
void trim_memory_cache(Device device) { backend_of(device).trim_memory_cache(); }

MemoryStats Cpu::memory_stats() {
  auto& pool = detail::shared_pool();
  const std::scoped_lock lock(pool.mutex);
  return pool.stats;
}

void Cpu::reset_peak_memory() {
  auto& pool = detail::shared_pool();
  const std::scoped_lock lock(pool.mutex);
  pool.stats.peak_bytes = pool.stats.in_use_bytes;
}

size_t set_memory_cache_limit(size_t bytes) {
  auto& pool = detail::shared_pool();
  const std::scoped_lock lock(pool.mutex);
  pool.shrink_to(bytes);
  return std::exchange(pool.cache_limit, bytes);
}

void Cpu::trim_memory_cache() {
  detail::flush_local_lists();
  auto& pool = detail::shared_pool();
  const std::scoped_lock lock(pool.mutex);
  pool.shrink_to(0);
#ifdef __GLIBC__
  malloc_trim(0);  // The small blocks.
#endif
}

}  // namespace tandem
