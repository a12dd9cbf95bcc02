#include "tandem/ops/matmul.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/fusion.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/internal/strides.h"
#include "tandem/ops/nests/writer.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

std::vector<Spec> matmul_shape(const Signature& call) {
  const Spec& a = call.inputs[0];
  const Spec& b = call.inputs[1];
  if (a.dtype() < i32) fail("matmul: got {}; cast it to i32 or f32", a);
  if (a.shape().back() != b.shape()[b.rank() - 2]) {
    fail("matmul: inner sizes differ: lhs {}, rhs {}; transpose one operand or fix the layer width",
         a, b);
  }
  // Only a broadcast can be this long, and the sum would take days.
  if (a.shape().back() > int64_t{1} << 40U)
    fail("matmul: the inner size of {} is too large; it may be at most 2^40", a);
  std::optional<Shape> shape =
      broadcast_shapes(detail::leading_axes(a.shape()), detail::leading_axes(b.shape()));
  if (!shape) fail("matmul: batch sizes differ: lhs {}, rhs {}; each must match or be 1", a, b);
  shape->push_back(a.shape()[a.rank() - 2]);
  shape->push_back(b.shape().back());
  const Spec output(a.dtype(), *shape, a.device());
  detail::check_fusion(call, output);
  return {output};
}

// Each of a batch of short matrices would read all of a shared `b`. A kernel takes them as one if
// their rows are evenly spaced, which is worth a copy.
Tensor with_even_rows(const Tensor& a, const Tensor& b) {
  constexpr int64_t many = 64;
  if (a.rank() == 2 || b.rank() != 2 || a.size(-2) >= many || b.size(1) < many || a.numel() == 0 ||
      a.spec().is_broadcast())
    return a;
  const bool is_even =
      detail::reshaped_strides(a.spec(), {a.numel() / a.size(-1), a.size(-1)}).has_value();
  return is_even ? a : contiguous(a);
}

// In the dtype of `a`.
Tensor multiplied(const Tensor& a, const Tensor& b) {
  return apply(ops::matmul, {with_even_rows(a, b), b});
}

// The gradient of `b`, laid out like `b` so that an update reads both in one order.
Tensor rhs_gradient(const Spec& b, Tensor a, Tensor upstream) {
  if (b.rank() == 2 && a.rank() > 2 && a.numel() != 0 && upstream.numel() != 0) {
    a = reshape(a, {-1, a.shape().back()});  // One product in place of a batch and a sum.
    upstream = reshape(upstream, {-1, upstream.shape().back()});
  }
  if (b.strides()[b.rank() - 2] == 1)
    return swapaxes(multiplied(swapaxes(upstream, -1, -2), a), -1, -2);
  return multiplied(swapaxes(a, -1, -2), upstream);
}

void matmul_gradient(GradientCall& call) {
  call.give(0, [&] { return multiplied(call.upstream(), swapaxes(call.input(1), -1, -2)); });
  call.give(1, [&] {
    const Spec b = call.input_spec(1);
    return cast(rhs_gradient(b, call.input(0), call.upstream()), b.dtype());
  });
  if (call.input_count() > 2) call.set(2, call.upstream());
}

// Where it can, the batch joins an axis of one large product.
Tensor batched_product(const detail::BatchCall& call) {
  const Tensor& a = call.inputs[0];
  const Tensor& b = call.inputs[1];
  const int rank = call.output.rank();
  const Shape shape = detail::with_batch(call.size, call.output.shape());
  const int64_t depth = a.shape().back();
  const bool are_alike = a.dtype() == b.dtype();
  if (depth == 1 && are_alike)
    return detail::aligned(call, 0, rank) * detail::aligned(call, 1, rank);
  if (depth != 0 && call.varies[0] && !call.varies[1] && b.rank() == 2)
    return reshape(multiplied(reshape(a, {-1, depth}), b), shape);
  if (!call.varies[0] && call.varies[1] && rank == 2 && shape.back() == 1 && are_alike)
    return reshape(multiplied(squeeze(b, -1), transpose(a)), shape);
  return multiplied(detail::aligned(call, 0, rank), detail::aligned(call, 1, rank));
}

