#include "tandem/graph/internal/tracer.h"

#include "tandem/graph/internal/cuts.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/eager.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/runtime/internal/transfer.h"

namespace tandem::detail {
namespace {

// Which value it stands for is apart from its id, which says what it is to a tape.
struct TracedImpl : TensorImpl {
  uint64_t tracer;
  ValueId value;
};
static_assert(sizeof(TracedImpl) <= header_bytes && std::is_trivially_destructible_v<TracedImpl>);

bool stands_for_a_value(const Tensor& tensor) { return tensor.impl().storage == Storage::traced; }

// To a tape, `values` is then still `traced`, as it is in eager mode.
Tensor in_place_of(const Tensor& traced, const Tensor& values) {
  Tensor same = make_view(values, values.spec(), 0);
  same.impl().id = traced.impl().id;
  return same;
}

}  // namespace

Tensor owned_copy(const Tensor& borrowed) {
  const NoGrad no_grad;
  const Spec memory(borrowed.dtype(), {memory_extent(borrowed.spec())}, borrowed.device());
  return make_view(apply(ops::copy, {make_view(borrowed, memory, 0)}, {0}), borrowed.spec(), 0);
}

Tensor GraphTracer::tensor_of(ValueId value) {
  Tensor handle(new (pool_allocate(header_bytes)) TracedImpl{
      {Storage::traced, fresh_id(), nullptr, graph_->values[value]}, id_, value});
  if (cutter != nullptr) cutter->add_handle(handle, value);
  return handle;
}

ValueId GraphTracer::value_from(uint64_t tracer, ValueId value, const Spec& spec) {
  if (tracer == id_) return value;
  fail(
      "trace: {} belongs to a trace that has ended; return it from that function, loop or branch, "
      "or assign it to a Variable",
      spec);
}

ValueId GraphTracer::value_of(const Tensor& tensor) {
  note_use(tensor);
  if (stands_for_a_value(tensor)) {
    const auto& traced = static_cast<const TracedImpl&>(tensor.impl());
    return value_from(traced.tracer, traced.value, tensor.spec());
  }
  if (const auto known = constants_.find(tensor.impl().id); known != constants_.end())
    return known->second;
  values_of("trace", tensor);
  if (tensor.numel() != 1) return constants_[tensor.impl().id] = add_constant(tensor);
  // Each C++ number is a new tensor, so these are known by their bits.
  const auto [number, is_new] = numbers_.try_emplace(Key(tensor.spec(), bits_of(tensor)));
  if (is_new) number->second = add_constant(tensor);
  return number->second;
}

ValueId GraphTracer::add_constant(const Tensor& tensor) {
  const bool is_borrowed = buffer_of(tensor).storage == Storage::borrowed;
  graph_->constants.push_back(
      {graph_->add_value(tensor.spec()), is_borrowed ? owned_copy(tensor) : tensor});
  return graph_->constants.back().value;
}

bool GraphTracer::owns(const Tensor& tensor) const {
  return stands_for_a_value(tensor) && static_cast<const TracedImpl&>(tensor.impl()).tracer == id_;
}

bool GraphTracer::is_capture(const Tensor& tensor) const {
  const uint64_t id = tensor.impl().id;
  const auto is_this = [&](const auto& read) { return &read.second.impl() == &tensor.impl(); };
  return !stands_for_a_value(tensor) && (id < id_ || id >= context.next_id) &&
         std::ranges::none_of(arguments_read, is_this);
}

void GraphTracer::note_use(const Tensor& tensor) {
  if (is_capture(tensor)) captured_tensors.push_back(tensor.impl().id);
}

void GraphTracer::on_watch(const Tensor& tensor) {
  is_watched = true;
  note_use(tensor);
}

void GraphTracer::apply(const Op& op, Inputs inputs, const Attrs& attrs,
                        std::span<Tensor> outputs) {
  if (std::ranges::none_of(inputs, [](TensorRef input) { return stands_for_a_value(*input); })) {
    for (const TensorRef input : inputs) note_use(*input);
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

Tensor GraphTracer::known_values(const Tensor& tensor) {
  if (!stands_for_a_value(tensor)) return tensor;
  const ValueId value = value_of(tensor);
  if (const auto read = cut_values_.find(value); read != cut_values_.end())
    return in_place_of(tensor, read->second);
  const auto position =
      static_cast<size_t>(std::ranges::find(graph_->arguments, value) - graph_->arguments.begin());
  if (position >= arguments.size()) return {};
  require_values(arguments[position], false);
  const Tensor& values =
      arguments_read.try_emplace(position, owned_copy(arguments[position])).first->second;
  if (tensor.impl().id != arguments[position].impl().id) return in_place_of(tensor, values);
  values.impl().id = tensor.impl().id;
  return values;
}

Tensor GraphTracer::specialize(const Tensor& tensor) {
  if (Tensor known = known_values(tensor); known.defined()) return known;
  if (cutter == nullptr) {
    fail<NeedsValues>(
        "specialize: {} is computed in the trace, which cannot be cut inside a loop, a branch or a "
        "gradient; read it before that",
        tensor.spec());
  }
  const ValueId value = value_of(tensor);
  return in_place_of(tensor, cut_values_[value] = cutter->cut(value));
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
  ++switch_uses;
  if (const auto written = switches_written.find(flag); written != switches_written.end())
    return written->second;
  return switches_read.try_emplace(flag, flag.peek()).first->second;
}

void GraphTracer::write(const Switch& flag, bool value) {
  ++switch_uses;
  switches_written[flag] = value;
}

}  // namespace tandem::detail
