#include "tandem/ops/nests/passes.h"

namespace tandem::nests {
namespace {

class CopyRemover {
 public:
  explicit CopyRemover(Procedure& procedure)
      : procedure_(&procedure), touches_(procedure.buffers.size()) {
    note(procedure.statements);
    remove(procedure.statements, {});
  }

 private:
  struct Touch {
    Access* access;
    const Nest* nest;
    const Statements* among;
    int position;  // Rises through the whole procedure.
    bool is_load;
  };

  void note(Statements& statements) {
    for (Statement& statement : statements) {
      Nest& nest = statement.nest;
      ++position_;
      for (Access& access : nest.loads)
        touches_[access.buffer].push_back({&access, &nest, &statements, position_, true});
      for (Access& access : nest.stores)
        touches_[access.buffer].push_back({&access, &nest, &statements, position_, false});
      note(statement.body);
    }
  }

  void remove(Statements& statements, const Surroundings& around) {
    for (Statement& statement : statements) {
      Nest& nest = statement.nest;
      if (statement.kind != Statement::Kind::nest) {
        remove(statement.body, around.inside(statement));
      } else if (is_copy(nest)) {
        try_to_remove(nest, statements, around);
      }
    }
  }

  // The strides that the copy gives its source's axes in the target, if it takes all of the source.
  std::optional<Strides> target_strides(const Nest& copy, const Surroundings& around) const {
    const Buffer& source = procedure_->buffers[copy.loads[0].buffer];
    if (!source.is_temporary() || source.spec.numel() != copy.points()) return std::nullopt;
    const auto from = Coordinates::of(copy.loads[0], copy.sizes, around, source.spec);
    Strides strides = Strides::filled(source.spec.rank(), 0);
    for (int axis = 0; axis < copy.sizes.size(); ++axis) {
      if (!from || from->by_axis[axis].step != 1) return std::nullopt;
      const int own = from->by_axis[axis].axis;
      if (source.spec.shape()[own] != copy.sizes[axis]) return std::nullopt;
      strides[own] = copy.stores[0].strides[axis];
    }
    return strides;
  }

  // No op writes again what it has copied, so only the target's readers, and a later loop that
  // carries it, can be in the way.
  void try_to_remove(Nest& copy, const Statements& among, const Surroundings& around) {
    const int source = copy.loads[0].buffer;
    const Access target = copy.stores[0];
    const std::optional<Strides> strides = target_strides(copy, around);
    const bool stays_in_vectors =
        procedure_->buffers[target.buffer].is_temporary() || std::ranges::count(target.strides, 1);
    if (!strides || !stays_in_vectors || source == target.buffer) return;
    std::vector<Touch>& touches = touches_[source];
    const int first = std::ranges::min(touches, {}, &Touch::position).position;
    const int last = std::ranges::find(touches, &copy, &Touch::nest)->position;
    const bool is_read_later = std::ranges::max(touches, {}, &Touch::position).position > last;
    const auto is_in_the_way = [&](const Touch& touch) {
      return touch.is_load ? touch.position >= first && touch.position < last
                           : is_read_later && touch.position > last && touch.among != &among;
    };
    if (std::ranges::any_of(touches_[target.buffer], is_in_the_way)) return;
    std::vector<Coordinates> all;
    for (const Touch& touch : touches) {
      const auto own = Coordinates::of(*touch.access, touch.nest->sizes, around,
                                       procedure_->buffers[source].spec);
      if (touch.among != &among || !own || (!touch.is_load && touch.position > last)) return;
      all.push_back(*own);
    }
    std::vector<Touch>& joined = touches_[target.buffer];
    for (size_t i = 0; i < all.size(); ++i) all[i].place(*touches[i].access, target, *strides);
    joined.insert(joined.end(), touches.begin(), touches.end());
    std::erase_if(joined, [&](const Touch& touch) { return touch.nest == &copy; });
    copy.stores.clear();
  }

  Procedure* procedure_;
  std::vector<std::vector<Touch>> touches_;  // By buffer.
  int position_ = 0;
};

}  // namespace

bool is_copy(const Nest& nest) {
  return !nest.sizes.empty() && nest.steps.size() == 1 && nest.loads.size() == 1 &&
         nest.stores.size() == 1 && nest.stores[0].reducer == nullptr;
}

void remove_copies(Procedure& procedure) { const CopyRemover remover(procedure); }

}  // namespace tandem::nests
