// An axis of a few points is too short for a vector or a loop, so each of its points gets steps and
// buffers of its own.
#include <map>
#include <numeric>

#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/nests/passes.h"

namespace tandem::nests {
namespace {

constexpr int64_t longest_short_axis = 4;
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

bool lengthens_another(const Nest& nest, int axis) {
  return std::ranges::any_of(all_axes(nest.sizes.size()), [&](int other) {
    return nest.continues(axis, other) || nest.continues(other, axis);
  });
}

// A nest whose short axes only lengthen others runs best in whole vectors. But where a loop takes
// one of its temporaries apart, they are best kept apart throughout.
class Wishes {
 public:
  explicit Wishes(Procedure& procedure)
      : buffers_(procedure.buffers), groups_(buffers_.size()), is_split_(buffers_.size()) {
    std::iota(groups_.begin(), groups_.end(), 0);
    for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings&) {
      int first = -1;
      for_each_array(
          nest, [&](int id) { groups_[group_of(id)] = group_of(first < 0 ? first = id : first); });
    });
    for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings& around) {
      const bool is_uneven = std::ranges::any_of(all_axes(nest.sizes.size()), [&](int axis) {
        return nest.sizes[axis] <= longest_short_axis && !lengthens_another(nest, axis);
      });
      for_each_array(nest, [&](int id) {
        const bool is_tiny = buffers_[id].spec.numel() <= 16;
        if ((around.depth > 0 || is_tiny) &&
            (is_uneven || nest.points() < buffers_[id].spec.numel()))
          is_split_[group_of(id)] = true;
      });
    });
  }

  bool splits(const Nest& nest) {
    bool does = false;
    for_each_array(nest, [&](int id) { does |= is_split_[group_of(id)]; });
    return does;
  }

 private:
  void for_each_array(const Nest& nest, const auto& visit) const {
    nest.for_each_access([&](const Access& access) {
      const Buffer& buffer = buffers_[access.buffer];
      const auto is_short = [](int64_t size) { return size > 1 && size <= longest_short_axis; };
      if (buffer.is_temporary() && std::ranges::any_of(buffer.spec.shape(), is_short))
        visit(access.buffer);
    });
  }

  int group_of(int id) {
    while (groups_[id] != id) id = groups_[id] = groups_[groups_[id]];
    return id;
  }

  const std::vector<Buffer>& buffers_;
  std::vector<int> groups_;     // By buffer: one that it shares a nest with, up to their leader.
  std::vector<bool> is_split_;  // By leader.
};

// Which axes are written out as nests, which as terms of a reduction, and which stay.
struct Plan {
  Plan(const Nest& nest, bool splits_operands, int64_t most_copies) {
    for (int axis = nest.sizes.size() - 1; axis >= 0; --axis) {
      const int64_t size = nest.sizes[axis];
      const bool goes = size <= longest_short_axis && size * copies <= most_copies &&
                        (!nest.reduces(axis) || size * points_of(nest, reduced) <= longest_chain) &&
                        (splits_operands || nest.points() <= longest_short_axis ||
                         !lengthens_another(nest, axis));
      (!goes ? left : nest.reduces(axis) ? reduced : copied).insert(0, axis);
      if (goes) copies *= size;
    }
  }

  Dims copied, reduced, left;
  int64_t copies = 1;
};

// As they are written, a nest's stores all reduce, or none does.
Statements unrolled(const Nest& nest, const Plan& plan) {
  const bool reduces_others =
      std::ranges::any_of(plan.left, [&](int axis) { return nest.reduces(axis); });
  Statements copies(
      points_of(nest, plan.copied),
      {.nest = plan.reduced.empty() ? nest : chained(nest, plan.reduced, reduces_others)});
  for (int64_t point = 0; Statement & copy : copies) {
    move_to(copy.nest, plan.copied, point++);
    copy.nest.keep_axes(plan.left);
  }
  return copies;
}

}  // namespace

void unroll_short_axes(Procedure& procedure) {
  // Beyond this, code outgrows the caches and takes long to make, so fewer copies are allowed.
  constexpr int64_t most_added_steps = 8000;
  Wishes wishes(procedure);
  int64_t most_copies = 64;
  for (; most_copies > longest_short_axis; most_copies /= longest_short_axis) {
    int64_t added = 0;
    for_each_nest(procedure.statements, [&](const Nest& nest, const Surroundings&) {
      added += (Plan(nest, wishes.splits(nest), most_copies).copies - 1) * std::ssize(nest.steps);
    });
    if (added <= most_added_steps) break;
  }
  replace_statements(procedure.statements, [&](const Statement& statement, int) {
    const Plan plan(statement.nest, wishes.splits(statement.nest), most_copies);
    return plan.copies == 1 ? Statements() : unrolled(statement.nest, plan);
  });
}

void split_temporaries(Procedure& procedure) {
  const std::vector<std::vector<Use>> all_uses = uses_of_free_arrays(procedure);
  for (size_t id = 0; id < all_uses.size(); ++id) {
    const std::vector<Use>& uses = all_uses[id];
    if (uses.empty()) continue;
    const Spec whole = procedure.buffers[id].spec;
    Shape shape = whole.shape();
    for (int axis = 0; axis < whole.rank(); ++axis) {
      const auto moves = [&](const Use& use) { return use.coordinates.moves_along(axis); };
      if (std::ranges::none_of(uses, moves)) shape[axis] = 1;
    }
    if (shape == whole.shape()) continue;
    const Spec piece = whole.dense(whole.dtype(), shape);
    std::map<int64_t, int> pieces;  // By where they began in the whole.
    for (const auto& [access, coordinates] : uses) {
      int64_t first = 0;
      for (int axis = 0; axis < whole.rank(); ++axis)
        first += shape[axis] == 1 ? coordinates.begin[axis] * whole.strides()[axis] : 0;
      if (!pieces.contains(first)) pieces[first] = procedure.add_temporary(piece);
      coordinates.place(*access, {pieces[first]}, piece.strides());
    }
  }
}

}  // namespace tandem::nests
