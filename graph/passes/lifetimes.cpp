// The passes that shorten the lives of values, so that fewer are held at once.
#include <numeric>

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/graph/passes/to_procedure.h"
#include "tandem/ops/internal/program.h"

namespace tandem::passes {
namespace {

// Values by the memory that they lie in. A view's is its source's.
struct Lives {
  explicit Lives(const Graph& graph)
      : roots(graph.values.size()),
        last_reads(graph.values.size(), -1),
        bytes(graph.values.size()) {
    std::iota(roots.begin(), roots.end(), 0);
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      const Node& node = graph.nodes[index];
      for (const ValueId input : node.inputs) last_reads[roots[input]] = index;
      for (const ValueId output : node.outputs) {
        last_reads[output] = index;
        if (node.op->view != nullptr) {
          roots[output] = roots[node.inputs[0]];
        } else if (!node.in_prelude) {
          bytes[output] = graph.values[output].bytes();
        }
      }
    }
    const auto end = static_cast<int>(graph.nodes.size());
    for (const ValueId result : graph.results) last_reads[roots[result]] = end;
    for (const auto& capture : graph.variables) last_reads[roots[capture.final]] = end;
  }

  /// The node at which most bytes are held, and those bytes.
  std::pair<int, int64_t> peak(const Rewriter& graph) const {
    std::vector<int64_t> held(graph.graph().nodes.size() + 2);
    for (ValueId value = 0; value < std::ssize(bytes); ++value) {
      if (bytes[value] == 0) continue;
      held[graph.producer(value)] += bytes[value];
      held[last_reads[value] + 1] -= bytes[value];
    }
    std::partial_sum(held.begin(), held.end(), held.begin());
    const auto most = std::ranges::max_element(held);
    return {static_cast<int>(most - held.begin()), *most};
  }

  std::vector<ValueId> roots;
  std::vector<int> last_reads;  // Of roots.
  std::vector<int64_t> bytes;   // 0 unless each call computes it.
};

// Whether running the node again at `index` keeps little alive that would be dead by then.
bool is_cheap_to_repeat(const Node& node, int index, const Lives& lives) {
  if (!is_pointwise(node) || node.op->may_fail || node.outputs.size() != 1) return false;
  int64_t kept = 0;
  for (const ValueId input : node.inputs) {
    if (lives.last_reads[lives.roots[input]] < index) kept += lives.bytes[lives.roots[input]];
  }
  return 8 * kept < lives.bytes[node.outputs[0]];
}

}  // namespace

void run_releases_early(Rewriter& rewriter) {
  const Graph& graph = rewriter.graph();
  // A few numbers for each Variable, such as an optimizer's step sizes.
  const int64_t negligible_bytes = 64 + (16 * std::ssize(graph.variables));
  Lives lives(graph);
  for (const Graph::Capture& capture : graph.variables) {
    if (capture.is_written()) lives.bytes[capture.initial] = graph.values[capture.initial].bytes();
  }
  const auto count = static_cast<int>(graph.nodes.size());
  int last_check = -1;
  for (int index = 0; index < count; ++index) {
    if (detail::may_fail(graph.nodes[index])) last_check = index;
  }
  // A node that moves gets the place of the last node that it must follow.
  std::vector<int> places(count);
  std::vector<int> latest_reads(graph.values.size(), -1);
  for (int index = 0; index < count; ++index) {
    const Node& node = graph.nodes[index];
    int earliest = last_check;
    int64_t growth = 0;
    for (const ValueId output : node.outputs) growth += lives.bytes[output];
    const bool is_negligible = growth <= negligible_bytes;
    for (const ValueId input : node.inputs) {
      const ValueId root = lives.roots[input];
      if (const NodeId source = rewriter.producer(input); source != no_node)
        earliest = std::max(earliest, places[source]);
      if (lives.last_reads[root] != index || lives.bytes[root] == 0) continue;
      earliest = std::max(earliest, latest_reads[root]);
      growth -= std::exchange(lives.bytes[root], 0);
    }
    places[index] = index > last_check && (growth < 0 || is_negligible) ? earliest : index;
    for (const ValueId input : node.inputs)
      latest_reads[lives.roots[input]] = std::max(latest_reads[lives.roots[input]], places[index]);
    rewriter.move_after(index, places[index]);
  }
}

void recompute_across_peak(Rewriter& rewriter, int64_t above_bytes) {
  const Graph& graph = rewriter.graph();
  Lives lives(graph);
  const auto count = static_cast<int>(graph.nodes.size());
  const auto [peak, peak_bytes] = lives.peak(rewriter);
  if (peak_bytes <= above_bytes) return;

  // Each value's first reader after the peak. A view taken before it would keep the value anyway.
  std::vector<int> next_reads(graph.values.size(), -1);
  for (int index = count - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    for (const ValueId input : node.inputs) {
      if (index > peak) next_reads[input] = index;
      if (index == peak || (index < peak && node.op->view != nullptr)) next_reads[input] = -1;
    }
  }
  for (NodeId id = 0; id < peak; ++id) {
    const ValueId value = rewriter.output(id);
    const int next = next_reads[value];
    if (next < 0 || lives.last_reads[value] == count ||
        !is_cheap_to_repeat(rewriter[id], next, lives))
      continue;
    lives.last_reads[value] = peak;
    rewriter.replace_reads(value, rewriter.insert(next, rewriter[id], rewriter[id].inputs), peak);
  }
}

}  // namespace tandem::passes
