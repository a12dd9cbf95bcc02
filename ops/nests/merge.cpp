// Merging nests, and dropping the stores that this leaves unread.
#include <ranges>
#include <unordered_map>

#include "tandem/ops/nests/passes.h"

namespace tandem::nests {
namespace {

// Of one nest, so that their running results fit the processor's registers.
constexpr int64_t most_reductions = 6;
// Each product of matrices wants a whole tile of registers, or it waits for its loads.
constexpr int64_t most_products = 2;
// Besides the nest that it depends on, a nest looks at this many of the latest.
constexpr int most_candidates = 8;

bool may_overlap(const Access& a, const Access& b, const Shape& sizes) {
  const auto last_of = [&](const Access& access) {
    int64_t last = access.offset;
    for (int axis = 0; axis < sizes.size(); ++axis)
      last += (sizes[axis] - 1) * access.strides[axis];
    return last;
  };
  return a.buffer == b.buffer &&
         (a.by_loop != b.by_loop || (a.offset <= last_of(b) && b.offset <= last_of(a)));
}

int64_t reduction_count(const Nest& nest) {
  return std::ranges::count_if(nest.stores,
                               [](const Store& store) { return store.reducer != nullptr; });
}

bool is_product(const Nest& nest) {
  return nest.sizes.size() > 2 &&
         std::ranges::any_of(nest.stores, [](const Store& store) { return store.factor >= 0; });
}

// Whether each point of `later` can run straight after that of `earlier`, and gains by it.
bool can_merge(const Nest& earlier, const Nest& later) {
  if (earlier.sizes != later.sizes) return false;
  if (reduction_count(earlier) != 0 && reduction_count(later) != 0) {
    for (int axis = 0; axis < later.sizes.size(); ++axis) {
      if (earlier.reduces(axis) != later.reduces(axis)) return false;
    }
  }
  bool shares = later.sizes.empty();
  const auto is_in_order = [&](const Store& store, const auto& others) {
    return std::ranges::all_of(others, [&](const Access& other) {
      shares |= other.buffer == store.buffer;
      return !may_overlap(store, other, later.sizes) ||
             (other == store && store.reducer == nullptr);
    });
  };
  for (const Store& store : earlier.stores) {
    if (!is_in_order(store, later.loads) || !is_in_order(store, later.stores)) return false;
  }
  for (const Store& store : later.stores) {
    if (!is_in_order(store, earlier.loads)) return false;
  }
  // Nests that step alike want the same vector axis, and share their loops and cursors.
  const auto steps_alike = [&](const Access& load) {
    return std::ranges::count(earlier.loads, load.strides, &Access::strides) != 0;
  };
  const auto is_shared = [&](const Access& load) {
    return std::ranges::max(load.strides) > 0 && std::ranges::count(earlier.loads, load) != 0;
  };
  return shares || std::ranges::any_of(later.loads, is_shared) ||
         (later.loads.size() > 1 && std::ranges::all_of(later.loads, steps_alike) &&
          earlier.loads.size() < 8);
}

void merge(Nest& earlier, Nest later) {
  const auto find_store = [&](const Access& access) {
    return std::ranges::find_if(earlier.stores, [&](const Access& own) { return own == access; });
  };
  std::vector<int> values;
  values.reserve(later.steps.size());
  for (Step& step : later.steps) {
    for (int& operand : step.operands) operand = values[operand];
    if (step.kind != StepKind::load) {
      values.push_back(step.kind == StepKind::number ? earlier.number(step.number, step.dtype)
                                                     : earlier.add(std::move(step)));
      continue;
    }
    const Access& load = later.loads[step.input];
    const auto store = find_store(load);
    values.push_back(store != earlier.stores.end() ? store->value : earlier.load(load, step.dtype));
  }
  for (Store& store : later.stores) {
    store.value = values[store.value];
    if (store.factor >= 0) store.factor = values[store.factor];
    if (const auto old = find_store(store); old != earlier.stores.end()) earlier.stores.erase(old);
    earlier.stores.push_back(store);
  }
}

// Tries each order of the later nest's axes, if it has few.
bool try_to_merge(Nest& earlier, Nest& later) {
  if (!std::ranges::is_permutation(earlier.sizes, later.sizes) ||
      earlier.steps.size() + later.steps.size() > most_steps ||
      earlier.stores.size() + later.stores.size() > most_stores ||
      reduction_count(earlier) + reduction_count(later) >
          (is_product(earlier) || is_product(later) ? most_products : most_reductions))
    return false;
  if (can_merge(earlier, later)) {
    merge(earlier, std::move(later));
    return true;
  }
  for (Dims order = all_axes(later.sizes.size());
       order.size() <= 3 && std::ranges::next_permutation(order).found;) {
    Nest turned = later;
    turned.keep_axes(order);
    if (!can_merge(earlier, turned)) continue;
    merge(earlier, std::move(turned));
    return true;
  }
  return false;
}

// Each nest moves up, into the first that it can join among those that it need not follow.
void merge_nests(Statements& statements) {
  std::unordered_map<int, int> last_reads, last_writes;  // By buffer.
  const auto note = [&](const Nest& nest, int position) {
    for (const Access& load : nest.loads)
      last_reads[load.buffer] = std::max(last_reads[load.buffer], position);
    for (const Access& store : nest.stores)
      last_writes[store.buffer] = std::max(last_writes[store.buffer], position);
  };
  for (Statement& statement : std::exchange(statements, {})) {
    const auto end = static_cast<int>(statements.size());
    if (statement.kind != Statement::Kind::nest) {
      merge_nests(statement.body);
      for_each_nest(statement.body, [&](const Nest& nest, const auto&) { note(nest, end); });
      if (statement.flag >= 0) last_reads[statement.flag] = end;
      statements.push_back(std::move(statement));
      continue;
    }
    Nest& nest = statement.nest;
    int position = 0;
    nest.for_each_access(
        [&](const Access& access) { position = std::max(position, last_writes[access.buffer]); });
    for (const Access& store : nest.stores) position = std::max(position, last_reads[store.buffer]);
    while (position < end && (statements[position].kind != Statement::Kind::nest ||
                              !try_to_merge(statements[position].nest, nest)))
      position = std::max(position + 1, end - most_candidates);
    if (position == end) statements.push_back(std::move(statement));
    note(statements[position].nest, position);
  }
}

void remove_unneeded_steps(Nest& nest) {
  std::vector<int> values(nest.steps.size(), -1);
  for (const Store& store : nest.stores) {
    values[store.value] = 0;
    if (store.factor >= 0) values[store.factor] = 0;
  }
  for (size_t value = values.size(); value-- > 0;) {
    if (values[value] < 0) continue;
    for (const int operand : nest.steps[value].operands) values[operand] = 0;
  }
  if (std::ranges::count(values, -1) == 0) return;
  const std::vector<Access> loads = std::exchange(nest.loads, {});
  for (int value = 0; Step & step : std::exchange(nest.steps, {})) {
    if (values[value++] < 0) continue;
    for (int& operand : step.operands) operand = values[operand];
    values[value - 1] = step.kind == StepKind::load ? nest.load(loads[step.input], step.dtype)
                                                    : nest.add(std::move(step));
  }
  for (Store& store : nest.stores) {
    store.value = values[store.value];
    if (store.factor >= 0) store.factor = values[store.factor];
  }
}

// From the last statement to the first. Whatever a loop loads, any of its stores may have written.
void remove_dead_stores(Statements& statements, std::vector<bool>& is_needed) {
  const auto note_loads = [&](const Nest& nest, const auto&...) {
    for (const Access& load : nest.loads) is_needed[load.buffer] = true;
  };
  for (Statement& statement : statements | std::views::reverse) {
    if (statement.flag >= 0) is_needed[statement.flag] = true;
    for_each_nest(statement.body, note_loads);
    remove_dead_stores(statement.body, is_needed);
    std::erase_if(statement.nest.stores,
                  [&](const Store& store) { return !is_needed[store.buffer]; });
    remove_unneeded_steps(statement.nest);
    note_loads(statement.nest);
  }
  std::erase_if(statements, [](const Statement& statement) {
    return statement.kind == Statement::Kind::nest && statement.nest.stores.empty();
  });
}

}  // namespace

void merge_nests(Procedure& procedure) { merge_nests(procedure.statements); }

void remove_dead_stores(Procedure& procedure) {
  std::vector<bool> is_needed;
  is_needed.reserve(procedure.buffers.size());
  for (const Buffer& buffer : procedure.buffers) is_needed.push_back(!buffer.is_temporary());
  remove_dead_stores(procedure.statements, is_needed);
}

}  // namespace tandem::nests
