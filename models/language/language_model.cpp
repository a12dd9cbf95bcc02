#include "tandem/models/language/language_model.h"

#include "tandem/graph/trace.h"
#include "tandem/models/language/internal/hugging_face.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/autocast.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

// A long prompt is read in pieces, which share a trace and bound the memory.
constexpr int64_t prompt_piece = 256;
// Each position that is scored has logits for the whole vocabulary.
constexpr int64_t scored_piece = 32;

void require_readable(const Decoder& network, std::span<const int64_t> ids) {
  const DecoderOptions& size = network.options;
  if (ids.empty()) fail("the prompt has no tokens; give some text");
  if (std::ssize(ids) > size.max_positions) {
    fail("the prompt has {} tokens, but the model's context length is {}; shorten it", ids.size(),
         size.max_positions);
  }
  for (const int64_t id : ids) {
    if (id < 0 || id >= size.vocab_size) {
      fail("the prompt has the token {}, but vocab_size is {}; use the model's own tokenizer", id,
           size.vocab_size);
    }
  }
}

// Up to `count` of them, as [1,positions].
Tensor piece_of(std::span<const int64_t> ids, int64_t begin, int64_t count) {
  const auto piece = ids.subspan(begin, std::min(count, std::ssize(ids) - begin));
  return tensor(piece, {1, std::ssize(piece)});
}

Decoder::Cache cache_for(const Decoder& network, int64_t capacity) {
  return network.make_cache(1, capacity, autocast_dtype().value_or(f32));
}

}  // namespace

LanguageModel load_language_model(const std::filesystem::path& folder, nn::WeightFormat format) {
  const detail::ModelConfig config = detail::read_config(folder);
  // First, so that its parsed JSON is gone before the weights come.
  const Tokenizer tokenizer(folder / "tokenizer.json");
  LanguageModel model{tokenizer, detail::read_decoder(folder, config, format), config.end_tokens};
  trim_memory_cache();
  return model;
}

double next_token_loss(const LanguageModel& model, std::span<const int64_t> ids, Mode mode) {
  const Decoder& network = model.network;
  require_readable(network, ids);
  if (ids.size() < 2) fail("a loss needs two or more tokens, but the prompt has one; lengthen it");
  const int64_t count = std::ssize(ids) - 1;
  const Decoder::Cache cache = cache_for(network, count);
  const auto summed_loss = trace(
      [&](const Tensor& tokens, const Tensor& begin, const Tensor& labels) {
        const Tensor states = network(tokens, cache, begin, tokens.size(1));
        return cross_entropy(network.logits(states), labels, Reduction::sum);
      },
      mode);
  double total = 0;
  for (int64_t at = 0; at < count; at += scored_piece) {
    total += summed_loss(piece_of(ids.first(count), at, scored_piece), tensor(at),
                         piece_of(ids.subspan(1), at, scored_piece))
                 .item<double>();
  }
  return total / static_cast<double>(count);
}

TextStream::TextStream(const LanguageModel& model, std::vector<int64_t> prompt_ids,
                       const GenerateOptions& options)
    : prompt_ids_(std::move(prompt_ids)),
      end_tokens_(model.end_tokens),
      // The last token is never read, so it takes no position.
      max_tokens_(std::min(options.max_tokens,
                           model.network.options.max_positions + 1 - std::ssize(prompt_ids_))),
      sampler_(options.sampling),
      text_(model.tokenizer) {
  require_readable(model.network, prompt_ids_);
  if (max_tokens_ < 0) fail("TextStream: max_tokens is {}; pass 0 or more", max_tokens_);
  const int64_t capacity = std::ssize(prompt_ids_) + std::max<int64_t>(max_tokens_ - 1, 0);
  step_ = trace([network = model.network, cache = cache_for(model.network, capacity)](
                    const Tensor& tokens,
                    const Tensor& begin) { return network.logits(network(tokens, cache, begin)); },
                options.mode);
}

void TextStream::read(std::span<const int64_t> ids, int64_t begin) {
  const NoGrad no_grad;
  Tensor logits;
  for (int64_t at = 0; at < std::ssize(ids); at += prompt_piece)
    logits = step_(piece_of(ids, at, prompt_piece), tensor(begin + at));
  logits = logits.to(cpu());
  logits.data();  // Waits for any kernels that are queued.
  logits_ = logits;
}

void TextStream::restart(int64_t begin) {
  if (begin < 0 || begin >= std::ssize(prompt_ids_))
    fail("restart: got position {}, but the prompt has {} tokens", begin, prompt_ids_.size());
  if (!logits_.defined()) begin = 0;
  token_ids_.clear();
  text_.finish();
  logits_ = {};
  read(std::span(prompt_ids_).subspan(begin), begin);
}

bool TextStream::has_met_end_token() const {
  return !token_ids_.empty() && std::ranges::count(end_tokens_, token_ids_.back()) != 0;
}

bool TextStream::has_ended() const {
  return std::ssize(token_ids_) == max_tokens_ || has_met_end_token();
}

std::optional<std::string> TextStream::next() {
  if (has_ended()) return std::nullopt;
  if (!logits_.defined()) restart();
  if (!token_ids_.empty())
    read(std::span(token_ids_).last(1), std::ssize(prompt_ids_) + std::ssize(token_ids_) - 1);
  token_ids_.push_back(sampler_(logits_.span<float>()));
  const std::string piece = text_.add(token_ids_.back());
  return has_ended() ? piece + text_.finish() : piece;
}

}  // namespace tandem
