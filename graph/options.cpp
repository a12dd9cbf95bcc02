#include "tandem/graph/options.h"

#include <algorithm>
#include <cctype>

namespace tandem {

std::string to_string(Mode mode) {
  constexpr std::array names{"eager", "async", "replay", "graph"};
  return names[static_cast<size_t>(mode)];
}

std::optional<Mode> parse_mode(std::string_view name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const Mode mode : all_modes) {
    if (std::ranges::equal(name, to_string(mode), {}, lower)) return mode;
  }
  return std::nullopt;
}

TraceOptions TraceOptions::without_passes() const {
  TraceOptions options = *this;
  options.remove_dead_code = options.batch_maps = options.merge_common_subexpressions = false;
  options.fuse_attention = options.compute_only_slices = false;
  options.pool_before_pointwise = options.fold_batch_norm = options.fold_constants = false;
  options.fuse_epilogues = options.fuse_statistics = options.fuse_elementwise = false;
  options.fuse_loops = options.generate_code = false;
  options.reuse_in_place = options.plan_memory = options.relax_convolutions = false;
  return options;
}

}  // namespace tandem
