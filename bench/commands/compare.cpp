#include "tandem/bench/commands/compare.h"

#include "tandem/bench/support/processes.h"

namespace tandem::bench {

void compare_command(const CompareOptions& options, const Session& /*session*/) {
  start_comparison(options.python, options.passed_on);
}

}  // namespace tandem::bench
