// The passes that merge a matmul or convolution with the elementwise nodes that follow it.
#include <set>

#include "tandem/graph/passes/passes.h"
#include "tandem/graph/passes/programs.h"
#include "tandem/graph/passes/views.h"
#include "tandem/ops/internal/primitives.h"

namespace tandem::passes {
namespace {

// The product, or else the last of the reshapes and transposes that alone read it.
ValueId result_of(const Rewriter& graph, NodeId contraction) {
  const std::vector<NodeId> views = reindexings_of(graph, graph.output(contraction));
  return graph.output(views.empty() ? contraction : views.back());
}

// Makes the steps that a node has just gained, on a view of its product, work on the product.
void reindex_epilogue(Rewriter& graph, NodeId before, NodeId contraction, Node& node) {
  const Spec product = graph.spec(graph.output(contraction));
  const Reindexing reindexing(graph.spec(result_of(graph, contraction)), product);
  for (ValueId& input : std::span(node.inputs).subspan(graph[contraction].inputs.size()))
    input =
        graph.insert(before, {&input, 1}, [&](const TensorList& x) { return reindexing(x[0]); });
  detail::Fusion fusion = detail::Fusion::of(node.attrs, node.inputs.size());
  if (std::optional<detail::Program>& epilogue = fusion.epilogue)
    epilogue->layout = product.dense(epilogue->layout.dtype(), product.shape());
  node.attrs = node.attrs.with(std::move(fusion));
}

// The contraction, and then any such views, take the last member's place. It gives the new node.
NodeId absorb(Rewriter& graph, NodeId contraction, std::span<const NodeId> members) {
  const NodeId last = members.back();
  const std::vector<NodeId> views = reindexings_of(graph, graph.output(contraction));
  Node node = with_steps(graph, contraction, result_of(graph, contraction), members,
                         &detail::Fusion::epilogue);
  NodeId fused = last;
  if (!views.empty()) {
    reindex_epilogue(graph, last, contraction, node);
    const ValueId product = graph.insert(last, node, node.inputs);
    fused = graph.producer(product);
    node = graph[views.back()];
    node.inputs = {insert_views(graph, last, std::span(views).first(views.size() - 1), product)};
    node.outputs.clear();
  }
  graph.erase(contraction);
  for (const NodeId view : views) graph.erase(view);
  for (const NodeId member : members.first(members.size() - 1)) graph.erase(member);
  graph.replace(last, std::move(node));
  return fused;
}

size_t epilogue_steps(const Node& node) {
  const auto* fusion = node.attrs.find<detail::Fusion>();
  return fusion != nullptr && fusion->epilogue ? fusion->epilogue->op_count() : 0;
}

// The longest run of elementwise nodes after a contraction of which only the last value is used.
class EpilogueSearch {
 public:
  // A contraction that is still open will look for an epilogue of its own.
  EpilogueSearch(const Rewriter& graph, NodeId contraction, const std::vector<bool>& is_open)
      : graph_(&graph),
        is_open_(&is_open),
        product_(result_of(graph, contraction)),
        reindexing_(graph.spec(product_), graph.spec(graph.output(contraction))),
        values_{product_},
        steps_(epilogue_steps(graph[contraction])),
        inputs_(graph[contraction].inputs.size()),
        keeps_dtype_(graph.spec(graph[contraction].inputs[0]).dtype() ==
                     graph.spec(product_).dtype()) {}

  std::vector<NodeId> members() {
    const Rewriter& graph = *graph_;
    size_t complete = 0;
    std::set<NodeId> waiting;
    for (ValueId newest = product_; !graph.is_exit(newest);) {
      for (const NodeId reader : graph.readers(newest)) waiting.insert(reader);
      if (waiting.empty() || !take(waiting.extract(waiting.begin()).value(), 0)) break;
      newest = graph.output(members_.back());
      // Any other update could not write its Variable in place.
      const bool only_adds = steps_ + members_.size() == 1 && graph[members_[0]].op == &ops::add;
      if (graph.is_assigned(newest) && !only_adds) break;
      if (waiting.empty() && (!keeps_dtype_ || graph.spec(newest) == graph.spec(product_)))
        complete = members_.size();
    }
    members_.resize(complete);
    return members_;
  }

 private:
  // An invariant product is better left in the prelude than run on every call.
  bool suits(NodeId id) const {
    const ValueId output = graph_->output(id);
    return is_fusible((*graph_)[id]) &&
           are_laid_out_alike(graph_->spec(output), graph_->spec(product_)) &&
           graph_->is_invariant(output) == graph_->is_invariant(product_);
  }

  // It takes the nodes that only this one reads too, or each would be a pass over memory.
  bool take(NodeId id, size_t depth) {
    if (!suits(id) || steps_ + members_.size() + depth >= max_fused_steps - 2) return false;
    for (const ValueId input : (*graph_)[id].inputs) {
      if (values_.contains(input)) continue;
      const NodeId source = graph_->producer(input);
      if (source != no_node && graph_->uses(input) == 1 && suits(source)) {
        if (!take(source, depth + 1)) return false;
        continue;
      }
      const bool has_own_turn = source != no_node && !graph_->is_new(source) &&
                                (*is_open_)[source] && graph_->uses(input) == 1 &&
                                !graph_->is_invariant(input);
      if (has_own_turn || ++inputs_ > detail::max_fused_inputs ||
          !reindexing_.suits(graph_->spec(input)))
        return false;
      values_.insert(input);
    }
    members_.push_back(id);
    values_.insert(graph_->output(id));
    return true;
  }

  const Rewriter* graph_;
  const std::vector<bool>* is_open_;
  ValueId product_;
  Reindexing reindexing_;
  std::set<ValueId> values_;  // That the members compute or load.
  size_t steps_;              // That it has already.
  size_t inputs_;
  bool keeps_dtype_;  // One that widens its operands, as from bytes, can give any dtype.
  std::vector<NodeId> members_;
};

}  // namespace

// The weights stay as they are. Scaled, they could overflow where no result does.
void fold_batch_norm(Rewriter& graph) {
  for (const NodeId id : graph.nodes()) {
    const std::optional<int> axis = graph[id].op->traits.channel_axis;
    if (!axis || graph[id].attrs.payload) continue;
    const Spec& product = graph.spec(graph.output(id));
    const NodeId norm = graph.only_reader(graph.output(id));
    const auto suits = [&](ValueId value) {
      return graph.is_invariant(value) && detail::is_per_channel(graph.spec(value), product, *axis);
    };
    if (graph.is(norm, Kind::affine) && graph[norm].inputs[0] == graph.output(id) &&
        graph.spec(graph.output(norm)) == product && product.dtype() >= f32 &&
        std::ranges::all_of(std::span(graph[norm].inputs).subspan(1), suits))
      absorb(graph, id, {&norm, 1});
  }
}

void fuse_epilogues(Rewriter& graph) {
  std::vector<bool> is_open;
  for (const NodeId id : graph.nodes())
    is_open.push_back(graph[id].op->traits.channel_axis.has_value());
  for (const NodeId id : graph.nodes()) {
    if (!is_open[id]) continue;
    is_open[id] = false;
    // More steps may follow after more views.
    for (NodeId node = id;;) {
      const std::vector<NodeId> members = EpilogueSearch(graph, node, is_open).members();
      if (members.empty()) break;
      node = absorb(graph, node, members);
    }
  }
}

}  // namespace tandem::passes
