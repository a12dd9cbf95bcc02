// The expected ids are those of the `tokenizers` package.
#include "tandem/models/language/tokenizer.h"

#include "tandem/tests/support/checks.h"
#include "tandem/tests/support/tiny_language_model.h"

namespace {

using Ids = std::vector<int64_t>;
using nlohmann::json;

// The tiny one, with the JSON of `changes` merged in.
td::Tokenizer tokenizer_with(const std::string& changes = "{}") {
  json file = tiny_tokenizer();
  file.merge_patch(json::parse(changes));
  return td::Tokenizer(ScratchFolder().write("tokenizer.json", file.dump()));
}

std::string steps(const std::string& first, const char* uses_regex = "false") {
  return R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [)" + first +
         R"(, {"type": "ByteLevel", "add_prefix_space": false, "use_regex": )" + uses_regex +
         "}]}}";
}

std::string split(const json& pattern, const char* behavior = "Isolated", bool inverts = false) {
  return steps(
      json{{"type", "Split"}, {"pattern", pattern}, {"behavior", behavior}, {"invert", inverts}}
          .dump());
}

}  // namespace

TEST_CASE("a tokenizer merges by rank, within GPT-2's words") {
  const td::Tokenizer tokenizer = tokenizer_with();
  CHECK(tokenizer.encode("").empty());
  CHECK(tokenizer.encode("he's the 123") == Ids{256, 263, 258, ' ', 262, '3'});
  CHECK(tokenizer.encode("aaaaaaa") == Ids{260, 259, 'a'});
  CHECK(tokenizer.encode("a   the  ") == Ids{'a', 261, 258, 261});
  CHECK(tokenizer.encode("é") == Ids{0xc3, 0xa9});
  CHECK(tokenizer.encode("xyz") == Ids{'x', 'y', 'z'});
  // U+2003 is white space, so the spaces join it. U+180E is not, and takes the last for itself.
  CHECK(tokenizer.encode("  \u2003") == Ids{261, 0xe2, 0x80, 0x83});
  CHECK(tokenizer.encode("  \u180e") == Ids{' ', ' ', 0xe1, 0xa0, 0x8e});
  check_error([&] { tokenizer.encode("ab\xe9"); }, {"not UTF-8", "byte 2"});
  // A quadratic method would take hours.
  CHECK(tokenizer.encode(std::string(200'000, 'a')) == Ids(50'000, 260));
  CHECK(tokenizer.encode(std::string(200'000, ' ')) == Ids(100'000, 261));
}

TEST_CASE("a tokenizer follows its model's settings") {
  CHECK(tokenizer_with(R"({"model": {"merges": [["a", "a"], ["h", "e"]]}})").encode("aaaahe") ==
        Ids{259, 259, 256});
  CHECK(tokenizer_with(R"({"model": {"ignore_merges": true}})").encode("xyz") == Ids{264});
  const std::string lacks_q = R"({"added_tokens": null, "model": {"vocab": {"q": null})";
  CHECK(tokenizer_with(lacks_q + "}}").encode("hqqe") == Ids{256});
  CHECK(tokenizer_with(lacks_q + R"(, "unk_token": "?"}})").encode("qqe") == Ids{'?', '?', 'e'});
  CHECK(tokenizer_with(lacks_q + R"(, "unk_token": "?", "fuse_unk": true}})").encode("qqe") ==
        Ids{'?', 'e'});
}

TEST_CASE("a tokenizer cuts text by each of its steps in turn") {
  CHECK(tokenizer_with(R"({"pre_tokenizer": {"add_prefix_space": true}})").encode("the<s> the") ==
        Ids{258, 265, 258});
  CHECK(tokenizer_with(steps(R"({"type": "Digits", "individual_digits": true})", "true"))
            .encode("  12") == Ids{261, '1', '2'});
  CHECK(tokenizer_with(split({{"Regex", R"((?i:'S)|\p{N}{1,3}|\s+)"}})).encode("00121212's") ==
        Ids{'0', '0', '1', '2', 262, 262, 263});
  // The full stop is used with Han, but is not of it.
  CHECK(tokenizer_with(split({{"Regex", R"(\p{Han})"}}, "Removed")).encode("中。") ==
        Ids{0xe3, 0x80, 0x82});
  const auto cut = [](const char* letter, const char* behavior, bool inverts = false) {
    return tokenizer_with(split({{"String", letter}}, behavior, inverts)).encode("heaa");
  };
  CHECK(cut("a", "Isolated") == Ids{256, 'a', 'a'});
  CHECK(cut("a", "Contiguous") == Ids{256, 259});
  CHECK(cut("a", "Removed") == Ids{256});
  CHECK(cut("a", "Removed", true) == Ids{'a', 'a'});
  CHECK(cut("e", "MergedWithPrevious") == Ids{256, 259});
  CHECK(cut("e", "MergedWithNext") == Ids{'h', 'e', 259});
  CHECK(cut(".", "Removed") == Ids{256, 259});
}

TEST_CASE("added tokens are found first, by their flags, and a template goes around") {
  const td::Tokenizer tokenizer = tokenizer_with(R"({
    "added_tokens": [{"content": "<s>", "special": true}, {"content": "<s>>", "special": true},
                     {"content": "<l>", "lstrip": true}, {"content": "<r>", "rstrip": true},
                     {"content": "xyz", "single_word": true}, {"content": "a<", "normalized": true}],
    "post_processor": {"type": "Sequence", "processors": [{"type": "ByteLevel"}, {
      "type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [265]}},
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]}]}})");
  CHECK(tokenizer.encode("he") == Ids{265, 256});
  CHECK(tokenizer.encode("<s>><s>", false) == Ids{266, 265});
  CHECK(tokenizer.encode("a \n<l> <r>\u2003 b", false) == Ids{'a', 267, ' ', 268, 'b'});
  CHECK(tokenizer.encode("xyz éxyz", false) == Ids{264, ' ', 0xc3, 0xa9, 'x', 'y', 'z'});
  CHECK(tokenizer.encode("a<s>a<", false) == Ids{'a', 265, 269});
  CHECK(tokenizer.decode(Ids{265, 267, 258, 9999}) == "<l> the");
  CHECK(tokenizer.decode(Ids{265, 258}, true) == "<s> the");
}

