#include "tandem/models/train/internal/steps.h"

#include "tandem/models/nn/gradients.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/parallel.h"

namespace tandem::detail {
namespace {

Tensor one_number(const std::string& name, const Tensor& value) {
  if (value.numel() != 1)
    fail("fit: the {} is {}; reduce it to one number, the batch's mean", name, value.spec());
  return reshape(widened(value), {});
}

// Even parts of at most a batch. As in a loader, none is left with one sample.
PoolVector<Sample> parts_of(const Sample& whole, int64_t batch) {
  const int64_t size = whole.input.size(0);
  const int64_t count = std::min(ceil_div(size, batch), batch == 1 ? size : size / 2);
  if (count <= 1) return {whole};
  PoolVector<Sample> parts;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = size * i / count;
    const int64_t end = size * (i + 1) / count;
    parts.push_back({slice(whole.input, 0, begin, end), slice(whole.target, 0, begin, end)});
  }
  return parts;
}

}  // namespace

TensorList Steps::evaluate(const Sample& batch) const {
  const Tensor output = [&] {
    const Autocast precision(options.autocast ? options.autocast : autocast_dtype());
    return model(batch.input);
  }();
  TensorList scores{one_number("loss", loss(output, batch.target))};
  const NoGrad no_grad;
  for (const auto& [name, metric] : options.metrics)
    scores.push_back(one_number(name, metric(output, batch.target)));
  return scores;
}

TensorList Steps::train(const nn::Optimizer& optimizer, const Sample& batch) const {
  const std::optional<nn::LossScaler>& scaler = options.scaler;
  std::optional<UndoLog> undo;
  if (scaler && scaler->is_dynamic()) undo.emplace();

  TensorList scores;
  TensorList gradients;
  for (const Sample& part : parts_of(batch, options.batch)) {
    Tape tape;
    TensorList own = evaluate(part);
    const double share =
        static_cast<double>(part.input.size(0)) / static_cast<double>(batch.input.size(0));
    for (Tensor& score : own) score = share == 1 ? score : score * share;
    nn::accumulate(gradients, optimizer.gradients(tape, scaler ? scaler->scale(own[0]) : own[0]));
    nn::accumulate(scores, own);
  }

  nn::LossScaler::Unscaled found{std::move(gradients), {}};
  if (scaler) found = scaler->unscale(found.gradients);
  if (options.clip_norm) found.gradients = nn::clip_grad_norm(found.gradients, *options.clip_norm);
  optimizer.step(found.gradients);
  if (scaler && undo) scaler->update(found.are_finite, *undo);
  return scores;
}

}  // namespace tandem::detail
