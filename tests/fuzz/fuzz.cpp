// The libFuzzer target of the format that TANDEM_FUZZ_FORMAT names. It keeps its files in the
// working folder, and adds valid ones to `corpus`. With no format, it lists them.
#include <fstream>
#include <iostream>

#include "tandem/runtime/settings.h"
#include "tandem/tests/fuzz/formats.h"

namespace {

const Format* chosen = nullptr;

std::filesystem::path folder() { return std::filesystem::absolute("files"); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const char* name = std::getenv("TANDEM_FUZZ_FORMAT");
  for (const Format& format : formats()) {
    if (name == nullptr) std::cout << format.name << '\n';
    if (name != nullptr && format.name == name) chosen = &format;
  }
  if (chosen == nullptr) std::exit(name == nullptr ? 0 : 2);
  tandem::set_num_threads(1);
  std::filesystem::create_directories(folder());
  std::filesystem::create_directories("corpus");
  int count = 0;
  for (const std::string& sample : chosen->samples(folder() / chosen->file))
    std::ofstream("corpus/sample-" + std::to_string(count++), std::ios::binary) << sample;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  accepts(*chosen, folder(), {reinterpret_cast<const char*>(bytes), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
