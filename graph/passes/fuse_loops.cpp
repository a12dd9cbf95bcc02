// Chooses the nodes that become one procedure. They follow each other, but for small nodes that do
// not read them, so the other passes' order stands.
#include <bit>

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/graph/passes/to_procedure.h"
#include "tandem/ops/cpu/codegen/machine_code.h"
#include "tandem/ops/cpu/codegen/steps.h"
#include "tandem/runtime/internal/hash.h"
#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/parallel.h"

namespace tandem::passes {
namespace {

// Past these, an op's own kernel is worth its call: it has threads, or packed operands.
struct Limits {
  int64_t elements;
  int64_t multiplies;           // Of a product of two matrices.
  int64_t elements_by_routine;  // Of an op that machine code calls for each vector.
};
constexpr Limits small{1 << 15, 1 << 17, 64};
// GEMM packs a weight that does not change only once.
constexpr Limits small_with_fixed_weight{small.elements, 1 << 12, small.elements_by_routine};

// A loop lays its operands out once for all its turns.
Limits limits_in_loops() { return {num_threads() == 1 ? 1 << 18 : 1 << 15, 1 << 17, 256}; }

constexpr int64_t longest_row = 1 << 18;
// With these, the temporaries of a block of rows stay in L1.
constexpr int64_t block_elements = 2048;

// Where no code can be generated, the interpreter would multiply far more slowly than GEMM.
bool fits(const Graph& graph, const Node& node, Limits limits) {
  for (const std::vector<ValueId>* values : {&node.inputs, &node.outputs}) {
    for (const ValueId value : *values) {
      const int64_t count = graph.values[value].numel();
      if (count == 0 || count > limits.elements) return false;
    }
  }
  if (const int64_t count = graph.values[node.outputs[0]].numel();
      is_pointwise(node) && count > limits.elements_by_routine) {
    const detail::Program program = program_of(graph, node);
    return (num_threads() == 1 || count * program.op_count() <= 8 * limits.elements) &&
           !codegen::needs_routines(program);
  }
  if (!node.op->traits.channel_axis) return true;
  const Spec& a = graph.values[node.inputs[0]];
  const int64_t multiplies = graph.values[node.outputs[0]].numel() * a.shape().back();
  const int64_t largest = std::max(
      {a.numel(), graph.values[node.inputs[1]].numel(), graph.values[node.outputs[0]].numel()});
  return codegen::has_generator() && largest <= small.elements &&
         multiplies <= std::max(limits.multiplies, 2 * largest);
}

// Few elements may still be worth the threads of a Program's own kernel, if its formulas are long,
// as those of an LSTM's gates are.
bool is_better_on_threads(const Node& node) {
  const auto* program = node.attrs.find<detail::Program>();
  if (program == nullptr) return false;
  const int64_t count = program->layout.numel();
  if (useful_parts(num_threads(), count * program->op_count()) == 1) return false;
  codegen::Steps formulas;
  int64_t length = 0;
  for (const detail::Program::Step& step : program->steps) length += formulas.length_of(step);
  return count * length > 8 * small.elements;
}

bool can_nest(const Graph& graph, const Constants& constants, const Node& node, Limits limits,
              int depth = 0) {
  const auto is_empty = [&](ValueId value) { return graph.values[value].numel() == 0; };
  if (std::ranges::any_of(node.inputs, is_empty) || std::ranges::any_of(node.outputs, is_empty))
    return false;
  if (node.op->view != nullptr) return true;
  const auto* bodies = node.attrs.find<detail::Bodies>();
  if (bodies == nullptr) return has_nests(graph, constants, node) && fits(graph, node, limits);
  if (depth == nests::max_depth) return false;
  if (node.op != &ops::cond) limits = limits_in_loops();
  return std::ranges::all_of(bodies->graphs, [&](const Graph& body) {
    const Constants own = constants_of(body);
    const auto is_small = [&](ValueId result) {
      return body.values[result].numel() <= limits.elements;
    };
    return std::ranges::all_of(body.results, is_small) &&
           std::ranges::all_of(body.nodes, [&](const Node& inner) {
             return can_nest(body, own, inner, limits, depth + 1);
           });
  });
}

class Grouping {
 public:
  Grouping(Rewriter& graph, bool is_body)
      : graph_(&graph),
        is_body_(is_body),
        constants_(constants_of(graph.graph())),
        count_(static_cast<NodeId>(graph.graph().nodes.size())) {}

