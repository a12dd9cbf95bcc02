// Hands over to peers/compare.py, which drives this program and the other frameworks in turn.
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "tandem/bench/commands.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::bench {

void compare_command(const Flags& flags) {
  const std::filesystem::path self = std::filesystem::canonical("/proc/self/exe");
  std::string python = flags.python;
  if (python.empty())
    python = std::filesystem::exists(TANDEM_PEERS_PYTHON) ? TANDEM_PEERS_PYTHON : "python3";
  std::vector<std::string> words{
      python, self.parent_path().parent_path() / "share/tandem/peers/compare.py", "--bench", self};
  words.insert(words.end(), flags.passed_on.begin(), flags.passed_on.end());
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  fail("cannot start {} ({}); install the peers with ./run peers, or pass --python", python,
       std::generic_category().message(errno));
}

}  // namespace tandem::bench
