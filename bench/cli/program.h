#pragma once

namespace tandem::bench {

/// Sets the process up for one command, runs it, and turns its end into an exit status.
int run_program(int argc, char** argv);

}  // namespace tandem::bench
