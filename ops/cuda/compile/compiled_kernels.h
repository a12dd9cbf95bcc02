// One GPU's kernels. Each comes from a program that is loaded, from the cache on disk, or from
// NVRTC, in that order.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "tandem/ops/cuda/api.h"
#include "tandem/ops/cuda/compile/compiler.h"

namespace tandem::cuda_backend {

class CompiledKernels {
 public:
  /// Its address lasts. The kernel is null until it has been built.
  using Entry = std::pair<const KernelSource, std::atomic<cudaKernel_t>>;

  CompiledKernels(int gpu, int architecture) : gpu_(gpu), architecture_(architecture) {}

  /// Builds it now, unless this thread is within `build_together`.
  Entry& request(KernelSource source);
  void build_together(const std::function<void()>& make_requests);

  cudaKernel_t kernel_of(Entry& entry) {
    if (entry.second == nullptr) build({&entry});
    return entry.second;
  }

 private:
  void build(std::vector<Entry*> wanted);
  void load(const std::vector<KernelSource>& sources, const std::string& code);
  void load_cached(const std::vector<std::string>& fields, const std::string& setup);

  int gpu_, architecture_;
  std::mutex mutex_;
  std::map<KernelSource, std::atomic<cudaKernel_t>> kernels_;
};

}  // namespace tandem::cuda_backend
