#include "tandem/graph/internal/compiled_trace.h"

#include "tandem/autodiff/internal/recording.h"
#include "tandem/runtime/generator.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::detail {
namespace {

std::string item_difference(const Flat::Item& item) {
  switch (item.kind) {
    case Flat::Kind::number:
      return "is a new number; pass a value that changes as a Tensor or a Variable";
    case Flat::Kind::variable: return "is another Variable";
    case Flat::Kind::length: return fmt::format("is a list of {} items, which is new", item.bits);
    default: return "is of another kind";
  }
}

// A later tape does not see a backward graph's ops, which may read any tensor that the call saw.
void forbid_second_derivative(std::span<const uint64_t> seen, TensorSpan upstreams,
                              TensorSpan gradients) {
  static constinit const Op op{.name = "a traced function's gradient", .reads = reads_nothing};
  TensorList inputs;
  TensorList outputs;
  std::ranges::copy_if(upstreams, std::back_inserter(inputs), &Tensor::defined);
  std::ranges::copy_if(gradients, std::back_inserter(outputs), &Tensor::defined);
  for (const uint64_t id : seen)
    inputs.emplace_back(make_placeholder(Storage::shapes_only, Spec(f32, {}))).impl().id = id;
  const auto refuse = [](std::span<const Tensor>, const Flags&) -> TensorList {
    fail(
        "gradient: a traced function that ran under one tape cannot be differentiated twice; open "
        "both tapes before calling it");
  };
  record_custom(op, PoolVector<TensorRef>(inputs.begin(), inputs.end()), outputs,
                make_backward(refuse));
}

}  // namespace

CompiledTrace::CompiledTrace(const CallKey& key, FlatFunction function, const TraceOptions& options,
                             bool keeps_graphs)
    : items_(key.arguments.items),
      argument_types_(key.argument_types),
      is_taped_(key.is_taped),
      call_(function, key.arguments, key.is_taped, key.progress) {
  for (const Tensor& argument : key.arguments.tensors) specs_.push_back(argument.spec());
  for (const Variable& argument : key.arguments.variables)
    borrowed_[argument.id()] = &argument.impl();
  std::vector<Variable>& owned = call_.variables;
  if (const auto own = std::ranges::find_if(owned, is_default_generator); own != owned.end())
    borrowed_[default_generator_ = own->id()] = &own->impl();
  std::erase_if(owned, [&](const Variable& variable) { return borrowed_.contains(variable.id()); });

  const auto take = [&](Graph& graph) { return keeps_graphs ? graph : std::exchange(graph, {}); };
  Graph graph = take(call_.graph);
  try {
    if (!call_.cuts.empty() && call_.op_by_op_reason.empty())
      graph = rest_of(graph, *call_.cuts.back().part, forward_inputs_);
  } catch (const NeedsValues& error) {
    call_.op_by_op_reason = error.what();
    graph = call_.backward = {};
  }
  forward_ = std::make_shared<const Executable>(std::move(graph), options);
  if (!call_.taped_results.empty())
    backward_ = std::make_shared<BackwardGraphs>(take(call_.backward), options);
}

PlanStats CompiledTrace::stats() const {
  PlanStats total = forward_->stats();
  for (const Cut& cut : call_.cuts) {
    const PlanStats own = cut.part->executable->stats();
    total = {total.kernels + own.kernels, std::max(total.arena_bytes, own.arena_bytes),
             std::max(total.arena_bound_bytes, own.arena_bound_bytes)};
  }
  return total;
}

bool CompiledTrace::has_same_switches() const {
  return std::ranges::all_of(call_.switches_read,
                             [](const auto& entry) { return entry.first.peek() == entry.second; });
}

bool CompiledTrace::matches(const CallKey& key) const {
  const auto has_spec = [](const Tensor& argument, const Spec& spec) {
    return is_same_spec(argument.spec(), spec);
  };
  return key.arguments.items == items_ &&
         std::ranges::equal(key.arguments.tensors, specs_, has_spec) &&
         other_difference(key) == nullptr;
}

[[gnu::always_inline]] inline const char* CompiledTrace::other_difference(
    const CallKey& key) const {
  if (key.argument_types != argument_types_) return "the arguments have other C++ types";
  if (context.settings != settings_) return "the thread count or a choice of kernels changed";
  if (float_mode() != float_mode_) return "the floating-point flags changed";
  if (context.autocast != autocast_) return "it is under another Autocast";
  if (context.device != default_device_) return "it is under another DeviceScope";
  if (!has_same_switches())
    return "a switch changed, such as train or eval, or a Variable's trainable flag";
  const auto tracks = [](const Tensor& argument) { return is_tracked(argument.impl().id); };
  if (key.is_taped != is_taped_ ||
      (is_taped_ && !std::ranges::equal(key.arguments.tensors, call_.is_tracked, {}, tracks)))
    return "a tape watches other values";
  if (default_generator_ != 0 && default_generator_ != default_generator().state().id())
    return "it draws from the default generator, and each thread has its own";
  if (!call_.has_same_sharing(key.arguments))
    return "a tape watches an argument, and other arguments are the same tensor";
  if (!call_.arguments_read.empty() && !call_.has_values_read(key.arguments))
    return "an argument that is read on the host, such as a shape, has other values";
  if (!key.progress.cuts.empty() && !key.progress.is_on_path(call_.cuts))
    return "a computed value that is read on the host, such as a count, is new";
  return nullptr;
}

