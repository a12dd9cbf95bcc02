// Byte-level BPE, from a Hugging Face tokenizer.json. Link tandem::data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

/// Gives the ids and the text that the `tokenizers` package does. Copies share their tables, and
/// threads may share one.
class Tokenizer {
 public:
  /// Throws for a setting that is not supported, and names it.
  explicit Tokenizer(const std::filesystem::path& path);

  /// `text` is UTF-8. `adds_template` puts the file's special tokens around it, if it has any.
  std::vector<int64_t> encode(std::string_view text, bool adds_template = true) const;

  /// Always UTF-8: bytes that make no character become U+FFFD. An unknown id gives nothing.
  std::string decode(std::span<const int64_t> ids, bool keeps_special = false) const;

 private:
  friend class TextDecoder;
  struct Parts;

  std::shared_ptr<const Parts> parts_;
};

/// Decodes one token at a time. Its pieces are whole characters, and add up to Tokenizer::decode.
class TextDecoder {
 public:
  explicit TextDecoder(Tokenizer tokenizer, bool keeps_special = false)
      : tokenizer_(std::move(tokenizer)), keeps_special_(keeps_special) {}

  /// The text that this token completes, which may be none.
  std::string add(int64_t id);
  /// U+FFFD if a character was left unfinished. It may then start again.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  bool keeps_special_;
  std::string pending_;
};

}  // namespace tandem
