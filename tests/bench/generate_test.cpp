#include "tandem/models/language/language_model.h"
#include "tandem/tests/bench/program.h"
#include "tandem/tests/support/tiny_language_model.h"

TEST_CASE("generate gives the library's tokens and loss, and its times, in each mode and format") {
  const ScratchFolder folder;
  const std::string path = TinyModel::llama().write(folder / "tiny");
  const std::string command = "generate tiny --prompt \"he's the\" --tokens 5 --score";
  for (const auto& [name, format] :
       std::map<std::string, td::nn::WeightFormat>{{"bf16", td::bf16}, {"q4", td::q4}}) {
    const td::LanguageModel model = td::load_language_model(path, format);
    td::TextStream stream(model, "he's the", {.max_tokens = 5});
    std::string text;
    while (const std::optional<std::string> piece = stream.next()) text += *piece;
    const json row = rows(folder, (command + " --weights-dtype ").append(name)).at(0);
    CHECK(row["mode"] == "graph");
    CHECK(row["dtype"] == "f32");
    CHECK(row["prompt_ids"] == json{256, 263, 258});
    CHECK(row["token_ids"] == json(stream.token_ids()));
    CHECK(row["text"] == text);
    CHECK(row["prompt_loss"].get<double>() ==
          doctest::Approx(td::next_token_loss(model, stream.prompt_ids())));
    CHECK(row["prompt_s"] > 0);
    CHECK(row["token_s"] > 0);
  }
  const json each = rows(folder, command + " --top-p 0.9 --seed 1 --mode eager,async,replay,graph");
  REQUIRE(each.size() == 4);
  for (const json& row : each) CHECK(row["token_ids"] == each[0]["token_ids"]);
  CHECK(rows(folder, command + " --top-p 0.9 --seed 2")[0]["token_ids"] != each[0]["token_ids"]);
}

TEST_CASE("generate stops at an end token, and refuses what does not fit the context") {
  const ScratchFolder folder;
  TinyModel::gpt2().write(folder / "tiny");
  const json row = rows(folder, "generate tiny --prompt abc").at(0);
  CHECK(row["token_ids"].size() == 46);
  for (const std::string& words :
       {std::string("--prompt abc --tokens 47"), "--prompt " + std::string(49, 'b')}) {
    const Outcome outcome = bench(folder, "generate tiny " + words);
    CHECK(outcome.status == 1);
    CHECK(outcome.err.find("context length is 48") != std::string::npos);
  }
  folder.write("tiny/generation_config.json", json{{"eos_token_id", row["token_ids"][0]}}.dump());
  CHECK(rows(folder, "generate tiny --prompt abc")[0]["token_ids"].size() == 1);
  CHECK(bench(folder, "generate tiny --prompt abc --top-p 2").status == 2);
  CHECK(bench(folder, "generate absent --prompt abc").status == 1);
}

TEST_CASE("a prompt is taken as it was typed") {
  const ScratchFolder folder;
  TinyModel::gpt2().write(folder / "tiny");
  for (const std::string prompt : {"[[bb]]", "[b,c]", "--x=", "--prompt"}) {
    for (const char* flag : {"--prompt '", "'--prompt="}) {
      const std::string command = std::string("generate tiny --tokens 0 ").append(flag) + prompt;
      CHECK(bench(folder, command + "'").out == prompt + "\n");
    }
  }
}

TEST_CASE("generated text cannot control a terminal") {
  const ScratchFolder folder;
  TinyModel::llama().write(folder / "tiny");
  const std::string command = "generate tiny --prompt 'a\x1b\n' --tokens 200 --temperature 1000";
  const std::string text = rows(folder, command)[0]["text"];
  const auto is_control = [](uint8_t byte) { return byte < ' ' && byte != '\n' && byte != '\t'; };
  CHECK(std::ranges::any_of(text, is_control));
  const std::string printed = bench(folder, command).out;
  CHECK(printed.starts_with("a\\x1b\n"));
  CHECK(std::ranges::none_of(printed, is_control));
}

TEST_CASE("run and profile decode one token of a model folder") {
  const ScratchFolder folder;
  TinyModel::llama().write(folder / "tiny");
  const json exact = rows(folder, "run tiny --warmup 0 --iters 1");
  const json small = rows(folder, "run ./tiny/ --weights-dtype q4 --batch 2 --warmup 0 --iters 1");
  CHECK(small.at(1)["weights_dtype"] == "q4");
  CHECK(small.at(1)["parameters"] == exact.at(1)["parameters"]);
  CHECK(small.at(1)["kernels"] < small.at(0)["kernels"]);
  CHECK(
      rows(folder, "profile tiny --weights-dtype q8 --warmup 0 --iters 1")[0].contains("savings"));
  CHECK(bench(folder, "run tiny --task train").status == 2);
}
