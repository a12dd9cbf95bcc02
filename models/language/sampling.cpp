#include "tandem/models/language/sampling.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

struct Choice {
  int32_t id;
  float logit;
  double weight = 0;  // Its chance, times a constant.
};

constexpr auto is_likelier = [](const Choice& a, const Choice& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.id < b.id;
};

int64_t likeliest(std::span<const float> logits) {
  int64_t best = 0;
  float largest = -INFINITY;
  for (int64_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] <= largest) [[likely]]
      continue;
    best = id;
    largest = logits[id];
    if (std::isnan(largest)) break;
  }
  if (!std::isfinite(largest))
    fail("the model's logits are not finite; check its weights, or store them in more bits");
  return best;
}

double total_weight(const std::vector<Choice>& choices) {
  double total = 0;
  for (const Choice& choice : choices) total += choice.weight;
  return total;
}

void keep_nucleus(std::vector<Choice>& choices, double top_p) {
  const double total = total_weight(choices);
  // Together these weigh less than what is cut off, so they need no sorting.
  const double negligible = (1 - top_p) * total / static_cast<double>(choices.size() + 1);
  std::erase_if(choices, [&](const Choice& choice) { return choice.weight < negligible; });
  std::ranges::sort(choices, is_likelier);
  size_t kept = 1;
  for (double sum = choices[0].weight; kept < choices.size() && sum < top_p * total; ++kept)
    sum += choices[kept].weight;
  choices.resize(kept);
}

}  // namespace

Sampler::Sampler(const SamplingOptions& options) : options_(options), random_(options.seed) {
  const bool is_valid = std::isfinite(options.temperature) && options.temperature >= 0 &&
                        options.top_k >= 0 && options.top_p >= 0 && options.top_p <= 1;
  if (!is_valid) {
    fail(
        "sampling: got temperature {}, top_k {} and top_p {}; none may be below 0, or top_p over 1",
        options.temperature, options.top_k, options.top_p);
  }
}

int64_t Sampler::operator()(std::span<const float> logits) {
  const int64_t best = likeliest(logits);
  if (options_.temperature == 0) return best;
  std::vector<Choice> choices;
  choices.reserve(logits.size());
  for (const float logit : logits) choices.push_back({static_cast<int32_t>(choices.size()), logit});
  if (options_.top_k > 0 && options_.top_k < std::ssize(choices)) {
    std::ranges::partial_sort(choices, choices.begin() + options_.top_k, is_likelier);
    choices.resize(options_.top_k);
  }
  for (Choice& choice : choices)
    choice.weight = std::exp((double{choice.logit} - logits[best]) / options_.temperature);
  if (options_.top_p < 1) keep_nucleus(choices, options_.top_p);

  // The standard fixes the engine's numbers, but not a distribution's.
  double left = static_cast<double>(random_() >> 11U) * 0x1p-53 * total_weight(choices);
  for (const Choice& choice : choices) {
    left -= choice.weight;
    if (left < 0) return choice.id;
  }
  return best;
}

}  // namespace tandem
