#include "tandem/models/nn/losses.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/internal/rules.h"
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
  const Tensor error = abs(checked("huber_loss", output, target) - target);
  const Tensor near = minimum(error, delta);
  return reduced(near * (error - near * 0.5), reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        Reduction reduction) {
  const Tensor x = checked("binary_cross_entropy_with_logits", logits, target);
  return reduced(softplus(x) - x * target, reduction);
}

// A class of probability 0 adds nothing, even where its logit is -inf.
Tensor soft_cross_entropy(const Tensor& logits, const Tensor& target, Reduction reduction) {
  const Tensor logs = log_softmax(checked("soft_cross_entropy", logits, target));
  return reduced(-sum(maximum(logs, std::numeric_limits<float>::lowest()) * target, -1), reduction);
}

Tensor accuracy(const Tensor& logits, const Tensor& labels) {
  const Tensor best = argmax(logits, -1);
  if (best.shape() != labels.shape()) {
    fail("accuracy: labels {} do not suit logits {}; pass classes of shape {}", labels.spec(),
         logits.spec(), best.shape());
  }
  return mean(cast(best == labels, f64));
}

}  // namespace tandem
