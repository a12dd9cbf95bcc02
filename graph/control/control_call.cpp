#include "tandem/graph/internal/control_call.h"

#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/transfer.h"
#include "tandem/runtime/scalar.h"

namespace tandem::detail {

Tensor broadcast_zeros(const Spec& like) {
  const Tensor zero = copy_to(Scalar(false).to_tensor(like.dtype(), "zeros"), like.device());
  return make_view(
      zero, Spec(like.dtype(), like.shape(), Strides::filled(like.rank(), 0), like.device()), 0);
}

size_t ControlCall::count(Role role) const {
  return std::ranges::count(form_.operands, role, &Operand::role);
}

TensorList ControlCall::trace(const Body& body) {
  BodyTracer* forward = form_.forward ? &form_.forward->bodies_[bodies_.size()] : nullptr;
  BodyTracer& tracer =
      bodies_.emplace_back(graphs_.emplace_back(), *this, forward, listening_tapes());
  const auto end = [&] {
    tracer.end();
    for (ControlCall* call = form_.forward.get(); call != nullptr; call = call->form_.forward.get())
      call->update_node();
  };
  TensorList results;
  try {
    TensorList arguments;
    for (const auto& [role, tensor, spec] : form_.operands)
      arguments.push_back(tracer.add_operand(role, tensor, spec));
    results = body(arguments);
    for (const Tensor& result : results) {
      tracer.graph().results.push_back(tracer.value_of(result));
      tracer.result_slots.push_back(tracer.tape ? tracer.tape->slot_of(result.impl().id)
                                                : untracked);
    }
  } catch (...) {
    end();
    throw;
  }
  end();
  return results;
}

bool ControlCall::writes_variables() const {
  return std::ranges::any_of(graphs_, [](const Graph& graph) {
    return std::ranges::any_of(graph.variables, &Graph::Capture::is_written);
  });
}

// A body was traced for the Switches that it began with, and only a scan's is sure to run.
void ControlCall::settle_switches() {
  for (const BodyTracer& body : bodies_) {
    for (const auto& [flag, value] : body.switches_written) {
      if (is_scan() && !body.switches_read.contains(flag)) {
        outer_->write(flag, value);
      } else if (outer_->read(flag) != value) {
        fail<NeedsEager>(
            "{}: its function leaves a Switch changed, such as train or eval, but a trace runs it "
            "only once; set the Switch outside, or set it back",
            form_.op->name);
      }
    }
  }
}

// A Variable that is written becomes a carry, or a result of both branches. Gives those.
std::vector<Variable> ControlCall::settle_variables() {
  std::vector<Variable> used;
  std::map<uint64_t, bool> is_written;
  for (const Graph& graph : graphs_) {
    for (const Graph::Capture& capture : graph.variables) {
      if (!is_written.contains(capture.variable.id())) used.push_back(capture.variable);
      is_written[capture.variable.id()] |= capture.is_written();
    }
  }
  std::vector<Variable> written;
  for (const Variable& variable : used) {
    const bool writes = is_written[variable.id()];
    const Role role = writes && !is_cond() ? Role::carry : Role::capture;
    const ValueId outer = outer_->value_of(outer_->read(variable));
    for (BodyTracer& body : bodies_) {
      const ValueId final = body.take_variable(variable, role, outer);
      if (writes && (is_cond() || &body == &bodies_.back())) {
        std::vector<ValueId>& results = body.graph().results;
        results.insert(results.begin() + static_cast<ptrdiff_t>(carries_), final);
      }
    }
    if (!writes) continue;
    written.push_back(variable);
    ++carries_;
  }
  for (BodyTracer& body : bodies_) body.take_variables();
  return written;
}

// A kernel runs only if it has an element to give, and the bodies' checks must run anyway.
void ControlCall::require_an_output() {
  const Graph& last = graphs_.back();
  if (std::ranges::any_of(last.results,
                          [&](ValueId value) { return last.values[value].numel() != 0; }))
    return;
  const Tensor filler = broadcast_zeros(Spec(boolean, {}));
  for (BodyTracer& body : bodies_) {
    const ValueId value = is_cond() ? body.value_of(filler)
                                    : body.inputs
                                          .emplace_back(Role::carry, outer_->value_of(filler),
                                                        body.graph().add_value(filler.spec()))
                                          .own;
    if (!is_cond() && &body != &bodies_.back()) continue;
    std::vector<ValueId>& results = body.graph().results;
    results.insert(results.begin() + static_cast<ptrdiff_t>(carries_), value);
  }
  ++carries_;
}

// Gives both bodies the same arguments, and returns the node's inputs.
std::vector<ValueId> ControlCall::settle_arguments() {
  constexpr ValueId absent = -1;
  struct Input {
    Role role;
    ValueId outer;
    std::array<ValueId, 2> own{absent, absent};
  };
  std::vector<Input> all;
  for (size_t i = 0; i < bodies_.size(); ++i) {
    for (const BodyTracer::Argument& argument : bodies_[i].inputs) {
      const auto is_match = [&](const Input& input) {
        return input.role == argument.role && input.outer == argument.outer &&
               input.own[i] == absent;
      };
      const auto match = i == 0 ? all.end() : std::ranges::find_if(all, is_match);
      (match != all.end() ? *match : all.emplace_back(argument.role, argument.outer)).own[i] =
          argument.own;
    }
  }
  std::ranges::stable_sort(all, {}, &Input::role);
  std::vector<ValueId> inputs;
  if (is_cond()) inputs.push_back(outer_->value_of(form_.predicate));
  for (const auto& [role, outer, own] : all) {
    inputs.push_back(outer);
    for (size_t i = 0; i < graphs_.size(); ++i) {
      graphs_[i].arguments.push_back(
          own[i] != absent ? own[i] : graphs_[i].add_value(outer_->graph().values[outer]));
    }
  }
  return inputs;
}

TensorList ControlCall::finish() {
  settle_switches();
  const size_t own_carries = carries_ = count(Role::carry);
  const std::vector<Variable> written = settle_variables();
  require_an_output();
  Node node{form_.op, no_attrs, settle_arguments(), {}, outer_->scope};
  if (is_scan()) {
    const auto sequences =
        std::ranges::count(bodies_[0].inputs, Role::item, &BodyTracer::Argument::role);
    node.attrs = Attrs::of(ScanAttrs{form_.length, static_cast<int64_t>(carries_), sequences,
                                     form_.is_reversed ? 1 : 0, form_.is_map ? 1 : 0});
  }
  node.attrs = node.attrs.with(Bodies{{graphs_.begin(), graphs_.end()}});
  Graph& graph = outer_->graph();
  const std::vector<Spec> inputs = graph.specs_of(node.inputs);
  for (const Spec& spec : form_.op->shape({*form_.op, inputs, node.attrs}))
    outputs_.push_back(graph.add_value(spec));
  node.outputs = outputs_;
  node_ = graph.nodes.size();
  graph.nodes.push_back(std::move(node));
  ++context.counts.ops;

  for (size_t i = 0; i < written.size(); ++i)
    written[i].assign(outer_->tensor_of(outputs_[own_carries + i]));
  TensorList outputs;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (i < own_carries || i >= carries_) outputs.push_back(outer_->tensor_of(outputs_[i]));
  }
  if (bodies_.back().tape) record(outputs);
  return outputs;
}

ValueId ControlCall::keep(const BodyTracer& body, ValueId value) {
  const Spec spec = body.graph().values[value];
  const Spec kept = is_scan() ? stack_of(spec, form_.length) : spec;
  const std::vector<ValueId>& results = body.graph().results;
  for (size_t i = is_scan() ? carries_ : 0; i < results.size(); ++i) {
    if (results[i] == value && outer_->graph().values[outputs_[i]] == kept) return outputs_[i];
  }
  for (BodyTracer& each : bodies_) {
    const ValueId result = &each == &body ? value : each.value_of(broadcast_zeros(spec));
    each.graph().results.push_back(result);
  }
  return outputs_.emplace_back(outer_->graph().add_value(kept));
}

void ControlCall::update_node() {
  Node& node = outer_->graph().nodes[node_];
  if (node.outputs.size() == outputs_.size()) return;
  node.attrs = node.attrs.with(Bodies{{graphs_.begin(), graphs_.end()}});
  node.outputs = outputs_;
}

}  // namespace tandem::detail
