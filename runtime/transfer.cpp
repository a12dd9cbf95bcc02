#include "tandem/runtime/internal/transfer.h"

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

void move_bytes(void* target, Device to, const void* source, const Spec& spec) {
  if (to.is_cpu() && spec.device().is_cpu()) {
    std::memcpy(target, source, extent_bytes(spec));
  } else if (to.is_cpu()) {
    accelerator_of(spec.device()).download(target, source, extent_bytes(spec));
  } else {
    accelerator_of(to).upload(target, source, extent_bytes(spec));
  }
}

class UploadingKernel final : public Kernel {
 public:
  UploadingKernel(KernelPtr inner, std::span<const Spec> inputs, Device device)
      : inner_(std::move(inner)), backend_(&accelerator_of(device)), inputs_(inputs.size()) {
    packing = inner_->packing;
    workspace_bytes = inner_->workspace_bytes;
    for (const Overwrite pair : inner_->may_overwrite) {
      if (!inputs[pair.input].device().is_cpu()) may_overwrite.push_back(pair);
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].device().is_cpu()) continue;
      uploads_.push_back(
          {i, round_up(workspace_bytes, Accelerator::alignment), extent_bytes(inputs[i])});
      workspace_bytes = uploads_.back().offset + std::max<int64_t>(uploads_.back().bytes, 1);
    }
  }

  void run(const Buffers& buffers) const override {
    PoolVector<const void*> pointers(buffers.inputs, buffers.inputs + inputs_);
    for (const auto [input, offset, bytes] : uploads_) {
      const void* host = pointers[input];
      uint64_t bits = 0;
      if (bytes <= 8) std::memcpy(&bits, host, bytes);
      pointers[input] = bytes <= 8 ? backend_->constant(bits) : nullptr;
      if (pointers[input] != nullptr) continue;
      backend_->upload(buffers.workspace + offset, host, bytes);
      pointers[input] = buffers.workspace + offset;
    }
    inner_->run({pointers.data(), buffers.outputs, buffers.workspace});
  }

 private:
  struct Upload {
    size_t input;
    int64_t offset, bytes;
  };

  KernelPtr inner_;
  Accelerator* backend_;
  size_t inputs_;
  std::vector<Upload> uploads_;
};

}  // namespace

Device device_of(const Signature& call) {
  const auto placed = std::ranges::find_if_not(call.inputs, &Device::is_cpu, &Spec::device);
  if (placed == call.inputs.end()) return cpu();
  for (const Spec& input : call.inputs) {
    const bool is_weight = call.op.traits.channel_axis && &input == &call.inputs[1];
    const bool follows = input.device().is_cpu() && !is_weight &&
                         (!is_float(input.dtype()) || memory_extent(input) <= 1);
    if (input.device() != placed->device() && !follows) {
      fail("{}: {} is on {}, but {} is on {}; move one with .to(device)", call.op.name, input,
           to_string(input.device()), *placed, to_string(placed->device()));
    }
  }
  return placed->device();
}

KernelPtr prepare_transfer(const Spec& source, Device target) {
  return make_kernel([=](const Buffers& buffers) {
    move_bytes(buffers.outputs[0], target, buffers.inputs[0], source);
  });
}

KernelPtr with_uploads(KernelPtr kernel, std::span<const Spec> inputs, Device device) {
  return std::make_unique<UploadingKernel>(std::move(kernel), inputs, device);
}

Tensor copy_to(const Tensor& tensor, Device device) {
  const Spec& spec = tensor.spec();
  if (spec.device() == device) return tensor;
  const std::byte* source = values_of("to", tensor);
  const bool is_dense = spec.is_dense();
  const Tensor memory = allocate_tensor(
      is_dense ? spec.on(device) : Spec(spec.dtype(), {memory_extent(spec)}, device));
  move_bytes(memory.impl().data, device, source, spec);
  return is_dense ? memory : make_view(memory, spec.on(device), 0);
}

uint64_t bits_of(const Tensor& tensor) {
  uint64_t bits = 0;
  std::memcpy(&bits, values_of("trace", copy_to(tensor, cpu())), tensor.spec().bytes());
  return bits;
}

}  // namespace tandem::detail
