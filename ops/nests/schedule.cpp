// The busiest nests choose their vector axes first, and temporaries are laid out to suit them.
#include <cmath>
#include <ranges>
#include <unordered_map>

#include "tandem/ops/nests/passes.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::nests {
namespace {

constexpr int no_axis = -1;

// Roughly, in instructions. `is_even(access)` says whether one load or store moves a whole vector.
double cost_of(const Nest& nest, int axis, int64_t length, int64_t lanes, const auto& is_even) {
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

// Whether it would be one loop, were its buffers laid out alike.
bool is_flat(const Nest& nest) {
  const auto is_joined = [&](int axis) {
    return std::ranges::any_of(all_axes(nest.sizes.size()),
                               [&](int inner) { return nest.continues(axis, inner); });
  };
  return std::ranges::count_if(all_axes(nest.sizes.size()), is_joined) + 1 >= nest.sizes.size();
}

class Layouts {
 public:
  Layouts(Procedure& procedure, int vector_bytes)
      : vector_bytes_(vector_bytes), innermost_(procedure.buffers.size(), no_axis) {
    const std::vector<std::vector<Use>> uses = uses_of_arrays(procedure);
    for (const std::vector<Use>& own : uses) {
      if (!is_free(own)) continue;
      for (const Use& use : own) free_[use.access] = &*use.coordinates;
    }
    std::vector<std::pair<double, Nest*>> uneven, flat;
    for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings& around) {
      if (nest.sizes.empty()) return;
      const double work =
          around.turns() * static_cast<double>(nest.points() * std::ssize(nest.steps));
      (nest.sizes.size() > 1 && is_flat(nest) ? flat : uneven).emplace_back(-work, &nest);
    });
    std::ranges::stable_sort(uneven, {}, &std::pair<double, Nest*>::first);
    for (const auto& [work, nest] : uneven) choose(*nest, false);
    // These have no wish of their own, so they only pass on what the others chose.
    for (const auto& [work, nest] : flat) choose(*nest, true);
    for (const auto& [work, nest] : flat | std::views::reverse) choose(*nest, true);

    for (int id = 0; id < std::ssize(uses); ++id) {
      if (innermost_[id] == no_axis) continue;
      Spec& spec = procedure.buffers[id].spec;
      Dims order = spec.memory_order();
      order.erase(static_cast<int>(std::ranges::find(order, innermost_[id]) - order.begin()));
      order.push_back(innermost_[id]);
      spec = Spec::in_order(spec.dtype(), spec.shape(), order);
      for (const auto& [access, coordinates] : uses[id])
        coordinates->place(*access, {id}, spec.strides());
    }
  }

 private:
  void choose(Nest& nest, bool is_flat) {
    bool has_guide = !is_flat;
    nest.for_each_access(
        [&](const Access& access) { has_guide |= innermost_[access.buffer] != no_axis; });
    if (!has_guide) return;
    int best = no_axis;
    double least = HUGE_VAL;
    for (int axis = 0; axis < nest.sizes.size(); ++axis) {
      int changes = 0;
      const auto is_even = [&](const Access& access) {
        const auto found = free_.find(&access);
        if (found == free_.end() || access.strides[axis] == 0) return access.strides[axis] <= 1;
        const auto [own, step] = found->second->by_axis[axis];
        const int chosen = innermost_[access.buffer];
        changes += chosen == no_axis && access.strides[axis] != 1 ? 1 : 0;
        return step == 1 && (chosen == no_axis || chosen == own);
      };
      const double cost = cost_of(nest, axis, is_flat ? nest.points() : nest.sizes[axis],
                                  nest.lanes(vector_bytes_), is_even) *
                          (changes == 0 ? 1 : 1.1);
      if (cost <= least) std::tie(best, least) = std::pair(axis, cost);
    }
    nest.for_each_access([&](const Access& access) {
      const auto found = free_.find(&access);
      if (found != free_.end() && found->second->by_axis[best].step == 1 &&
          innermost_[access.buffer] == no_axis)
        innermost_[access.buffer] = found->second->by_axis[best].axis;
    });
  }

  int vector_bytes_;
  std::vector<int> innermost_;  // By buffer.
  std::unordered_map<const Access*, const Coordinates*> free_;
};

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
    // With few results, only more partial ones keep the adders busy.
    const int64_t length = nest.sizes[best];
    const int64_t vectors = std::max<int64_t>(1, std::min(4 / results, length / lanes / 2));
    nest.partials = std::min(lanes * (vectors == 3 ? 2 : vectors), nest.lanes_to_cover(best));
  }
  nest.keep_axes(order);
}

}  // namespace

void schedule(Procedure& procedure, int vector_bytes) {
  const Layouts layouts(procedure, vector_bytes);
  for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings&) {
    if (!nest.sizes.empty()) order_axes(nest, vector_bytes);
  });
}

}  // namespace tandem::nests
