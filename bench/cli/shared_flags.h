// The flags that several commands take, and the checks of their values.
#pragma once

#include <CLI/CLI.hpp>

#include "tandem/bench/workloads/workloads.h"

namespace tandem::bench {

inline constexpr int max_iterations = 10'000'000;

/// In any letter case.
CLI::IsMember one_of(std::vector<std::string> choices);
CLI::Validator from_zero_to(double most);

/// Holds each of the command's options that takes numbers to `parse_number`, ahead of its own
/// checks. Call it once they are all there.
void read_numbers_strictly(CLI::App& command);

void add_overwrite_flag(CLI::App& command, bool& overwrites);
void add_dim_flag(CLI::App& command, std::map<std::string, int64_t>& dims);
void add_image_size_flag(CLI::App& command, std::optional<Size2d>& size);
CLI::Option* add_weights_flag(CLI::App& command, std::string& weights);
void add_anchors_flag(CLI::App& command, std::string& anchors, const char* help);
/// With `--dispatch-delay`.
void add_batch_flags(CLI::App& command, std::optional<int64_t>& batch, Session& session);
void add_trace_scope_flag(CLI::App& command, std::string& scope);

// Each of these three adds the flags of the one before it too.
void add_output_flags(CLI::App& command, Session& session);
void add_execution_flags(CLI::App& command, Session& session);
void add_timing_flags(CLI::App& command, Session& session);

/// With the timing flags.
void add_workload_flags(CLI::App& command, WorkloadOptions& workload, Session& session);

}  // namespace tandem::bench
