#include "tandem/runtime/dlpack.h"

#include <dlpack/dlpack.h>

#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

constexpr uint8_t bool_code = 6;  // Named only since DLPack 0.8.

DLDataType type_of(DType dtype) {
  constexpr std::array<uint8_t, 8> codes{bool_code, kDLUInt,   kDLInt,   kDLInt,
                                         kDLFloat,  kDLBfloat, kDLFloat, kDLFloat};
  return {codes[static_cast<size_t>(dtype)], static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_for(DLDataType type) {
  for (const DType dtype : all_dtypes) {
    if (type_of(dtype).code == type.code && type_of(dtype).bits == type.bits && type.lanes == 1)
      return dtype;
  }
  fail(
      "from_dlpack: the elements have code {}, {} bits and {} lane(s); cast them to bool, uint8, "
      "int32, int64 or a float of 16 to 64 bits",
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

void wait_for(Device device) {
  if (!device.is_cpu()) backend_of(device).synchronize();
}

struct Exported {
  explicit Exported(Tensor tensor) : tensor(std::move(tensor)) {}

  Tensor tensor;
  Shape shape = tensor.shape();
  Strides strides = tensor.strides();
  DLManagedTensor managed{
      {const_cast<void*>(tensor.data()),
       {tensor.device().is_cpu() ? kDLCPU : kDLCUDA, tensor.device().index},
       tensor.rank(),
       type_of(tensor.dtype()),
       shape.begin(),
       strides.begin(),
       0},
      this,
      [](DLManagedTensor* self) { delete static_cast<Exported*>(self->manager_ctx); }};
};

struct Imported {
  explicit Imported(DLManagedTensor* managed) : managed(managed) {}
  ~Imported() {
    try {
      wait_for(device);       // Queued kernels may still read it.
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed GPU reads nothing more
    }
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
  Imported(const Imported&) = delete;
  Imported& operator=(const Imported&) = delete;

  DLManagedTensor* managed;
  Device device;
};

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& tensor) {
  auto exported = std::make_unique<Exported>(tensor);
  wait_for(tensor.device());
  return &exported.release()->managed;
}

Tensor from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) fail("from_dlpack: the pointer is null");
  const auto imported = std::make_shared<Imported>(managed);
  const DLTensor& given = managed->dl_tensor;
  const Spec spec = spec_of(given);
  imported->device = spec.device();
  return from_buffer(static_cast<const std::byte*>(given.data) + given.byte_offset, spec, imported);
}

}  // namespace tandem
