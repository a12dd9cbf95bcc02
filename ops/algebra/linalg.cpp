#include "tandem/ops/algebra/linalg.h"

#include "tandem/ops/algebra/matrix.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/promotion.h"
#include "tandem/ops/internal/strides.h"
#include "tandem/ops/math.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem {
namespace {

Tensor transposed(const Tensor& a) { return swapaxes(a, -1, -2); }

// In f64, as every kernel takes them.
Tensor square_matrices(const char* op, const Tensor& a) {
  if (a.rank() < 2 || a.size(-1) != a.size(-2))
    fail("{}: got {}, but needs square matrices; the last two sizes must be equal", op, a.spec());
  return cast(a, f64);
}

Tensor rounded_for(const Tensor& result, DType given) {
  return cast(result, detail::at_least(detail::Needs::floats, given));
}

Tensor identity_like(const Tensor& a) {
  const DeviceScope beside(a.device());
  return eye(a.size(-1), f64);
}

// The kernels read one triangle. With the mean of both, a symmetric matrix has a symmetric
// gradient.
Tensor symmetric_matrices(const char* op, const Tensor& a) {
  const Tensor half = square_matrices(op, a) * 0.5;
  return contiguous(half + transposed(half));
}

// The gradient of a lower triangle, from that of the symmetric matrix that it stands for.
Tensor folded(const Tensor& gradient) { return tril(gradient) + tril(transposed(gradient), -1); }

// Of f64 matrices. Where one `a` serves a whole batch, it is factorised once, for all the columns.
Tensor solved(const Op& op, const Tensor& a, const Tensor& b, const Attrs& attrs) {
  const int64_t size = a.size(-1);
  const std::optional<Shape> batch =
      broadcast_shapes(detail::leading_axes(a.shape()), detail::leading_axes(b.shape()));
  if (!batch)
    fail("{}: batch sizes differ: {} and {}; each must match or be 1", op.name, a.shape(),
         b.shape());
  const Shape shape = detail::matrices(*batch, size, b.size(-1));
  if (!batch->empty() && size != 0 && a.numel() == size * size) {
    const Tensor columns = transposed(reshape(transposed(b), {b.numel() / size, size}));
    const Tensor x = solved(op, reshape(a, {size, size}), columns, attrs);
    return transposed(reshape(transposed(x), detail::matrices(*batch, b.size(-1), size)));
  }
  return apply(op,
               {contiguous(broadcast_to(a, detail::matrices(*batch, size, size))),
                contiguous(broadcast_to(b, shape))},
               attrs);
}

Tensor solution(const Op& op, const Tensor& a, const Tensor& b, const Attrs& attrs) {
  const Tensor matrices = square_matrices(op.name, a);
  const bool is_vector = b.rank() == 1;
  if (b.rank() == 0 || b.size(is_vector ? 0 : -2) != a.size(-1)) {
    fail(
        "{}: the right side {} does not suit {}; pass a vector of {}, or matrices with that many "
        "rows",
        op.name, b.spec(), a.spec(), a.size(-1));
  }
  const Tensor x = solved(op, matrices, cast(is_vector ? expand_dims(b, 1) : b, f64), attrs);
  return rounded_for(is_vector ? squeeze(x, -1) : x, promote_types(a.dtype(), b.dtype()));
}

void solve_gradient(GradientCall& call) {
  const Tensor of_b = solve(transposed(call.input(0)), call.upstream());
  call.give(0, [&] { return matmul(-of_b, transposed(call.output())); });
  call.set(1, of_b);
}

void solve_triangular_gradient(GradientCall& call) {
  const bool lower = call.attrs()[0] != 0;
  const Tensor of_b = solve_triangular(transposed(call.input(0)), call.upstream(), !lower);
  call.give(0, [&] { return (lower ? tril : triu)(matmul(-of_b, transposed(call.output())), 0); });
  call.set(1, of_b);
}

constexpr Op solver(const char* name, GradientRule gradient) {
  return {.name = name,
          .attribute_names = "lower",
          .shape = [](const Signature& call) { return std::vector{call.inputs[1]}; },
          .gradient = gradient,
          .reads = {reads_input(0) | reads_output(), reads_input(0)},
          .batch =
              [](const detail::BatchCall& call) {
                return solved(call.op, call.inputs[0], call.inputs[1], call.attrs);
              },
          .sample = {"matrix matrix", [](const Op& op, const TensorList& x) {
                       return solution(op, x[0], x[1], {1});
                     }}};
}

void slogdet_gradient(GradientCall& call) {
  call.set(0,
           expand_dims(slice(call.upstream(), -1, 1, 2), -1) * transposed(inverse(call.input(0))));
}

// The gradient of `det`, which a singular matrix has too. Adding a product u v of a column and a
// row gives it an inverse, unless it lacks two ranks, and then all its cofactors are 0. Sherman and
// Morrison's formula takes that product out again. For other matrices, u is 0.
Tensor cofactors(const Tensor& a) {
  const DeviceScope beside(a.device());
  const Tensor fixed = stop_gradient(a);
  const auto largest = [](const Tensor& x, int axis) {
    const Tensor size = max(abs(x), axis, true);
    return where(size == 0, 1, size);
  };
  // At the scale of each row and column, and in no rational proportion.
  const Tensor pattern = sin(square(linspace(1, static_cast<double>(a.size(-1)), a.size(-1), f64)));
  const Tensor rows = largest(fixed, -1);
  const Tensor u = where(isnan(slice(inverse(fixed), -1, 0, 1)), rows * expand_dims(pattern, 1), 0);
  const Tensor v = largest(fixed / rows, -2) * pattern;
  const Tensor regular = a + u * v;
  const Tensor inverted = inverse(regular);
  const Tensor column = matmul(inverted, u);
  const Tensor adjugate = expand_dims(expand_dims(det(regular), -1), -1) *
                          ((1 - matmul(v, column)) * inverted + column * matmul(v, inverted));
  const Tensor is_finite = all(isfinite(fixed), {-2, -1}, true);
  return transposed(where(logical_and(isnan(inverted), is_finite), 0, adjugate));
}

constexpr Op det_op{
    .name = "det",
    .expand =
        [](Inputs x, const Attrs&, std::span<Tensor> y) {
          const auto [sign, log_abs] = slogdet(*x[0]);
          y[0] = sign * exp(log_abs);
        },
    .gradient =
        [](GradientCall& call) {
          const Tensor& a = call.input(0);
          call.set(0, a.numel() == 0
                          ? zeros_like(a)
                          : expand_dims(expand_dims(call.upstream(), -1), -1) * cofactors(a));
        },
    .reads = {reads_input(0)},
    .sample = {"matrix", [](const Op&, const TensorList& x) { return det(x[0]); }}};

// l^-T p l^-1, where p is the lower triangle of l^T g with half of its diagonal.
void cholesky_gradient(GradientCall& call) {
  const Tensor upper = transposed(call.output());
  const Tensor p = tril(matmul(upper, tril(call.upstream()))) * (1 - identity_like(upper) * 0.5);
  call.set(0,
           folded(solve_triangular(upper, transposed(solve_triangular(upper, p, false)), false)));
}

Tensor vectors_in(const Tensor& packed) { return slice(packed, -2, 1, packed.size(-2)); }

// (a, what `ops::eigh` gave for it) -> the values. Their gradient goes straight to `a`, so a
// function of the values alone never divides by their differences.
constexpr Op eigenvalues_op{
    .name = "eigenvalues",
    .expand = [](Inputs x, const Attrs&,
                 std::span<Tensor> y) { y[0] = squeeze(slice(*x[1], -2, 0, 1), -2); },
    .gradient =
        [](GradientCall& call) {
          call.give(0, [&] {
            const Tensor vectors = vectors_in(call.input(1));
            return folded(matmul(vectors * expand_dims(call.upstream(), -2), transposed(vectors)));
          });
        },
    .reads = {reads_input(1)},
    .sample = {"matrix", [](const Op&, const TensorList& x) { return eigh(x[0]).values; }}};

// Of the vectors alone.
void eigh_gradient(GradientCall& call) {
  const Tensor vectors = vectors_in(call.output());
  const Tensor values = apply(eigenvalues_op, {call.input(0), call.output()});
  const Tensor is_own = identity_like(vectors) != 0;
  const Tensor gaps = where(is_own, 1, expand_dims(values, -2) - expand_dims(values, -1));
  const Tensor turns =
      where(is_own, 0, matmul(transposed(vectors), vectors_in(call.upstream())) / gaps);
  call.set(0, folded(matmul(matmul(vectors, turns), transposed(vectors))));
}

}  // namespace

