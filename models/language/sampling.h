// Chooses the next token from its logits, on the host.
#pragma once

#include <cstdint>
#include <random>
#include <span>

namespace tandem {

/// They apply in this order, as in Transformers.
struct SamplingOptions {
  double temperature = 0;  ///< Divides the logits. At 0, the likeliest token is taken.
  int64_t top_k = 0;       ///< Keeps this many of the likeliest; at 0, all.
  double top_p = 1;        ///< Keeps the fewest of the likeliest whose chances add up to this.
  uint64_t seed = 0;
};

class Sampler {
 public:
  explicit Sampler(const SamplingOptions& options = {});

  /// Of equals, the lower id counts as the likelier. Throws for NaN or inf, or nothing but -inf.
  int64_t operator()(std::span<const float> logits);

 private:
  SamplingOptions options_;
  std::mt19937_64 random_;
};

}  // namespace tandem
