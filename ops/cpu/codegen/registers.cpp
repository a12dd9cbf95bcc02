// One scan in running order. When no register is free, the value whose next use is furthest off
// gives up its own. A loop ends each turn by putting values back where the turn found them.
#include "tandem/ops/cpu/codegen/registers.h"

#include <bit>
#include <cstring>
#include <map>

#include "tandem/runtime/internal/rounding.h"

namespace tandem::codegen {
namespace {

using enum Location::Kind;

// Positions are indices into Function::order. A loop's end counts as a use of each value from
// outside that it reads.
struct Liveness {
  explicit Liveness(const Function& function);

  struct Needs {
    int registers = 0;                      // For its own values, at once.
    std::vector<std::pair<int, Id>> reads;  // Of values from outside, with their counts.
  };

  std::vector<PoolVector<int>> uses;  // By value, rising.
  std::vector<Needs> loops;
};

Liveness::Liveness(const Function& function)
    : uses(function.instructions.size()), loops(function.loops.size()) {
  struct Open {
    int begin;
    std::map<Id, int> reads;
  };
  std::vector<Open> open;
  std::vector<int> definitions(uses.size(), -1);
  int position = 0;
  const auto use = [&](Id value, int weight) {
    if (value == none) return;
    uses[value].push_back(position);
    if (!open.empty() && definitions[value] < open.back().begin) open.back().reads[value] += weight;
  };
  for (const Id id : function.order) {
    const Instruction& instruction = function.instructions[id];
    for (const Id operand : instruction.operands) use(operand, 1);
    definitions[id] = position;
    if (instruction.opcode == Opcode::begin) {
      for (const Loop::Phi& phi : function.loops[instruction.immediate].phis) {
        use(phi.first, 0);
        definitions[phi.value] = position;
      }
      open.push_back({position});
    } else if (instruction.opcode == Opcode::end) {
      for (const Loop::Phi& phi : function.loops[instruction.immediate].phis) {
        use(phi.next, 0);
        definitions[phi.last] = position;
      }
      const Open loop = std::move(open.back());
      open.pop_back();
      std::vector<int> changes(position - loop.begin + 2);
      for (const auto& [value, count] : loop.reads) {
        use(value, 0);
        if (count > 0) loops[instruction.immediate].reads.emplace_back(-count, value);
      }
      std::ranges::sort(loops[instruction.immediate].reads);
      const auto note = [&](Id value) {
        if (uses[value].empty()) return;
        ++changes[definitions[value] - loop.begin];
        --changes[uses[value].back() - loop.begin];
      };
      for (const Loop::Phi& phi : function.loops[instruction.immediate].phis) note(phi.value);
      std::for_each(&function.order[loop.begin], &function.order[position], note);
      for (int live = 0; const int change : changes) {
        int& most = loops[instruction.immediate].registers;
        most = std::max(most, live += change);
      }
    }
    ++position;
  }
}

bool commutes(Opcode opcode) {
  using enum Opcode;
  return opcode == add || opcode == multiply || opcode == fma || opcode == bit_and ||
         opcode == bit_or || opcode == bit_xor;
}

class Allocator {
 public:
  explicit Allocator(const Function& function)
      : function_(&function), liveness_(function), states_(function.instructions.size()) {
    holders_.fill(none);
    result_.code.reserve(function.order.size() * 5 / 4);
    for (const Id id : function.order) {
      const Instruction& instruction = function.instructions[id];
      if (instruction.opcode == Opcode::begin) {
        begin(instruction);
      } else if (instruction.opcode == Opcode::end) {
        end(instruction);
      } else {
        place(id, instruction);
      }
      ++position_;
    }
  }

  Allocation take() { return std::move(result_); }

 private:
  struct State {
    int holder = none;  // Its register.
    Location copy;      // In memory.
    bool owns_slot = false;
    size_t next_use = 0;
    Location wish;  // Where the next turn of its loop wants it.
    Id wisher = none;
  };
  struct Move {
    Location target, source;
    int bytes;
  };
  // Where each turn of an open loop finds its values.
  struct Head {
    std::vector<Location> phis;
    std::vector<std::pair<Id, int>> kept;  // From outside, with their registers.
  };

  int bytes_of(Id value) const { return function_->instructions[value].bytes; }

  // The first at this position or later; or with `after`, only later.
  int next_use(Id value, bool after = false) {
    const PoolVector<int>& uses = liveness_.uses[value];
    size_t& next = states_[value].next_use;
    while (next < uses.size() && uses[next] < position_) ++next;
    size_t found = next;
    while (after && found < uses.size() && uses[found] == position_) ++found;
    return found < uses.size() ? uses[found] : INT_MAX;
  }
  bool outlives(Id value) { return next_use(value, true) != INT_MAX; }

  Location new_slot(int bytes) {
    std::vector<int>& free = free_slots_[bytes / 32];
    if (free.empty()) {
      result_.stack_bytes = static_cast<int>(round_up(result_.stack_bytes, bytes)) + bytes;
      return {on_stack, result_.stack_bytes - bytes};
    }
    const int offset = free.back();
    free.pop_back();
    return {on_stack, offset};
  }
  void free_slot(Location slot, int bytes) { free_slots_[bytes / 32].push_back(slot.index); }

