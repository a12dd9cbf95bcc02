#include "tandem/ops/cuda/gpu.h"

#include "tandem/ops/cuda/compiler.h"

namespace tandem::cuda_backend {
namespace {

// A capture has a stream of its own, so that other threads' work stays out of it.
thread_local cudaStream_t capture_stream = nullptr;

cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return stream;
}

Owned<cudaEvent_t, cudaEventDestroy> new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreate");
  return Owned<cudaEvent_t, cudaEventDestroy>(event);
}

}  // namespace

Gpu::Gpu(int index)
    : index_(index),
      stream_(new_stream()),
      blocks_(index, stream_),
      pinned_(stream_),
      constants_(static_cast<uint64_t*>(blocks_.allocate(max_constants * sizeof(uint64_t)))) {
  check(cudaGetDeviceProperties(&properties_, index), "cudaGetDeviceProperties");
}

cudaStream_t Gpu::stream() const { return capture_stream != nullptr ? capture_stream : stream_; }

cudaKernel_t Gpu::compiled(const std::string& source) {
  const std::scoped_lock lock(kernels_mutex_);
  cudaKernel_t& kernel = kernels_[source];
  if (kernel != nullptr) return kernel;
  const std::string cubin = compile(source, (10 * properties_.major) + properties_.minor);
  const CurrentGpu current(index_);
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "cudaLibraryLoadData");
  check(cudaLibraryGetKernel(&kernel, library, "run"), "cudaLibraryGetKernel");
  return kernel;
}

void Gpu::upload(void* target, const void* host, size_t bytes) {
  const CurrentGpu current(index_);
  pinned_.upload(target, host, bytes);
}

void Gpu::download(void* host, const void* source, size_t bytes) {
  const CurrentGpu current(index_);
  pinned_.download(host, source, bytes);
}

void Gpu::copy(void* target, const void* source, size_t bytes) {
  const CurrentGpu current(index_);
  if (bytes != 0)
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream()), "a copy");
}

void Gpu::fill(void* target, uint8_t byte, size_t bytes) {
  const CurrentGpu current(index_);
  if (bytes != 0) check(cudaMemsetAsync(target, byte, bytes, stream()), "cudaMemsetAsync");
}

const void* Gpu::constant(uint64_t bits) {
  const std::scoped_lock lock(constants_mutex_);
  const auto known = constant_addresses_.find(bits);
  if (known != constant_addresses_.end()) return known->second;
  if (constant_addresses_.size() == max_constants) return nullptr;
  uint64_t* address = constants_ + constant_addresses_.size();
  upload(address, &bits, sizeof(bits));
  return constant_addresses_[bits] = address;
}

void Gpu::synchronize() {
  const CurrentGpu current(index_);
  check(cudaStreamSynchronize(stream_), "the queued work");
}

double Gpu::time(const std::function<void()>& work) {
  const CurrentGpu current(index_);
  const auto start = new_event();
  const auto end = new_event();
  check(cudaEventRecord(start.get(), stream_), "cudaEventRecord");
  work();
  check(cudaEventRecord(end.get(), stream_), "cudaEventRecord");
  check(cudaEventSynchronize(end.get()), "the timed work");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "cudaEventElapsedTime");
  return milliseconds * 1e-3;
}

std::function<void()> Gpu::capture(const std::function<void()>& work) {
  const CurrentGpu current(index_);
  const Owned<cudaStream_t, cudaStreamDestroy> stream(new_stream());
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal),
        "cudaStreamBeginCapture");
  capture_stream = stream.get();
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();  // Even a broken capture must be ended.
  }
  capture_stream = nullptr;
  cudaGraph_t recorded = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(stream.get(), &recorded);
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
  if (error) std::rethrow_exception(error);
  check(ended, "cudaStreamEndCapture");

  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get(), 0), "cudaGraphInstantiate");
  // One that is destroyed while it runs is freed when it ends.
  return [this, owned = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
    const CurrentGpu replaying(index_);
    check(cudaGraphLaunch(owned.get(), stream_), "cudaGraphLaunch");
  };
}

}  // namespace tandem::cuda_backend
