// The flags that several commands take, and the checks of their values.
#pragma once

#include <CLI/CLI.hpp>

#include "tandem/bench/flags.h"

namespace tandem::bench {

inline constexpr int max_iterations = 10'000'000;

/// In any letter case.
CLI::IsMember one_of(std::vector<std::string> choices);
CLI::Validator from_zero_to(double most);

/// Holds each of the command's options that takes numbers to `parse_number`, ahead of its own
/// checks. Call it once they are all there.
void read_numbers_strictly(CLI::App& command);

void add_overwrite_flag(CLI::App& command, Flags& flags);
void add_dim_flag(CLI::App& command, Flags& flags);
/// Returns `--weights`.
CLI::Option* add_model_flags(CLI::App& command, Flags& flags);

// In each of these groups, a call adds the flags of the one before it too.
void add_output_flags(CLI::App& command, Flags& flags);
void add_execution_flags(CLI::App& command, Flags& flags);
void add_timing_flags(CLI::App& command, Flags& flags);

void add_batch_flags(CLI::App& command, Flags& flags);
void add_step_flags(CLI::App& command, Flags& flags);

/// All of the above, with the workload and its inputs.
void add_workload_flags(CLI::App& command, Flags& flags);

}  // namespace tandem::bench
