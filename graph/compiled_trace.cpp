#include "tandem/graph/internal/compiled_trace.h"

#include "tandem/autodiff/internal/recording.h"
#include "tandem/ops/create.h"
#include "tandem/runtime/core_ops.h"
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

CompiledTrace::CompiledTrace(const CallKey& key, FlatFunction function, const TraceOptions& options,
                             const std::shared_ptr<PreludeStore>& store)
    : items_(key.arguments.items),
      argument_types_(key.argument_types),
      settings_(context.settings),
      is_taped_(key.is_taped) {
  for (const Tensor& argument : key.arguments.tensors) {
    specs_.push_back(argument.spec());
    is_tracked_.push_back(is_tracked(argument.impl().id));
  }
  Graph graph;
  Graph backward;
  {
    GraphTracer tracer(graph);
    std::optional<Tape> tape;
    if (is_taped_) tape.emplace();
    Flat placeholders = key.arguments;
    for (size_t i = 0; i < specs_.size(); ++i) {
      graph.arguments.push_back(graph.add_value(specs_[i]));
      placeholders.tensors[i] = tracer.tensor_of(graph.arguments[i]);
      if (tape && is_tracked_[i]) tape->watch(placeholders.tensors[i]);
    }
    const int64_t ops_before = context.counts.ops;
    result_structure_ = function(placeholders);
    traced_ops_ = context.counts.ops - ops_before;
    for (const Tensor& result : result_structure_.tensors)
      graph.results.push_back(tracer.value_of(result));
    result_count_ = graph.results.size();
    if (tape) trace_backward(graph, tracer, *tape, placeholders, backward);
    result_structure_.tensors.clear();
    switches_read_ = std::move(tracer.switches_read);
    switches_written_ = std::move(tracer.switches_written);
    captured_tensors_ = std::move(tracer.captured_tensors);
  }
  forward_ = std::make_unique<Executable>(std::move(graph), options, store);
  if (!backward.results.empty())
    backward_ = std::make_shared<Executable>(std::move(backward), options, store);
}

// Traces the gradient onto the end of `graph`, then cuts it off as a graph of its own.
void CompiledTrace::trace_backward(Graph& graph, GraphTracer& tracer, Tape& tape,
                                   const Flat& placeholders, Graph& backward) {
  const auto forward_nodes = std::ssize(graph.nodes);
  trainable_ = tape.watched_variables();
  std::vector<Source> sources(trainable_.begin(), trainable_.end());
  for (size_t i = 0; i < is_tracked_.size(); ++i) {
    if (is_tracked_[i]) sources.emplace_back(placeholders.tensors[i]);
  }
  std::vector<ValueId> upstream_values;
  TensorList upstreams;
  for (const Tensor& result : result_structure_.tensors) {
    upstream_values.push_back(graph.add_value(result.spec().dense()));
    upstreams.push_back(tracer.tensor_of(upstream_values.back()));
  }
  for (const Tensor& gradient : tape.vjp(result_structure_.tensors, upstreams, sources)) {
    backward.results.push_back(tracer.value_of(gradient));
  }

  backward.values = graph.values;
  backward.constants = graph.constants;
  backward.nodes.assign(graph.nodes.begin() + forward_nodes, graph.nodes.end());
  graph.nodes.resize(forward_nodes);
  std::vector<bool> is_available(graph.values.size());
  for (const auto& constant : backward.constants) is_available[constant.value] = true;
  for (const ValueId upstream : upstream_values) is_available[upstream] = true;
  const auto require = [&](ValueId value) {
    if (is_available[value]) return;
    is_available[value] = true;
    graph.results.push_back(value);
    backward.arguments.push_back(value);
  };
  for (const Node& node : backward.nodes) {
    std::ranges::for_each(node.inputs, require);
    for (const ValueId output : node.outputs) is_available[output] = true;
  }
  std::ranges::for_each(backward.results, require);
  backward.arguments.insert(backward.arguments.end(), upstream_values.begin(),
                            upstream_values.end());
}

bool CompiledTrace::matches(const CallKey& key) const {
  if (key.argument_types != argument_types_ || key.is_taped != is_taped_ ||
      context.settings != settings_ || key.arguments.items != items_)
    return false;
  for (size_t i = 0; i < specs_.size(); ++i) {
    const Tensor& argument = key.arguments.tensors[i];
    if (argument.spec() != specs_[i] ||
        (is_taped_ && is_tracked(argument.impl().id) != is_tracked_[i]))
      return false;
  }
  return still_hold(switches_read_);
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
    if (now != before) {
      return fmt::format("argument {} had strides {} and has {}; pass it through td::contiguous",
                         item.argument, before.strides(), now.strides());
    }
  }
  if (key.argument_types != argument_types_) return "the arguments have other C++ types";
  if (context.settings != settings_) return "the thread count or the kernel library changed";
  if (!still_hold(switches_read_))
    return "a switch changed, such as train or eval, or a Variable's trainable flag";
  return "a tape watches other values";
}

bool CompiledTrace::hides_a_tracked_tensor() const {
  return is_taped_ && std::ranges::any_of(captured_tensors_, is_tracked);
}

PlanStats CompiledTrace::stats() const {
  PlanStats stats = forward_->stats();
  stats.traced_ops = traced_ops_;
  return stats;
}

Flat CompiledTrace::run(const Flat& arguments) const {
  TensorList variables;  // The tape must see these reads; they come before any write.
  if (backward_) variables.assign(trainable_.begin(), trainable_.end());
  Flat results = result_structure_;
  forward_->run(arguments.tensors, results.tensors);
  for (const auto& [flag, value] : switches_written_) flag.set(value);
  if (backward_) record_on_tape(arguments, std::move(variables), results);
  return results;
}

void CompiledTrace::record_on_tape(const Flat& arguments, TensorList variables,
                                   Flat& results) const {
  static constinit const Op op{.name = "a traced function", .reads = reads_nothing};
  PoolVector<TensorRef> inputs(variables.begin(), variables.end());
  for (size_t i = 0; i < is_tracked_.size(); ++i) {
    if (is_tracked_[i]) inputs.emplace_back(arguments.tensors[i]);
  }
  TensorList saved(results.tensors.begin() + static_cast<ptrdiff_t>(result_count_),
                   results.tensors.end());
  results.tensors.resize(result_count_);
  PoolVector<Spec> specs;
  for (Tensor& result : results.tensors) {
    result = stop_gradient(result);  // A result may be an argument, which has its own gradient.
    specs.push_back(result.spec().dense());
  }
  record_custom(
      op, inputs, results.tensors,
      [backward = backward_, saved = std::move(saved),
       specs = std::move(specs)](std::span<const Tensor> upstreams) {
        TensorList operands = saved;
        for (size_t i = 0; i < specs.size(); ++i) {
          operands.push_back(upstreams[i].defined()
                                 ? with_memory_order(upstreams[i], specs[i].memory_order())
                                 : full_like(specs[i], 0));
        }
        if (std::ranges::any_of(
                operands, [](const Tensor& operand) { return is_tracked(operand.impl().id); })) {
          fail(
              "gradient: a traced function that ran under one tape cannot be differentiated twice; "
              "open both tapes before calling it");
        }
        TensorList gradients;
        backward->run(operands, gradients);
        return std::vector<Tensor>(gradients.begin(), gradients.end());
      });
}

}  // namespace tandem::detail
