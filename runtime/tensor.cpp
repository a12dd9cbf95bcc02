#include "tandem/runtime/tensor.h"

#include <cstring>

#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem {

void Tensor::throw_undefined() {
  fail("this Tensor is undefined: it was default-constructed or moved from; assign it a value");
}

Tensor Tensor::to(Device target) const {
  if (device() == target) return *this;
  if (impl().storage == detail::Storage::shapes_only)
    return detail::make_placeholder(detail::Storage::shapes_only, spec().on(target));
  if (!device().is_cpu() && !target.is_cpu()) return to(cpu()).to(target);
  return apply(ops::transfer, {with_memory_order(*this, spec().memory_order())}, {target.word()});
}

const void* Tensor::data() const { return detail::values_of("data", *this); }

Tensor Tensor::host_copy(const char* reader, DType dtype, bool one_element) const {
  detail::values_of(reader, *this);
  if (one_element && numel() != 1) {
    fail("{}: {} has {} elements, not one; reduce it, or use to_vector", reader, spec(), numel());
  }
  const NoGrad no_grad;
  return contiguous(cast(to(cpu()), dtype));
}

void Tensor::require_span(DType dtype) const {
  detail::values_of("span", *this);
  if (!device().is_cpu())
    fail("span: {} is on {}; call .to(td::cpu()), or to_vector", spec(), to_string(device()));
  if (dtype != this->dtype()) {
    fail("span: asked for {} elements of {}; use its own type, or to_vector", dtype, spec());
  }
  if (!spec().is_row_major()) {
    fail("span: {} has strides {}, which are not row-major; call td::contiguous, or to_vector",
         spec(), strides());
  }
}

Tensor tensor(const void* values, size_t count, DType dtype, const Shape& shape) {
  const Spec spec(dtype, shape);
  if (std::cmp_not_equal(count, spec.numel())) {
    fail("tensor: got {} values for shape {}, which holds {}; fix the shape or the values", count,
         shape, spec.numel());
  }
  Tensor result = detail::allocate_tensor(spec);
  if (count != 0) std::memcpy(result.impl().data, values, spec.bytes());
  return detail::copy_to(result, default_device());
}

Tensor from_buffer(const void* values, const Spec& spec, std::shared_ptr<const void> owner) {
  if (spec.numel() == 0) return detail::allocate_tensor(spec);
  if (values == nullptr || reinterpret_cast<uintptr_t>(values) % size_of(spec.dtype()) != 0) {
    fail(
        "from_buffer: the pointer for {} is null or not aligned to its elements; copy the values "
        "with td::tensor",
        spec);
  }
  return detail::make_borrowed(values, spec, std::move(owner));
}

}  // namespace tandem