  Location location_of(Id value) {
    State& state = states_[value];
    if (state.holder != none) return {in_register, state.holder};
    if (state.copy.kind != nowhere) return state.copy;
    const Instruction& constant = function_->instructions[value];
    std::vector<std::byte>& pool = result_.constants;
    state.copy = {among_constants, static_cast<int>(round_up(std::ssize(pool), constant.bytes))};
    pool.resize(state.copy.index + constant.bytes);
    for (size_t at = state.copy.index; at < pool.size(); at += constant.size)
      std::memcpy(&pool[at], &constant.immediate, constant.size);
    return state.copy;
  }

  void move(const Move& move) {
    if (move.target != move.source)
      result_.code.push_back({{Opcode::move, 4, move.bytes}, move.target, {move.source}});
  }

  // As if all at once.
  void move(std::vector<Move> moves) {
    std::erase_if(moves, [](const Move& own) { return own.target == own.source; });
    std::map<Location, int> readers;
    std::map<Location, Move> waiting;  // By target.
    for (const Move& own : moves) {
      ++readers[own.source];
      waiting.emplace(own.target, own);
    }
    // Each move may free its source for the move that writes that.
    const auto fill = [&](Location target) {
      for (; readers[target] == 0 && waiting.contains(target); --readers[target]) {
        const Move own = waiting.extract(target).mapped();
        move(own);
        target = own.source;
      }
    };
    for (const Move& own : moves) fill(own.target);
    while (!waiting.empty()) {  // Only cycles are left.
      const Location spare = new_slot(64);
      Move& own = waiting.begin()->second;
      const Location freed = std::exchange(own.source, spare);
      move(Move{spare, freed, own.bytes});
      readers[freed] = 0;
      fill(freed);
      readers[spare] = 0;
      free_slot(spare, 64);
    }
  }

  void save(Id value) {
    State& state = states_[value];
    if (state.copy.kind != nowhere) return;
    const bool can_go_ahead = state.wish.kind == on_stack && next_use(state.wisher) == INT_MAX;
    state.owns_slot = !can_go_ahead;
    state.copy = can_go_ahead ? state.wish : new_slot(bytes_of(value));
    move(Move{state.copy, {in_register, state.holder}, bytes_of(value)});
  }

  void hold(Id value, int holder) { holders_[states_[value].holder = holder] = value; }

  void drop(Id value) {
    if (const int holder = std::exchange(states_[value].holder, none); holder != none)
      holders_[holder] = none;
  }

  void release_if_dead(Id value) {
    if (value == none || outlives(value)) return;
    drop(value);
    if (std::exchange(states_[value].owns_slot, false))
      free_slot(states_[value].copy, bytes_of(value));
  }

  int free_register() {
    for (int holder = vector_registers - 1; holder >= 0; --holder) {
      if (holders_[holder] == none) return holder;
    }
    int best = 0;
    for (int holder = 1; holder < vector_registers; ++holder) {
      if (next_use(holders_[holder]) > next_use(holders_[best])) best = holder;
    }
    save(holders_[best]);
    drop(holders_[best]);
    return best;
  }

  void load(Id value) {
    const Location source = location_of(value);
    hold(value, free_register());
    move(Move{location_of(value), source, bytes_of(value)});
  }

  // A formula's step takes the same constant for each vector of a tile, and loading it every time
  // would take longer than the arithmetic.
  bool is_worth_loading(Id value) {
    constexpr int soon = 2;
    const auto is_spare = [&](Id held) {
      return held == none ||
             (states_[held].copy.kind != nowhere && next_use(held) > position_ + soon);
    };
    return next_use(value, true) <= position_ + soon && std::ranges::any_of(holders_, is_spare);
  }

  void place(Id id, const Instruction& instruction) {
    std::array<Id, 3> operands = instruction.operands;
    const bool reads_memory = instruction.opcode == Opcode::widen_piece;
    const auto is_held = [&](Id value) { return states_[value].holder != none; };
    if (commutes(instruction.opcode) && !is_held(operands[0]) &&
        (is_held(operands[1]) || next_use(operands[1], true) < next_use(operands[0], true)))
      std::swap(operands[0], operands[1]);
    if (reads_memory) {
      location_of(operands[0]);
      save(operands[0]);
    } else if (operands[0] != none && !is_held(operands[0])) {
      load(operands[0]);
    }
    for (const Id operand : std::span(operands).subspan(1)) {
      if (operand != none && !is_held(operand) && is_worth_loading(operand)) load(operand);
    }
    Located located{instruction};
    int reused = none;  // The last is best: an fma overwrites its addend.
    for (size_t i = 0; i < operands.size() && operands[i] != none; ++i) {
      located.operands[i] = reads_memory ? states_[operands[i]].copy : location_of(operands[i]);
      if (is_held(operands[i]) && !outlives(operands[i])) reused = states_[operands[i]].holder;
    }
    if (instruction.opcode != Opcode::store && instruction.opcode != Opcode::call) {
      const Location wish = states_[id].wish;
      if (wish.is_register() && (holders_[wish.index] == none || !outlives(holders_[wish.index])))
        reused = wish.index;
      located.result = {in_register, reused != none ? reused : free_register()};
    }
    result_.code.push_back(located);
    for (const Id operand : operands) release_if_dead(operand);
    if (located.result.is_register()) hold(id, located.result.index);
    release_if_dead(id);
  }

