#include "tandem/models/language/tokenizer.h"

#include "tandem/models/language/internal/added_tokens.h"
#include "tandem/models/language/internal/pre_tokenizer.h"
#include "tandem/models/language/internal/utf8.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

using detail::Setting;

constexpr std::string_view replacement_letter = "\xef\xbf\xbd";

// The ids that a post-processor puts around a text's own.
struct TokenTemplate {
  std::vector<int64_t> before, after;
  bool is_read = false;

  void read(const Setting& processor) {
    if (processor.is_null()) return;
    const std::string type = processor["type"].text();
    if (type == "Sequence") {
      for (const Setting& inner : processor["processors"].items()) read(inner);
    } else if (type == "TemplateProcessing") {
      if (std::exchange(is_read, true)) processor.fail("is a second template; one is supported");
      read_pieces(processor["single"], processor["special_tokens"]);
    } else if (type != "ByteLevel") {  // Which changes only offsets.
      processor["type"].refuse("TemplateProcessing, ByteLevel or Sequence");
    }
  }

  void read_pieces(const Setting& pieces, const Setting& special_tokens) {
    constexpr size_t max_ids = 1024;
    int texts = 0;
    for (const Setting& piece : pieces.items()) {
      if (!piece["Sequence"].is_null()) {
        piece["Sequence"]["id"].allow_only(R"("A")");
        ++texts;
        continue;
      }
      const Setting ids = special_tokens[piece["SpecialToken"]["id"].text()]["ids"];
      if (!ids.is_list()) ids.expect("a list");
      for (const Setting& id : ids.items())
        (texts == 0 ? before : after).push_back(id.integer(0, detail::max_token_id));
      if (before.size() + after.size() > max_ids) pieces.fail("adds over 1024 tokens");
    }
    if (texts != 1) pieces.fail("must hold the text once");
  }
};

// Checks what needs no table first, so that another kind of tokenizer is refused for what it is.
Setting supported_tokenizer(const std::filesystem::path& path) {
  const Setting file(path);
  file["model"]["type"].allow_only(R"("BPE")");
  const Setting normalizer = file["normalizer"];
  if (!normalizer.is_null() &&
      (normalizer["type"].text() != "Sequence" || !normalizer["normalizers"].items().empty()))
    normalizer.refuse("null");
  file["truncation"].allow_only();
  file["padding"].allow_only();
  return file;
}

// A token with any letter that stands for no byte stands for itself.
std::string bytes_of_token(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const std::string_view letter = detail::first_letter(rest);
    const std::optional<uint8_t> byte = detail::byte_of_letter(letter);
    if (!byte) return std::string(token);
    bytes += static_cast<char>(*byte);
    rest.remove_prefix(letter.size());
  }
  return bytes;
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(const Setting& file)
      : words(file["pre_tokenizer"]), pairs(file["model"]), added(file["added_tokens"], pairs) {
    file["decoder"]["type"].allow_only(R"("ByteLevel")");
    around.read(file["post_processor"]);
  }

  detail::PreTokenizer words;
  detail::BytePairs pairs;
  detail::AddedTokens added;
  TokenTemplate around;
};

Tokenizer::Tokenizer(const std::filesystem::path& path)
    : parts_(std::make_shared<const Parts>(supported_tokenizer(path))) {}

std::vector<int64_t> Tokenizer::encode(std::string_view text, bool adds_template) const {
  constexpr size_t max_bytes = size_t{1} << 30U;
  if (text.size() > max_bytes)
    fail("encode: the text has {} bytes; the limit is {}", text.size(), max_bytes);
  detail::require_utf8(text);
  const TokenTemplate& around = parts_->around;
  std::vector<int64_t> ids;
  if (adds_template) ids = around.before;
  parts_->added.encode(text, ids, [&](std::string_view between) {
    parts_->words.for_each_word(between,
                                [&](std::string_view word) { parts_->pairs.encode(word, ids); });
  });
  if (adds_template) ids.insert(ids.end(), around.after.begin(), around.after.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const int64_t> ids, bool keeps_special) const {
  TextDecoder decoder(*this, keeps_special);
  std::string text;
  for (const int64_t id : ids) text += decoder.add(id);
  return text + decoder.finish();
}

std::string TextDecoder::add(int64_t id) {
  using Kind = detail::Utf8Start::Kind;
  const Tokenizer::Parts& parts = *tokenizer_.parts_;
  const detail::AddedTokens::Token* added = parts.added.find(id);
  if (added != nullptr && added->is_special && !keeps_special_) return "";
  pending_ += bytes_of_token(added != nullptr ? added->text : parts.pairs.token(id));
  std::string text;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    const auto [bytes, kind] = detail::utf8_start(rest);
    if (kind == Kind::cut_off) break;
    text += kind == Kind::whole ? rest.substr(0, bytes) : replacement_letter;
    rest.remove_prefix(bytes);
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string TextDecoder::finish() {
  return std::string(std::exchange(pending_, "").empty() ? "" : replacement_letter);
}

}  // namespace tandem