constinit const Op ops::solve = solver("solve", solve_gradient);
constinit const Op ops::solve_triangular = solver("solve_triangular", solve_triangular_gradient);

constinit const Op ops::slogdet{.name = "slogdet",
                                .shape =
                                    [](const Signature& call) {
                                      Shape shape = detail::leading_axes(call.inputs[0].shape());
                                      shape.push_back(2);
                                      return std::vector{Spec(f64, shape, call.inputs[0].device())};
                                    },
                                .gradient = slogdet_gradient,
                                .reads = {reads_input(0)},
                                .batch = detail::batch_rows,
                                .sample = {"matrix", [](const Op&, const TensorList& x) {
                                             return tandem::slogdet(x[0]).log_abs;
                                           }}};

constinit const Op ops::cholesky{
    .name = "cholesky",
    .shape = [](const Signature& call) { return std::vector{call.inputs[0]}; },
    .gradient = cholesky_gradient,
    .reads = {reads_output()},
    .batch = detail::batch_rows,
    .sample = {"definite", [](const Op&, const TensorList& x) { return tandem::cholesky(x[0]); }}};

constinit const Op ops::eigh{.name = "eigh",
                             .shape =
                                 [](const Signature& call) {
                                   Shape shape = call.inputs[0].shape();
                                   ++shape[shape.size() - 2];
                                   return std::vector{Spec(f64, shape, call.inputs[0].device())};
                                 },
                             .gradient = eigh_gradient,
                             .batch = detail::batch_rows,
                             .sample = {"matrix", [](const Op&, const TensorList& x) {
                                          return tandem::eigh(x[0]).vectors;
                                        }}};