Tensor matmul_batch(const detail::BatchCall& call) {
  const bool has_bias = call.inputs.size() > 2;
  if (call.is_summed) {
    if (has_bias || call.output.rank() != 2 || !call.varies[0] || !call.varies[1]) return {};
    const Tensor rows = flatten(swapaxes(call.inputs[0], 0, 1), 1);
    return multiplied(rows, detail::merged(call, 1));
  }
  const Tensor product = batched_product(call);
  return has_bias ? product + detail::aligned(call, 2, call.output.rank()) : product;
}

// A nest adds a sum's products one after another, so a long one would round more than GEMM's.
bool matmul_nests(detail::NestWriter& call) {
  constexpr int64_t longest_sum = 1024;
  const nests::Placed& output = call.outputs[0];
  const DType dtype = output.spec.dtype();
  const int rank = output.spec.rank();
  const nests::Placed& a = call.inputs[0];
  const nests::Placed& b = call.inputs[1];
  if (dtype < f32 || b.spec.dtype() != dtype || rank == max_rank ||
      a.spec.shape().back() > longest_sum)
    return false;
  const detail::Fusion fusion = detail::Fusion::of(*call.attrs, call.inputs.size());
  const bool is_finished = !fusion.has_bias && !fusion.epilogue;
  const nests::Placed sums = is_finished ? output : call.temporary(output.spec);
  Shape shape = output.spec.shape();
  shape.insert(rank - 1, a.spec.shape().back());
  {
    nests::NestBuilder nest = call.over(shape);
    nest.reduce(sums.with_axis_at(rank - 1), ops::add, nest.load(a.with_axis_at(a.spec.rank())),
                nest.load(b.with_axis_at(b.spec.rank() - 2)));
  }
  if (is_finished) return true;
  nests::NestBuilder nest = call.over(output.spec.shape());
  int value = nest.load(sums);
  if (fusion.has_bias) value = nest.apply(ops::add, {value, nest.load(call.inputs[2])});
  if (fusion.epilogue) value = nest.run(*fusion.epilogue, call.inputs, value)[0];
  nest.store(output, value);
  return true;
}

Tensor product(const char* name, const Tensor& a, const Tensor& b, const Tensor& bias) {
  if (a.rank() == 0 || b.rank() == 0) {
    fail("matmul: got {} and {}, but needs an axis in each; use * for a scalar", a.spec(),
         b.spec());
  }
  if (b.rank() == 1) return squeeze(product(name, a, expand_dims(b, 1), bias), -1);
  if (a.rank() == 1) return squeeze(product(name, expand_dims(a, 0), b, bias), -2);
  const DType dtype = detail::contraction_dtype(name, a, b, bias);
  if (!bias.defined()) return multiplied(cast(a, dtype), b);
  return apply(ops::matmul, {with_even_rows(cast(a, dtype), b), b, contiguous(cast(bias, dtype))});
}

}  // namespace

constinit const Op ops::matmul{
    .name = "matmul",
    .shape = matmul_shape,
    .traits = {.channel_axis = -1, .sums_batch = true},
    .flops = [](const Signature& call,
                const Spec& output) { return 2 * output.numel() * call.inputs[0].shape().back(); },
    .gradient = matmul_gradient,
    .reads = {reads_input(1), reads_input(0)},
    .batch = matmul_batch,
    .nests = matmul_nests,
    .sample = {"matrix matrix",
               [](const Op&, const TensorList& x) { return tandem::matmul(x[0], x[1]); }}};

Tensor matmul(const Tensor& a, const Tensor& b) { return product("matmul", a, b, {}); }

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.rank() != 2 || x.rank() == 0 || x.shape().back() != weight.shape()[1]) {
    fail(
        "linear: input {} does not suit weight {}, which must be [out,in] with `in` the input's "
        "last size; flatten the input or fix the layer width",
        x.spec(), weight.spec());
  }
  return product("linear", x, transpose(weight), bias);
}

OpList families::products() { return {&ops::matmul}; }

}  // namespace tandem
