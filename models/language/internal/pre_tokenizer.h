// Cuts text into the words within which bytes may merge.
#pragma once

#include "tandem/models/language/internal/json_settings.h"
#include "tandem/models/language/internal/pattern.h"

namespace tandem::detail {

class PreTokenizer {
 public:
  using Visitor = std::function<void(std::string_view)>;

  /// From tokenizer.json's `pre_tokenizer`, which must have one ByteLevel step.
  explicit PreTokenizer(const Setting& setting);

  /// Each word has a letter for each of its bytes, as the vocabulary does.
  void for_each_word(std::string_view text, const Visitor& visit) const;

 private:
  /// Hands each of a text's parts on.
  using Step = std::function<void(std::string_view, const Visitor&)>;

  void add_steps(const Setting& setting);
  void run_from(size_t step, std::string_view text, const Visitor& visit) const;

  std::vector<Step> steps_;
  int byte_levels_ = 0;
};

}  // namespace tandem::detail
