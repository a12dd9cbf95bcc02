#include <array>

#include "tandem/graph/passes/passes.h"

namespace tandem::passes {
namespace {

struct Pass {
  const char* name;
  bool TraceOptions::* enabled;
  void (*run)(Graph&);
};

constexpr auto pipeline = std::to_array<Pass>({
    {"remove_dead_code", &TraceOptions::remove_dead_code, remove_dead_code},
    {"merge_common_subexpressions", &TraceOptions::merge_common_subexpressions,
     merge_common_subexpressions},
    {"fold_batch_norm", &TraceOptions::fold_batch_norm, fold_batch_norm},
    {"fuse_epilogues", &TraceOptions::fuse_epilogues, fuse_epilogues},
    {"pool_before_relu", &TraceOptions::fuse_elementwise, pool_before_relu},
    {"fold_constants", &TraceOptions::fold_constants, fold_constants},
    {"order_checks_first", &TraceOptions::reuse_in_place, order_checks_first},
    {"fuse_elementwise", &TraceOptions::fuse_elementwise, fuse_elementwise},
});

}  // namespace

void optimise(Graph& graph, const TraceOptions& options) {
  const auto finish = [&](const char* name) {
    verify(graph);
    if (options.on_pass) options.on_pass(name, graph);
  };
  finish("traced");
  for (const Pass& pass : pipeline) {
    if (!(options.*pass.enabled)) continue;
    pass.run(graph);
    finish(pass.name);
  }
}

}  // namespace tandem::passes
