// An axis of a few points is too short for a vector or a loop, so each of its points gets steps and
// buffers of its own.
#include <map>

#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/nests/passes.h"

namespace tandem::nests {
namespace {

constexpr int64_t longest_short_axis = 4;
constexpr int64_t most_copies = 64;
// Of the points that one nest reduces in turn, so that it stays small enough to interpret.
constexpr int64_t longest_chain = 16;

// Moves the accesses to a point of the listed axes, counted in row-major order.
void move_to(Nest& nest, const Dims& axes, int64_t point) {
  for (int i = axes.size() - 1; i >= 0; point /= nest.sizes[axes[i--]]) {
    nest.for_each_access([&](Access& access) {
      access.offset += point % nest.sizes[axes[i]] * access.strides[axes[i]];
    });
  }
}

int64_t points_of(const Nest& nest, const Dims& axes) {
  int64_t points = 1;
  for (const int64_t axis : axes) points *= nest.sizes[axis];
  return points;
}

// The nest with its steps repeated for each point of some reduced axes, and those points combined.
Nest chained(const Nest& nest, const Dims& axes, bool reduces_others) {
  Nest chain{nest.sizes};
  for (int64_t point = 0; point < points_of(nest, axes); ++point) {
    Nest moved = nest;
    move_to(moved, axes, point);
    std::vector<int> values;
    for (Step& step : moved.steps) {
      for (int& operand : step.operands) operand = values[operand];
      values.push_back(step.kind == StepKind::load ? chain.load(moved.loads[step.input], step.dtype)
                                                   : chain.add(std::move(step)));
    }
    for (size_t i = 0; i < nest.stores.size(); ++i) {
      const Store& store = nest.stores[i];
      const int value = values[store.value];
      const DType dtype = chain.steps[value].dtype;
      if (point == 0) {
        chain.stores.push_back({store, chain.number(store.start, dtype),
                                reduces_others ? store.reducer : nullptr, store.start});
      }
      int& total = chain.stores[i].value;
      total = store.factor < 0 ? chain.apply(*store.reducer, {total, value}, dtype)
                               : chain.apply(ops::fma, {value, values[store.factor], total}, dtype);
    }
  }
  return chain;
}

// As they are written, a nest's stores all reduce, or none does.
void unroll(Nest nest, bool splits_operands, Statements& unrolled) {
  const int rank = nest.sizes.size();
  const bool is_tiny =
      nest.points() <= most_copies &&
      std::ranges::all_of(nest.sizes, [](int64_t size) { return size <= longest_short_axis; });
  Dims copied, reduced, left;
  for (int axis = rank - 1; axis >= 0; --axis) {
    const int64_t size = nest.sizes[axis];
    const bool lengthens_another = std::ranges::any_of(all_axes(rank), [&](int other) {
      return nest.continues(axis, other) || nest.continues(other, axis);
    });
    const bool fits = size * points_of(nest, copied) * points_of(nest, reduced) <= most_copies &&
                      (!nest.reduces(axis) || size * points_of(nest, reduced) <= longest_chain);
    const bool goes =
        size <= longest_short_axis && fits && (is_tiny || splits_operands || !lengthens_another);
    (!goes ? left : nest.reduces(axis) ? reduced : copied).insert(0, axis);
  }
  if (!reduced.empty()) {
    const bool reduces_others =
        std::ranges::any_of(left, [&](int axis) { return nest.reduces(axis); });
    nest = chained(nest, reduced, reduces_others);
  }
  for (int64_t point = 0, count = points_of(nest, copied); point < count; ++point) {
    Nest& copy = unrolled.emplace_back().nest;
    point + 1 < count ? copy = nest : copy = std::move(nest);
    move_to(copy, copied, point);
    copy.keep_axes(left);
  }
}

void unroll(Statements& statements, const std::vector<bool>& is_in_loop) {
  for (Statement& statement : std::exchange(statements, {})) {
    if (statement.kind != Statement::Kind::nest || statement.nest.sizes.empty()) {
      unroll(statement.body, is_in_loop);
      statements.push_back(std::move(statement));
      continue;
    }
    bool splits_operands = false;
    statement.nest.for_each_access(
        [&](const Access& access) { splits_operands |= is_in_loop[access.buffer]; });
    unroll(std::move(statement.nest), splits_operands, statements);
  }
}

}  // namespace

// Outside loops, splitting a tensor costs as much as it saves.
void unroll_short_axes(Procedure& procedure) {
  std::vector<bool> is_in_loop(procedure.buffers.size());
  for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings& around) {
    nest.for_each_access([&](const Access& access) {
      if (around.depth > 0 && procedure.buffers[access.buffer].is_temporary())
        is_in_loop[access.buffer] = true;
    });
  });
  unroll(procedure.statements, is_in_loop);
}

void split_temporaries(Procedure& procedure) {
  const std::vector<std::vector<Use>> all_uses = uses_of_arrays(procedure);
  for (size_t id = 0; id < all_uses.size(); ++id) {
    const std::vector<Use>& uses = all_uses[id];
    if (!is_free(uses)) continue;
    const Spec whole = procedure.buffers[id].spec;
    Shape shape = whole.shape();
    for (int axis = 0; axis < whole.rank(); ++axis) {
      const auto moves = [&](const Use& use) { return use.coordinates->moves_along(axis); };
      if (std::ranges::none_of(uses, moves)) shape[axis] = 1;
    }
    if (shape == whole.shape()) continue;
    const Spec piece = whole.dense(whole.dtype(), shape);
    std::map<int64_t, int> pieces;  // By where they began in the whole.
    for (const auto& [access, coordinates] : uses) {
      int64_t first = 0;
      for (int axis = 0; axis < whole.rank(); ++axis)
        first += shape[axis] == 1 ? coordinates->begin[axis] * whole.strides()[axis] : 0;
      if (!pieces.contains(first)) pieces[first] = procedure.add_temporary(piece);
      coordinates->place(*access, {pieces[first]}, piece.strides());
    }
  }
}

}  // namespace tandem::nests
