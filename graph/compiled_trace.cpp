#include "tandem/graph/internal/compiled_trace.h"

#include "tandem/autodiff/internal/recording.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/generator.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

bool still_hold(const SwitchValues& switches) {
  return std::ranges::all_of(switches,
                             [](const auto& entry) { return entry.first.peek() == entry.second; });
}

std::string item_difference(const Flat::Item& item) {
  switch (item.kind) {
    case Flat::Kind::number:
      return "is a new number; pass a value that changes as a Tensor or a Variable";
    case Flat::Kind::variable: return "is another Variable";
    case Flat::Kind::length: return fmt::format("is a list of {} items, which is new", item.bits);
    default: return "is of another kind";
  }
}

}  // namespace

CompiledTrace::CompiledTrace(const CallKey& key, TracedCall call, const TraceOptions& options,
                             const std::shared_ptr<PreludeStore>& store, bool keeps_graphs)
    : items_(key.arguments.items),
      argument_types_(key.argument_types),
      settings_(context.settings),
      autocast_(context.autocast),
      default_device_(context.device),
      is_taped_(key.is_taped),
      call_(std::move(call)) {
  for (const Tensor& argument : key.arguments.tensors) specs_.push_back(argument.spec());
  const auto take = [&](Graph& graph) { return keeps_graphs ? graph : std::exchange(graph, {}); };
  const uint64_t generator = default_generator().state().id();
  for (const Graph::Capture& capture : call_.graph.variables) {
    if (capture.variable.id() == generator) default_generator_ = generator;
  }
  forward_ = std::make_shared<const Executable>(take(call_.graph), options, store);
  if (!call_.backward.results.empty())
    backward_ = std::make_shared<BackwardGraphs>(take(call_.backward), options, store);
}

bool CompiledTrace::has_own_generator() const {
  return default_generator_ == 0 || default_generator_ == default_generator().state().id();
}

bool CompiledTrace::matches(const CallKey& key) const {
  if (key.argument_types != argument_types_ || key.is_taped != is_taped_ ||
      context.settings != settings_ || context.autocast != autocast_ ||
      context.device != default_device_ || key.arguments.items != items_)
    return false;
  for (size_t i = 0; i < specs_.size(); ++i) {
    const Tensor& argument = key.arguments.tensors[i];
    if (argument.spec().hash() != specs_[i].hash() ||
        (is_taped_ && is_tracked(argument.impl().id) != call_.is_tracked[i]))
      return false;
  }
  return still_hold(call_.switches_read) && has_own_generator() &&
         (call_.arguments_read.empty() || call_.has_values_read(key.arguments));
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
  if (key.argument_types != argument_types_) return "the arguments have other C++ types";
  if (context.settings != settings_) return "the thread count or a choice of kernels changed";
  if (context.autocast != autocast_) return "it is under another Autocast";
  if (context.device != default_device_) return "it is under another DeviceScope";
  if (!still_hold(call_.switches_read))
    return "a switch changed, such as train or eval, or a Variable's trainable flag";
  if (!call_.has_values_read(key.arguments))
    return "an argument that is read on the host, such as a shape, has other values";
  if (!has_own_generator())
    return "it draws from the default generator, and each thread has its own";
  return "a tape watches other values";
}

bool CompiledTrace::must_run_op_by_op() const {
  return is_taped_ &&
         (!call_.has_backward || std::ranges::any_of(call_.captured_tensors, is_tracked));
}

Flat CompiledTrace::run(const Flat& arguments) const {
  TensorList variables;  // The tape must see these reads; they come before any write.
  if (backward_) variables.assign(call_.trainable.begin(), call_.trainable.end());
  Flat results = call_.result_structure;
  forward_->run(arguments.tensors, results.tensors);
  for (const auto& [flag, value] : call_.switches_written) flag.set(value);
  if (backward_) record_on_tape(arguments, std::move(variables), results);
  return results;
}

void CompiledTrace::record_on_tape(const Flat& arguments, TensorList variables,
                                   Flat& results) const {
  static constinit const Op op{.name = "a traced function", .reads = reads_nothing};
  PoolVector<TensorRef> inputs(variables.begin(), variables.end());
  for (size_t i = 0; i < call_.is_tracked.size(); ++i) {
    if (call_.is_tracked[i]) inputs.emplace_back(arguments.tensors[i]);
  }
  TensorList saved(results.tensors.begin() + static_cast<ptrdiff_t>(call_.result_count),
                   results.tensors.end());
  results.tensors.resize(call_.result_count);
  // A result may be an argument, which has a gradient of its own.
  for (Tensor& result : results.tensors) result = stop_gradient(result);
  record_custom(op, inputs, results.tensors,
                [backward = backward_, saved = std::move(saved)](
                    std::span<const Tensor> upstreams) { return backward->run(saved, upstreams); });
}

}  // namespace tandem::detail
