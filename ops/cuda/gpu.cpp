#include "tandem/ops/cuda/gpu.h"

namespace tandem::cuda_backend {
namespace {

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  return properties;
}

}  // namespace

Gpu::Gpu(int index)
    : index_(index),
      properties_(properties_of(index)),
      stream_(new_stream()),
      blocks_(index, stream_),
      pinned_(stream_),
      constants_(static_cast<uint64_t*>(blocks_.allocate(max_constants * sizeof(uint64_t)))),
      kernels_(index, (10 * properties_.major) + properties_.minor) {}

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

}  // namespace tandem::cuda_backend
