#include "tandem/runtime/internal/storage.h"

#include "tandem/runtime/internal/float_mode.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/threads.h"

namespace tandem::detail {

/// The few most recent forms: a weight needs one for the forward pass and one for the backward.
struct PackedForms {
  struct Form {
    Key layout;
    int64_t offset;
    FloatMode mode;
    Tensor tensor;
  };
  std::array<std::optional<Form>, 4> forms;
  size_t added = 0;
};

namespace {

struct BorrowedImpl : TensorImpl {
  std::shared_ptr<const void> keeper;
};
static_assert(sizeof(BorrowedImpl) <= header_bytes);

// A spin lock, one of a few that the buffers share. It is marked with the process that holds it,
// so a forked child finds it free.
class PackedLock : Pinned {
 public:
  explicit PackedLock(const TensorImpl& buffer) : holder_(&locks[buffer.id % locks.size()].holder) {
    const uint32_t process = fork_count.load(std::memory_order_relaxed) + 1;
    while (holder_->exchange(process, std::memory_order_acquire) == process)
      std::this_thread::yield();
  }
  ~PackedLock() { holder_->store(0, std::memory_order_release); }

 private:
  struct alignas(64) Lock {
    std::atomic<uint32_t> holder;
  };
  static inline constinit std::array<Lock, 61> locks{};

  std::atomic<uint32_t>* holder_;
};

Tensor find_packed_form(TensorImpl& buffer, const Key& layout, int64_t offset) {
  const PackedLock lock(buffer);
  if (buffer.packed == nullptr) return {};
  for (const std::optional<PackedForms::Form>& form : buffer.packed->forms) {
    if (form && form->offset == offset && form->mode == float_mode() && form->layout == layout)
      return form->tensor;
  }
  return {};
}

void keep_packed_form(TensorImpl& buffer, PackedForms::Form form) {
  const PackedLock lock(buffer);
  if (buffer.packed == nullptr)
    buffer.packed = new (pool_allocate(sizeof(PackedForms))) PackedForms;
  buffer.packed->forms[buffer.packed->added++ % buffer.packed->forms.size()] = std::move(form);
}

// Inlined, it would slow the release of small tensors.
[[gnu::noinline]] void destroy(TensorImpl* impl) noexcept {
  if (impl->storage == Storage::owned) {
    drop_packed_forms(*impl);
    delete impl->error;
    const size_t bytes = inline_bytes(impl->spec);
    if (bytes <= max_inline_bytes) return pool_deallocate(impl, header_bytes + bytes);
    deallocate_on(impl->spec.device(), impl->data, impl->spec.bytes());
  } else if (impl->storage == Storage::view) {
    release(impl->owner);
  } else if (impl->storage == Storage::borrowed) {
    static_cast<BorrowedImpl*>(impl)->~BorrowedImpl();
  }
  pool_deallocate(impl, header_bytes);
}

}  // namespace

void drop_packed_forms(TensorImpl& buffer) noexcept {
  if (buffer.packed == nullptr) return;
  buffer.packed->~PackedForms();
  pool_deallocate(std::exchange(buffer.packed, nullptr), sizeof(PackedForms));
}

void release(TensorImpl* impl) noexcept {
  // A sole owner races with nobody, so it skips the locked decrement.
  if (impl->references.load(std::memory_order_acquire) != 1 &&
      impl->references.fetch_sub(1, std::memory_order_acq_rel) != 1) {
    return;
  }
  const size_t bytes = inline_bytes(impl->spec);
  if (impl->storage == Storage::owned && bytes <= max_inline_bytes && impl->packed == nullptr &&
      impl->error == nullptr) {
    pool_deallocate<header_bytes + 1>(impl, header_bytes + bytes);
  } else {
    destroy(impl);
  }
}

Tensor make_placeholder(Storage storage, const Spec& spec) {
  return make_header(pool_allocate(header_bytes), storage, spec, nullptr);
}

Tensor make_borrowed(const void* values, const Spec& spec, std::shared_ptr<const void> owner) {
  auto* data = static_cast<std::byte*>(const_cast<void*>(values));
  return Tensor(new (pool_allocate(header_bytes))
                    BorrowedImpl{{Storage::borrowed, fresh_id(), data, spec}, std::move(owner)});
}

Tensor allocate_large_tensor(const Spec& spec) {
  // Owns nothing until the data exists, so running out of memory leaks no header.
  Tensor result = make_placeholder(Storage::shapes_only, spec);
  result.impl().data = static_cast<std::byte*>(allocate_on(spec.device(), spec.bytes()));
  result.impl().storage = Storage::owned;
  return result;
}

Tensor make_view(const Tensor& source, const Spec& spec, int64_t byte_offset) {
  std::byte* data = source.impl().data;
  if (data == nullptr) return make_placeholder(source.impl().storage, spec);
  Tensor view = make_header(pool_allocate(header_bytes), Storage::view, spec,
                            spec.numel() == 0 ? data : data + byte_offset);
  view.impl().owner = &buffer_of(source);
  view.impl().owner->references.fetch_add(1, std::memory_order_relaxed);
  if (view.impl().owner->status.load(std::memory_order_acquire) != Status::ready) {
    view.impl().status.store(Status::as_owner, std::memory_order_relaxed);
  }
  return view;
}

void throw_no_values(const char* reader, const Tensor& tensor) {
  if (tensor.impl().storage == Storage::shapes_only) {
    fail("{}: {} has no values, because it was made in a ShapesOnly scope; load the weights first",
         reader, tensor.spec());
  }
  if (context.tracer != nullptr) {
    fail<NeedsEager>(
        "{}: a traced {} has no values to read on the host; choose with td::where, or return it "
        "and read it after the call",
        reader, tensor.spec());
  }
  fail(
      "{}: {} belongs to a trace that has ended; return it from the traced function, or assign "
      "it to a Variable",
      reader, tensor.spec());
}

void wait_for_values(const char* reader, const Tensor& tensor) {
  if (tensor.impl().data == nullptr) throw_no_values(reader, tensor);
  const TensorImpl& buffer = buffer_of(tensor);
  buffer.status.wait(Status::pending);
  if (buffer.status.load() == Status::failed) std::rethrow_exception(*buffer.error);
}

bool is_sole_owner(const Tensor& tensor) {
  const TensorImpl& buffer = buffer_of(tensor);
  return buffer.storage == Storage::owned && buffer.status.load() == Status::ready &&
         buffer.references.load(std::memory_order_acquire) == 1 &&
         tensor.impl().references.load(std::memory_order_acquire) == 1;
}

Tensor packed_form(const Tensor& source, int64_t byte_offset, const Packing& packing) {
  TensorImpl& buffer = buffer_of(source);
  const void* input = source.impl().data + byte_offset;
  const int64_t offset = source.impl().data + byte_offset - buffer.data;
  Tensor form = find_packed_form(buffer, packing.layout, offset);
  if (form.defined()) return form;

  form = allocate_tensor(Spec(u8, {packing.bytes}, source.device()));
  void* output = form.impl().data;
  launch(*packing.kernel, &input, &output, source.device());
  if (buffer.storage == Storage::owned)
    keep_packed_form(buffer, {packing.layout, offset, float_mode(), form});
  return form;
}

}  // namespace tandem::detail
