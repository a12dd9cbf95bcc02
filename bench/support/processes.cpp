#include "tandem/bench/support/processes.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "tandem/runtime/internal/format.h"

namespace tandem::bench {
namespace {

std::filesystem::path own_path() { return std::filesystem::canonical("/proc/self/exe"); }

// The one that the build found, if it is still there, or else whatever the PATH has.
std::string program(const char* at_build, const char* name) {
  return std::filesystem::exists(at_build) ? at_build : name;
}

[[noreturn]] void replace_process(std::vector<std::string> words,
                                  const std::vector<std::string>& more, const char* remedy) {
  words.insert(words.end(), more.begin(), more.end());
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  fail("cannot start {} ({}); {}", words[0], std::generic_category().message(errno), remedy);
}

}  // namespace

void start_comparison(const std::string& python, const std::vector<std::string>& arguments) {
  replace_process({python.empty() ? program(TANDEM_PYTHON, "python3") : python,
                   own_path().parent_path().parent_path() / "share/tandem/peers/compare.py",
                   "--bench", own_path()},
                  arguments, "install the peers with ./run peers, or pass --python");
}

void start_ranks(int ranks, const std::vector<std::string>& arguments) {
  replace_process({program(TANDEM_MPIEXEC, "mpiexec"), "-n", std::to_string(ranks), own_path()},
                  arguments, "install MPI, or use one GPU");
}

}  // namespace tandem::bench
