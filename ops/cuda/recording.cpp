#include "tandem/ops/cuda/recording.h"

#include "tandem/runtime/scoped.h"

namespace tandem::cuda_backend {
namespace {

using detail::Override;
using detail::StepRunner;

class GpuVerdict;

using Nodes = std::vector<cudaGraphNode_t>;

struct Capture {
  cudaStream_t stream;  // Its own, so that other threads' work stays out of it.
  Nodes* nodes;         // Of the present step's launches.
};

struct Update {
  cudaGraphExec_t executable;
  std::span<const cudaGraphNode_t> nodes;  // That are still to come.
};

// The step does not do what was recorded, or the driver will not change it.
struct CannotUpdate : std::exception {};

thread_local detail::Survey* surveying = nullptr;
thread_local Capture* capturing = nullptr;
thread_local Update* updating = nullptr;
thread_local GpuVerdict* guarding = nullptr;

// Of the launch that was captured last, or null.
cudaGraphNode_t newest_node(cudaStream_t stream) {
#if CUDART_VERSION >= 13000
  constexpr auto ask = cudaStreamGetCaptureInfo;
#else
  constexpr auto ask = cudaStreamGetCaptureInfo_v3;
#endif
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  check(ask(stream, &status, nullptr, nullptr, &nodes, &edges, &count), "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusActive && count == 1 ? nodes[0] : nullptr;
}

class GpuRecording final : public detail::RecordedSteps {
 public:
  GpuRecording(const Gpu& gpu, int begin, int end, const StepRunner& run)
      : gpu_(&gpu), begin_(begin), nodes_(end - begin) {
    const CurrentGpu current(gpu.index());
    const Owned<cudaStream_t, cudaStreamDestroy> stream(new_stream());
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal),
          "cudaStreamBeginCapture");
    std::exception_ptr error;
    try {
      for (int step = begin; step < end; ++step) {
        Capture capture{stream.get(), &nodes_[step - begin]};
        const Override captures(capturing, &capture);
        run(step);
      }
    } catch (...) {
      error = std::current_exception();  // Even a broken capture must be ended.
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(stream.get(), &graph);
    graph_.reset(graph);
    if (error) std::rethrow_exception(error);
    check(ended, "cudaStreamEndCapture");
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0), "cudaGraphInstantiate");
    executable_.reset(executable);
  }

  void replay() override {
    const CurrentGpu current(gpu_->index());
    check(cudaGraphLaunch(executable_.get(), gpu_->own_stream()), "cudaGraphLaunch");
  }

  bool update(int step, const StepRunner& run) override {
    Update update{executable_.get(), nodes_[step - begin_]};
    const Override updates(updating, &update);
    try {
      run(step);
    } catch (const CannotUpdate&) {
      return false;
    }
    return update.nodes.empty();
  }

 private:
  const Gpu* gpu_;
  int begin_;
  std::vector<Nodes> nodes_;                    // By step.
  Owned<cudaGraph_t, cudaGraphDestroy> graph_;  // An update names one of its nodes.
  // One that is destroyed while it runs is freed when it ends.
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

// Pinned memory, which a kernel can write. Freeing it would wait for the GPU, so it is reused.
class Reports {
 public:
  CheckReport* take() {
    const std::scoped_lock lock(mutex_);
    if (free_.empty()) {
      constexpr size_t count = 128;
      void* memory = nullptr;
      check(cudaMallocHost(&memory, count * sizeof(CheckReport)), "cudaMallocHost");
      for (size_t i = 0; i < count; ++i) free_.push_back(static_cast<CheckReport*>(memory) + i);
    }
    CheckReport* report = free_.back();
    free_.pop_back();
    return report;
  }

  void give_back(CheckReport* report) {
    const std::scoped_lock lock(mutex_);
    free_.push_back(report);
  }

