#include "tandem/graph/internal/batching.h"
#include "tandem/graph/internal/control_call.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/internal/batching.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {
namespace {

std::vector<bool> flags_of(std::span<const ValueId> values, const Variation& variation) {
  std::vector<bool> flags;
  for (const ValueId value : values) flags.push_back(variation[value]);
  return flags;
}

// That of one of a control node's bodies. A carry varies if it does after any step.
Variation inner_variation(const Node& node, const Graph& body, const Variation& outer) {
  const ControlInputs counts = ControlInputs::of(*node.op, node.attrs);
  std::vector<bool> arguments = flags_of(std::span(node.inputs).subspan(counts.flags), outer);
  for (;;) {
    const std::vector<bool> before = arguments;
    Variation inner = variation_in(body, arguments);
    for (size_t i = 0; i < counts.carries; ++i) arguments[i] = before[i] || inner[body.results[i]];
    if (arguments == before) return inner;
  }
}

bool any_varies(std::span<const ValueId> values, const Variation& variation) {
  return std::ranges::any_of(values, [&](ValueId value) { return variation[value]; });
}

TensorList dispatched(const Node& node, const TensorList& inputs) {
  TensorList outputs(node.outputs.size());
  dispatch(*node.op, PoolVector<TensorRef>(inputs.begin(), inputs.end()), node.attrs, outputs);
  return outputs;
}

}  // namespace

Variation variation_in(const Graph& body, const std::vector<bool>& arguments) {
  Variation varies(body.values.size());
  for (size_t i = 0; i < arguments.size(); ++i) varies[body.arguments[i]] = arguments[i];
  for (const Node& node : body.nodes) {
    if (!any_varies(node.inputs, varies)) continue;
    if (node.op != &ops::scan) {
      for (const ValueId output : node.outputs) varies[output] = true;
      continue;
    }
    const Graph& step = bodies_of(node.attrs)[0];
    const Variation inner = inner_variation(node, step, varies);
    const size_t carries = ControlInputs::of(*node.op, node.attrs).carries;
    for (size_t i = 0; i < node.outputs.size(); ++i)
      varies[node.outputs[i]] = inner[i < carries ? step.arguments[i] : step.results[i]];
  }
  return varies;
}

bool can_batch(const Graph& body, const Variation& variation) {
  const auto has_room = [&](ValueId value) { return body.values[value].rank() < max_rank; };
  return std::ranges::all_of(body.nodes, [&](const Node& node) {
    if (!any_varies(node.inputs, variation)) return true;
    if (!std::ranges::all_of(node.inputs, has_room) ||
        !std::ranges::all_of(node.outputs, has_room) || node.op == &ops::while_loop ||
        (node.op == &ops::cond && variation[node.inputs[0]] && !always_ends_well(node)))
      return false;
    return std::ranges::all_of(bodies_of(node.attrs), [&](const Graph& inner) {
      return std::ranges::all_of(inner.results,
                                 [&](ValueId y) { return inner.values[y].rank() < max_rank; }) &&
             can_batch(inner, inner_variation(node, inner, variation));
    });
  });
}

BatchedBody::BatchedBody(const Graph& body, const TensorList& arguments, Variation variation,
                         int64_t size)
    : body_(&body), varies_(std::move(variation)), size_(size), values_(body.values.size()) {
  GraphTracer& tracer = GraphTracer::current();
  // As values of the trace, so that no op on them runs now, where the program might not reach it.
  const auto traced = [&](const Tensor& x) { return tracer.tensor_of(tracer.value_of(x)); };
  for (size_t i = 0; i < arguments.size(); ++i) values_[body.arguments[i]] = traced(arguments[i]);
  for (const auto& [value, tensor] : body.constants) values_[value] = traced(tensor);
  for (const Node& node : body.nodes) {
    tracer.scope = node.scope;
    const TensorList outputs = outputs_of(node);
    for (size_t i = 0; i < node.outputs.size(); ++i) values_[node.outputs[i]] = outputs[i];
  }
}

Tensor BatchedBody::stacked(ValueId value) const {
  const Tensor& x = values_[value];
  return varies_[value] ? x : broadcast_to(x, with_batch(size_, x.shape()));
}

Tensor BatchedBody::summed(const Node& node) const {
  const bool may = node.op->traits.sums_batch && any_varies(node.inputs, varies_);
  return may ? by_rule(node, true) : Tensor();
}

TensorList BatchedBody::inputs_of(const Node& node) const {
  TensorList inputs;
  for (const ValueId input : node.inputs) inputs.push_back(values_[input]);
  return inputs;
}

