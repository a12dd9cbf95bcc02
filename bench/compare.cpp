// Hands over to peers/compare.py, which drives this program and the other frameworks in turn.
#include "tandem/bench/commands.h"
#include "tandem/bench/processes.h"

namespace tandem::bench {

void compare_command(const Flags& flags) { start_comparison(flags.python, flags.passed_on); }

}  // namespace tandem::bench
