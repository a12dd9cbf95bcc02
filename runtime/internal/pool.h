// The allocator's lock-free front: each thread's lists of small blocks, inline for the eager path.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#if TANDEM_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace tandem::detail {

/// Classes are 64 bytes apart up to 512, then four to each doubling.
constexpr size_t size_class(size_t bytes) {
  if (bytes <= 512) return bytes == 0 ? 0 : (bytes - 1) / 64;
  const size_t shift = std::bit_width(bytes - 1) - 3;
  return 8 + ((shift - 7) * 4) + (((bytes - 1) >> shift) - 4);
}

constexpr size_t class_bytes(size_t index) {
  return index < 8 ? (index + 1) * 64 : (5 + ((index - 8) % 4)) << (7 + ((index - 8) / 4));
}

inline constexpr size_t local_classes = size_class(16384) + 1;

struct FreeBlock {
  FreeBlock* next;
};

struct LocalLists {
  std::array<FreeBlock*, local_classes> heads;
  /// Blocks that each list may still take. Zero before a thread's first use and after its exit.
  std::array<uint16_t, local_classes> room;
};

[[gnu::tls_model("initial-exec")]] extern constinit thread_local LocalLists local_lists;

void* allocate_shared(size_t asked);
void deallocate_shared(void* block, size_t index) noexcept;

/// Tells AddressSanitizer that only a block's first `bytes` may be used.
inline void* fenced(void* block, [[maybe_unused]] size_t index, [[maybe_unused]] size_t bytes) {
#if TANDEM_SANITIZE
  ASAN_POISON_MEMORY_REGION(block, class_bytes(index));
  ASAN_UNPOISON_MEMORY_REGION(block, bytes);
#endif
  return block;
}

inline void* take_block(size_t index, size_t bytes) {
  if (index >= local_classes || local_lists.heads[index] == nullptr)
    return fenced(allocate_shared(bytes), index, bytes);
  FreeBlock* block = local_lists.heads[index];
  local_lists.heads[index] = block->next;
  ++local_lists.room[index];
  return fenced(block, index, bytes);
}

inline void give_block(void* block, size_t index) noexcept {
  fenced(block, index, sizeof(FreeBlock));
  if (index >= local_classes || local_lists.room[index] == 0) {
    deallocate_shared(block, index);
    return;
  }
  auto* freed = static_cast<FreeBlock*>(block);
  freed->next = local_lists.heads[index];
  local_lists.heads[index] = freed;
  --local_lists.room[index];
}

// `Least` is the fewest bytes that the caller asks for, as a rule. Their class has a branch of its
// own, which is predicted, so that the block's address need not wait for its size to be loaded.

template <size_t Least = 1>
[[gnu::always_inline]] inline void* pool_allocate(size_t bytes) {
  return bytes - Least < 64 ? take_block(size_class(Least), bytes)
                            : take_block(size_class(bytes), bytes);
}

template <size_t Least = 1>
[[gnu::always_inline]] inline void pool_deallocate(void* block, size_t bytes) noexcept {
  static_assert(Least % 64 == 1 && size_class(Least) == size_class(Least + 63));
  bytes - Least < 64 ? give_block(block, size_class(Least)) : give_block(block, size_class(bytes));
}

}  // namespace tandem::detail
