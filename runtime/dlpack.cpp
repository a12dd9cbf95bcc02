#include "tandem/runtime/dlpack.h"

#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/dlpack.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

constexpr uint32_t major_version = 1;
constexpr uint8_t bool_code = 6;  // Named only since DLPack 0.8.

DLDataType type_of(DType dtype) {
  constexpr std::array<uint8_t, all_dtypes.size()> codes{
      bool_code, kDLUInt, kDLInt, kDLInt, kDLInt, kDLFloat, kDLBfloat, kDLFloat, kDLFloat};
  return {codes[static_cast<size_t>(dtype)], static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_for(DLDataType type) {
  for (const DType dtype : all_dtypes) {
    if (type_of(dtype).code == type.code && type_of(dtype).bits == type.bits && type.lanes == 1)
      return dtype;
  }
  fail(
      "from_dlpack: the elements have code {}, {} bits and {} lane(s); cast them to bool, uint8, "
      "int8, int32, int64 or a float of 16 to 64 bits",
      type.code, type.bits, type.lanes);
}

Device device_for(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return cpu();
  if (device.device_type == kDLCUDA) return cuda(device.device_id);
  fail("from_dlpack: the memory is on a device of type {}; move it to the CPU or a CUDA GPU",
       static_cast<int>(device.device_type));
}

Spec spec_of(const DLTensor& given) {
  if (given.ndim < 0 || given.ndim > max_rank)
    fail("from_dlpack: got {} axes; a tensor has at most {}", given.ndim, max_rank);
  const Spec dense(dtype_for(given.dtype), Shape(std::span(given.shape, given.ndim)),
                   device_for(given.device));
  if (given.strides == nullptr) return dense;
  return {dense.dtype(), dense.shape(), Strides(std::span(given.strides, given.ndim)),
          dense.device()};
}

template <class Managed>
Managed* exported(const Tensor& tensor) {
  struct Owner {
    Tensor tensor;
    Shape shape;
    Strides strides;
    Managed managed;
  };
  auto owner = std::make_unique<Owner>();
  owner->tensor = tensor;
  owner->shape = tensor.shape();
  owner->strides = tensor.strides();
  owner->managed.dl_tensor = {const_cast<void*>(tensor.data()),
                              {tensor.device().is_cpu() ? kDLCPU : kDLCUDA, tensor.device().index},
                              tensor.rank(),
                              type_of(tensor.dtype()),
                              owner->shape.begin(),
                              owner->strides.begin(),
                              0};
  owner->managed.manager_ctx = owner.get();
  owner->managed.deleter = [](Managed* self) { delete static_cast<Owner*>(self->manager_ctx); };
  backend_of(tensor.device()).synchronize();
  return &owner.release()->managed;
}

template <class Managed>
struct Imported : detail::Pinned {
  explicit Imported(Managed* managed) : managed(managed) {}
  ~Imported() {
    try {
      backend_of(device).synchronize();  // Queued kernels may still read it.
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed GPU reads nothing more
    }
    if (managed->deleter != nullptr) managed->deleter(managed);
  }

  Managed* managed;
  Device device;
};

template <class Managed>
Tensor imported(Managed* managed) {
  if (managed == nullptr) fail("from_dlpack: the pointer is null");
  const auto owner = std::make_shared<Imported<Managed>>(managed);
  // Of another major version, only the deleter is known to be in its place.
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    if (managed->version.major != major_version) {
      fail("from_dlpack: the tensor is of DLPack version {}.{}; ask its maker for major version {}",
           managed->version.major, managed->version.minor, major_version);
    }
  }
  const DLTensor& given = managed->dl_tensor;
  const Spec spec = spec_of(given);
  owner->device = spec.device();
  return from_buffer(static_cast<const std::byte*>(given.data) + given.byte_offset, spec, owner);
}

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& tensor) { return exported<DLManagedTensor>(tensor); }

DLManagedTensorVersioned* to_dlpack_versioned(const Tensor& tensor) {
  auto* managed = exported<DLManagedTensorVersioned>(tensor);
  managed->version = {major_version, 0};
  managed->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  return managed;
}

Tensor from_dlpack(DLManagedTensor* managed) { return imported(managed); }

Tensor from_dlpack(DLManagedTensorVersioned* managed) { return imported(managed); }

}  // namespace tandem
