#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

struct Graph;

enum class Mode : uint8_t {
  eager,   ///< Calls the function, op by op.
  async,   ///< The same, in an AsyncScope.
  replay,  ///< Traces it, then runs the ops as they were traced: only dispatch is gone.
  graph,   ///< Traces it, then runs the optimised and planned graph.
};

inline constexpr std::array all_modes{Mode::eager, Mode::async, Mode::replay, Mode::graph};

constexpr bool is_traced(Mode mode) { return mode >= Mode::replay; }

std::string to_string(Mode mode);
/// Letter case does not matter.
std::optional<Mode> parse_mode(std::string_view name);

/// How a traced function is compiled. docs/tracing.md says which passes each switch controls.
struct TraceOptions {
  bool remove_dead_code = true;
  bool batch_maps = true;
  bool merge_common_subexpressions = true;
  bool fuse_attention = true;
  bool compute_only_slices = true;
  bool pool_before_pointwise = true;
  bool fold_batch_norm = true;
  bool fold_constants = true;
  bool fuse_epilogues = true;
  bool fuse_statistics = true;
  bool fuse_elementwise = true;
  bool fuse_loops = true;
  /// Off, fused work is interpreted, with the same bits. So it is under TANDEM_CODEGEN=0.
  bool generate_code = true;
  bool reuse_in_place = true;
  bool plan_memory = true;
  /// On a GPU, lets cuDNN run batch norm and ReLU within a convolution. That ReLU turns NaN into 0.
  bool relax_convolutions = false;
  /// Where a planned graph would hold more than this at once, cheap values that it needs again much
  /// later, as a backward pass does, are computed again in place of being kept.
  int64_t recompute_above_bytes = int64_t{256} << 20;

  /// For tests: fills arena bytes with NaN as soon as their value is dead.
  bool poison_dead_memory = false;
  /// Makes a call an error unless `prepare` has compiled its signature.
  bool only_prepared = false;
  /// The least recently used trace goes when there are more. Prepared ones do not count.
  size_t max_traces = 128;
  /// Sees each new graph as "traced", and again after each pass, under the pass's name.
  std::function<void(const std::string& pass, const Graph&)> on_pass = nullptr;

  /// These options with every pass and the planner off, as `replay` has them.
  TraceOptions without_passes() const;
};

}  // namespace tandem
