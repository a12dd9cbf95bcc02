// Deep Q-learning's network and update, for `bench dqn` and the dqn workloads.
#pragma once

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/workloads/steps.h"

namespace tandem::bench {

inline constexpr int64_t default_dqn_batch = 200;

nn::AnyModule q_network(int64_t features, int64_t actions);

/// One Adam step on the inputs: states, actions (i64), rewards, next states and done flags. With
/// `is_sliced`, each row's Q-value is picked by two slices, in place of one gather for all.
Subject q_update(const nn::AnyModule& online, const nn::AnyModule& target, double discount,
                 bool is_sliced, const std::string& trace_scope);

}  // namespace tandem::bench
