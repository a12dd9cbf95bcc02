#include "tandem/models/language/internal/added_tokens.h"

#include "tandem/models/language/internal/utf8.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {

// As in the `tokenizers` package, an id follows from the token's place, whatever the file says.
AddedTokens::AddedTokens(const Setting& list, const BytePairs& vocabulary) {
  constexpr size_t max_bytes = 1024;
  std::map<std::string, int64_t> ids;
  int64_t next_id = vocabulary.size();
  for (const Setting& item : list.items()) {
    const std::string text = item["content"].text();
    if (text.empty()) continue;
    if (text.size() > max_bytes) item["content"].fail("is longer than the limit of 1024 bytes");
    const int64_t id = ids.try_emplace(text, vocabulary.find(text).value_or(next_id)).first->second;
    next_id = std::max(next_id, id + 1);
    if (const int64_t stated = item["id"].integer(0, max_token_id, id); stated != id)
      warn(fmt::format("the added token '{}' gets the id {}, not its stated {}", text, id, stated));
    const bool is_special = item["special"].flag(false);
    tokens_[id] = {text,
                   is_special,
                   item["single_word"].flag(false),
                   item["lstrip"].flag(false),
                   item["rstrip"].flag(false),
                   item["normalized"].flag(!is_special)};
  }
  for (const auto& [text, id] : ids)
    (tokens_.at(id).is_normalized ? normalized_ : raw_).emplace_back(text, id);
}

const AddedTokens::Token* AddedTokens::find(int64_t id) const {
  const auto found = tokens_.find(id);
  return found != tokens_.end() ? &found->second : nullptr;
}

// Each byte narrows the range of those that still match. One that ends there sorts first.
const AddedTokens::Sought::value_type* AddedTokens::longest_at(const Sought& sought,
                                                               std::string_view text) {
  const Sought::value_type* longest = nullptr;
  std::ranges::subrange left(sought);
  for (size_t i = 0; i < text.size() && !left.empty(); ++i) {
    left = std::ranges::equal_range(left, static_cast<uint8_t>(text[i]), {}, [i](const auto& own) {
      return static_cast<uint8_t>(own.first[i]);
    });
    if (!left.empty() && left.front().first.size() == i + 1) {
      longest = &left.front();
      left.advance(1);
    }
  }
  return longest;
}

void AddedTokens::split(const Sought& sought, std::string_view text, std::vector<int64_t>& ids,
                        const Visitor& encode_rest) const {
  // The length of the letter that ends or starts at a place, if it is of this kind.
  const auto before = [&](size_t at, const Pattern& kind) {
    const std::string_view letter = at > 0 ? last_letter(text.substr(0, at)) : "";
    return kind.is_found_in(letter) ? letter.size() : 0;
  };
  const auto after = [&](size_t at, const Pattern& kind) {
    const std::string_view letter = at < text.size() ? first_letter(text.substr(at)) : "";
    return kind.is_found_in(letter) ? letter.size() : 0;
  };
  size_t done = 0;
  size_t spaces_end = 0;  // Kept, so that a run of spaces is measured once.
  for (size_t at = 0; at < text.size() && !sought.empty();) {
    const auto* match = longest_at(sought, text.substr(at));
    size_t begin = at;
    at += match != nullptr ? match->first.size() : 1;
    if (match == nullptr) continue;
    const Token& token = tokens_.at(match->second);
    if (token.is_whole_word && before(begin, word_letter_) + after(at, word_letter_) > 0) continue;
    while (token.strips_left && begin > done && before(begin, space_) > 0)
      begin -= before(begin, space_);
    if (begin > done) encode_rest(text.substr(done, begin - done));
    // One that strips leftwards may lie wholly in what the last one stripped.
    if (!token.strips_left || at > done) ids.push_back(match->second);
    spaces_end = std::max(spaces_end, at);
    while (token.strips_right && after(spaces_end, space_) > 0)
      spaces_end += after(spaces_end, space_);
    done = token.strips_right ? spaces_end : at;
  }
  if (done < text.size()) encode_rest(text.substr(done));
}

void AddedTokens::encode(std::string_view text, std::vector<int64_t>& ids,
                         const Visitor& encode_rest) const {
  split(raw_, text, ids,
        [&](std::string_view between) { split(normalized_, between, ids, encode_rest); });
}

}  // namespace tandem::detail