Tensor BatchedBody::by_rule(const Node& node, bool is_summed) const {
  const BatchRule rule = node.op->batch != nullptr ? node.op->batch
                         : node.op->elementwise    ? batch_elementwise
                                                   : nullptr;
  if (rule == nullptr) return {};
  return rule({*node.op, node.attrs, size_, inputs_of(node), flags_of(node.inputs, varies_),
               body_->values[node.outputs[0]], is_summed});
}

TensorList BatchedBody::outputs_of(const Node& node) const {
  if (!any_varies(node.inputs, varies_)) return dispatched(node, inputs_of(node));
  if (node.op == &ops::scan) return scanned(node);
  if (node.op == &ops::cond) return branched(node);
  const Tensor result = by_rule(node, false);
  return result.defined() ? TensorList{result} : one_by_one(node);
}

TensorList BatchedBody::one_by_one(const Node& node) const {
  ControlCall::Form form{.op = &ops::scan, .length = size_};
  for (const ValueId input : node.inputs) {
    if (varies_[input])
      form.operands.push_back({Role::item, values_[input], item_of(values_[input].spec())});
  }
  const auto call = std::make_shared<ControlCall>(std::move(form));
  call->trace([&](const TensorList& items) {
    TensorList inputs = inputs_of(node);
    for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
      if (varies_[node.inputs[i]])
        inputs[i] = with_memory_order(items[next++], body_->values[node.inputs[i]].memory_order());
    }
    return dispatched(node, inputs);
  });
  return call->finish();
}

TensorList BatchedBody::scanned(const Node& node) const {
  const Graph& step = bodies_of(node.attrs)[0];
  const auto attrs = node.attrs.as<ScanAttrs>();
  const Variation inner = inner_variation(node, step, varies_);
  ControlCall::Form form{
      .op = &ops::scan, .length = attrs.length, .is_reversed = attrs.is_reversed != 0};
  for (int64_t i = 0; i < attrs.carries + attrs.sequences; ++i) {
    const bool varies = inner[step.arguments[i]];
    const Spec& own = step.values[step.arguments[i]];
    Tensor x = varies ? stacked(node.inputs[i]) : values_[node.inputs[i]];
    if (i < attrs.carries) {
      form.operands.push_back({Role::carry, x, varies ? stack_of(own, size_) : own});
    } else {
      if (varies) x = swapaxes(x, 0, 1);
      form.operands.push_back({Role::item, x, item_of(x.spec())});
    }
  }
  const auto call = std::make_shared<ControlCall>(std::move(form));
  call->trace([&](const TensorList& operands) {
    TensorList arguments = inputs_of(node);
    std::ranges::copy(operands, arguments.begin());
    const BatchedBody batched(step, arguments, inner, size_);
    TensorList results;
    for (size_t i = 0; const ValueId result : step.results)
      results.push_back(varies_[node.outputs[i++]] ? batched.stacked(result) : batched[result]);
    return results;
  });
  TensorList outputs = call->finish();
  for (size_t i = attrs.carries; i < outputs.size(); ++i) {
    if (varies_[node.outputs[i]]) outputs[i] = swapaxes(outputs[i], 0, 1);
  }
  return outputs;
}

// If the predicate varies, both branches run, and each item takes its own one's results.
TensorList BatchedBody::branched(const Node& node) const {
  TensorList arguments = inputs_of(node);
  const Tensor predicate = arguments[0];
  arguments.erase(arguments.begin());
  const auto results_of = [&](const Graph& branch) {
    const BatchedBody batched(branch, arguments, inner_variation(node, branch, varies_), size_);
    TensorList results;
    for (const ValueId result : branch.results) results.push_back(batched.stacked(result));
    return results;
  };
  const std::span<const Graph> branches = bodies_of(node.attrs);
  if (!varies_[node.inputs[0]]) {
    const auto call =
        std::make_shared<ControlCall>(ControlCall::Form{.op = &ops::cond, .predicate = predicate});
    for (const Graph& branch : branches)
      call->trace([&](const TensorList& /*operands*/) { return results_of(branch); });
    return call->finish();
  }
  TensorList results = results_of(branches[0]);
  for (size_t i = 0; const Tensor& other : results_of(branches[1])) {
    const Shape flags = with_batch(size_, Shape::filled(other.rank() - 1, 1));
    results[i] = where(reshape(predicate, flags), results[i], other);
    ++i;
  }
  return results;
}

}  // namespace tandem::detail
