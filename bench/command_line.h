// The commands' flags, with their help and their ranges.
#pragma once

#include "tandem/bench/flags.h"

namespace tandem::bench {

using Command = void (*)(const Flags&);

/// Fills `flags` from its `arguments`. After help or a mistake, which it prints, it throws Exit.
Command parse_command_line(Flags& flags);

/// Whether `bench fit` would accept this, so that a stored value meets the same checks.
bool is_valid_fit_flag(const std::string& flag, const std::string& value);

}  // namespace tandem::bench
