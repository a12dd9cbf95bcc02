// Sums across the GPUs of several processes.
#include "tandem/ops/cuda/gpu.h"

#if TANDEM_NCCL
#include <nccl.h>

namespace tandem::cuda_backend {
namespace {

void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess) return;
  fail("cuda: {} failed: {}; give each rank a GPU of its own, and set NCCL_DEBUG=WARN for more",
       call, ncclGetErrorString(status));
}

ncclDataType_t nccl_type(DType dtype) {
  constexpr std::array by_dtype{ncclUint8,   ncclUint8,    ncclInt8,    ncclInt32,  ncclInt64,
                                ncclFloat16, ncclBfloat16, ncclFloat32, ncclFloat64};
  return by_dtype[static_cast<size_t>(dtype)];
}

// The ranks meet on the host before each sum, so no stream waits for one that has ended.
class Group final : public detail::DeviceGroup {
 public:
  Group(const Gpu& gpu, int rank, int size, const ncclUniqueId& id) : gpu_(&gpu) {
    const CurrentGpu current(gpu.index());
    check(ncclCommInitRank(&ranks_, size, id, rank), "ncclCommInitRank");
  }
  ~Group() override { ncclCommAbort(ranks_); }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  void sum(const void* input, void* output, const Spec& spec) override {
    if (spec.device().index != gpu_->index())
      fail("all_reduce: this rank has used cuda:{}; keep each to one GPU", gpu_->index());
    const CurrentGpu current(gpu_->index());
    check(ncclAllReduce(input, output, spec.numel(), nccl_type(spec.dtype()), ncclSum, ranks_,
                        gpu_->stream()),
          "ncclAllReduce");
  }

 private:
  const Gpu* gpu_;
  ncclComm_t ranks_ = nullptr;
};

}  // namespace

std::unique_ptr<detail::DeviceGroup> Gpu::join(int rank, int size, const HostSum& sum_on_host) {
  ncclUniqueId id{};
  if (rank == 0) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  sum_on_host(std::as_writable_bytes(std::span(id.internal)));
  return std::make_unique<Group>(*this, rank, size, id);
}

}  // namespace tandem::cuda_backend

#else

std::unique_ptr<tandem::detail::DeviceGroup> tandem::cuda_backend::Gpu::join(int, int,
                                                                             const HostSum&) {
  fail("all_reduce: tandem::cuda was built without NCCL; install that, and build again");
}

#endif
