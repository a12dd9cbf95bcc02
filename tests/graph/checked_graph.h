#pragma once

#include "tandem/tests/support/checks.h"

/// The kernels of `function`'s graph, after checking its result against eager's. The error may be
/// `tolerance`, or 1e-13 in f64.
template <class Function, class... Args>
std::string kernels_within(double tolerance, const Function& function, const Args&... args) {
  td::Graph graph;
  const Tensor result = td::trace(function, keeping(graph))(args...);
  const Tensor expected = function(args...);
  CHECK(result.spec() == expected.spec());
  CHECK(relative_error(result, expected) <= (result.dtype() == td::f64 ? 1e-13 : tolerance));
  return kernels_in(graph);
}
