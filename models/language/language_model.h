// Llama and GPT-2 from a Hugging Face folder, and text from them. Link tandem::data.
// docs/language-models.md lists what is supported.
#pragma once

#include "tandem/graph/options.h"
#include "tandem/models/language/decoder.h"
#include "tandem/models/language/sampling.h"
#include "tandem/models/language/tokenizer.h"

namespace tandem {

/// Copies share their weights, which nothing here writes, so each thread may run its own stream.
struct LanguageModel {
  Tokenizer tokenizer;
  Decoder network;
  std::vector<int64_t> end_tokens;
};

/// Onto the default device. Matrices are stored as `format`, but the model computes in f32. With
/// q4, the token embedding and the head are q8. It calls trim_memory_cache.
LanguageModel load_language_model(const std::filesystem::path& folder,
                                  nn::WeightFormat format = f32);

/// The mean cross-entropy of each of two or more `ids`, given those before it.
double next_token_loss(const LanguageModel& model, std::span<const int64_t> ids,
                       Mode mode = Mode::graph);

struct GenerateOptions {
  int64_t max_tokens = 64;  ///< The cache is made for the prompt and these.
  SamplingOptions sampling = {};
  Mode mode = Mode::graph;
};

/// Continues a prompt, one token at a time. It ends after an end token, after `max_tokens`, or
/// when the model's context is full.
class TextStream {
 public:
  /// Throws for a prompt with no tokens, or with more than the context holds.
  TextStream(const LanguageModel& model, std::vector<int64_t> prompt_ids,
             const GenerateOptions& options = {});
  TextStream(const LanguageModel& model, std::string_view prompt,
             const GenerateOptions& options = {})
      : TextStream(model, model.tokenizer.encode(prompt), options) {}
  // A copy would share the cache.
  TextStream(const TextStream&) = delete;
  TextStream& operator=(const TextStream&) = delete;
  TextStream(TextStream&&) = default;
  TextStream& operator=(TextStream&&) = default;
  ~TextStream() = default;

  /// Draws one token, and gives the whole characters that it completes, which may be none. Gives
  /// nothing once the stream has ended.
  std::optional<std::string> next();

  /// Drops the new tokens, and reads the prompt again from position `begin` on. The sampler's
  /// numbers go on, so another continuation follows. The first `next` does this by itself.
  void restart(int64_t begin = 0);

  const std::vector<int64_t>& prompt_ids() const { return prompt_ids_; }
  /// The new ones, with any end token.
  const std::vector<int64_t>& token_ids() const { return token_ids_; }
  bool has_met_end_token() const;

 private:
  bool has_ended() const;
  void read(std::span<const int64_t> ids, int64_t begin);

  std::vector<int64_t> prompt_ids_, token_ids_, end_tokens_;
  int64_t max_tokens_;
  Sampler sampler_;
  TextDecoder text_;
  std::function<Tensor(const Tensor& tokens, const Tensor& begin)> step_;
  Tensor logits_;  // Of the last position read.
};

}  // namespace tandem