Tensor solve(const Tensor& a, const Tensor& b) { return solution(ops::solve, a, b, no_attrs); }

Tensor solve_triangular(const Tensor& a, const Tensor& b, bool lower) {
  return solution(ops::solve_triangular, a, b, {lower ? 1 : 0});
}

Tensor inverse(const Tensor& a) {
  const Tensor matrices = square_matrices("inverse", a);
  return rounded_for(solved(ops::solve, matrices, identity_like(a), no_attrs), a.dtype());
}

SignedLog slogdet(const Tensor& a) {
  const Tensor both = apply(ops::slogdet, {contiguous(square_matrices("slogdet", a))});
  const auto part = [&](int64_t i) {
    return contiguous(rounded_for(squeeze(slice(both, -1, i, i + 1), -1), a.dtype()));
  };
  return {sign(part(0)), part(1)};  // `sign` has a gradient of 0, even beside a singular matrix.
}

Tensor det(const Tensor& a) {
  return rounded_for(apply(det_op, {square_matrices("det", a)}), a.dtype());
}

Tensor cholesky(const Tensor& a) {
  return rounded_for(apply(ops::cholesky, {symmetric_matrices("cholesky", a)}), a.dtype());
}

Eigensystem eigh(const Tensor& a) {
  const Tensor matrices = symmetric_matrices("eigh", a);
  const Tensor packed = apply(ops::eigh, {matrices});
  return {contiguous(rounded_for(apply(eigenvalues_op, {matrices, packed}), a.dtype())),
          contiguous(rounded_for(vectors_in(packed), a.dtype()))};
}

OpList families::decompositions() {
  return {&ops::solve, &ops::solve_triangular, &ops::slogdet, &ops::cholesky,
          &ops::eigh,  &eigenvalues_op,        &det_op};
}

}  // namespace tandem
