#include "tandem/models/nn/losses.h"

#include <cmath>

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/internal/bounds.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/math.h"
#include "tandem/ops/reduce.h"

namespace tandem {
namespace {

// Broadcasting [N,1] against [N] would give a plausible, wrong loss.
Tensor checked(const char* name, const Tensor& output, const Tensor& target) {
  detail::require_float(name, output.spec());
  if (output.shape() != target.shape()) {
    fail("{}: the output is {}, but the target is {}; give them one shape", name, output.spec(),
         target.spec());
  }
  return detail::widened(output);
}

Tensor reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::sum ? sum(losses) : mean(losses);
}

}  // namespace

Tensor mse_loss(const Tensor& output, const Tensor& target, Reduction reduction) {
  return reduced(square(checked("mse_loss", output, target) - target), reduction);
}

Tensor l1_loss(const Tensor& output, const Tensor& target, Reduction reduction) {
  return reduced(abs(checked("l1_loss", output, target) - target), reduction);
}

Tensor huber_loss(const Tensor& output, const Tensor& target, double delta, Reduction reduction) {
  if (!(delta > 0)) fail("huber_loss: delta is {}; use more than 0", delta);
  const Tensor error = checked("huber_loss", output, target) - target;
  constexpr auto tie = detail::TieGoesTo::bound;
  const Tensor near = detail::lowered_to(detail::raised_to(error, -delta, tie), delta, tie);
  return reduced(near * multiply_add(near, -0.5, error), reduction);
}

// `softplus(x) - x * target`, with the two terms that are linear in x joined before they can
// cancel. Both parts change sides at the same place, as in `softplus`.
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction) {
  const Tensor x = checked("binary_cross_entropy_with_logits", logits, target);
  const Tensor slope = cast(x > 0, x.dtype()) - target;
  const Tensor size = leaky_relu(x, -1);
  const Tensor is_surely_right = logical_and(slope == 0, size == HUGE_VAL);
  return reduced(multiply_add(where(is_surely_right, 0, x), slope, log1p(exp(-size))), reduction);
}

// A class of probability 0 adds nothing, even where its logit is -inf.
Tensor soft_cross_entropy(const Tensor& logits, const Tensor& target, Reduction reduction) {
  resolve_axis("soft_cross_entropy", -1, logits.spec());
  const Tensor logs = detail::log_chances(checked("soft_cross_entropy", logits, target));
  const Tensor is_ruled_out = logical_and(logs == -HUGE_VAL, target == 0);
  return reduced(-sum(where(is_ruled_out, 0, logs) * target, -1), reduction);
}

Tensor accuracy(const Tensor& logits, const Tensor& labels) {
  const Tensor best = argmax(logits, -1);
  if (best.shape() != labels.shape()) {
    fail("accuracy: labels {} do not suit logits {}; pass classes of shape {}", labels.spec(),
         logits.spec(), best.shape());
  }
  const Tensor counts = cast(labels, promote_types(labels.dtype(), i32)) != ignored_label;
  return cast(sum(best == labels), f64) / sum(counts);
}

}  // namespace tandem
