#include "tandem/models/train/internal/steps.h"

#include "tandem/models/nn/gradients.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/internal/rounding.h"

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

// One reduction takes the gradients and the scores, and also averages what the forward pass wrote,
// such as batch norm's statistics. So all ranks keep the same state.
void reduce(const Communicator& ranks, std::optional<DType> sent_as, double share,
            TensorList& gradients, TensorList& scores, PoolVector<UndoLog::Entry> written) {
  std::erase_if(written, [](const auto& entry) { return !is_float(entry.variable.dtype()); });
  const NoGrad no_grad;
  TensorList own;
  for (const Tensor& gradient : gradients)
    own.push_back(gradient.defined() && sent_as ? cast(gradient, *sent_as) : gradient);
  own.insert(own.end(), scores.begin(), scores.end());
  for (const auto& entry : written) own.push_back(widened(entry.variable) * share);
  const TensorList sums = ranks.all_reduce(own);
  auto sum = sums.begin();
  for (Tensor& gradient : gradients) {
    if (gradient.defined()) gradient = cast(*sum, gradient.dtype());
    ++sum;
  }
  for (Tensor& score : scores) score = *sum++;
  for (const auto& entry : written) entry.variable.assign(cast(*sum++, entry.variable.dtype()));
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

TensorList Steps::train(const nn::Optimizer& optimizer, const Sample& batch, double share) const {
  const std::optional<nn::LossScaler>& scaler = options.scaler;
  std::optional<UndoLog> undo;
  if (scaler && scaler->is_dynamic()) undo.emplace();

  const Communicator* ranks = ranks_of(options);
  std::optional<UndoLog> written;
  if (ranks != nullptr) written.emplace();

  TensorList scores;
  TensorList gradients;
  for (const Sample& part :
       parts_of(batch, ceil_div(options.batch, ranks != nullptr ? ranks->size() : 1))) {
    Tape tape;
    TensorList own = evaluate(part);
    const double weight =
        share * static_cast<double>(part.input.size(0)) / static_cast<double>(batch.input.size(0));
    for (Tensor& score : own) score = weight == 1 && ranks == nullptr ? score : score * weight;
    nn::accumulate(gradients, optimizer.gradients(tape, scaler ? scaler->scale(own[0]) : own[0]));
    nn::accumulate(scores, own);
  }

  if (written) reduce(*ranks, options.reduce_dtype, share, gradients, scores, written->take());
  written.reset();

  nn::LossScaler::Unscaled found{std::move(gradients), {}};
  if (scaler) found = scaler->unscale(found.gradients);
  if (options.clip_norm) found.gradients = nn::clip_grad_norm(found.gradients, *options.clip_norm);
  optimizer.step(found.gradients);
  if (scaler && undo) scaler->update(found.are_finite, *undo);
  return scores;
}

}  // namespace tandem::detail
