// Control flow in a graph: ops whose payload is the graphs that they run.
#pragma once

#include <functional>

#include "tandem/graph/graph.h"

namespace tandem::detail {

/// The graphs have no Variables and no prelude: what they capture is among their arguments.
struct Bodies {
  Key key() const;
  std::string text() const;

  std::vector<Graph> graphs;
};

struct ScanAttrs {
  int64_t length;
  int64_t carries;
  int64_t sequences;
  int64_t is_reversed;  ///< It takes and stacks its items from the last to the first.
  int64_t is_map;       ///< It is a td::vmap or the gradient of one, so worth batching.
};

/// None, unless these are a control op's.
std::span<const Graph> bodies_of(const Attrs& attrs);
/// Gives the node a payload in which `edit` has changed each body, if it has any.
void edit_bodies(Node& node, const std::function<void(Graph&)>& edit);

/// `verify`, but it takes the bodies on trust.
void verify_outline(const Graph& graph);

/// How many of a control op's inputs are of each kind, in order. The rest are captures.
struct ControlInputs {
  static ControlInputs of(const Op& op, const Attrs& attrs);

  size_t flags = 0;  ///< No body takes these.
  size_t carries = 0;
  size_t sequences = 0;
};

/// Whether its op, or one in its bodies, throws on bad values.
bool may_fail(const Node& node);

/// Whether a node is harmless to run where the program would not.
bool always_ends_well(const Node& node);

Spec item_of(const Spec& sequence);
/// Dense, with axis 0 outermost.
Spec stack_of(const Spec& item, int64_t length);

KernelPtr prepare_loop(const KernelRequest& request);
KernelPtr prepare_cond(const KernelRequest& request);

}  // namespace tandem::detail

namespace tandem::ops {

// A body's argument for a carry has the spec of that output. One for an item of a sequence has the
// sequence's spec without axis 0, and one for a capture has that input's. The first carries, and a
// body's results, may have any strides.

/// From carries, sequences and captures, it gives the last carries and then the stacked outputs.
/// Its one body takes the carries, an item of each sequence and the captures, and gives the next
/// carries and an item of each output.
extern const Op scan;

/// From carries and captures, it gives the last carries. Both its bodies take the carries and the
/// captures: the first gives one bool, and while that is true, the second gives the next carries.
extern const Op while_loop;

/// From one bool and captures, it gives the results of its first body if that is true, and else
/// those of its second. Both take the captures.
extern const Op cond;

}  // namespace tandem::ops
