// `accepts` throws, and so fails the test, at any refusal but a td::Error that names the file.
#include <random>

#include "tandem/tests/fuzz/formats.h"
#include "tandem/tests/support/checks.h"

TEST_CASE("each reader takes its own files, and refuses empty, cut-off and mislabelled ones") {
  std::vector<std::pair<std::string_view, std::string>> all;
  for (const Format& format : formats()) {
    const ScratchFolder folder;
    for (const std::string& sample : format.samples(folder / std::string(format.file)))
      all.emplace_back(format.name, sample);
  }
  for (const Format& format : formats()) {
    const ScratchFolder folder;
    format.samples(folder / std::string(format.file));
    INFO(format.name);
    CHECK_FALSE(accepts(format, folder / "", ""));
    for (const auto& entry : all) {
      const auto& [name, sample] = entry;
      INFO("given ", entry.first);
      const bool is_own =
          name == format.name || (name == "checkpoint" && format.name == "safetensors");
      CHECK(accepts(format, folder / "", sample) == is_own);
      // A list that has lost its end is a shorter list.
      if (is_own && name != "list")
        CHECK_FALSE(accepts(format, folder / "", sample.substr(0, (sample.size() / 2) + 1)));
    }
  }
}

TEST_CASE("a file with a few bytes changed is read or refused, and nothing worse") {
  std::mt19937 random(1);
  for (const Format& format : formats()) {
    const ScratchFolder folder;
    const std::vector<std::string> samples = format.samples(folder / std::string(format.file));
    int refused = 0;
    for (int round = 0; round < 150; ++round) {
      std::string bytes = samples[random() % samples.size()];
      for (int change = 0; change <= round % 3; ++change)
        bytes[random() % std::min<size_t>(bytes.size(), 1500)] = static_cast<char>(random());
      INFO(format.name, ", round ", round);
      refused += accepts(format, folder / "", bytes) ? 0 : 1;
    }
    CHECK(refused > 0);
  }
}
