#include "tandem/models/train/internal/scoring.h"

#include <cmath>

#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace detail {

Loader loader_for(const Dataset& data, LoaderOptions own, const FitOptions& options) {
  own.workers = options.workers;
  if (const Communicator* ranks = ranks_of(options)) {
    own.rank = ranks->rank();
    own.ranks = ranks->size();
  }
  return Loader(data, own);
}

std::vector<double> summed_over_ranks(const std::vector<double>& own, const FitOptions& options) {
  const Communicator* ranks = ranks_of(options);
  if (ranks == nullptr) return own;
  const DeviceScope on_host(cpu());
  return ranks->all_reduce({tensor(own)})[0].to_vector<double>();
}

LabelCounts label_counts(const Tensor& target) {
  if (!may_be_padded(target)) return {};
  return {static_cast<double>(target.numel()), counted_labels(target).item<double>()};
}

Means::Means(const Steps& steps) : names_{"loss"}, has_classes_(steps.has_classes) {
  const FitOptions& options = steps.options;
  for (const auto& [name, metric] : options.metrics) names_.push_back(name);
  if (options.metrics.contains("loss")) fail("fit: a metric is named loss; rename it");
  clear();
}

Scores Means::add(const TensorList& values, int64_t examples, const LabelCounts& labels) {
  auto weight = static_cast<double>(examples);
  if (*has_classes_ && labels.all != 0) weight = weight * labels.counted / labels.all;
  Scores own;
  for (size_t i = 0; i < names_.size(); ++i) {
    own[names_[i]] = values[i].item<double>();
    if (weight != 0) sums[i] += own[names_[i]] * weight;
  }
  sums.back() += weight;
  return own;
}

Scores Means::get() const {
  Scores means;
  for (size_t i = 0; i < names_.size() && sums.back() != 0; ++i)
    means[names_[i]] = sums[i] / sums.back();
  return means;
}

std::vector<double> Means::sums_over_whole_examples() const {
  std::vector<double> whole = sums;
  whole.back() = std::ceil(sums.back());
  for (size_t i = 0; i < names_.size() && sums.back() != 0; ++i)
    whole[i] *= whole.back() / sums.back();
  return whole;
}

FedStep evaluation_step(const Steps& steps) {
  return fed(steps,
             [steps](const Sample& batch, double, const Tensor&) { return steps.evaluate(batch); });
}

std::optional<Scores> scores_over(const Dataset& data, const FedStep& step, const Steps& steps) {
  const FitOptions& options = steps.options;
  const nn::ModeScope evaluating = steps.model.in_mode(false);
  const NoGrad no_grad;
  Means means(steps);
  Loader loader = loader_for(data, {.batch = options.batch, .shuffle = false}, options);
  bool is_cut_short = false;
  while (const std::optional<Sample> batch = loader.next()) {
    is_cut_short = is_interrupted(options);
    if (is_cut_short) break;
    if (loader.share().own > 0)
      means.add(step(*batch, 1, {}), loader.share().own, label_counts(batch->target));
  }
  if (summed_over_ranks({is_cut_short ? 1. : 0.}, options)[0] != 0) return std::nullopt;
  means.sums = summed_over_ranks(means.sums, options);
  return means.get();
}

}  // namespace detail

ScoreFunction::ScoreFunction(Tensor (*loss)(const Tensor&, const Tensor&, Reduction))
    : function([loss](const Tensor& a, const Tensor& b) { return loss(a, b, Reduction::mean); }) {}

Scores evaluate(const nn::AnyModule& model, const ScoreFunction& loss, const Dataset& data,
                const FitOptions& options) {
  const detail::Steps steps{model, loss, options};
  return detail::scores_over(data, detail::evaluation_step(steps), steps).value_or(Scores());
}

}  // namespace tandem
