// A procedure as vector instructions in SSA form, with structured loops.
#pragma once

#include <unordered_map>

#include "tandem/ops/nests/nest.h"

namespace tandem::codegen {

/// An index into Function::instructions. It names that instruction's result too.
using Id = int;
inline constexpr int none = -1;

/// A mask has all the bits of a lane set, or none.
enum class Opcode : uint8_t {
  constant,  ///< `immediate` in each lane.
  phi,       ///< A loop's value in one turn, or after the last.
  load,      ///< `immediate` bytes, and zeros above them.
  load_splat,
  load_widened,  ///< f32 to f64.
  load_words,    ///< 16 bits to a lane, with zeros above them.
  load_halves,   ///< f16 to f32.
  store,         ///< The first `immediate` bytes of a.

  add,
  subtract,
  multiply,
  divide,
  larger,   ///< b, unless a is greater.
  smaller,  ///< b, unless a is less.
  sqrt,
  floor,
  fma,
  compare,  ///< `immediate` is a Comparison.
  add_integers,
  subtract_integers,
  multiply_integers,
  equal_integers,
  greater_integer,
  signed_by,      ///< a times the sign of b, as integers. AVX-512 lacks it.
  add_if_shared,  ///< a + c where a and b share a bit, and else a. Only AVX-512 has it.
  shift_left,
  shift_right,
  bit_and,
  bit_or,
  bit_xor,
  and_not,  ///< b without the bits of a.
  select,   ///< b where the mask a is set, and else c.
  blend,    ///< b in the lanes whose bits `immediate` has, and else a.

  splat,        ///< Lane 0 in all.
  extract,      ///< The `immediate`th piece of `bytes`, of an operand of `size` times that.
  join,         ///< a below b.
  shift_bytes,  ///< Down, in 16 bytes.

  // For these, `bytes` and `size` are those of the wider side.
  widen_float,
  widen_piece,  ///< Half `immediate` of an f32, by way of memory, which saves two shuffles.
  narrow_float,
  widen_integer,
  integer_to_float,  ///< From 32 bits.
  from_half,
  to_half,
  unpack,  ///< From unsigned integers of `immediate` bytes.
  pack,

  call,       ///< Function::calls[immediate], on the call area.
  recompute,  ///< a; but if that has a NaN, it makes that call, and gives its result.
  begin,      ///< Of Function::loops[immediate].
  end,
  move,  ///< Only registers' allocation makes these.
};

/// As `vcmpps` numbers them.
enum class Comparison : uint8_t {
  equal = 0,
  unordered = 3,
  not_equal = 4,
  less = 17,
  less_equal = 18
};

struct Address {
  /// In place of a buffer: a routine's operands and result, on the stack.
  static constexpr int call_area = -2;

  int buffer = none;
  int cursor = none;
  int64_t displacement = 0;

  friend bool operator==(const Address&, const Address&) = default;
};

struct Instruction {
  Opcode opcode;
  int size = 4;    ///< Of a lane, in bytes.
  int bytes = 16;  ///< Of the register: 16, 32 or 64. Of a wider operand, it reads the start.
  std::array<Id, 3> operands{none, none, none};
  int64_t immediate = 0;
  Address address = {};
  int edition = 0;  ///< Loads are the same only if this is.

  friend bool operator==(const Instruction&, const Instruction&) = default;
};

/// An offset in bytes: its parent's, plus `stride` times its loop's index.
struct Cursor {
  int loop;
  int parent;
  int64_t stride;
};

struct Loop {
  struct Phi {
    Id first, value, next = none, last = none;
  };

  nests::Statement::Kind kind;
  int64_t count = 0;
  /// Unless it has a count, it runs while the first one's lane 0 is not 0.
  std::vector<Phi> phis = {};
  std::vector<int> cursors = {};
};

/// An elementwise op's routine, for a step that has no instructions.
struct Call {
  /// The area has the result, and then each operand, at this pitch.
  static constexpr int64_t pitch = 128;

  Routine routine;
  int count;
  bool gives_splat = false;
};

struct Function {
  std::vector<Instruction> instructions;
  std::vector<Id> order;  ///< Without the constants and the phis.
  std::vector<Loop> loops;
  std::vector<Cursor> cursors;
  std::vector<Call> calls;
};

/// Puts each instruction in the outermost loop that it can run in, and computes no value twice.
class Builder {
 public:
  Builder() { blocks_.emplace_back(); }

  const Instruction& operator[](Id id) const { return function_.instructions[id]; }
  /// The count of open loops.
  int depth() const { return static_cast<int>(blocks_.size()) - 1; }

  int depth_of(Id id) const { return homes_[id].depth; }

  /// It depends only on its operands, its address, and whatever ran before at `least_depth`.
  Id value(const Instruction& instruction, int least_depth = 0);
  /// It stays where it is.
  Id effect(const Instruction& instruction);
  int64_t add_call(const Call& call);

  /// The cursor of the open loop at this depth, counted from 0.
  int cursor(int depth, int parent, int64_t stride);

  /// Gives the values that stand for `firsts` in the loop.
  std::vector<Id> open(nests::Statement::Kind kind, int64_t count, std::span<const Id> firsts = {});
  /// Takes their values for the next turn, and gives them as they are after the loop.
  std::vector<Id> close(std::span<const Id> nexts = {});

  /// Leaves out the values that no effect needs.
  Function finish();

 private:
  struct Hash {
    size_t operator()(const Instruction& instruction) const;
  };
  struct Block {
    int loop = none;
    std::vector<Id> order = {};
  };
  struct Home {
    int depth, loop;
  };

  Id add(const Instruction& instruction, int depth);

  Function function_;
  std::vector<Block> blocks_;
  std::vector<Home> homes_;  // By instruction.
  std::vector<int> loop_depths_;
  std::vector<Id> effects_;
  std::unordered_map<Instruction, Id, Hash> known_;
};

/// `vector_bytes` is the width that the procedure was scheduled for.
Function vectorise(const nests::Procedure& procedure, int vector_bytes);

}  // namespace tandem::codegen
