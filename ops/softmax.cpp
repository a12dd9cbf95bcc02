#include "tandem/ops/softmax.h"

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/batching.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/math.h"
#include "tandem/ops/nests/writer.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"

namespace tandem {
namespace {

void softmax_gradient(GradientCall& call) {
  const Tensor& y = call.output();
  call.set(0, y * (call.upstream() - sum(call.upstream() * y, -1, true)));
}

void log_softmax_gradient(GradientCall& call) {
  call.set(0, call.upstream() - exp(call.output()) * sum(call.upstream(), -1, true));
}

bool softmax_nests(detail::NestWriter& call) {
  if ((*call.attrs)[0] != 0) return false;
  const nests::Placed& x = call.inputs[0];
  const DType dtype = x.spec.dtype();
  const bool is_log = call.op == &ops::log_softmax;
  Shape rows = x.spec.shape();
  rows[rows.size() - 1] = 1;
  const nests::Placed largest = call.temporary(Spec(dtype, rows));
  const nests::Placed terms = call.temporary(Spec(dtype, x.spec.shape()));
  const nests::Placed total = call.temporary(Spec(f64, rows));
  const nests::Placed share = call.temporary(Spec(dtype, rows));
  const auto shifted = [&](nests::NestBuilder& nest) {
    return nest.apply(ops::subtract, {nest.load(x), nest.load(largest)});
  };
  {
    nests::NestBuilder nest = call.over(x.spec.shape());
    nest.reduce(largest, ops::maximum, nest.load(x));
  }
  {
    nests::NestBuilder nest = call.over(x.spec.shape());
    nest.store(terms, nest.apply(ops::exp, {shifted(nest)}));
  }
  {
    nests::NestBuilder nest = call.over(x.spec.shape());
    nest.reduce(total, ops::add, nest.cast(nest.load(terms), f64));
  }
  {
    nests::NestBuilder nest = call.over(rows);
    const int value = is_log ? nest.apply(ops::log, {nest.load(total)})
                             : nest.apply(ops::divide, {nest.number(1, f64), nest.load(total)});
    nest.store(share, nest.cast(value, dtype));
  }
  nests::NestBuilder nest = call.over(x.spec.shape());
  nest.store(call.outputs[0],
             is_log ? nest.apply(ops::subtract, {shifted(nest), nest.load(share)})
                    : nest.apply(ops::multiply, {nest.load(terms), nest.load(share)}));
  return true;
}

Tensor along_axis(const Op& op, const Tensor& x, int axis) {
  detail::require_float(op.name, x.spec());
  if (resolve_axis(op.name, axis, x.spec()) != x.rank() - 1) {
    return swapaxes(along_axis(op, swapaxes(x, axis, -1), -1), axis, -1);
  }
  return cast(apply(op, {contiguous(detail::widened(x))}), x.dtype());
}

constexpr Op over_rows(const char* name, GradientRule gradient) {
  return {.name = name,
          .attribute_names = "takes_limit",
          .shape = [](const Signature& call) { return std::vector{call.inputs[0]}; },
          .gradient = gradient,
          .reads = {reads_output()},
          .batch = detail::batch_rows,
          .nests = softmax_nests,
          .sample = {"vector"}};
}

}  // namespace

constinit const Op ops::softmax = over_rows("softmax", softmax_gradient);
constinit const Op ops::log_softmax = over_rows("log_softmax", log_softmax_gradient);

Tensor softmax(const Tensor& x, int axis) { return along_axis(ops::softmax, x, axis); }

Tensor log_softmax(const Tensor& x, int axis) { return along_axis(ops::log_softmax, x, axis); }

Tensor detail::log_chances(const Tensor& logits) {
  return apply(ops::log_softmax, {contiguous(widened(logits))}, {1});
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, Reduction reduction) {
  detail::require_float("cross_entropy", logits.spec());
  Shape expected = logits.shape();
  const int class_axis = resolve_axis("cross_entropy", -1, logits.spec());
  expected.erase(class_axis);
  if (!is_integer(labels.dtype()) || labels.shape() != expected) {
    fail("cross_entropy: labels {} do not suit logits {}; pass integer classes of shape {}",
         labels.spec(), logits.spec(), expected);
  }
  const Tensor classes = detail::checked_indices(
      expand_dims(labels, -1), {IndexRange::Reader::cross_entropy, logits.shape().back()});
  const Tensor counts = classes != ignored_label;
  const Tensor picked =
      apply(ops::gather, {detail::log_chances(logits), maximum(classes, 0)}, {class_axis});
  const Tensor losses = where(counts, -picked, 0);
  if (reduction == Reduction::none) return squeeze(losses, -1);
  return reduction == Reduction::sum ? sum(losses) : sum(losses) / sum(counts);
}

OpList families::softmaxes() { return {&ops::softmax, &ops::log_softmax}; }

}  // namespace tandem
