// The traced program. A graph is pure: it takes the Variables that it captured as inputs, and names
// their final values. Every value is defined once, and nodes are in an order that can run.
#pragma once

#include <string>
#include <vector>

#include "tandem/runtime/op.h"
#include "tandem/runtime/variable.h"

namespace tandem {

/// An index into Graph::values.
using ValueId = int;

struct Node {
  const Op* op;
  Attrs attrs;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::string scope;  ///< Such as `layer1/0/conv1`.
  /// It depends only on constants and on Variables that the graph never writes, so it is rerun
  /// only when one of those changes.
  bool in_prelude = false;

  bool is_same_call(const Node& other) const {
    return op == other.op && attrs == other.attrs && inputs == other.inputs;
  }
};

struct Graph {
  struct Capture {
    Variable variable;
    ValueId initial;
    ValueId final;

    bool is_written() const { return final != initial; }
  };
  struct Constant {
    ValueId value;
    Tensor tensor;
  };

  std::vector<Spec> values;  ///< Passes leave the ones that they remove here, unused.
  std::vector<ValueId> arguments;
  std::vector<Capture> variables;
  std::vector<Constant> constants;
  std::vector<Node> nodes;
  std::vector<ValueId> results;

  ValueId add_value(const Spec& spec);
  std::vector<Spec> specs_of(std::span<const ValueId> ids) const;
};

/// Throws unless every value is defined once and before its uses, every node's outputs are what
/// its shape rule gives, and the prelude reads only what the graph never changes.
void verify(const Graph& graph);

/// One line for each node. Equal programs print alike.
std::string to_string(const Graph& graph);
/// Graphviz source.
std::string to_dot(const Graph& graph);

}  // namespace tandem
