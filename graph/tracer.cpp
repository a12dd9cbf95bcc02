#include "tandem/graph/internal/tracer.h"

#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/eager.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem::detail {
namespace {

bool stands_for_a_value(const Tensor& tensor) { return tensor.impl().storage == Storage::traced; }

// A constant must not change, and borrowed memory may. The copy keeps the strides.
Tensor owned_copy(const Tensor& borrowed) {
  const NoGrad no_grad;
  const Spec memory(borrowed.dtype(), {memory_extent(borrowed.spec())}, borrowed.device());
  return make_view(apply(ops::copy, {make_view(borrowed, memory, 0)}, {0}), borrowed.spec(), 0);
}

bool* find_value(SwitchValues& values, const Switch& flag) {
  const auto found = std::ranges::find(values, flag, &SwitchValues::value_type::first);
  return found == values.end() ? nullptr : &found->second;
}

}  // namespace

Tensor GraphTracer::tensor_of(ValueId value) {
  Tensor tensor = make_placeholder(Storage::traced, graph_->values[value]);
  values_.emplace(tensor.impl().id, value);
  return tensor;
}

ValueId GraphTracer::value_of(const Tensor& tensor) {
  if (const auto known = values_.find(tensor.impl().id); known != values_.end())
    return known->second;
  if (stands_for_a_value(tensor)) {
    fail(
        "trace: {} belongs to a trace that has ended; return it from that function, or assign it "
        "to a Variable",
        tensor.spec());
  }
  note_capture(tensor);
  values_of("trace", tensor);
  if (tensor.numel() != 1) return values_[tensor.impl().id] = add_constant(tensor);
  // Each C++ number is a new tensor, so these are known by their bits.

  const auto [number, is_new] = numbers_.try_emplace({tensor.spec().hash(), bits_of(tensor)});
  if (is_new) number->second = add_constant(tensor);
  return number->second;
}

ValueId GraphTracer::add_constant(const Tensor& tensor) {
  const bool is_borrowed = buffer_of(tensor).storage == Storage::borrowed;
  graph_->constants.push_back(
      {graph_->add_value(tensor.spec()), is_borrowed ? owned_copy(tensor) : tensor});
  return graph_->constants.back().value;
}

void GraphTracer::note_capture(const Tensor& tensor) {
  const uint64_t id = tensor.impl().id;
  if (id < first_id_ || id >= context.next_id) captured_tensors.push_back(id);
}

void GraphTracer::apply(const Op& op, Inputs inputs, const Attrs& attrs,
                        std::span<Tensor> outputs) {
  if (std::ranges::none_of(inputs, [](TensorRef input) { return stands_for_a_value(*input); })) {
    for (const TensorRef input : inputs) note_capture(*input);
    execute(op, inputs, attrs, outputs);
    return;
  }
  ++context.counts.ops;
  Node node{&op, attrs, {}, {}, scope};
  std::vector<Spec> input_specs;
  for (const TensorRef input : inputs) {
    node.inputs.push_back(value_of(*input));
    input_specs.push_back(input->spec());
  }
  if (op.view != nullptr) {
    const View view = op.view(input_specs[0], attrs);
    if (view.spec == input_specs[0] && view.offset == 0) {
      outputs[0] = tensor_of(node.inputs[0]);
      return;
    }
  }
  const std::vector<Spec> specs = output_specs({op, input_specs, attrs});
  require_output_count(op, specs.size(), outputs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    node.outputs.push_back(graph_->add_value(specs[i]));
    outputs[i] = tensor_of(node.outputs.back());
  }
  graph_->nodes.push_back(std::move(node));
}

Tensor GraphTracer::specialize(const Tensor& argument) {
  if (!stands_for_a_value(argument)) return argument;
  const auto position = static_cast<size_t>(
      std::ranges::find(graph_->arguments, value_of(argument)) - graph_->arguments.begin());
  if (position >= arguments.size()) {
    fail(
        "specialize: {} is computed in the trace, so its values are not known; pass it as an "
        "argument of the traced function",
        argument.spec());
  }
  values_of("specialize", arguments[position]);
  return arguments_read.try_emplace(position, owned_copy(arguments[position])).first->second;
}

Graph::Capture& GraphTracer::capture_of(const Variable& variable) {
  const auto [found, is_new] = captures_.try_emplace(variable.id(), graph_->variables.size());
  if (is_new) {
    const ValueId value = graph_->add_value(variable.spec());
    graph_->variables.push_back({variable, value, value});
  }
  return graph_->variables[found->second];
}

Tensor GraphTracer::read(const Variable& variable) { return tensor_of(capture_of(variable).final); }

void GraphTracer::write(const Variable& variable, const Tensor& value) {
  capture_of(variable).final = value_of(value);
}

bool GraphTracer::read(const Switch& flag) {
  if (const bool* written = find_value(switches_written, flag)) return *written;
  if (const bool* known = find_value(switches_read, flag)) return *known;
  return switches_read.emplace_back(flag, flag.peek()).second;
}

void GraphTracer::write(const Switch& flag, bool value) {
  if (bool* written = find_value(switches_written, flag)) {
    *written = value;
  } else {
    switches_written.emplace_back(flag, value);
  }
}

}  // namespace tandem::detail
