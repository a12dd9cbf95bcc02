// The three convolution ops through cuDNN.
#include "tandem/ops/conv.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/cuda/contraction.h"
#include "tandem/ops/cuda/conv_plan.h"
#include "tandem/ops/internal/primitives.h"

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
    if (const std::optional<ConvEpilogue>& epilogue = problem.epilogue)
      key += fmt::format(" {} {}", epilogue->has_residual, static_cast<int>(epilogue->relu));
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

// Whether it is `0 < x ? x : 0`, as the pass relax_convolutions writes a ReLU.
bool is_relu_that_drops_nan(const detail::Program& program) {
  const detail::Program::Step& last = program.steps[program.outputs[0]];
  if (program.op_count() != 1 || last.op != &ops::at_least) return false;
  const detail::Program::Step& bound = program.steps[last.operands[0]];
  return bound.kind == detail::Program::Kind::number && bound.number == 0 &&
         last.operands[1] == program.value_of(0);
}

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
    if (!reorder_) plan_epilogue(request);
    library_offset_ = reserve(
        std::max(plan_->workspace_bytes(), whole_plan_ ? whole_plan_->workspace_bytes() : 0));
  }

  void run(const Buffers& buffers) const override {
    if (plan_) {
      void* result = reorder_ ? buffers.workspace + result_offset_ : buffers.outputs[0];
      const std::array<const void*, 3> operands{operand(buffers, 0), operand(buffers, 1), result};
      if (whole_plan_ && run_whole(operands, buffers)) return;
      convolve(operands, buffers.workspace + library_offset_);
      if (reorder_) convert(*reorder_, result, buffers.outputs[0]);
    } else {
      gpu->fill(buffers.outputs[0], 0, problem_.spec(problem_.roles()[2]).bytes());
    }
    finish(buffers);
  }

 private:
  // Only if cuDNN can run all of it, as any step that is left takes a launch. Grouped convolutions
  // have engines of their own, which take none.
  void plan_epilogue(const KernelRequest& request) {
    using enum detail::StepMatcher::Operand;
    using Relu = ConvEpilogue::Relu;
    detail::StepMatcher next(request);
    if (&request.op != &ops::conv2d || problem_.attrs.groups != 1 || problem_.dtype == f64 ||
        !next.take(ops::add, per_channel, {&bias_}))
      return;
    ConvEpilogue epilogue{next.take(ops::add, like_output, {&residual_})};
    if (next.take(ops::relu)) epilogue.relu = Relu::keeps_nan;
    if (const std::optional<detail::Program> rest = next.rest()) {
      if (epilogue.relu != Relu::none || !is_relu_that_drops_nan(*rest)) return;
      epilogue.relu = Relu::may_drop_nan;
    }
    ConvProblem whole = problem_;
    whole.epilogue = epilogue;
    try {
      whole_plan_ = cudnn_->plan_for(whole);
    } catch (const Error&) {
      return;  // It has no engine that will do.
    }
  }

  // False if some operand is not aligned for that plan.
  bool run_whole(const std::array<const void*, 3>& operands, const Buffers& buffers) const {
    const void* bias = buffers.inputs[bias_];
    const void* residual = residual_ != 0 ? buffers.inputs[residual_] : nullptr;
    const auto [x, w, y] = operands;
    if (alignment_of({x, w, y, bias, residual}, wanted_alignment) != wanted_alignment) return false;
    const std::array addresses{x, w, y, bias, residual};
    const CurrentGpu current(gpu->index());
    const std::scoped_lock lock(cudnn_->mutex);
    execute(*whole_plan_, std::span(addresses).first(residual_ != 0 ? 5 : 4),
            buffers.workspace + library_offset_);
    return true;
  }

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
    execute(is_aligned ? *plan_ : *unaligned_plan_, addresses, workspace);
  }

  void execute(const ConvPlan& plan, std::span<const void* const> addresses,
               void* workspace) const {
    check(cudnnSetStream(cudnn_->handle, gpu->stream()), "cudnnSetStream");
    // A capture's stream ends with it, so the handle must not keep that one.
    const auto put_back = [&](cudnnHandle_t handle) { cudnnSetStream(handle, gpu->own_stream()); };
    const std::unique_ptr<cudnnContext, decltype(put_back)> lent(cudnn_->handle, put_back);
    plan.run(cudnn_->handle, addresses, workspace);
  }

  ConvProblem problem_;
  Cudnn* cudnn_ = nullptr;
  std::shared_ptr<const ConvPlan> plan_;  // Null if there is nothing to sum.
  mutable std::unique_ptr<ConvPlan> unaligned_plan_;
  std::shared_ptr<const ConvPlan> whole_plan_;  // With the epilogue, if there is such a plan.
  int bias_ = 0, residual_ = 0;                 // The inputs that it adds, or 0.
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