 private:
  std::mutex mutex_;
  std::vector<CheckReport*> free_;
};

// A check that passes writes nothing, so only a failure leaves anything to reset.
class GpuVerdict final : public detail::Verdict {
 public:
  explicit GpuVerdict(Gpu& gpu)
      : gpu_(&gpu),
        passed_(new_event(cudaEventDisableTiming)),
        halted_(static_cast<Int*>(gpu.allocate(sizeof(Int))),
                [&gpu](Int* word) { gpu.deallocate(word, sizeof(Int)); }),
        report_(gpu.shared<Reports>().take(),
                [&gpu](CheckReport* report) { gpu.shared<Reports>().give_back(report); }) {
    reset();
  }

  void guard(int step, const StepRunner& run) override {
    const Override guards(guarding, this);
    run(step);
  }

  void mark() override {
    const CurrentGpu current(gpu_->index());
    check(cudaEventRecord(passed_.get(), gpu_->own_stream()), "cudaEventRecord");
  }

  void await() override {
    const CurrentGpu current(gpu_->index());
    check(cudaEventSynchronize(passed_.get()), "the work before a check");
    const CheckReport report = *report_;
    if (report.position < 0) return;
    reset();
    (*refusals_[report.check])(report);
  }

  const Int* halted() const { return halted_.get(); }

  Deferral defer(const Refusal& refusal) {
    const Int check = std::ranges::find(refusals_, &refusal) - refusals_.begin();
    if (check == std::ssize(refusals_)) refusals_.push_back(&refusal);
    return {report_.get(), halted_.get(), check};
  }

 private:
  // The fill is queued behind all that is halted.
  void reset() {
    *report_ = {-1, 0, 0};
    gpu_->fill(halted_.get(), 0, sizeof(Int));
  }

  Gpu* gpu_;
  Event passed_;
  std::shared_ptr<Int> halted_;
  std::shared_ptr<CheckReport> report_;
  std::vector<const Refusal*> refusals_;
};

}  // namespace

void queue(const Gpu& gpu, const Launch& launch) {
  const CurrentGpu current(gpu.index());
  const Int* halted = guarding != nullptr ? guarding->halted() : nullptr;
  std::array<void*, 2> arguments{const_cast<void*>(launch.params), static_cast<void*>(&halted)};
  if (updating != nullptr) {
    if (updating->nodes.empty() || updating->nodes[0] == nullptr) throw CannotUpdate();
    const cudaKernelNodeParams params{launch.kernel,    launch.blocks, dim3(launch.threads), 0,
                                      arguments.data(), nullptr};
    if (cudaGraphExecKernelNodeSetParams(updating->executable, updating->nodes[0], &params) !=
        cudaSuccess) {
      cudaGetLastError();
      throw CannotUpdate();
    }
    updating->nodes = updating->nodes.subspan(1);
    return;
  }
  if (surveying != nullptr) ++surveying->launches;
  check(cudaLaunchKernel(launch.kernel, launch.blocks, dim3(launch.threads), arguments.data(), 0,
                         capturing != nullptr ? capturing->stream : gpu.own_stream()),
        "a kernel's launch");
  if (capturing != nullptr) capturing->nodes->push_back(newest_node(capturing->stream));
}

std::optional<Deferral> defer_check(const Refusal& refusal) {
  if (surveying != nullptr) surveying->can_defer = true;
  if (guarding == nullptr) return std::nullopt;
  return guarding->defer(refusal);
}

cudaStream_t Gpu::stream() const {
  if (updating != nullptr) throw CannotUpdate();
  if (surveying != nullptr) surveying->has_other_work = true;
  return capturing != nullptr ? capturing->stream : stream_;
}

detail::Survey Gpu::survey(int step, const StepRunner& run) {
  detail::Survey found;
  const Override surveys(surveying, &found);
  run(step);
  return found;
}

std::unique_ptr<detail::RecordedSteps> Gpu::record(int begin, int end, const StepRunner& run) {
  return std::make_unique<GpuRecording>(*this, begin, end, run);
}

std::unique_ptr<detail::Verdict> Gpu::new_verdict() {
  const CurrentGpu current(index_);
  return std::make_unique<GpuVerdict>(*this);
}

}  // namespace tandem::cuda_backend
