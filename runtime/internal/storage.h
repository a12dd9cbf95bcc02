// Making tensors, and the rules for writing to their memory.
#pragma once

#include <new>

#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/internal/pool.h"

namespace tandem::detail {

inline constexpr size_t header_bytes = (sizeof(TensorImpl) + 63) / 64 * 64;
inline constexpr size_t max_inline_bytes = 4096;

inline Tensor make_header(void* block, Storage storage, const Spec& spec, std::byte* data) {
  return Tensor(new (block) TensorImpl(storage, fresh_id(), data, spec));
}

Tensor allocate_large_tensor(const Spec& spec);

inline bool has_unique_hash(const Spec& spec) { return (spec.hash() & unique_hash_bit) != 0; }

/// `a == b`, and for a small spec in one comparison.
inline bool is_same_spec(const Spec& a, const Spec& b) {
  return a.hash() == b.hash() && (has_unique_hash(a) || a == b);
}

/// What a tensor would take beside its header: too much, if it is on a device.
inline size_t inline_bytes(const Spec& spec) {
  return spec.device().is_cpu() ? spec.bytes() : SIZE_MAX;
}

/// Uninitialised. `spec` is dense, and `bytes` is its inline_bytes.
[[gnu::always_inline]] inline Tensor allocate_tensor(const Spec& spec, size_t bytes) {
  if (bytes > max_inline_bytes) return allocate_large_tensor(spec);
  auto* block = static_cast<std::byte*>(pool_allocate<header_bytes + 1>(header_bytes + bytes));
  return make_header(block, Storage::owned, spec, block + header_bytes);
}

inline Tensor allocate_tensor(const Spec& spec) {
  return allocate_tensor(spec, inline_bytes(spec));
}

/// The bytes of memory from the first element that `spec` sees to the last.
inline int64_t extent_bytes(const Spec& spec) {
  return memory_extent(spec) * size_of(spec.dtype());
}

inline void* allocate_on(Device device, size_t bytes) {
  return device.is_cpu() ? pool_allocate(bytes) : accelerator_of(device).allocate(bytes);
}

// NOLINTNEXTLINE(bugprone-exception-escape): a device that gave a block is open
inline void deallocate_on(Device device, void* block, size_t bytes) noexcept {
  if (device.is_cpu()) {
    pool_deallocate(block, bytes);
  } else {
    accelerator_of(device).deallocate(block, bytes);
  }
}

/// Scratch memory that lasts as long as its scope. Size 0 takes nothing.
class ScopedBlock : Pinned {
 public:
  explicit ScopedBlock(size_t bytes, Device device = cpu())
      : bytes_(bytes), device_(device), data_(bytes == 0 ? nullptr : allocate_on(device, bytes)) {}
  ~ScopedBlock() {
    if (data_ != nullptr) deallocate_on(device_, data_, bytes_);
  }

  std::byte* data() const { return static_cast<std::byte*>(data_); }

 private:
  size_t bytes_;
  Device device_;
  void* data_;
};

/// Uninitialised room for `count` pointers, on the stack if they are few.
class Pointers {
 public:
  explicit Pointers(size_t count) : many_(count > few_.size() ? count * sizeof(void*) : 0) {}

  void** data() {
    return many_.data() != nullptr ? reinterpret_cast<void**>(many_.data()) : few_.data();
  }

 private:
  std::array<void*, 32> few_;
  ScopedBlock many_;
};

Tensor make_borrowed(const void* values, const Spec& spec, std::shared_ptr<const void> owner);

/// A tensor with no values: `storage` is shapes_only.
Tensor make_placeholder(Storage storage, const Spec& spec);

/// `source`'s memory under another spec, from `byte_offset` on. It has an identity of its own.
Tensor make_view(const Tensor& source, const Spec& spec, int64_t byte_offset);

inline TensorImpl& buffer_of(const Tensor& tensor) {
  TensorImpl& impl = tensor.impl();
  return impl.storage == Storage::view ? *impl.owner : impl;
}

/// Explains to the user why `reader` found no values in `tensor`.
[[noreturn]] void throw_no_values(const char* reader, const Tensor& tensor);

void wait_for_values(const char* reader, const Tensor& tensor);

/// Waits if a queued kernel is still to write them, and throws if it failed.
inline std::byte* values_of(const char* reader, const Tensor& tensor) {
  const TensorImpl& impl = tensor.impl();
  if (impl.data == nullptr || impl.status.load(std::memory_order_acquire) != Status::ready)
      [[unlikely]] {
    wait_for_values(reader, tensor);
  }
  return impl.data;
}

/// Runs `kernel` with a workspace of its own, and counts it.
inline void launch(const Kernel& kernel, const void* const* inputs, void* const* outputs,
                   Device device) {
  const ScopedBlock workspace(kernel.workspace_bytes, device);
  ++context.counts.kernels;
  kernel.run({inputs, outputs, workspace.data()});
}

/// Whether nothing but this handle can see the tensor's memory, so it may be overwritten.
bool is_sole_owner(const Tensor& tensor);

/// For a buffer that is overwritten or freed.
void drop_packed_forms(TensorImpl& buffer) noexcept;

/// `source`, from `byte_offset` on, rearranged by `packing`. The result is kept on the buffer until
/// that is overwritten or freed.
Tensor packed_form(const Tensor& source, int64_t byte_offset, const Packing& packing);

}  // namespace tandem::detail
