// What a command will write, checked before it works, so that no file that is needed is lost.
#pragma once

#include <filesystem>

#include "tandem/bench/command_line.h"

namespace tandem::bench {

/// Where `detect` draws: one picture to the file `--output`, and several into that folder.
std::vector<std::filesystem::path> drawing_paths(const Flags& flags);

/// Throws a UsageError if an output is an input or another output, by any path, or would replace
/// weights with no `--overwrite`. While it lives, so does reading an output that an input leads to,
/// such as a shard.
class OutputGuard {
 public:
  OutputGuard(Command command, const Flags& flags);
  ~OutputGuard();
  OutputGuard(const OutputGuard&) = delete;
  OutputGuard& operator=(const OutputGuard&) = delete;
};

}  // namespace tandem::bench
