#include "tandem/ops/attention.h"

#include <cmath>

#include "tandem/ops/internal/attention.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/internal/context.h"

namespace tandem {
namespace {

using detail::AttentionAttrs;
using detail::AttentionCall;
using detail::leading_axes;
using detail::matrices;

constexpr const char* name = "attention";

// In the memory order of `like`, so that heads that were split from one row join again for free.
Spec rows_like(const Spec& like, DType dtype, int64_t columns) {
  const int last = like.rank() - 1;
  Dims order = like.memory_order();
  order.erase(static_cast<int>(std::ranges::find(order, last) - order.begin()));
  order.push_back(last);
  Shape shape = like.shape();
  shape[last] = columns;
  return Spec::in_order(dtype, shape, order, like.device());
}

std::vector<Spec> attention_shape(const Signature& call) {
  const Spec& query = call.inputs[0];
  const auto dtype = static_cast<DType>(call.attrs.as<AttentionAttrs>().dtype);
  return {rows_like(query, dtype, call.inputs[2].shape().back()),
          rows_like(query, compute_dtype(dtype), 2)};
}

std::vector<Spec> gradient_shape(const Signature& call) {
  std::vector<Spec> outputs;
  for (const Spec& x : call.inputs.first(3))
    outputs.push_back(rows_like(x, x.dtype(), x.shape().back()));
  return outputs;
}

// As if every query saw every key. The op makes this many products over each of the two widths.
template <int64_t OverKeyWidth, int64_t OverValueWidth>
int64_t flops_of(const Signature& call, const Spec& /*output*/) {
  const Spec& value = call.inputs[2];
  const int64_t rows = rows_like(call.inputs[0], f32, 1).numel();
  return 2 * rows * value.shape()[value.rank() - 2] *
         ((OverKeyWidth * call.inputs[0].shape().back()) + (OverValueWidth * value.shape().back()));
}

void first_gradient(GradientCall& call) {
  if (!call.upstream().defined()) return;
  if (call.input_count() > 3) call.give(3, [&] { return detail::attention_mask_gradient(call); });
  if (!call.needs(0) && !call.needs(1) && !call.needs(2)) return;
  PoolVector<TensorRef> inputs{call.input(0),  call.input(1),  call.input(2),
                               call.output(0), call.output(1), call.upstream()};
  for (int i = 3; i < call.input_count(); ++i) inputs.emplace_back(call.input(i));
  std::array<Tensor, 3> gradients;
  dispatch(ops::attention_gradient, inputs, call.attrs(), gradients);
  for (int i = 0; i < 3; ++i) call.set(i, gradients[i]);
}

Tensor sample_gradient(const Op& op, const TensorList& x) {
  const Tensor heads = reshape(x[0], {1, 1, x[0].size(0), x[0].size(1)});
  const Attrs attrs = Attrs::of(AttentionAttrs{1, 0, static_cast<int64_t>(f32)});
  const auto [output, statistics] = apply<2>(ops::attention, {heads, heads, heads}, attrs);
  return apply<3>(op, {heads, heads, heads, output, statistics, heads}, attrs)[0];
}

// The leading axes of the queries and of the keys, once they are broadcast.
struct Leading {
  Shape of_queries, of_keys;
};

Leading broadcast_leading(const Tensor& query, const Tensor& key, const Tensor& value) {
  const Shape own = leading_axes(query.shape());
  std::optional<Shape> shared =
      broadcast_shapes(leading_axes(key.shape()), leading_axes(value.shape()));
  int64_t key_heads = 0;
  if (shared && !shared->empty() && own.size() >= 2 && shared->back() != 0 &&
      own.back() % shared->back() == 0)
    key_heads = std::exchange((*shared)[shared->size() - 1], 1);
  const std::optional<Shape> all = shared ? broadcast_shapes(own, *shared) : std::nullopt;
  if (!all) {
    fail(
        "{}: got {}, {} and {}; their leading axes must broadcast, or in [batch,heads,...] the "
        "heads of the keys and values must divide those of the queries",
        name, query.spec(), key.spec(), value.spec());
  }
  Leading leading{*all, *all};
  if (key_heads != 0) leading.of_keys[all->size() - 1] = key_heads;
  return leading;
}

// A mask may have leading axes that the operands lack.
void make_room_for(const Tensor& mask, int64_t queries, int64_t keys, Leading& leading) {
  const Shape scores = matrices(leading.of_queries, queries, keys);
  const std::optional<Shape> joint = broadcast_shapes(mask.shape(), scores);
  if (!joint || (*joint)[joint->size() - 2] != queries || joint->back() != keys) {
    fail(
        "{}: the mask {} does not suit scores of shape {}; it must broadcast to "
        "[...,queries,keys]",
        name, mask.spec(), scores);
  }
  const Shape all(std::span(joint->begin(), joint->size() - 2));
  if (all == leading.of_queries) return;
  const bool is_grouped = leading.of_keys != leading.of_queries;
  const int64_t key_heads = is_grouped ? leading.of_keys.back() : 0;
  leading = {all, all};
  if (is_grouped) leading.of_keys[all.size() - 1] = key_heads;
}

// Bools, or floats that the kernel can widen to `wide`.
Tensor kernel_mask(const Tensor& mask, DType wide, Device device) {
  if (is_float(mask.dtype())) {
    const Tensor bias = mask.dtype() == f64 ? cast(mask, wide) : mask;
    return bias.numel() == 1 ? bias.to(device) : bias;
  }
  if (mask.dtype() == boolean) return mask.to(device);
  return cast(detail::checked_indices(mask, {IndexRange::Reader::attention, 2}), boolean)
      .to(device);
}

// With batch axes and an axis of heads, if need be of size 1.
Tensor as_operand(const Tensor& x, const Shape& leading, int64_t rows, int64_t columns) {
  const Shape shape = matrices(leading, rows, columns);
  Tensor operand = x.shape() == shape ? x : broadcast_to(x, shape);
  while (operand.rank() < 4) operand = expand_dims(operand, operand.rank() - 2);
  return operand;
}

Loops batch_loops(const KernelRequest& request, std::span<const AttentionCall::Layout> layouts) {
  const Spec& query = request.inputs[0];
  std::vector<Strides> strides;
  for (const AttentionCall::Layout& layout : layouts) {
    Strides& own = strides.emplace_back();
    if (layout.is_given)
      own = (layout.is_input ? request.inputs : request.outputs)[layout.index].strides();
    while (own.size() < query.rank()) own.push_back(0);
  }
  return {query.shape(), all_axes(query.rank() - 3), strides};
}

auto layouts_of(const KernelRequest& request) {
  using enum AttentionCall::Operand;
  const bool is_gradient = &request.op == &ops::attention_gradient;
  const bool is_plain = request.attrs.as<AttentionAttrs>().softmax != detail::Softmax::of_seen_keys;
  std::array<AttentionCall::Layout, operand_count> layouts;
  const auto place = [&](size_t operand, bool is_input, size_t index) {
    const Spec& spec = (is_input ? request.inputs : request.outputs)[index];
    const auto stride = [&](int axis) {
      return operand == positions ? 0 : spec.strides()[spec.rank() + axis];
    };
    layouts[operand] = {true, is_input, index, spec.dtype(), stride(-3), stride(-2), stride(-1)};
  };
  for (size_t i = 0; i < request.inputs.size(); ++i) {
    const DType dtype = request.inputs[i].dtype();
    size_t optional = dtype == i64 ? positions : mask;
    if (is_plain && dtype == boolean) optional = kept;
    if (is_plain && i == value + 1) optional = factor;
    place(i <= (is_gradient ? upstream : value) ? i : optional, true, i);
  }
  for (size_t i = 0; i < request.outputs.size(); ++i)
    place((is_gradient ? query_gradient : output) + i, false, i);
  return layouts;
}

}  // namespace

AttentionCall::AttentionCall(const KernelRequest& request)
    : layouts(layouts_of(request)),
      batch(batch_loops(request, layouts)),
      key_heads(size_from_end(request.inputs[key], 3)),
      group(size_from_end(request.inputs[query], 3) / std::max<int64_t>(key_heads, 1)),
      queries(size_from_end(request.inputs[query], 2)),
      keys(size_from_end(request.inputs[key], 2)),
      width(size_from_end(request.inputs[key], 1)),
      value_width(size_from_end(request.inputs[value], 1)),
      scale(request.attrs.as<AttentionAttrs>().scale),
      is_causal(request.attrs.as<AttentionAttrs>().is_causal != 0),
      softmax(request.attrs.as<AttentionAttrs>().softmax) {}

constinit const Op ops::attention{.name = name,
                                  .attribute_names = "scale:real is_causal to:dtype softmax",
                                  .shape = attention_shape,
                                  .flops = flops_of<1, 1>,
                                  .gradient = first_gradient,
                                  .sample = {"matrix", [](const Op&, const TensorList& x) {
                                               return tandem::attention(x[0], x[0], x[0]);
                                             }}};

constinit const Op ops::attention_gradient{
    .name = "attention_gradient",
    .attribute_names = "scale:real is_causal to:dtype softmax",
    .shape = gradient_shape,
    .flops = flops_of<3, 2>,
    .gradient = detail::attention_second_gradient,
    .sample = {"matrix", sample_gradient}};

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const AttentionOptions& options) {
  if (std::min({query.rank(), key.rank(), value.rank()}) < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2)) {
    fail("{}: got {}, {} and {}; pass [...,queries,width], [...,keys,width] and [...,keys,any]",
         name, query.spec(), key.spec(), value.spec());
  }
  DType dtype = detail::contraction_dtype(name, query, {}, {});
  for (const Tensor* operand : {&query, &key, &value}) {
    detail::require_float(name, operand->spec());
    if (operand->dtype() == f64) dtype = f64;
  }
  const int64_t queries = query.size(-2);
  const int64_t keys = key.size(-2);
  Leading leading = broadcast_leading(query, key, value);
  if (options.mask.defined()) make_room_for(options.mask, queries, keys, leading);

  TensorList operands;
  operands.reserve(5);
  for (const Tensor* x : {&query, &key, &value}) {
    const Shape& own = operands.empty() ? leading.of_queries : leading.of_keys;
    operands.push_back(
        as_operand(dtype == f64 ? cast(*x, f64) : *x, own, x->size(-2), x->size(-1)));
  }
  if (options.mask.defined()) {
    const Tensor mask = kernel_mask(options.mask, compute_dtype(dtype), query.device());
    operands.push_back(as_operand(mask, leading.of_queries, queries, keys));
  }
  if (options.positions.defined()) {
    operands.push_back(
        detail::checked_slice_offset(options.positions, queries, keys, operands[0].size(0)));
  }
  const auto width = static_cast<double>(std::max<int64_t>(query.size(-1), 1));
  // The gradient subtracts the result from the values, which would magnify its rounding.
  const DType kept = detail::is_recording() ? compute_dtype(dtype) : dtype;
  const AttentionAttrs attrs{options.scale.value_or(1 / std::sqrt(width)),
                             options.is_causal || options.positions.defined() ? 1 : 0,
                             static_cast<int64_t>(kept)};
  const PoolVector<TensorRef> inputs(operands.begin(), operands.end());
  std::array<Tensor, 2> outputs;
  dispatch(ops::attention, inputs, Attrs::of(attrs), outputs);
  Tensor result = cast(outputs[0], dtype);
  if (leading.of_queries.size() >= 2) return result;
  return reshape(result, matrices(leading.of_queries, queries, value.size(-1)));
}

OpList families::attentions() { return {&ops::attention, &ops::attention_gradient}; }

}  // namespace tandem
