#include "tandem/models/language/internal/byte_pairs.h"

#include <nlohmann/json.hpp>

#include <numeric>
#include <queue>

#include "tandem/models/language/internal/utf8.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

// "a b", or ["a", "b"].
std::optional<std::array<std::string, 2>> parts_of(const nlohmann::json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string())
    return {{merge[0].get<std::string>(), merge[1].get<std::string>()}};
  if (!merge.is_string()) return std::nullopt;
  const auto& text = merge.get_ref<const std::string&>();
  if (std::ranges::count(text, ' ') != 1) return std::nullopt;
  return {{text.substr(0, text.find(' ')), text.substr(text.find(' ') + 1)}};
}

}  // namespace

BytePairs::BytePairs(const Setting& model)
    : fuses_unknown_(model["fuse_unk"].flag(false)),
      ignores_merges_(model["ignore_merges"].flag(false)) {
  model["type"].allow_only(R"("BPE")");
  model["dropout"].allow_only("0");
  model["byte_fallback"].allow_only("false");
  model["continuing_subword_prefix"].allow_only(R"("")");
  model["end_of_word_suffix"].allow_only(R"("")");
  read_vocabulary(model["vocab"]);
  read_merges(model["merges"]);
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte)
    byte_ids_[byte] = find(letter_of_byte(byte));
  if (const Setting unknown = model["unk_token"]; !unknown.is_null()) {
    unknown_ = find(unknown.text());
    if (!unknown_ && std::ranges::count(byte_ids_, std::optional<int64_t>()) != 0)
      unknown.expect("in the vocabulary, which lacks some bytes");
  }
}

void BytePairs::read_vocabulary(const Setting& vocabulary) {
  if (!vocabulary.json().is_object()) vocabulary.expect("an object of tokens and their ids");
  tokens_.reserve(vocabulary.json().size());
  // An object's keys come sorted.
  for (const auto& [text, id] : vocabulary.json().get_ref<const nlohmann::json::object_t&>()) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > max_token_id)
      vocabulary.fail(
          fmt::format("gives {} the id {}, not 0 to {}", excerpt(text), excerpt(id), max_token_id));
    tokens_.push_back({text, id.get<int32_t>()});
  }
  by_id_.resize(tokens_.size());
  std::iota(by_id_.begin(), by_id_.end(), 0);
  const auto id_at = [&](int32_t place) { return tokens_[place].id; };
  std::ranges::sort(by_id_, {}, id_at);
  if (const auto twice = std::ranges::adjacent_find(by_id_, {}, id_at); twice != by_id_.end())
    vocabulary.fail(fmt::format("gives the id {} to two tokens", id_at(*twice)));
}

void BytePairs::read_merges(const Setting& merges) {
  if (!merges.is_list()) merges.expect("a list");
  merges_.reserve(merges.json().size());
  for (const nlohmann::json& merge : merges.json()) {
    if (merge.is_string() && merge.get_ref<const std::string&>().starts_with("#version")) continue;
    const auto parts = parts_of(merge);
    if (!parts) merges.fail(fmt::format("has {}, which is not two tokens", excerpt(merge)));
    const auto id_of = [&](const std::string& text) {
      if (const std::optional<int64_t> id = find(text)) return static_cast<int32_t>(*id);
      merges.fail(
          fmt::format("has {}, but the vocabulary lacks {}", excerpt(merge), excerpt(text)));
    };
    const auto& [left, right] = *parts;
    merges_.push_back(
        {{id_of(left), id_of(right)}, static_cast<int32_t>(merges_.size()), id_of(left + right)});
  }
  // Of a pair that is listed twice, the later one counts.
  std::ranges::sort(merges_, {}, [](const Merge& own) { return std::pair(own.parts, -own.rank); });
}

std::optional<int64_t> BytePairs::find(std::string_view token) const {
  const auto found = std::ranges::lower_bound(
      tokens_, token, {}, [](const Token& own) { return std::string_view(own.text); });
  if (found == tokens_.end() || found->text != token) return std::nullopt;
  return found->id;
}

std::string_view BytePairs::token(int64_t id) const {
  const auto found = std::ranges::lower_bound(
      by_id_, id, {}, [&](int32_t place) { return int64_t{tokens_[place].id}; });
  if (found == by_id_.end() || tokens_[*found].id != id) return {};
  return tokens_[*found].text;
}

const BytePairs::Merge* BytePairs::merge_of(int32_t left, int32_t right) const {
  const std::pair parts(left, right);
  const auto found = std::ranges::lower_bound(merges_, parts, {}, &Merge::parts);
  return found != merges_.end() && found->parts == parts ? &*found : nullptr;
}

// With no unknown token, a byte that the vocabulary lacks is left out.
std::vector<int32_t> BytePairs::letters_of(std::string_view word) const {
  std::vector<int32_t> letters;
  for (bool was_known = true; !word.empty(); word.remove_prefix(first_letter(word).size())) {
    const std::optional<int64_t> id = byte_ids_[byte_of_letter(first_letter(word)).value_or(0)];
    if (id) letters.push_back(static_cast<int32_t>(*id));
    if (!id && unknown_ && (was_known || !fuses_unknown_))
      letters.push_back(static_cast<int32_t>(*unknown_));
    was_known = id.has_value();
  }
  return letters;
}

void BytePairs::encode(std::string_view word, std::vector<int64_t>& ids) const {
  if (const std::optional<int64_t> whole = ignores_merges_ ? find(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  // A linked list, in which a merged token takes the place of its left part.
  constexpr int32_t gone = -1;
  std::vector<int32_t> symbols = letters_of(word);
  const auto count = static_cast<int32_t>(symbols.size());
  std::vector<int32_t> previous(count);
  std::vector<int32_t> next(count);
  std::iota(previous.begin(), previous.end(), -1);
  std::iota(next.begin(), next.end(), 1);
  const auto merge_at = [&](int32_t at) {
    return at < 0 || next[at] == count ? nullptr : merge_of(symbols[at], symbols[next[at]]);
  };

  using Candidate = std::array<int32_t, 3>;  // Rank, place and result.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto offer = [&](int32_t at) {
    if (const Merge* merge = merge_at(at)) candidates.push({merge->rank, at, merge->result});
  };
  for (int32_t at = 0; at < count; ++at) offer(at);
  while (!candidates.empty()) {
    const auto [rank, at, result] = candidates.top();
    candidates.pop();
    if (const Merge* merge = merge_at(at); merge == nullptr || merge->result != result) continue;
    symbols[at] = result;
    symbols[next[at]] = gone;
    next[at] = next[next[at]];
    if (next[at] < count) previous[next[at]] = at;
    offer(previous[at]);
    offer(at);
  }
  for (int32_t at = 0; at < count; at = next[at]) ids.push_back(symbols[at]);
}

}  // namespace tandem::detail
