// The two passes that make a step such as `u + pad(f(u))` one pass over memory.
#include <map>

#include "tandem/ops/nests/passes.h"

namespace tandem::nests {
namespace {

// Below this, a pass over an array costs less than the code that avoids it.
constexpr int64_t long_array = 256;

// The stores and the loads of each temporary, in order.
struct Traffic {
  explicit Traffic(Procedure& procedure) {
    for_each_nest(procedure.statements, [&](Nest& nest, const Surroundings&) {
      for (const Access& load : nest.loads) note(procedure, load, loads, nest);
      for (const Access& store : nest.stores) note(procedure, store, stores, nest);
    });
  }

  std::map<int, std::vector<Nest*>> loads, stores;

 private:
  static void note(const Procedure& procedure, const Access& access, auto& lists, Nest& nest) {
    const Buffer& buffer = procedure.buffers[access.buffer];
    if (buffer.is_temporary() && buffer.spec.numel() >= long_array)
      lists[access.buffer].push_back(&nest);
  }
};

// The reader's points that see what each writer stores, if together they are all of its points.
std::vector<Nest> pieces_of(const Nest& reader, const Access& load, const Spec& whole,
                            std::span<Nest* const> writers) {
  const Surroundings unmoved;
  const auto seen = Coordinates::of(load, reader.sizes, unmoved, whole);
  if (!seen || reader.points() != whole.numel() || load.by_loop != ByLoop{}) return {};
  std::vector<Nest> pieces;
  int64_t points = 0;
  for (const Nest* writer : writers) {
    const Store& store = *std::ranges::find(writer->stores, load.buffer, &Store::buffer);
    if (std::ranges::count(writers, writer) > 1) return {};
    const auto box = Coordinates::of(store, writer->sizes, unmoved, whole);
    if (!box || store.reducer != nullptr || store.by_loop != ByLoop{}) return {};
    Nest& piece = pieces.emplace_back(reader);
    for (int axis = 0; axis < reader.sizes.size(); ++axis) {
      const auto [own, step] = seen->by_axis[axis];
      if (step != 1 || reader.sizes[axis] != whole.shape()[own] || reader.reduces(axis)) return {};
      piece.sizes[axis] = 1;
      for (int other = 0; other < writer->sizes.size(); ++other) {
        if (box->by_axis[other].axis == own && box->by_axis[other].step == 1)
          piece.sizes[axis] = writer->sizes[other];
      }
      piece.for_each_access(
          [&](Access& access) { access.offset += box->begin[own] * access.strides[axis]; });
    }
    piece.drop_unit_axes();
    if (piece.points() != writer->points()) return {};
    points += piece.points();
  }
  return points == whole.numel() ? pieces : std::vector<Nest>();
}

// Which temporary the nest copies whole to another that is laid out alike, and that other.
std::optional<std::pair<int, int>> whole_copy_in(const Nest& nest, const Procedure& procedure) {
  if (!is_copy(nest) || nest.points() < long_array) return std::nullopt;
  Access load = nest.loads[0];
  const int source = std::exchange(load.buffer, nest.stores[0].buffer);
  const Buffer& from = procedure.buffers[source];
  const Buffer& to = procedure.buffers[load.buffer];
  const bool is_whole = from.is_temporary() && to.is_temporary() && from.spec == to.spec &&
                        to.spec.numel() == nest.points() && load == nest.stores[0];
  return is_whole ? std::optional(std::pair(source, load.buffer)) : std::nullopt;
}

// Gives a loop of double turns, and then one for the odd turn, if any buffers can take turns.
Statements alternated(const Statement& loop, int depth, const Procedure& procedure,
                      const Traffic& traffic) {
  const auto is_nest = [](const Statement& own) { return own.kind == Statement::Kind::nest; };
  if (loop.kind != Statement::Kind::repeat || loop.count < 4 ||
      !std::ranges::all_of(loop.body, is_nest))
    return {};
  std::map<int, int> partners;
  Statements turn;
  for (const Statement& statement : loop.body) {
    const auto count_in = [&](const auto& lists, int buffer, const Statement* begin,
                              const Statement* end) {
      int64_t count = 0;
      for (; begin != end && lists.contains(buffer); ++begin)
        count += std::ranges::count(lists.at(buffer), &begin->nest);
      return count;
    };
    const Statement* const first = loop.body.data();
    const Statement* const end = first + loop.body.size();
    const auto pair = whole_copy_in(statement.nest, procedure);
    const auto [source, carry] = pair.value_or(std::pair(-1, -1));
    if (pair && !partners.contains(source) && !partners.contains(carry) &&
        count_in(traffic.stores, source, first, &statement) ==
            std::ssize(traffic.stores.at(source)) &&
        count_in(traffic.loads, source, first, end) == std::ssize(traffic.loads.at(source)) &&
        count_in(traffic.stores, carry, first, end) == 1 &&
        count_in(traffic.loads, carry, &statement, end) == 0) {
      partners[source] = carry;
      partners[carry] = source;
    } else {
      turn.push_back(statement);
    }
  }
  if (partners.empty()) return {};
  const int64_t odd = loop.count % 2;
  const auto add_turn = [&](Statement& to, Statements own, int64_t first, bool swaps) {
    for_each_nest(own, [&](Nest& nest, const Surroundings&) {
      nest.for_each_access([&](Access& access) {
        access.offset += first * access.by_loop[depth];
        access.by_loop[depth] *= 2;
        if (swaps && partners.contains(access.buffer)) access.buffer = partners[access.buffer];
      });
    });
    to.body.insert(to.body.end(), own.begin(), own.end());
  };
  Statements loops(1 + odd, {.kind = loop.kind, .is_reversed = loop.is_reversed});
  loops[0].count = loop.count / 2;
  add_turn(loops[0], turn, loop.is_reversed ? odd + 1 : 0, false);
  add_turn(loops[0], turn, loop.is_reversed ? odd : 1, true);
  if (odd != 0) add_turn(loops[1], loop.body, loop.is_reversed ? 0 : loop.count - 1, false);
  return loops;
}

}  // namespace

void split_readers(Procedure& procedure) {
  constexpr size_t most_pieces = 8;
  Traffic traffic(procedure);
  replace_statements(procedure.statements, [&](const Statement& statement, int) {
    Statements parts;
    for (const Access& load : statement.nest.loads) {
      const std::vector<Nest*>& writers = traffic.stores[load.buffer];
      if (!parts.empty() || is_copy(statement.nest) || traffic.loads[load.buffer].size() != 1 ||
          writers.size() < 2 || writers.size() > most_pieces)
        continue;
      const Spec whole = procedure.buffers[load.buffer].spec;
      // With a buffer of its own, a piece depends on no other's writer.
      for (Nest& piece : pieces_of(statement.nest, load, whole, writers)) {
        const int own = procedure.add_temporary(whole);
        for (Nest* nest : {&piece, writers[parts.size()]})
          nest->for_each_access([&](Access& access) {
            if (access.buffer == load.buffer) access.buffer = own;
          });
        parts.push_back({.nest = std::move(piece)});
      }
    }
    // What it wrote now has writers that are not listed.
    for (const Store& store : statement.nest.stores) {
      if (!parts.empty()) traffic.stores.erase(store.buffer);
    }
    return parts;
  });
}

void alternate_buffers(Procedure& procedure) {
  const Traffic traffic(procedure);
  replace_statements(procedure.statements, [&](const Statement& statement, int depth) {
    return alternated(statement, depth, procedure, traffic);
  });
}

}  // namespace tandem::nests
