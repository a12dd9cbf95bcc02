#include "tandem/ops/nests/passes.h"

#include <map>

#include "tandem/ops/internal/routines.h"

namespace tandem::nests {

namespace {

// A pass that lost a store would otherwise give whatever the workspace held.
void verify(const Procedure& procedure) {
  std::vector<bool> is_stored(procedure.buffers.size());
  for_each_nest(procedure.statements, [&](const Nest& nest, const Surroundings&) {
    for (const Access& load : nest.loads) {
      if (procedure.buffers[load.buffer].is_temporary() && !is_stored[load.buffer])
        throw Error("fuse_loops: a nest reads what none has written; set fuse_loops to false");
    }
    for (const Access& store : nest.stores) is_stored[store.buffer] = true;
  });
}

}  // namespace

void optimise(Procedure& procedure) {
  unroll_short_axes(procedure);
  split_temporaries(procedure);
  remove_copies(procedure);
  remove_dead_stores(procedure);
  split_readers(procedure);
  merge_nests(procedure);
  remove_dead_stores(procedure);
  alternate_buffers(procedure);
  choose_layouts(procedure, formulas::vector_bytes());
  order_axes(procedure, formulas::vector_bytes());
  verify(procedure);
}

void replace_statements(Statements& statements,
                        const std::function<Statements(const Statement&, int)>& parts) {
  std::map<const Statement*, Statements> replacements;
  const auto ask = [&](const auto& again, const Statements& all, int depth) -> void {
    for (const Statement& statement : all) {
      if (Statements own = parts(statement, depth); !own.empty())
        replacements[&statement] = std::move(own);
      again(again, statement.body, depth + 1);
    }
  };
  const auto replace = [&](const auto& again, Statements& all) -> void {
    for (Statement& statement : std::exchange(all, {})) {
      again(again, statement.body);
      const auto own = replacements.extract(&statement);
      own ? void(std::ranges::move(own.mapped(), std::back_inserter(all)))
          : all.push_back(std::move(statement));
    }
  };
  ask(ask, statements, 0);
  if (!replacements.empty()) replace(replace, statements);
}

std::optional<Coordinates> Coordinates::of(const Access& access, const Shape& sizes,
                                           const Surroundings& around, const Spec& buffer) {
  const Strides& strides = buffer.strides();
  Coordinates found;
  for (int axis = 0; axis < buffer.rank(); ++axis) {
    found.begin.push_back(
        strides[axis] == 0 ? 0 : access.offset / strides[axis] % buffer.shape()[axis]);
  }
  Dims last = found.begin;
  const auto find = [&](int64_t stride, int64_t size, Motion& motion) {
    if (stride == 0 || size == 1) return true;
    int64_t widest = 0;
    for (int axis = 0; axis < buffer.rank(); ++axis) {
      if (strides[axis] > stride || strides[axis] <= widest) continue;
      widest = strides[axis];
      motion = {axis, stride / widest};
    }
    last[motion.axis] += motion.step * (size - 1);
    return widest != 0 && stride % widest == 0 && last[motion.axis] < buffer.shape()[motion.axis];
  };
  for (int axis = 0; axis < sizes.size(); ++axis) {
    if (!find(access.strides[axis], sizes[axis], found.by_axis[axis])) return std::nullopt;
  }
  for (int loop = 0; loop < around.depth; ++loop) {
    if (!find(access.by_loop[loop], around.counts[loop], found.by_loop[loop])) return std::nullopt;
  }
  return found;
}

bool Coordinates::moves_along(int axis) const {
  const auto does = [&](Motion motion) { return motion.step != 0 && motion.axis == axis; };
  return std::ranges::any_of(by_axis, does) || std::ranges::any_of(by_loop, does);
}

void Coordinates::place(Access& access, const Access& first, const Strides& strides) const {
  const auto stride_of = [&](Motion motion) {
    return motion.step == 0 ? 0 : motion.step * strides[motion.axis];
  };
  access.buffer = first.buffer;
  access.offset = first.offset;
  for (int axis = 0; axis < begin.size(); ++axis) access.offset += begin[axis] * strides[axis];
  for (int axis = 0; axis < access.strides.size(); ++axis)
    access.strides[axis] = stride_of(by_axis[axis]);
  for (int loop = 0; loop < max_depth; ++loop)
    access.by_loop[loop] = first.by_loop[loop] + stride_of(by_loop[loop]);
}

std::vector<std::vector<Use>> uses_of_free_arrays(Procedure& procedure) {
  std::vector<std::vector<Use>> uses(procedure.buffers.size());
  std::vector<bool> is_pinned(uses.size());
  for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings& around) {
    nest.for_each_access([&](Access& access) {
      const Buffer& buffer = procedure.buffers[access.buffer];
      if (!buffer.is_temporary() || buffer.is_variable() || is_pinned[access.buffer]) return;
      if (const auto found = Coordinates::of(access, nest.sizes, around, buffer.spec)) {
        uses[access.buffer].push_back({&access, *found});
      } else {
        is_pinned[access.buffer] = true;
        uses[access.buffer].clear();
      }
    });
  });
  return uses;
}

}  // namespace tandem::nests