  // Around each large reduction over the last axes, the nodes that have the same rows.
  void fuse_rows() {
    for (NodeId seed = 0, free = 0; seed < count_; ++seed) {
      const std::optional<Rows> rows = rows_of(seed);
      if (!rows) continue;
      NodeId first = seed;
      while (first > free && (is_free(first - 1) || has_rows(first - 1, *rows))) --first;
      std::vector<NodeId> group;
      while (std::ranges::count(group, seed) == 0 && first <= seed) {
        group = gather(first, [&](NodeId id) { return has_rows(id, *rows); }, *rows);
        first = group.empty() ? seed + 1 : group.back() + 1;
      }
      free = seed + 1;
      if (work_in(group) < 2) continue;
      fuse(group, in_blocks(*rows, group));
      free = (seed = group.back()) + 1;
    }
  }

  void fuse_small_nodes() {
    const auto is_small = [&](NodeId id) {
      const Node& own = node(id);
      // It would pad a narrow product to its tile.
      const bool suits_gemm = own.op->traits.channel_axis &&
                              (is_body_ || graph_->is_invariant(own.inputs[1])) &&
                              graph_->spec(own.outputs[0]).shape().back() >= 16;
      return can_nest(graph_->graph(), constants_, own,
                      suits_gemm ? small_with_fixed_weight : small) &&
             !is_better_on_threads(own);
    };
    for (NodeId first = 0; first < count_; ++first) {
      if (node(first).op == nullptr || node(first).op->view != nullptr) continue;
      const bool has_bodies = node(first).attrs.find<detail::Bodies>() != nullptr;
      // What runs once is not worth compiling, and is shared among graphs op by op.
      if ((node(first).in_prelude && !has_bodies) || !is_small(first)) {
        if (has_bodies) fuse_in_bodies(first);
        continue;
      }
      std::vector<NodeId> group{first};
      if (!node(first).in_prelude) group = gather(first, is_small, {});
      cut_to_length(group);
      const bool is_one_kernel_already = work_in(group) == 1 && !has_bodies &&
                                         node(first).attrs.find<detail::Program>() == nullptr;
      if (!is_one_kernel_already) fuse(group, {});
    }
  }

 private:
  static constexpr size_t longest_group = 384;

  const Node& node(NodeId id) const { return (*graph_)[id]; }
  bool is_free(NodeId id) const {
    return node(id).op == nullptr || node(id).op->view != nullptr || node(id).in_prelude ||
           (!detail::may_fail(node(id)) &&
            std::ranges::all_of(node(id).outputs, [&](ValueId output) {
              return graph_->spec(output).numel() <= small.elements;
            }));
  }
  int64_t work_in(std::span<const NodeId> group) const {
    return std::ranges::count_if(group, [&](NodeId id) { return node(id).op->view == nullptr; });
  }

  // From `first` on, the nodes that `joins`, and the views of those.
  std::vector<NodeId> gather(NodeId first, const auto& joins, const Rows& rows) const {
    std::vector<NodeId> group;
    std::unordered_map<ValueId, Inside> inside;
    const auto is_inside = [&](ValueId value) { return inside.contains(value); };
    for (NodeId id = first, passed = 0; id < count_ && group.size() < longest_group; ++id) {
      const Node& next = node(id);
      if (next.op == nullptr || next.in_prelude) continue;
      const bool reads_group = std::ranges::any_of(next.inputs, is_inside);
      if (next.op->view != nullptr) {
        if (!reads_group) continue;
        Inside place = inside.at(next.inputs[0]);
        place.offset += next.op->view(graph_->spec(next.inputs[0]), next.attrs).offset;
        inside[next.outputs[0]] = place;
      } else if (joins(id) && stays_in_rows(next, inside, rows)) {
        for (const ValueId output : next.outputs) inside[output] = {output, 0};
      } else if (!reads_group && is_free(id) && (group.empty() || ++passed < 16)) {
        continue;
      } else {
        break;
      }
      group.push_back(id);
    }
    return group;
  }