  // Everything from outside gets a copy in memory, so the loop can take any register for nothing.
  void begin(const Instruction& instruction) {
    const Loop& loop = function_->loops[instruction.immediate];
    const Liveness::Needs& needs = liveness_.loops[instruction.immediate];
    const int held_phis = std::min(static_cast<int>(loop.phis.size()), vector_registers - 2);
    const int room = vector_registers - std::max(needs.registers, held_phis);
    std::vector<Id> kept;
    kept.reserve(needs.reads.size() + holders_.size());
    for (const auto& [count, value] : needs.reads) kept.push_back(value);
    for (const Id value : holders_) {
      if (value == none || !outlives(value)) continue;
      save(value);
      if (std::ranges::count(kept, value) == 0) kept.push_back(value);
    }
    kept.resize(std::clamp<int64_t>(room, 0, std::ssize(kept)));

    // Values stay where they are, if they can.
    std::vector<Id> sources = kept;
    for (int i = 0; i < held_phis; ++i) sources.push_back(loop.phis[i].first);
    std::array<bool, vector_registers> is_taken{};
    std::vector<int> targets;
    for (const Id source : sources) {
      const int holder = states_[source].holder;
      targets.push_back(holder != none && !std::exchange(is_taken[holder], true) ? holder : none);
    }
    for (int& target : targets) {
      if (target == none)
        target = static_cast<int>(std::ranges::find(is_taken, false) - &is_taken[0]);
      is_taken[target] = true;
    }

    Head& head = heads_.emplace_back();
    for (size_t i = 0; i < kept.size(); ++i) head.kept.emplace_back(kept[i], targets[i]);
    for (int i = 0; i < std::ssize(loop.phis); ++i) {
      head.phis.push_back(i < held_phis ? Location{in_register, targets[kept.size() + i]}
                                        : new_slot(bytes_of(loop.phis[i].value)));
    }
    go_to_head(instruction, &Loop::Phi::first, &Loop::Phi::value);
    for (size_t i = 0; i < loop.phis.size(); ++i) {
      State& next = states_[loop.phis[i].next];
      if (next.holder == none && next.copy.kind == nowhere)
        std::tie(next.wish, next.wisher) = std::pair(head.phis[i], loop.phis[i].value);
    }
  }

  void end(const Instruction& instruction) {
    const Loop& loop = function_->loops[instruction.immediate];
    go_to_head(instruction, &Loop::Phi::next, &Loop::Phi::last);
    for (const auto& [count, value] : liveness_.loops[instruction.immediate].reads)
      release_if_dead(value);
    for (const auto& [value, holder] : heads_.back().kept) release_if_dead(value);
    heads_.pop_back();
    for (const Loop::Phi& phi : loop.phis) {
      states_[phi.last].owns_slot = states_[phi.last].copy.kind == on_stack;
      release_if_dead(phi.last);
    }
  }

  // Moves each phi's `source` to its place, where it is then known as `target`.
  void go_to_head(const Instruction& marker, Id Loop::Phi::* source, Id Loop::Phi::* target) {
    const Loop& loop = function_->loops[marker.immediate];
    const Head& head = heads_.back();
    std::vector<Move> moves;
    moves.reserve(head.kept.size() + loop.phis.size());
    for (const auto& [value, holder] : head.kept)
      moves.push_back({{in_register, holder}, location_of(value), bytes_of(value)});
    for (size_t i = 0; i < loop.phis.size(); ++i) {
      const Loop::Phi& phi = loop.phis[i];
      moves.push_back({head.phis[i], location_of(phi.*source), bytes_of(phi.value)});
    }
    move(std::move(moves));
    result_.code.push_back({marker, {}, {head.phis.empty() ? Location() : head.phis[0]}});

    for (const Id value : holders_) {
      if (value != none) drop(value);
    }
    for (const Loop::Phi& phi : loop.phis) release_if_dead(phi.*source);
    for (const auto& [value, holder] : head.kept) hold(value, holder);
    for (size_t i = 0; i < loop.phis.size(); ++i) {
      const Id value = loop.phis[i].*target;
      if (!head.phis[i].is_register()) {
        states_[value].copy = head.phis[i];
      } else if (outlives(value)) {
        hold(value, head.phis[i].index);
      }
    }
  }

  const Function* function_;
  Liveness liveness_;
  std::vector<State> states_;  // By value.
  std::array<Id, vector_registers> holders_;
  std::array<std::vector<int>, 3> free_slots_;  // By width.
  std::vector<Head> heads_;
  int position_ = 0;
  Allocation result_;
};

}  // namespace

Allocation allocate_registers(const Function& function) { return Allocator(function).take(); }

}  // namespace tandem::codegen
