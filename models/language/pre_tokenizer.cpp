#include "tandem/models/language/internal/pre_tokenizer.h"

#include "tandem/models/language/internal/utf8.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

// What becomes of a match.
enum class Behavior : uint8_t { removed, isolated, with_previous, with_next, contiguous };

Behavior behavior_of(const Setting& setting) {
  constexpr auto names = std::to_array<std::string_view>(
      {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"});
  const auto* found = std::ranges::find(names, setting.text("Isolated"));
  if (found == names.end())
    setting.refuse("Removed, Isolated, MergedWithPrevious, MergedWithNext or Contiguous");
  return static_cast<Behavior>(found - names.begin());
}

Pattern pattern_of(const Setting& setting) {
  if (!setting["String"].is_null()) return Pattern::literal(setting["String"].text());
  const std::string source = setting["Regex"].text();
  try {
    return Pattern(source);
  } catch (const Error& error) {
    setting["Regex"].fail(fmt::format("cannot be used: {}", error.what()));
  }
}

struct Splitter {
  Pattern pattern;
  Behavior behavior = Behavior::isolated;
  bool inverts = false;

  bool joins(bool was_match, bool is_match) const {
    return (behavior == Behavior::contiguous && was_match == is_match) ||
           (behavior == Behavior::with_previous && is_match && !was_match) ||
           (behavior == Behavior::with_next && was_match && !is_match);
  }

  void operator()(std::string_view text, const PreTokenizer::Visitor& visit) const {
    size_t begin = 0;  // Of the part that is growing.
    size_t end = 0;
    bool was_match = false;
    const auto finish = [&] {
      if (begin < end && (behavior != Behavior::removed || !was_match))
        visit(text.substr(begin, end - begin));
      begin = end;
    };
    const auto advance = [&](size_t to, bool is_match) {
      if (!joins(was_match, is_match)) finish();
      end = to;
      was_match = is_match;
    };
    pattern.for_each_match(text, [&](size_t first, size_t last) {
      if (first > end) advance(first, inverts);
      advance(last, !inverts);
    });
    if (end < text.size()) advance(text.size(), inverts);
    finish();
  }
};

void add_prefix_space(std::string_view text, const PreTokenizer::Visitor& visit) {
  visit(text.starts_with(' ') ? std::string(text) : " " + std::string(text));
}

void spell_bytes(std::string_view text, const PreTokenizer::Visitor& visit) {
  std::string letters;
  for (const char byte : text) letters += letter_of_byte(byte);
  visit(letters);
}

}  // namespace

PreTokenizer::PreTokenizer(const Setting& setting) {
  if (!setting.is_null()) add_steps(setting);
  if (byte_levels_ != 1)
    setting.fail("must have one ByteLevel step; only byte-level BPE is supported");
}

void PreTokenizer::add_steps(const Setting& setting) {
  constexpr size_t max_steps = 64;
  if (steps_.size() >= max_steps) setting.fail("is past the limit of 64 steps");
  const std::string type = setting["type"].text();
  if (type == "Sequence") {
    for (const Setting& step : setting["pretokenizers"].items()) add_steps(step);
  } else if (type == "Split") {
    steps_.emplace_back(Splitter{pattern_of(setting["pattern"]), behavior_of(setting["behavior"]),
                                 setting["invert"].flag(false)});
  } else if (type == "Digits") {
    steps_.emplace_back(
        Splitter{Pattern(setting["individual_digits"].flag(false) ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (type == "ByteLevel") {
    ++byte_levels_;
    if (setting["add_prefix_space"].flag()) steps_.emplace_back(add_prefix_space);
    if (setting["use_regex"].flag(true)) {
      steps_.emplace_back(Splitter{Pattern(
          R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)")});
    }
    steps_.emplace_back(spell_bytes);
  } else {
    setting["type"].refuse("ByteLevel, Digits, Split or Sequence");
  }
}

void PreTokenizer::for_each_word(std::string_view text, const Visitor& visit) const {
  if (!text.empty()) run_from(0, text, visit);
}

void PreTokenizer::run_from(size_t step, std::string_view text, const Visitor& visit) const {
  if (step == steps_.size()) {
    visit(text);
  } else {
    steps_[step](text, [&](std::string_view part) { run_from(step + 1, part, visit); });
  }
}

}  // namespace tandem::detail
