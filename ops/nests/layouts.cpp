// The busiest nests choose their vector axes first, and temporaries are laid out to suit them.
#include <cmath>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>

#include "tandem/ops/nests/passes.h"
#include "tandem/ops/nests/writer.h"

namespace tandem::nests {
namespace {

// Each matrix that a nest reads again and again gets a temporary as its stand-in there. Once that
// has a layout, it becomes a copy, or else the matrix itself again.
class StandIns {
 public:
  explicit StandIns(Procedure& procedure) : procedure_(&procedure) {
    add(procedure.statements, {});
  }

  void settle() {
    std::map<std::tuple<const Statement*, int, Key>, int> made;
    std::map<const Statement*, Statements> copies;
    for (const auto& [source, own, nest, before] : all_) {
      const Spec& from = procedure_->buffers[source].spec;
      const Spec& to = procedure_->buffers[own].spec;
      const int kept =
          from == to ? source : made.try_emplace({before, source, Key(to)}, own).first->second;
      if (kept == own)
        detail::NestWriter(*procedure_, copies[before]).copy({from, source}, {to, own});
      for (Access& load : nest->loads) load.buffer = load.buffer == own ? kept : load.buffer;
    }
    insert(procedure_->statements, copies);
  }

 private:
  struct StandIn {
    int source, own;
    Nest* nest;
    const Statement* before;  // The outermost that does not write the source.
  };
  struct Loop {
    const Statement* statement;
    double turns_outside;
    std::set<int> written = {};
  };

  static void insert(Statements& statements, std::map<const Statement*, Statements>& copies) {
    if (copies.empty()) return;
    for (Statement& statement : std::exchange(statements, {})) {
      if (const auto own = copies.extract(&statement))
        std::ranges::move(own.mapped(), std::back_inserter(statements));
      insert(statement.body, copies);
      statements.push_back(std::move(statement));
    }
  }

  void add(Statements& statements, const Surroundings& around) {
    for (Statement& statement : statements) {
      if (statement.kind == Statement::Kind::nest && statement.nest.sizes.empty()) continue;
      Loop& loop = loops_.emplace_back(Loop{&statement, around.turns()});
      for_each_nest(std::span(&statement, 1), [&](const Nest& nest, const Surroundings&) {
        for (const Access& store : nest.stores) loop.written.insert(store.buffer);
      });
      statement.kind == Statement::Kind::nest ? add(statement.nest, around)
                                              : add(statement.body, around.inside(statement));
      loops_.pop_back();
    }
  }

  void add(Nest& nest, const Surroundings& around) {
    constexpr double fewest_reads = 8;
    const size_t first = all_.size();
    for (Access& load : nest.loads) {
      const int source = load.buffer;
      const Spec spec = procedure_->buffers[source].spec;
      const auto outermost = std::ranges::find_if(
          loops_, [&](const Loop& loop) { return !loop.written.contains(source); });
      if (spec.rank() - std::ranges::count(spec.shape(), 1) < 2 || !spec.is_dense() ||
          load.by_loop != ByLoop{} || outermost == loops_.end() ||
          around.turns() / outermost->turns_outside * static_cast<double>(nest.points()) <
              fewest_reads * static_cast<double>(spec.numel()))
        continue;
      const auto own = std::span(all_).subspan(first);
      const auto known = std::ranges::find(own, source, &StandIn::source);
      load.buffer = known != own.end() ? known->own : procedure_->add_temporary(spec);
      if (known == own.end()) all_.push_back({source, load.buffer, &nest, outermost->statement});
    }
  }

