// The three convolution ops through cuDNN.
#include "tandem/ops/conv.h"

#include "tandem/ops/cuda/contraction.h"
#include "tandem/ops/cuda/conv_plan.h"

namespace tandem::cuda_backend {
namespace {

constexpr int64_t max_workspace_bytes = int64_t{1} << 30;
constexpr int64_t wanted_alignment = 16;

// A handle has one stream at a time, and serves one thread at a time.
struct Cudnn {
  Cudnn() { check(cudnnCreate(&handle), "cudnnCreate"); }

  // Layers of one shape, in any thread and mode, share a plan.
  std::shared_ptr<const ConvPlan> plan_for(const ConvProblem& problem) {
    const Settings& settings = problem.settings;
    std::string key =
        fmt::format("{} {} {} {} {} {} {}", problem.op->name, problem.spec(0), problem.spec(1),
                    problem.order, settings.tf32, settings.deterministic, settings.winograd);
    key.append(reinterpret_cast<const char*>(&problem.attrs), sizeof(problem.attrs));
    const std::scoped_lock lock(mutex);
    std::erase_if(plans, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<const ConvPlan> plan = plans[key].lock();
    if (!plan)
      plans[key] = plan = std::make_shared<const ConvPlan>(problem, PlanTarget{handle},
                                                           wanted_alignment, max_workspace_bytes);
    return plan;
  }

  cudnnHandle_t handle = nullptr;
  std::mutex mutex;
  std::unordered_map<std::string, std::weak_ptr<const ConvPlan>> plans;
};

class Convolution final : public ContractionKernel {
 public:
  explicit Convolution(const KernelRequest& request)
      : ContractionKernel(request), problem_(request) {
    finish_with(detail::StepMatcher(request));
    if (request.inputs[0].numel() == 0 || request.inputs[1].numel() == 0) return;
    for (const int input : {0, 1}) take_as(request, input, problem_.spec(problem_.roles()[input]));
    if (const Spec made = problem_.spec(problem_.roles()[2]); made != request.outputs[0]) {
      reorder_ = conversion(*gpu, made, request.outputs[0]);
      result_offset_ = reserve(made.bytes());
    }
    cudnn_ = &gpu->shared<Cudnn>();
    const CurrentGpu current(gpu->index());
    plan_ = cudnn_->plan_for(problem_);
    library_offset_ = reserve(plan_->workspace_bytes());
  }

  void run(const Buffers& buffers) const override {
    if (plan_) {
      void* result = reorder_ ? buffers.workspace + result_offset_ : buffers.outputs[0];
      convolve({operand(buffers, 0), operand(buffers, 1), result},
               buffers.workspace + library_offset_);
      if (reorder_) convert(*reorder_, result, buffers.outputs[0]);
    } else {
      gpu->fill(buffers.outputs[0], 0, problem_.spec(problem_.roles()[2]).bytes());
    }
    finish(buffers);
  }

 private:
  void convolve(const std::array<const void*, 3>& operands, void* workspace) const {
    std::array<const void*, 3> addresses{};
    for (size_t i = 0; i < operands.size(); ++i) addresses[problem_.roles()[i]] = operands[i];
    const CurrentGpu current(gpu->index());
    const std::scoped_lock lock(cudnn_->mutex);
    // A view may start anywhere. It gets a slower plan, which fits the same workspace.
    const bool is_aligned =
        alignment_of({operands[0], operands[1], operands[2]}, wanted_alignment) == wanted_alignment;
    if (!is_aligned && !unaligned_plan_) {
      unaligned_plan_ = std::make_unique<ConvPlan>(
          problem_, PlanTarget{cudnn_->handle}, size_of(problem_.dtype), plan_->workspace_bytes());
    }
    check(cudnnSetStream(cudnn_->handle, gpu->stream()), "cudnnSetStream");
    // A capture's stream ends with it, so the handle must not keep that one.
    const auto put_back = [&](cudnnHandle_t handle) { cudnnSetStream(handle, gpu->own_stream()); };
    const std::unique_ptr<cudnnContext, decltype(put_back)> lent(cudnn_->handle, put_back);
    (is_aligned ? *plan_ : *unaligned_plan_).run(cudnn_->handle, addresses, workspace);
  }

  ConvProblem problem_;
  Cudnn* cudnn_ = nullptr;
  std::shared_ptr<const ConvPlan> plan_;  // Null if there is nothing to sum.
  mutable std::unique_ptr<ConvPlan> unaligned_plan_;
  SharedKernel reorder_;
  int64_t result_offset_ = 0, library_offset_ = 0;
};

KernelPtr prepare_conv(const KernelRequest& request) {
  return std::make_unique<Convolution>(request);
}

}  // namespace

void add_convolutions(KernelTable& table) {
  add(table, prepare_conv,
      {&ops::conv2d, &ops::conv2d_input_gradient, &ops::conv2d_weight_gradient});
}

}  // namespace tandem::cuda_backend
