#pragma once

#include "tandem/tests/support/checks.h"

using Program = std::function<Tensors(const Tensors&)>;

/// Checks that every mode gives eager's results, to within `tolerance`, and gives those. Each mode
/// starts from the same seed and the same values of `state`, and is called three times. Loop nests,
/// which may reorder a sum, get a turn of their own.
inline Tensors check_modes(const Program& program, const Tensors& inputs,
                           const std::vector<Variable>& state = {}, double tolerance = 0) {
  const Tensors initial(state.begin(), state.end());
  Tensors expected;
  for (size_t turn = 0; turn <= modes.size(); ++turn) {
    const bool has_nests = turn == modes.size();
    const td::Mode mode = has_nests ? td::Mode::graph : modes[turn];
    for (size_t i = 0; i < state.size(); ++i) state[i].assign(initial[i]);
    td::manual_seed(1);
    const auto traced =
        td::trace(program, mode, {.fuse_loops = has_nests, .poison_dead_memory = true});
    Tensors seen;
    for (int call = 0; call < 3; ++call) {
      for (const Tensor& result : traced(inputs)) seen.push_back(result);
    }
    seen.insert(seen.end(), state.begin(), state.end());
    if (mode == td::Mode::eager) expected = seen;
    REQUIRE(seen.size() == expected.size());
    for (size_t i = 0; i < seen.size(); ++i) {
      INFO(to_string(mode), ", number ", i, ": ", to_string(seen[i]), " for ",
           to_string(expected[i]));
      CHECK((seen[i].shape() == expected[i].shape() && seen[i].dtype() == expected[i].dtype()));
      const double reordering = !has_nests ? 0 : seen[i].dtype() == td::f64 ? 1e-13 : 1e-6;
      CHECK(relative_error(seen[i], expected[i]) <= tolerance + reordering);
    }
  }
  expected.resize((expected.size() - state.size()) / 3);
  return expected;
}

/// The graph once every pass but the fusion of loops has run.
inline td::Graph optimised(const Program& program, const Tensors& inputs) {
  td::Graph graph;
  td::trace(program, keeping(graph)).prepare(inputs);
  return graph;
}

inline std::vector<td::Node> nodes_named(const td::Graph& graph, std::string_view name) {
  std::vector<td::Node> found;
  std::ranges::copy_if(graph.nodes, std::back_inserter(found),
                       [&](const td::Node& node) { return node.op->name == name; });
  return found;
}

inline Tensor index_of(int64_t value) { return td::tensor(value); }
