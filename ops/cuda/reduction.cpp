#include "tandem/ops/cuda/reduction.h"

#include <bit>

namespace tandem::cuda_backend {
namespace {

constexpr int64_t state_bytes = 16;
constexpr int64_t turns_per_thread = 4;
constexpr int64_t warp = 32;
// With fewer, in all or for each output, a thread takes one element at a time.
constexpr int64_t least_elements_for_lanes = 16384;
constexpr int64_t least_length_for_lanes = 64;
// Each lane of outputs has a state in registers.
constexpr int most_lanes = 8;

// At least 1, and at most `most`.
int64_t power_of_two(int64_t count, int64_t most) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(count, 1, most)));
}

// Whether neighbours in the memory of `x` belong to different outputs.
bool keeps_innermost_axis(const Spec& x, int64_t mask) {
  return reduction_loops(x, mask, false, {x.strides()}).stride(0) == 1;
}

}  // namespace

Reduction::Reduction(const KernelRequest& request, const Rule& rule)
    : Reduction(Gpu::of(request), rule,
                detail::FusedReduction::of({request.op, request.inputs.first(1), request.attrs}),
                request.inputs, request.outputs) {}

Reduction::Reduction(Gpu& gpu, const Rule& rule, const detail::FusedReduction& call,
                     std::span<const Spec> inputs, std::span<const Spec> results)
    : rule_(rule), results_(static_cast<int>(results.size())) {
  const size_t visited = call.operands.size();
  detail::Program program = call.before;
  program.outputs.insert(program.outputs.begin(), call.operands.begin(), call.operands.end());
  program = in_primitives(program);
  sources_ = program.loaded_inputs();
  std::vector<Strides> strides = strides_of_loads(program, inputs);
  strides.insert(strides.end(), call.before.outputs.size(), program.layout.strides());

  const Spec x = call.operand_specs(inputs)[0];
  const Loops kept = reduction_loops(x, rule.mask, false, strides);
  const Loops reduced = reduction_loops(x, rule.mask, true, strides);
  params_.kept = space_of(kept);
  params_.reduced = space_of(reduced);
  for (size_t i = 0; i < strides.size(); ++i) {
    operands_.push_back({strides_of(kept, i), {}});
    std::ranges::copy(strides_of(reduced, i).strides, operands_.back().reduced);
  }

  // Neighbouring lanes, and then neighbouring threads, take the axis that is inner in memory.
  const bool is_across = keeps_innermost_axis(x, rule.mask);
  const Loops& inner = is_across ? kept : reduced;
  const std::vector<LaneAccess> accesses = accesses_of(program, visited, inner);
  const int lanes = x.numel() < least_elements_for_lanes || reduced.count() < least_length_for_lanes
                        ? 1
                        : std::min(lane_count(program, accesses, inner, !is_across), most_lanes);
  lanes_are_outputs_ = is_across && lanes > 1;
  const int64_t length = is_across ? reduced.count() : ceil_div(reduced.count(), lanes);
  first_ = layout_for(kept.count() / (is_across ? lanes : 1), length, !is_across);
  const int64_t useful = length / (4 * turns_per_thread * first_.threads);
  splits_ =
      std::clamp<int64_t>(std::min(int64_t{8} * gpu.processors() / first_.blocks, useful), 1, 1024);
  second_ = layout_for(kept.count(), splits_, true);

  std::vector<Spec> all(results.begin(), results.end());
  all.insert(all.end(), inputs.begin(), inputs.end());
  if (call.after) after_.emplace(*call.after, all, false);
  if (sizeof(params_) + std::span(operands_).size_bytes() +
          (after_ ? after_->params_bytes() : sizeof(Int)) >
      Parameter::capacity)
    fail("fused: a reduction of {} inputs is too large for a GPU", inputs.size());
  function_.emplace(
      gpu, "reduce.cuh",
      fmt::format("FusedReduceParams<{}, {}>", operands_.size(),
                  after_ ? after_->params_type() : "Int"),
      fmt::format("reduce<{}, {}, {}, {}, {}, {}>(p, {}, {});", rule.type, type_name(x.dtype()),
                  rule.reads_first, index_type(x.numel(), all), lanes, lanes_are_outputs_,
                  source_of(program, visited, accesses, lanes), after_ ? after_->code : "0"));
}

Reduction::Layout Reduction::layout_for(int64_t outputs, int64_t length, bool threads_are_inner) {
  const int64_t least_columns = threads_are_inner ? 1 : power_of_two(outputs, warp);
  const int64_t threads = power_of_two(length / turns_per_thread, block_threads / least_columns);
  const int64_t columns = power_of_two(outputs, block_threads / threads);
  return {threads, columns, ceil_div(outputs, columns), threads_are_inner};
}

int64_t Reduction::workspace_bytes() const {
  return has_partials()
             ? round_up(params_.kept.count * splits_ * state_bytes, Accelerator::alignment)
             : 0;
}

// Each program loads a point before it stores that, and no other. But a first element is read by
// many threads.
std::vector<Kernel::Overwrite> Reduction::overwrites() const {
  std::vector<Kernel::Overwrite> pairs;
  const int first_after = results_ + static_cast<int>(operands_.size() - sources_.size());
  const std::vector<int> none;
  const std::vector<int>& read_after = after_ ? after_->sources : none;
  for (const int input : rule_.reads_first ? none : sources_) {
    if (std::ranges::count(read_after, results_ + input) != 0) continue;
    for (int output = results_; output < first_after; ++output) pairs.push_back({output, input});
  }
  for (const int source : read_after) {
    if (source < results_ || std::ranges::count(sources_, source - results_) != 0) continue;
    for (size_t i = 0; after_ && i < after_->output_count; ++i)
      pairs.push_back({first_after + static_cast<int>(i), source - results_});
  }
  return pairs;
}

void Reduction::run(const Buffers& buffers, const std::array<void*, 4>& outputs,
                    const std::array<Int, 4>& words) const {
  const auto launch = [&](const Layout& layout, int64_t splits, int64_t merged) {
    ReduceParams params = params_;
    std::ranges::copy(outputs, params.outputs);
    std::ranges::copy(words, params.words);
    params.threads = layout.threads;
    params.threads_are_inner = layout.threads_are_inner ? 1 : 0;
    params.partials = has_partials() ? buffers.workspace : nullptr;
    params.merged_partials = merged;
    Parameter parameter;
    parameter.append(params);
    void* const* next_output = buffers.outputs + results_;
    for (size_t i = 0; i < operands_.size(); ++i) {
      ReducedOperand operand = operands_[i];
      operand.kept.data = i < sources_.size() ? buffers.inputs[sources_[i]] : *next_output++;
      parameter.append(operand);
    }
    const auto input = [&](int i) -> const void* {
      return i < results_ ? buffers.outputs[i] : buffers.inputs[i - results_];
    };
    after_ ? after_->append_to(parameter, input, next_output) : parameter.append(Int{0});
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor makes it
    function_->launch(parameter.data(), dim3(layout.blocks, splits),
                      layout.threads * layout.columns);
  };
  launch(first_, splits_, 0);
  if (has_partials()) launch(second_, 1, splits_);
}

}  // namespace tandem::cuda_backend
