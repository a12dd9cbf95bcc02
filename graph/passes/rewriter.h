// What every pass edits a graph through. It keeps each value's producer and readers up to date, so
// a pass says what changes, and never rebuilds a list.
#pragma once

#include <functional>
#include <ranges>

#include "tandem/graph/graph.h"
#include "tandem/runtime/internal/backend.h"

namespace tandem::passes {

/// An index into Graph::nodes. A pass begins with these in running order, and none changes in it.
using NodeId = int;
inline constexpr NodeId no_node = -1;

using Kind = detail::Traits::Kind;

/// An insertion moves the nodes and the specs, so a pass keeps ids across it, and no references.
class Rewriter {
 public:
  explicit Rewriter(Graph& graph);
  /// Drops the erased nodes, and puts the others in order. Nothing may follow it.
  void finish();

  Graph& graph() const { return *graph_; }
  const Backend& backend() const;

  /// The nodes that the pass began with, less those that are erased by the time they come up.
  auto nodes() const {
    return std::views::iota(0, first_new_) |
           std::views::filter([this](NodeId id) { return (*this)[id].op != nullptr; });
  }
  const Node& operator[](NodeId id) const { return graph_->nodes[id]; }
  const Spec& spec(ValueId value) const { return graph_->values[value]; }
  ValueId output(NodeId id) const { return (*this)[id].outputs[0]; }
  /// Whether this pass inserted it. Nothing can be inserted before such a node.
  bool is_new(NodeId id) const { return id >= first_new_; }
  /// `no_node` is of no kind.
  bool is(NodeId id, Kind kind) const {
    return id != no_node && (*this)[id].op->traits.kind == kind;
  }

  NodeId producer(ValueId value) const { return values_[value].producer; }
  /// Each once, by id.
  std::vector<NodeId> readers(ValueId value) const;
  /// The node that alone uses it, and only once; or else `no_node`.
  NodeId only_reader(ValueId value) const;
  /// Reads by nodes, and as a result or a Variable's new value.
  int uses(ValueId value) const { return values_[value].uses; }
  bool is_exit(ValueId value) const { return values_[value].is_exit; }
  bool is_assigned(ValueId value) const { return values_[value].is_assigned; }
  /// Whether it follows from constants and unwritten Variables alone.
  bool is_invariant(ValueId value) const { return values_[value].is_invariant; }

  /// Inserts a node whose outputs are new values.
  void insert(NodeId before, Node node);
  /// Inserts a copy of a node of one output, with these inputs, and gives its new value.
  ValueId insert(NodeId before, Node like, std::vector<ValueId> inputs);
  /// Inserts the ops that `body` runs on tensors that stand for `inputs`, and gives its result.
  ValueId insert(NodeId before, std::span<const ValueId> inputs,
                 const std::function<Tensor(const TensorList&)>& body);
  ValueId add_constant(const Tensor& tensor);
  /// Puts `node` in the place of another. With no outputs, it takes over that one's.
  void replace(NodeId id, Node node);
  void set_input(NodeId id, size_t input, ValueId value);
  /// Makes the nodes after this one read `value` in place of `old`.
  void replace_reads(ValueId old, ValueId value, NodeId after);
  /// Makes every use of `old` one of `value`.
  void replace_uses(ValueId old, ValueId value);
  void erase(NodeId id);
  /// Erases the node if nothing uses it and it cannot fail, and then likewise what fed it.
  void erase_if_unused(NodeId id);
  /// Runs a node after the place that `anchor` began in, or first of all. Ties keep their order.
  void move_after(NodeId id, NodeId anchor);

 private:
  struct Value {
    NodeId producer = no_node;
    int uses = 0;
    int last_read = -1;
    ValueId replacement = -1;
    bool is_exit = false, is_assigned = false, is_invariant = false;
  };
  // A link in a value's list. It is stale once that input of the node is another value.
  struct Read {
    NodeId node;
    int input, earlier;
  };

  void note_read(NodeId id, int input);
  void note_node(NodeId id);
  void adopt_new_nodes(NodeId before);
  void for_each_read(ValueId value, const auto& visit) const;

  Graph* graph_;
  NodeId first_new_;
  std::vector<Value> values_;
  std::vector<Read> reads_;
  std::vector<int> places_;  // By node. An old one begins at twice its id.
};

}  // namespace tandem::passes