  // A value of the group, or a view of one.
  struct Inside {
    ValueId whole;
    int64_t offset;
  };

  // Whether each row of the node reads only the same row of the group's values.
  bool stays_in_rows(const Node& reader, const std::unordered_map<ValueId, Inside>& inside,
                     const Rows& rows) const {
    return rows.shape.empty() || std::ranges::all_of(reader.inputs, [&](ValueId input) {
             const auto found = inside.find(input);
             if (found == inside.end()) return true;
             const Spec& spec = graph_->spec(input);
             const int rank = rank_for(reader, spec);
             const int64_t pitch = graph_->spec(found->second.whole).numel() / rows.count();
             return rows.stride_in(spec, rank) == pitch &&
                    found->second.offset + memory_extent(rows.block_of(spec, rank)) <= pitch;
           });
  }

  int rank_for(const Node& reader, const Spec& input) const {
    return (is_pointwise(reader) ? graph_->spec(reader.outputs[0]) : input).rank();
  }

  // For an op that is not pointwise, the shape rule tells: one row in must give one row out.
  bool has_rows(NodeId id, const Rows& rows) const {
    const Node& own = node(id);
    const int leading = rows.shape.size();
    const auto is_in_rows = [&](ValueId value) {
      const Shape& shape = graph_->spec(value).shape();
      return shape.size() >= leading &&
             std::equal(rows.shape.begin(), rows.shape.end(), shape.begin());
    };
    const auto is_row_major = [&](ValueId value) { return graph_->spec(value).is_row_major(); };
    const int64_t most = leading == 0 ? longest_row / 4 : longest_row * rows.count();
    if (own.op->traits.channel_axis || own.attrs.find<detail::Bodies>() != nullptr ||
        !std::ranges::all_of(own.outputs, is_in_rows) ||
        !std::ranges::all_of(own.outputs, is_row_major) ||
        !can_nest(graph_->graph(), constants_, own, {most, 0, small.elements_by_routine}))
      return false;
    std::vector<Spec> inputs;
    for (const ValueId input : own.inputs) {
      const Spec& spec = graph_->spec(input);
      if ((!is_pointwise(own) && (!is_in_rows(input) || spec.rank() == leading)) ||
          !rows.stride_in(spec, rank_for(own, spec)))
        return false;
      inputs.push_back(rows.block_of(spec, rank_for(own, spec)));
    }
    const Spec& output = graph_->spec(own.outputs[0]);
    return is_pointwise(own) || detail::output_specs({*own.op, inputs, own.attrs})[0].shape() ==
                                    rows.block_of(output, output.rank()).shape();
  }

  std::optional<Rows> rows_of(NodeId id) const {
    const Node& seed = node(id);
    if (seed.op == nullptr || seed.op->nests == nullptr || seed.inputs.size() != 1 ||
        seed.in_prelude)
      return std::nullopt;
    const Spec& input = graph_->spec(seed.inputs[0]);
    if (input.numel() <= small.elements || !input.is_row_major()) return std::nullopt;
    for (Rows rows{input.shape()}; !rows.shape.empty();) {
      rows.shape.erase(rows.shape.size() - 1);
      // A block lies along the last of these axes, which a node might reduce unseen were it of
      // size 1.
      while (!rows.shape.empty() && rows.shape.back() == 1) rows.shape.erase(rows.shape.size() - 1);
      if (has_rows(id, rows)) return rows;
    }
    return std::nullopt;
  }