  Procedure* procedure_;
  std::vector<Loop> loops_;  // Around the present nest, which is the last.
  std::vector<StandIn> all_;
};

// Whether it would be one loop, were its buffers laid out alike.
bool is_flat(const Nest& nest) {
  const Dims axes = all_axes(nest.sizes.size());
  const auto is_joined = [&](int axis) {
    return std::ranges::any_of(axes, [&](int inner) { return nest.continues(axis, inner); });
  };
  return axes.size() > 1 && std::ranges::count_if(axes, is_joined) + 1 >= axes.size();
}

class Layouts {
 public:
  Layouts(Procedure& procedure, int vector_bytes)
      : buffers_(procedure.buffers),
        vector_bytes_(vector_bytes),
        innermost_(procedure.buffers.size(), no_axis) {
    const std::vector<std::vector<Use>> uses = uses_of_free_arrays(procedure);
    for (const std::vector<Use>& own : uses) {
      for (const Use& use : own) free_[use.access] = &use.coordinates;
    }
    std::vector<std::pair<Nest*, double>> uneven, flat;
    for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings& around) {
      if (!nest.sizes.empty()) (is_flat(nest) ? flat : uneven).emplace_back(&nest, around.turns());
    });
    std::ranges::stable_sort(uneven, std::greater(), [](const auto& own) {
      return own.second * static_cast<double>(own.first->points() * std::ssize(own.first->steps));
    });
    for (const auto& [nest, turns] : uneven) choose(*nest, turns, false);
    // These have no wish of their own, so they only pass on what the others chose.
    for (const auto& [nest, turns] : flat) choose(*nest, turns, true);
    for (const auto& [nest, turns] : flat | std::views::reverse) choose(*nest, turns, true);

    for (int id = 0; id < std::ssize(uses); ++id) {
      if (innermost_[id] == no_axis) continue;
      Spec& spec = procedure.buffers[id].spec;
      Dims order = spec.memory_order();
      order.erase(static_cast<int>(std::ranges::find(order, innermost_[id]) - order.begin()));
      order.push_back(innermost_[id]);
      spec = Spec::in_order(spec.dtype(), spec.shape(), order);
      for (const auto& [access, coordinates] : uses[id])
        coordinates.place(*access, {id}, spec.strides());
    }
  }

 private:
  // A buffer that changes its layout is likely to be transposed once, somewhere.
  void choose(Nest& nest, double turns, bool is_flat) {
    bool has_guide = !is_flat;
    nest.for_each_access(
        [&](const Access& access) { has_guide |= innermost_[access.buffer] != no_axis; });
    if (!has_guide) return;
    int best = no_axis;
    double least = HUGE_VAL;
    for (int axis = 0; axis < nest.sizes.size(); ++axis) {
      int64_t transposed = 0;
      const auto is_even = [&](const Access& access) {
        const auto found = free_.find(&access);
        if (found == free_.end() || access.strides[axis] == 0) return access.strides[axis] <= 1;
        const auto [own, step] = found->second->by_axis[axis];
        const int chosen = innermost_[access.buffer];
        if (chosen == no_axis && access.strides[axis] != 1)
          transposed += std::min(buffers_[access.buffer].spec.numel(), nest.points());
        return step == 1 && (chosen == no_axis || chosen == own);
      };
      double cost = cost_of(nest, axis, is_flat ? nest.points() : nest.sizes[axis],
                            nest.lanes(vector_bytes_), is_even);
      cost += static_cast<double>(transposed) / turns / (is_flat ? 2 : 1);
      if (cost <= least) std::tie(best, least) = std::pair(axis, cost);
    }
    nest.for_each_access([&](const Access& access) {
      const auto found = free_.find(&access);
      if (found != free_.end() && found->second->by_axis[best].step == 1 &&
          innermost_[access.buffer] == no_axis)
        innermost_[access.buffer] = found->second->by_axis[best].axis;
    });
  }

  const std::vector<Buffer>& buffers_;
  int vector_bytes_;
  std::vector<int> innermost_;  // By buffer.
  std::unordered_map<const Access*, const Coordinates*> free_;
};

}  // namespace

void choose_layouts(Procedure& procedure, int vector_bytes) {
  StandIns stand_ins(procedure);
  const Layouts layouts(procedure, vector_bytes);
  stand_ins.settle();
}

}  // namespace tandem::nests
