// From the program's arguments to the command that they ask for.
#pragma once

#include <functional>

#include "tandem/bench/support/outputs.h"
#include "tandem/bench/support/session.h"

namespace tandem::bench {

/// A command, bound to its own options.
struct Command {
  std::function<void(const Session&)> run;
  std::function<Files(const Session&)> files = [](const Session&) { return Files(); };
  bool shares_work = false;  ///< Among MPI's ranks.
  bool reads_model_folder = false;
};

/// Reads `session.arguments`, and fills in the session's flags. After help or a mistake, which it
/// prints, it throws Exit.
Command parse_command_line(Session& session);

}  // namespace tandem::bench
