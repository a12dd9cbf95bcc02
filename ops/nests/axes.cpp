// The order of a nest's axes, and the choice of the one that its vectors lie along.
#include "tandem/ops/nests/passes.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::nests {
namespace {

void join_axes(Nest& nest) {
  for (int outer = 0; outer < nest.sizes.size(); ++outer) {
    for (int inner = 0; inner < nest.sizes.size(); ++inner) {
      if (!nest.continues(outer, inner)) continue;
      nest.sizes[inner] *= nest.sizes[outer];
      Dims others = all_axes(nest.sizes.size());
      others.erase(outer);
      nest.keep_axes(others);
      join_axes(nest);
      return;
    }
  }
}

void order_axes(Nest& nest, int vector_bytes) {
  join_axes(nest);
  const int64_t lanes = nest.lanes(vector_bytes);
  int best = no_axis;
  double least = cost_of(nest, no_axis, 1, 1, [](const Access&) { return true; });
  Dims spans = Dims::filled(nest.sizes.size(), 0);
  int64_t results = 1;
  for (int axis = 0; axis < nest.sizes.size(); ++axis) {
    const double cost = cost_of(nest, axis, nest.sizes[axis], lanes,
                                [&](const Access& access) { return access.strides[axis] <= 1; });
    if (cost < least) std::tie(best, least) = std::pair(axis, cost);
    nest.for_each_access([&](const Access& access) { spans[axis] += access.strides[axis]; });
    results *= nest.reduces(axis) ? 1 : nest.sizes[axis];
  }
  Dims order = all_axes(nest.sizes.size());
  std::ranges::sort(order, {}, [&](int axis) {
    return std::tuple(axis == best, nest.reduces(axis), -spans[axis], axis);
  });
  nest.is_vectorised = best != no_axis;
  if (nest.is_vectorised && nest.reduces(best)) {
    // With few results, only more partial ones keep the adders busy. Too many would be spilled.
    results *= std::max<int64_t>(std::ranges::count_if(nest.stores, &Store::reducer), 1);
    const int64_t length = nest.sizes[best];
    const int64_t vectors = std::max<int64_t>(1, std::min(4 / results, length / lanes / 2));
    nest.partials = std::min(lanes * (vectors == 3 ? 2 : vectors), nest.lanes_to_cover(best));
  }
  nest.keep_axes(order);
}

}  // namespace

double cost_of(const Nest& nest, int axis, int64_t length, int64_t lanes,
               const std::function<bool(const Access&)>& is_even) {
  const auto moves = [&](const Access& access) {
    return axis == no_axis || is_even(access) ? 1. : static_cast<double>(std::min(lanes, length));
  };
  const auto vectors_in = [&](double points) {
    return points * static_cast<double>(ceil_div(length, lanes)) / static_cast<double>(length);
  };
  auto results = static_cast<double>(nest.points());
  for (int own = 0; own < nest.sizes.size(); ++own)
    results /= nest.reduces(own) ? static_cast<double>(nest.sizes[own]) : 1;
  double each = 0;
  double once = 0;
  for (const Step& step : nest.steps)
    each += step.kind != StepKind::op ? 0 : step.op->formula != nullptr ? 8 : 1;
  for (const Access& load : nest.loads) each += moves(load);
  for (const Store& store : nest.stores) {
    each += store.reducer == nullptr ? 2 * moves(store) : 1;
    if (store.reducer == nullptr) continue;
    once += axis != no_axis && nest.reduces(axis) ? 8 * results
                                                  : 2 * moves(store) * vectors_in(results);
  }
  return (each * vectors_in(static_cast<double>(nest.points()))) + once;
}

void order_axes(Procedure& procedure, int vector_bytes) {
  for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings&) {
    if (!nest.sizes.empty()) order_axes(nest, vector_bytes);
  });
}

}  // namespace tandem::nests
