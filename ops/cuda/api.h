// Calling the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <utility>

#include "tandem/runtime/internal/format.h"

namespace tandem::cuda_backend {

/// Also clears the runtime's last error, which would be blamed on the host program's next call.
inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("cuda: {} failed: {}", call, cudaGetErrorString(status));
}

/// Makes a GPU this thread's current one, and then puts back the host program's choice.
class CurrentGpu {
 public:
  explicit CurrentGpu(int index) : index_(index) {
    check(cudaGetDevice(&before_), "cudaGetDevice");
    // A new thread reports GPU 0, but has no context for cuBLAS or cuDNN until one is set.
    thread_local bool has_context = false;
    if (before_ != index_ || !has_context) check(cudaSetDevice(index_), "cudaSetDevice");
    has_context = true;
  }
  ~CurrentGpu() {
    if (before_ != index_ && cudaSetDevice(before_) != cudaSuccess) cudaGetLastError();
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;

 private:
  int index_;
  int before_ = 0;
};

/// Owns a handle that `Destroy` ends.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>,
                              std::integral_constant<decltype(Destroy), Destroy>>;

inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return stream;
}

using Event = Owned<cudaEvent_t, cudaEventDestroy>;

inline Event new_event(unsigned flags = cudaEventDefault) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreate");
  return Event(event);
}

}  // namespace tandem::cuda_backend
