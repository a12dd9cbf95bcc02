// Attention in simpler ops, for what its kernels do not give: the gradient of a mask, higher
// derivatives, and a form that ONNX has.
#include <cmath>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/attention.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/attention.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

using detail::widened;
using enum detail::AttentionCall::Operand;

// No Autocast narrows it.
Tensor product(const Tensor& a, const Tensor& b) { return apply(ops::matmul, {a, b}); }

Tensor flipped(const Tensor& x) { return swapaxes(x, -1, -2); }

// In the compute dtype, with a head of keys and values for each head of queries.
class Parts {
 public:
  Parts(TensorSpan inputs, size_t first_optional, const Attrs& given)
      : attrs(given.as<detail::AttentionAttrs>()),
        key_heads_(inputs[key].size(-3)),
        group_(inputs[query].size(-3) / std::max<int64_t>(key_heads_, 1)) {
    const DeviceScope beside(inputs[query].device());
    Tensor bias;
    Tensor last_seen = expand_dims(arange(inputs[query].size(-2)), 1);
    for (const Tensor& x : inputs.subspan(first_optional)) {
      if (x.dtype() != i64) {
        bias = x;
        continue;
      }
      Shape rows = Shape::filled(inputs[query].rank(), 1);
      rows[0] = x.numel();
      last_seen += reshape(x.to(last_seen.device()), rows);
    }
    const Tensor allowed = arange(inputs[key].size(-2)) <= last_seen;
    queries = widened(inputs[query]) * attrs.scale;
    keys = repeated(inputs[key]);
    values = repeated(inputs[value]);
    if (inputs.back().dtype() == i64) {  // What lies past a row's last query may be anything.
      const Tensor is_held = flipped(any(allowed, -2, true));
      keys = where(is_held, keys, 0);
      values = where(is_held, values, 0);
    }
    weigh(bias, attrs.is_causal != 0 ? allowed : Tensor());
  }

  Tensor repeated(const Tensor& x) const {
    if (group_ == 1) return widened(x);
    const int axis = x.rank() - 3;
    Shape copies = x.shape();
    copies.insert(axis + 1, group_);
    Shape merged = x.shape();
    merged[axis] *= group_;
    return reshape(broadcast_to(expand_dims(widened(x), axis + 1), copies), merged);
  }

  /// The transpose of `repeated`.
  Tensor summed(const Tensor& x) const {
    if (group_ == 1) return x;
    const int axis = x.rank() - 3;
    Shape groups = x.shape();
    groups[axis] = group_;
    groups.insert(axis, key_heads_);
    return sum(reshape(x, groups), axis + 1);
  }

  /// `x`, with zeros for the queries that see no key.
  Tensor where_seeing(const Tensor& x) const {
    return sees_any_.defined() ? where(sees_any_, x, 0) : x;
  }
  Tensor weighted_mean(const Tensor& x) const { return sum(weights * x, -1, true); }
  /// From a gradient of the weights to that of the scores.
  Tensor through_softmax(const Tensor& x) const { return weights * (x - weighted_mean(x)); }

  detail::AttentionAttrs attrs;
  Tensor queries;  ///< Scaled.
  Tensor keys, values;
  Tensor weights;  ///< Even for a query that sees no key, so that no NaN arises.

 private:
  void weigh(const Tensor& bias, Tensor is_seen) {
    Tensor scores = product(queries, flipped(keys));
    if (!bias.defined()) {
      weights = softmax(is_seen.defined() ? where(is_seen, scores, -HUGE_VAL) : scores);
      return;
    }
    if (is_float(bias.dtype())) scores += bias;
    const Tensor is_shown = is_float(bias.dtype()) ? bias != -HUGE_VAL : bias;
    is_seen = is_seen.defined() ? logical_and(is_seen, is_shown) : is_shown;
    sees_any_ = any(is_seen, -1, true);
    weights = softmax(where(is_seen, scores, cast(where(sees_any_, -HUGE_VAL, 0), scores.dtype())));
  }

  int64_t key_heads_, group_;
  Tensor sees_any_;
};

TensorList inputs_of(const GradientCall& call) {
  TensorList inputs;
  for (int i = 0; i < call.input_count(); ++i) inputs.push_back(call.input(i));
  return inputs;
}

}  // namespace

Tensor detail::attention_in_parts(const Op& op, TensorSpan inputs, const Attrs& attrs,
                                  size_t result) {
  const Parts parts(inputs, (&op == &ops::attention ? value : upstream) + 1, attrs);
  if (&op == &ops::attention) {
    return cast(parts.where_seeing(product(parts.weights, parts.values)),
                static_cast<DType>(parts.attrs.dtype));
  }
  const DType dtype = inputs[result].dtype();
  const Tensor g = parts.where_seeing(widened(inputs[upstream]));
  if (result == value) return cast(parts.summed(product(flipped(parts.weights), g)), dtype);
  const Tensor of_scores = parts.through_softmax(product(g, flipped(parts.values)));
  return cast(result == query ? product(of_scores, parts.keys) * parts.attrs.scale
                              : parts.summed(product(flipped(of_scores), parts.queries)),
              dtype);
}

Tensor detail::attention_mask_gradient(const GradientCall& call) {
  const Parts parts(inputs_of(call), value + 1, call.attrs());
  const Tensor g = parts.where_seeing(widened(call.upstream()));
  return cast(parts.through_softmax(product(g, flipped(parts.values))), call.input(3).dtype());
}

// The output and the statistics follow from the other inputs, so they get no gradient of their own.
// `of_x` is the first gradient of x, and `to_x` is what this pass sends to x.
void detail::attention_second_gradient(GradientCall& call) {
  const Parts parts(inputs_of(call), upstream + 1, call.attrs());
  const auto given = [&](int result) {
    return call.upstream(result).defined() ? call.upstream(result) : zeros_like(call.input(result));
  };
  const Tensor to_of_queries = widened(given(query)) * parts.attrs.scale;
  const Tensor to_of_keys = parts.repeated(given(key));
  const Tensor to_of_values = parts.repeated(given(value));

  const Tensor g = parts.where_seeing(widened(call.input(upstream)));
  Tensor of_weights = product(g, flipped(parts.values));
  of_weights -= parts.weighted_mean(of_weights);
  const Tensor of_scores = parts.weights * of_weights;

  Tensor to_of_scores =
      product(to_of_queries, flipped(parts.keys)) + product(parts.queries, flipped(to_of_keys));
  to_of_scores -= parts.weighted_mean(to_of_scores);
  const Tensor to_of_weights = parts.weights * to_of_scores;
  const Tensor to_scores =
      parts.through_softmax((to_of_scores * of_weights) + product(g, flipped(to_of_values)));

  const auto give = [&](int input, const auto& compute) {
    call.give(input, [&] { return cast(compute(), call.input(input).dtype()); });
  };
  give(query, [&] {
    return (product(to_scores, parts.keys) + product(of_scores, to_of_keys)) * parts.attrs.scale;
  });
  give(key, [&] {
    return parts.summed(product(flipped(to_scores), parts.queries) +
                        product(flipped(of_scores), to_of_queries));
  });
  give(value, [&] { return parts.summed(product(flipped(to_of_weights), g)); });
  give(upstream, [&] {
    return parts.where_seeing(product(to_of_weights, parts.values) +
                              product(parts.weights, to_of_values));
  });
  if (call.input_count() > mask) give(mask, [&]() -> const Tensor& { return to_scores; });
}

}  // namespace tandem
