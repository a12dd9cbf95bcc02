// A few elements of any dtype in registers, and the primitives on them as instructions.
#pragma once

#include "tandem/ops/cpu/codegen/function.h"

namespace tandem::codegen {

/// In registers a 16-bit float is an f32, a byte is an i32, and a bool is a mask of either size.
struct Value {
  std::array<Id, 2> parts{none, none};  ///< Lanes of 8 bytes may take two registers.
  int size = 4;                         ///< Of a lane.
};

/// Where some elements are. Loads go no further out than `depth` loops.
struct Run {
  Address address;
  int64_t stride;  ///< In elements.
  int count;
  int edition = 0;
  int depth = 0;
};

class Lanes {
 public:
  /// One lane is a scalar. It fills a register of 16 bytes, so that no other lane can be slow.
  Lanes(Builder& builder, int lanes, int vector_bytes)
      : builder_(&builder), lanes_(lanes), vector_bytes_(vector_bytes) {}

  int count() const { return lanes_; }
  static int size_in_registers(DType dtype) { return size_of(dtype) == 8 ? 8 : 4; }
  int parts(int size) const { return lanes_ * size > vector_bytes_ ? 2 : 1; }

  Value number(double number, DType dtype) const;
  Value splat(Id scalar, DType dtype) const;
  Value load(const Run& run, DType dtype) const;
  void store(const Run& run, DType dtype, Value value) const;
  /// Two vectors' worth of contiguous bf16 elements, as the even ones and the odd ones. Those are
  /// the halves of a lane, so no element moves between lanes.
  Value load_alternate(const Run& run, bool odd) const;
  void store_alternate(const Run& run, Value even, Value odd) const;

  /// `input` is the dtype of the last operand. Nothing if only the op's routine can do it.
  std::optional<Value> primitive(const Op& op, std::span<const Value> x, DType input,
                                 DType output) const;
  /// Rounds an f32 to what `dtype` can hold.
  Value rounded(Value value, DType dtype) const;
  /// The same for bf16, in half the instructions, if no NaN has a bit in its lower half. Arithmetic
  /// gives none that does unless an operand did.
  Value rounded_with_short_nans(Value value) const;
  /// Makes each NaN such a one.
  Value with_short_nans(Value value) const;
  /// Whether the innermost open loop leaves it as it is.
  bool is_invariant(Value value) const {
    return is_number(value) || builder_->depth_of(value.parts[0]) < builder_->depth();
  }
  /// Runs a routine on the first `count` lanes.
  Value call(Routine routine, std::span<const Value> x, std::span<const DType> dtypes, DType output,
             int count) const;
  /// `result`, or the routine's where one of the first `count` lanes of that is NaN.
  Value completed(Value result, Routine routine, std::span<const Value> x, int count) const;

  /// The first `count` lanes of `value`, and the others of `rest`.
  Value first_lanes(Value value, Value rest, int count) const;
  /// The lanes from `count` on, moved down to 0. Their number is a power of two.
  Value upper_half(Value value, int count) const;
  // These two need the lanes to fit one register.
  Value from_scalars(std::span<const Id> scalars, DType dtype) const;
  Id scalar(Value value, int lane = 0) const;

 private:
  int bytes(int size) const { return std::clamp(lanes_ * size, 16, vector_bytes_); }
  /// Of the first `count` lanes, how many are in this part.
  int lanes_in(int part, int size, int count) const;

  Value bits(uint64_t pattern, int size) const;
  Value each(Opcode opcode, std::initializer_list<Value> operands, int64_t immediate = 0) const;
  Value compare(Comparison comparison, Value a, Value b) const;
  Value select(Value mask, Value if_true, Value if_false) const;
  Value invert(Value mask) const;
  Value widened(Value value, Opcode opcode) const;
  Value narrowed(Value value) const;
  Value as_mask_of(Value mask, int size) const;
  bool is_number(Value value) const;

  Value raised(Value value) const;
  Value bf16_bits(Value value) const;
  /// The lowest byte of each lane, as a u8 or an i8.
  Value lowest_byte(Value value, DType dtype) const;
  Id from_byte(Id vector, int width, int first) const;
  Value unpacked(Id raw, DType dtype) const;
  Value packed(Value value, DType dtype) const;
  Value load_one(const Run& run, int lane, DType dtype) const;

  std::optional<Value> cast(Value x, DType from, DType to) const;
  std::optional<Value> on_floats(const Op& op, std::span<const Value> x) const;
  std::optional<Value> on_integers(const Op& op, std::span<const Value> x) const;
  std::optional<Value> on_masks(const Op& op, std::span<const Value> x) const;

  Builder* builder_;
  int lanes_;
  int vector_bytes_;
};

}  // namespace tandem::codegen