  Rows in_blocks(Rows rows, std::span<const NodeId> group) const {
    int64_t longest = 1;
    for (const NodeId id : group) {
      if (node(id).op->view != nullptr) continue;
      for (const ValueId value : {node(id).inputs[0], node(id).outputs[0]})
        longest = std::max(longest, graph_->spec(value).numel() / rows.count());
    }
    const auto most =
        static_cast<uint64_t>(std::clamp<int64_t>(block_elements / longest, 1, rows.count()));
    rows.block = static_cast<int64_t>(std::bit_floor(most));
    return rows;
  }

  // A long group ends where a hash of the next few ops is lowest. So an unrolled loop is cut at the
  // same place in its body each time, and its pieces share their code.
  void cut_to_length(std::vector<NodeId>& group) const {
    constexpr size_t window = 8;
    if (group.size() < longest_group) return;
    const auto hash_at = [&](size_t position) {
      uint64_t hash = 0;
      for (const NodeId id : std::span(group).subspan(position, window)) {
        hash = detail::hash_mix(hash, std::hash<std::string_view>()(node(id).op->name));
        hash = detail::hash_mix(hash, node(id).inputs.size() + (64 * node(id).outputs.size()));
      }
      return hash;
    };
    group.resize(
        std::ranges::min(std::views::iota(longest_group / 3, longest_group - window), {}, hash_at));
  }

  // The procedure runs where the last node did, and after it the views that others still read.
  void fuse(std::span<const NodeId> group, const Rows& rows) {
    std::vector<Node> nodes;
    nodes.reserve(group.size());
    for (const NodeId id : group) nodes.push_back(node(id));
    for (const NodeId id : group | std::views::reverse) {
      if (node(id).op->view == nullptr || graph_->uses(graph_->output(id)) == 0) graph_->erase(id);
      graph_->move_after(id, group.back());
    }
    std::vector<ValueId> outputs;
    for (const Node& member : nodes) {
      if (member.op->view != nullptr) continue;
      std::ranges::copy_if(member.outputs, std::back_inserter(outputs),
                           [&](ValueId output) { return graph_->uses(output) != 0; });
    }
    if (outputs.empty()) outputs = nodes[0].outputs;
    Node fused = to_procedure(*graph_, constants_, nodes, outputs, rows);
    fused.scope = common_scope(nodes);
    fused.in_prelude = nodes[0].in_prelude;
    graph_->replace(group[0], std::move(fused));
    for (const Node& member : nodes) {
      for (const ValueId input : member.inputs) {
        const NodeId source = graph_->producer(input);
        if (source != no_node && node(source).op->view != nullptr) erase_unused_views(source);
      }
    }
  }

  void erase_unused_views(NodeId id) {
    while (id != no_node && node(id).op->view != nullptr && graph_->uses(graph_->output(id)) == 0)
      graph_->erase(std::exchange(id, graph_->producer(node(id).inputs[0])));
  }

  static std::string common_scope(std::span<const Node> nodes) {
    std::string common = nodes[0].scope + "/";
    for (const Node& member : nodes) {
      while (!common.empty() && !(member.scope + "/").starts_with(common))
        common.resize(common.size() < 2 ? 0 : common.rfind('/', common.size() - 2) + 1);
    }
    return common.substr(0, common.size() - 1);
  }

  void fuse_in_bodies(NodeId id) {
    Node loop = node(id);
    detail::edit_bodies(loop, [](Graph& body) { fuse_loops(body, true); });
    graph_->replace(id, std::move(loop));
  }

  Rewriter* graph_;
  bool is_body_;
  Constants constants_;
  NodeId count_;
};

}  // namespace

void fuse_loops(Graph& graph, bool is_body) {
  if (graph.values.empty() || !graph.values[0].device().is_cpu()) return;
  run(graph, [&](Rewriter& edited) { Grouping(edited, is_body).fuse_rows(); });
  run(graph, [&](Rewriter& edited) {
    Grouping(edited, is_body).fuse_small_nodes();
    std::erase_if(edited.graph().constants,
                  [&](const auto& constant) { return edited.uses(constant.value) == 0; });
  });
}

}  // namespace tandem::passes
