// What a release stored or accepted, in tests/compatibility/, against today's bench.
#include <sstream>

#include "tandem/tests/bench/program.h"

namespace {

constexpr std::array releases{"1.0", "2.0"};

std::string stored(const std::string& folder, const std::string& name) {
  return read_file(TANDEM_SOURCE_DIR "/tests/compatibility/" + folder + "/" + name);
}

void check_fields(const json& before, const json& now, const std::string& path) {
  INFO(path);
  if (before.is_null()) return;
  REQUIRE(std::string(now.type_name()) == before.type_name());
  if (before.is_array() && !before.empty()) check_fields(before[0], now.at(0), path + "[0]");
  if (!before.is_object()) return;
  for (const auto& field : before.items()) {
    // Instruction counts need the system's leave, and oneDNN is optional.
    if (field.key() != "instructions" && field.key() != "oneDNN")
      check_fields(field.value(), now.value(field.key(), json()), path + "." + field.key());
  }
}

void check_results(const std::string& release) {
  const ScratchFolder folder;
  folder.write("old.json", stored(release, "results.json"));
  CHECK(bench(folder, "report old.json --output page.html").status == 0);
  CHECK(bench(folder, "diff old.json old.json").status == 0);
  const json old = json::parse(stored(release, "results.json"));
  for (json row : old.at("results")) {
    const std::string command = row.at("command");
    row.erase("command");
    const json now = json::parse(bench(folder, command + " --json").out);
    check_fields(row, now.at("results").back(), command);
    check_fields(old.at("machine"), now.at("machine"), "machine");
  }
}

void check_flags(const std::string& release) {
  const ScratchFolder folder;
  std::istringstream lines(stored(release, "flags.txt"));
  for (std::string command, flags;
       std::getline(lines, command, ':') && std::getline(lines, flags);) {
    std::string help = bench(folder, command + " --help").out;
    std::ranges::replace_if(help, [](char letter) { return letter == ',' || letter == '\n'; }, ' ');
    std::istringstream words(flags);
    for (std::string flag; words >> flag;)
      CHECK_MESSAGE(help.find(flag + " ") != std::string::npos, command, " ", flag);
  }
}

}  // namespace

// Each was saved at step 5: the first two of one run with Adam, and the last of one with SGD.
TEST_CASE("each stored checkpoint resumes with the steps that it would have taken") {
  for (const auto& [source, version, run] :
       {std::tuple("1.0", "1", "1.0"), {"checkpoint-2", "2", "1.0"}, {"2.0", "2", "2.0"}}) {
    INFO(std::string(source));
    const Values unbroken = json::parse(stored(run, "unbroken_losses.json"));
    const ScratchFolder folder;
    folder.write("saved", stored(source, "checkpoint.safetensors"));
    CHECK(td::peek_safetensors(folder / "saved").metadata.at("tandem.format_version") == version);
    const json row = rows(folder, "fit mlp --data synthetic --resume saved --steps 8").at(0);
    CHECK(row.at("first_step") == 5);
    // Other kernels and vector widths move these by about 1e-7.
    CHECK(relative_error(row.at("step_losses"), Values(unbroken.begin() + 5, unbroken.end())) <
          1e-5);
    const td::TensorFile saved = td::load_safetensors(folder / "saved");
    CHECK(saved.metadata.at("tandem.format_version") == "2");
    if (row.at("optimizer") == "adam")
      CHECK(same(saved.tensors.at("training/optimizer/3.bias/step"), {8}));
  }
}

TEST_CASE("each release's results open, and its commands still give each field") {
  for (const std::string release : releases) {
    INFO(release);
    check_results(release);
  }
}

TEST_CASE("each release's flags are still there") {
  for (const std::string release : releases) {
    INFO(release);
    check_flags(release);
  }
}

TEST_CASE("the zoo's Variables keep the names and shapes that release 1.0 saved them under") {
  const td::nn::ShapesOnly shapes_only;
  std::istringstream lines(stored("1.0", "zoo_state_hashes.txt"));
  std::string model;
  for (uint32_t before = 0; lines >> model >> before;) {
    const td::zoo::ModelInfo& info = *td::zoo::find_model(model);
    uint32_t hash = 0;
    for (const auto& [name, variable] : info.make(info.size).state()) {
      for (const char letter : name + to_string(variable.shape())) hash = (31 * hash) + letter;
    }
    CHECK_MESSAGE(hash == before, model);
  }
  CHECK_FALSE(model.empty());
}