TEST_CASE("an added token that strips spaces is not found in those that another has stripped") {
  const td::Tokenizer tokenizer = tokenizer_with(R"({"added_tokens": [
    {"content": "<s>", "rstrip": true}, {"content": "\n", "lstrip": true}]})");
  CHECK(tokenizer.encode("<s>\n.") == Ids{265, '.'});
}

TEST_CASE("decoding gives whole characters, and U+FFFD for bytes that make none") {
  const td::Tokenizer tokenizer = tokenizer_with();
  td::TextDecoder decoder(tokenizer);
  for (const int64_t byte : {0xf0, 0x9f, 0x99}) CHECK(decoder.add(byte).empty());
  CHECK(decoder.add(0x82) == "🙂");
  CHECK(decoder.finish().empty());
  CHECK(tokenizer.decode(Ids{0xe2, 0x82, 'a', 0xed, 0xa0, 0xff, 0xf0, 0x9f}) ==
        "\ufffda\ufffd\ufffd\ufffd\ufffd");
}

TEST_CASE("a tokenizer refuses by name what it does not support") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"model": {"type": "Unigram"}})", "model.type"},
      {R"({"model": {"byte_fallback": true}})", "byte_fallback"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"merges": ["x y"]}})", "lacks \"xy\""},
      {R"({"model": {"vocab": {"qq": 3}}})", "two tokens"},
      {R"({"normalizer": {"type": "NFC"}})", "NFC"},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "Metaspace"},
      {R"({"pre_tokenizer": null})", "ByteLevel"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
      {R"({"truncation": {"max_length": 8}})", "truncation"},
      {split({{"Regex", R"(\h+)"}}), R"(\h)"},
      {split({{"Regex", "a{1,3}+"}}), "}+"},
      {split({{"Regex", "a{2}?"}}), "}?"},
      {split({{"Regex", "(a"}}), "pretokenizers[0].pattern.Regex"}};
  for (const auto& entry : cases)
    check_error([&] { tokenizer_with(entry.first); }, {"tokenizer.json", entry.second});
  check_error(
      [] { tokenizer_with(split({{"Regex", "(a+)+$"}})).encode(std::string(60, 'a') + "b"); },
      {"pattern"});
}
