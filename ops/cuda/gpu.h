// One GPU: its stream, memory and compiled kernels.
#pragma once

#include "tandem/ops/cuda/compile/compiled_kernels.h"
#include "tandem/ops/cuda/memory.h"
#include "tandem/runtime/internal/recorded_steps.h"

namespace tandem::cuda_backend {

class Gpu final : public Accelerator {
 public:
  /// It is this thread's current GPU.
  explicit Gpu(int index);

  /// The one that a kernel is being prepared for.
  static Gpu& of(const KernelRequest& request) {
    return static_cast<Gpu&>(accelerator_of(request.outputs[0].device()));
  }

  int index() const { return index_; }
  int processors() const { return properties_.multiProcessorCount; }

  /// Where this thread queues a library's call, a copy or a fill: the GPU's one stream, unless it
  /// is capturing.
  cudaStream_t stream() const;
  cudaStream_t own_stream() const { return stream_; }

  CompiledKernels& kernels() { return kernels_; }

  /// The GPU's one T, such as a library's handle, made on first use.
  template <class T>
  T& shared() {
    static std::array<std::pair<std::once_flag, T*>, 256> by_gpu;
    auto& [once, made] = by_gpu[index_];
    std::call_once(once, [this, &made = made] {
      const CurrentGpu current(index_);
      made = new T;
    });
    return *made;
  }

  std::string name() const override { return properties_.name; }
  void* allocate(size_t bytes) override { return blocks_.allocate(bytes); }
  void deallocate(void* block, size_t bytes) noexcept override { blocks_.deallocate(block, bytes); }
  MemoryStats memory_stats() override { return blocks_.stats(); }
  void reset_peak_memory() override { blocks_.reset_peak(); }
  void trim_memory_cache() override { blocks_.trim(); }
  void upload(void* target, const void* host, size_t bytes) override;
  void download(void* host, const void* source, size_t bytes) override;
  void copy(void* target, const void* source, size_t bytes) override;
  void fill(void* target, uint8_t byte, size_t bytes) override;
  const void* constant(uint64_t bits) override;
  void synchronize() override;
  double time(const std::function<void()>& work) override;
  std::unique_ptr<detail::DeviceGroup> join(int rank, int size,
                                            const HostSum& sum_on_host) override;
  PrepareKernel kernel_for(const Op& op) const override;
  int fusible_operands(const Op& op) const override;
  void compile_together(const std::function<void()>& prepare) override {
    kernels_.build_together(prepare);
  }
  detail::Survey survey(int step, const detail::StepRunner& run) override;
  std::unique_ptr<detail::RecordedSteps> record(int begin, int end,
                                                const detail::StepRunner& run) override;
  std::unique_ptr<detail::Verdict> new_verdict() override;

 private:
  static constexpr size_t max_constants = 16384;

  int index_;
  cudaDeviceProp properties_;
  cudaStream_t stream_;
  BlockCache blocks_;
  PinnedRing pinned_;

  std::mutex constants_mutex_;
  uint64_t* constants_;
  std::unordered_map<uint64_t, const void*> constant_addresses_;

  CompiledKernels kernels_;
};

}  // namespace tandem::cuda_backend