std::string CompiledTrace::difference(const CallKey& key) const {
  size_t tensor = 0;
  for (size_t i = 0; i < std::min(items_.size(), key.arguments.items.size()); ++i) {
    const Flat::Item& item = key.arguments.items[i];
    if (item != items_[i])
      return fmt::format("argument {} {}", item.argument, item_difference(item));
    if (item.kind != Flat::Kind::tensor || item.bits == 0) continue;
    const Spec& before = specs_[tensor];
    const Spec& now = key.arguments.tensors[tensor++].spec();
    if (now.shape() != before.shape() || now.dtype() != before.dtype()) {
      return fmt::format("argument {} was {} and is {}; pad inputs to a few shapes", item.argument,
                         before, now);
    }
    if (now.device() != before.device())
      return fmt::format("argument {} is on another device", item.argument);
    if (now != before) {
      return fmt::format("argument {} had strides {} and has {}; pass it through td::contiguous",
                         item.argument, before.strides(), now.strides());
    }
  }
  const char* reason = other_difference(key);
  return reason != nullptr ? reason : "another thread has changed a switch back";
}

const char* CompiledTrace::op_by_op_reason() const {
  if (!call_.op_by_op_reason.empty()) return call_.op_by_op_reason.c_str();
  if (!is_taped_) return nullptr;
  return std::ranges::any_of(call_.captured_tensors, is_tracked)
             ? "a tape watches a tensor that it captured"
             : nullptr;
}

Flat CompiledTrace::run(const Flat& arguments, const Progress& progress) const {
  TensorList variables;  // The tape must see these reads; they come before any write.
  for (VariableState* state : call_.trainable) {
    const Variable variable(*state);
    record_read(variable, variables.emplace_back(variable));
  }
  Flat results{call_.result_items, {}, {}};
  for (VariableState* variable : call_.result_variables) results.variables.emplace_back(*variable);
  if (call_.cuts.empty()) {
    forward_->run(arguments.tensors, results.tensors);
  } else {
    forward_->run(progress.tensors_of(forward_inputs_), results.tensors);
  }
  for (const auto& [flag, value] : call_.switches_written) flag.set(value);
  if (is_taped_) record_on_tape(arguments, variables, results.tensors);
  for (const auto& [result, of, index, captured] : call_.aliases) {
    using enum TracedCall::Alias::Of;
    results.tensors[result] = of == argument         ? arguments.tensors[index]
                              : of == earlier_result ? results.tensors[index]
                                                     : captured;
  }
  return results;
}

void CompiledTrace::record_on_tape(const Flat& arguments, const TensorList& variables,
                                   TensorList& results) const {
  static constinit const Op op{.name = "a traced function", .reads = reads_nothing};
  TensorList saved(results.begin() + static_cast<ptrdiff_t>(call_.result_count), results.end());
  results.resize(call_.result_count);
  for (const auto& [result, variable] : call_.taped_reads)
    record_read(Variable(*variable), results[result]);
  if (!backward_) return;
  PoolVector<TensorRef> inputs;
  inputs.reserve(variables.size() + call_.taped_arguments.size());
  for (const Tensor& variable : variables) inputs.emplace_back(variable);
  for (const size_t i : call_.taped_arguments) inputs.emplace_back(arguments.tensors[i]);
  TensorList outputs;
  for (const size_t i : call_.taped_results) outputs.push_back(results[i]);
  PoolVector<uint64_t> seen;
  seen.reserve(call_.captured_tensors.size() + arguments.tensors.size() + results.size());
  seen.assign(call_.captured_tensors.begin(), call_.captured_tensors.end());
  for (const Tensor& argument : arguments.tensors) seen.push_back(argument.impl().id);
  for (const Tensor& result : results) seen.push_back(result.impl().id);
  auto run = [backward = backward_, saved = std::move(saved), seen = std::move(seen)](
                 std::span<const Tensor> upstreams, const Flags& wanted) {
    TensorList gradients = backward->run(saved, upstreams, wanted);
    if (is_recording()) forbid_second_derivative(seen, upstreams, gradients);
    return gradients;
  };
  record_custom(op, inputs, outputs, make_backward(std::move(run), true));
}

}  // namespace tandem::detail
