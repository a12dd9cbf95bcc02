// Moving lanes between memory and registers, and among registers.
#include "tandem/ops/cpu/codegen/lanes.h"

#include <bit>
#include <cmath>

namespace tandem::codegen {

using enum Opcode;

namespace {

constexpr uint32_t upper_bits = 0xffff0000;  // Those that a bf16 keeps of an f32.

Address moved(Address address, int64_t bytes) {
  address.displacement += bytes;
  return address;
}

Address in_call_area(size_t operand) {
  return {Address::call_area, none, static_cast<int64_t>(operand) * Call::pitch};
}

}  // namespace

int Lanes::lanes_in(int part, int size, int count) const {
  const int each = lanes_ / parts(size);
  return std::clamp(count - (part * each), 0, each);
}

Value Lanes::bits(uint64_t pattern, int size) const {
  const Id id = builder_->value(
      {.opcode = constant,
       .size = size,
       .bytes = bytes(size),
       .immediate = static_cast<int64_t>(size == 8 ? pattern : static_cast<uint32_t>(pattern))});
  return {{id, parts(size) == 2 ? id : none}, size};
}

Value Lanes::number(double number, DType dtype) const {
  if (dtype == f64) return bits(std::bit_cast<uint64_t>(number), 8);
  if (is_float(dtype)) return bits(std::bit_cast<uint32_t>(static_cast<float>(number)), 4);
  if (dtype == boolean) return bits(number != 0 ? ~0ULL : 0, 4);
  return bits(static_cast<int64_t>(number), size_in_registers(dtype));
}

bool Lanes::is_number(Value value) const { return (*builder_)[value.parts[0]].opcode == constant; }

Value Lanes::each(Opcode opcode, std::initializer_list<Value> operands, int64_t immediate) const {
  Value result{.size = operands.begin()->size};
  for (int part = 0; part < parts(result.size); ++part) {
    Instruction instruction{opcode, result.size, bytes(result.size)};
    std::ranges::transform(operands, instruction.operands.begin(),
                           [&](const Value& operand) { return operand.parts[part]; });
    instruction.immediate = immediate;
    result.parts[part] = builder_->value(instruction);
  }
  return result;
}

Value Lanes::splat(Id scalar, DType dtype) const {
  const int size = size_in_registers(dtype);
  if (lanes_ == 1) return {{scalar, none}, size};
  if ((*builder_)[scalar].opcode == constant) return bits((*builder_)[scalar].immediate, size);
  return each(Opcode::splat, {{{scalar, scalar}, size}});
}

Value Lanes::from_scalars(std::span<const Id> scalars, DType dtype) const {
  Value value = splat(scalars[0], dtype);
  for (size_t lane = 1; lane < scalars.size(); ++lane)
    value = each(blend, {value, splat(scalars[lane], dtype)}, 1 << lane);
  return value;
}

// The bytes from `first` on, as far as the end of their 16.
Id Lanes::from_byte(Id vector, int width, int first) const {
  if (first >= 16)
    vector = builder_->value({extract, width / 16, 16, {vector, none, none}, first / 16});
  if (first % 16 == 0) return vector;
  return builder_->value({shift_bytes, 4, 16, {vector, none, none}, first % 16});
}

Id Lanes::scalar(Value value, int lane) const {
  const Id low = from_byte(value.parts[0], bytes(value.size), lane * value.size);
  return builder_->value({Opcode::splat, value.size, 16, {low, none, none}});
}

Value Lanes::widened(Value value, Opcode opcode) const {
  if (parts(8) == 2 && opcode == widen_float) {
    const Instruction source = (*builder_)[value.parts[0]];
    Value wide{.size = 8};
    for (const int part : {0, 1}) {
      wide.parts[part] =
          source.opcode == Opcode::load && source.immediate == vector_bytes_ &&
                  source.address.buffer != Address::call_area
              ? builder_->value({.opcode = load_widened,
                                 .size = 8,
                                 .bytes = vector_bytes_,
                                 .address = moved(source.address, part * vector_bytes_ / 2),
                                 .edition = source.edition},
                                builder_->depth_of(value.parts[0]))
              : builder_->value(
                    {widen_piece, 8, vector_bytes_, {value.parts[0], none, none}, part});
    }
    return wide;
  }
  if (parts(8) == 2)
    value.parts[1] = builder_->value({extract, 2, bytes(4) / 2, {value.parts[0], none, none}, 1});
  value.size = 8;
  return each(opcode, {value});
}

Value Lanes::narrowed(Value value) const {
  const auto [low, high] = each(narrow_float, {value}).parts;
  if (lanes_ == 1) return {{scalar({{low}}), none}};
  return {{high == none ? low : builder_->value({join, 4, bytes(4), {low, high, none}}), none}};
}

// Taken for a float, a set lane is a NaN, and keeps its bits when it is narrowed.
Value Lanes::as_mask_of(Value mask, int size) const {
  if (mask.size == size || lanes_ == 1) return {mask.parts, size};
  return size == 8 ? widened(mask, widen_integer) : narrowed(mask);
}

Value Lanes::rounded(Value value, DType dtype) const {
  if (dtype == f16) return each(from_half, {each(to_half, {value})});
  if (dtype != bf16) return value;
  const Value chosen = select(compare(Comparison::unordered, value, value),
                              each(bit_or, {value, bits(0x400000, 4)}), raised(value));
  return each(bit_and, {chosen, bits(upper_bits, 4)});
}

// Adds half of bf16's last place, unless the value is exact or halfway, and that place is even.
Value Lanes::raised(Value value) const {
  const Value deciding = bits(0x17fff, 4);
  const Value half = bits(0x8000, 4);
  if (bytes(4) == 64) return each(add_if_shared, {value, deciding, half});
  return each(add_integers, {value, each(signed_by, {half, each(bit_and, {value, deciding})})});
}

Value Lanes::rounded_with_short_nans(Value value) const {
  return each(bit_and, {raised(value), bits(upper_bits, 4)});
}

Value Lanes::with_short_nans(Value value) const {
  const auto number = static_cast<uint32_t>((*builder_)[value.parts[0]].immediate);
  if (is_number(value) && !std::isnan(std::bit_cast<float>(number))) return value;
  return select(compare(Comparison::unordered, value, value), rounded(value, bf16), value);
}

Value Lanes::lowest_byte(Value value, DType dtype) const {
  value = each(bit_and, {value, bits(0xff, 4)});
  if (dtype == u8) return value;
  return each(subtract_integers, {each(bit_xor, {value, bits(0x80, 4)}), bits(0x80, 4)});
}

Value Lanes::unpacked(Id raw, DType dtype) const {
  if (dtype == f16) return each(from_half, {{{raw}}});
  const Value word = each(unpack, {{{raw}}}, size_of(dtype));
  if (dtype == bf16) return each(shift_left, {word}, 16);
  if (dtype == i8) return lowest_byte(word, i8);
  return dtype == boolean ? each(greater_integer, {word, bits(0, 4)}) : word;
}

// The shift makes a rounding's last instruction needless.
Value Lanes::bf16_bits(Value value) const {
  const Instruction source = (*builder_)[value.parts[0]];
  const bool is_cut =
      source.opcode == bit_and && source.operands[1] == bits(upper_bits, 4).parts[0];
  return each(shift_right, {is_cut ? Value{{source.operands[0], none}} : value}, 16);
}

Value Lanes::packed(Value value, DType dtype) const {
  if (size_of(dtype) >= 4) return value;
  if (dtype == f16) {
    const Instruction& source = (*builder_)[value.parts[0]];
    return source.opcode == from_half ? Value{{source.operands[0], none}} : each(to_half, {value});
  }
  if (dtype == bf16) value = bf16_bits(value);
  if (dtype == i8) value = lowest_byte(value, u8);
  if (dtype == boolean) value = each(shift_right, {as_mask_of(value, 4)}, 31);
  return each(pack, {value}, size_of(dtype));
}

// In every lane.
Value Lanes::load_one(const Run& run, int lane, DType dtype) const {
  const auto size = static_cast<int>(size_of(dtype));
  Instruction one{.address = moved(run.address, lane * run.stride * size), .edition = run.edition};
  if (size >= 4) {
    std::tie(one.opcode, one.size, one.bytes) = std::tuple(load_splat, size, bytes(size));
    const Id id = builder_->value(one, run.depth);
    return {{id, parts(size) == 2 ? id : none}, size};
  }
  std::tie(one.opcode, one.immediate) = std::tuple(Opcode::load, size);
  const Lanes alone(*builder_, 1, vector_bytes_);
  return each(Opcode::splat, {alone.unpacked(builder_->value(one, run.depth), dtype)});
}

Value Lanes::load(const Run& run, DType dtype) const {
  if (run.stride == 0 || run.count == 1) return load_one(run, 0, dtype);
  if (size_of(dtype) == 2 && run.stride == 1 && run.count * 4 == bytes(4)) {
    const Value wide{{builder_->value({.opcode = dtype == f16 ? load_halves : load_words,
                                       .bytes = bytes(4),
                                       .immediate = int64_t{2} * run.count,
                                       .address = run.address,
                                       .edition = run.edition},
                                      run.depth),
                      none}};
    return dtype == f16 ? wide : each(shift_left, {wide}, 16);
  }
  const int size = size_in_registers(dtype);
  Value value = bits(0, size);
  for (int part = 0, first = 0; first < run.count; ++part, first += lanes_ / parts(size)) {
    const int count = lanes_in(part, size, run.count);
    Id& id = value.parts[part];
    if (run.stride == 1) {
      id = builder_->value({.opcode = Opcode::load,
                            .size = size,
                            .bytes = bytes(static_cast<int>(size_of(dtype))),
                            .immediate = count * size_of(dtype),
                            .address = moved(run.address, first * size_of(dtype)),
                            .edition = run.edition},
                           run.depth);
      continue;
    }
    id = load_one(run, first, dtype).parts[0];
    for (int lane = 1; lane < count; ++lane) {
      const Id next = load_one(run, first + lane, dtype).parts[0];
      id = builder_->value({blend, size, bytes(size), {id, next, none}, 1 << lane});
    }
  }
  return run.stride == 1 && size_of(dtype) < 4 ? unpacked(value.parts[0], dtype) : value;
}

void Lanes::store(const Run& run, DType dtype, Value value) const {
  const Value raw = packed(value, dtype);
  const auto size = static_cast<int>(size_of(dtype));
  const int width = bytes(size);
  const auto put = [&](Id id, int first, int count) {
    builder_->effect({Opcode::store,
                      raw.size,
                      width,
                      {id, none, none},
                      int64_t{count} * size,
                      moved(run.address, first * run.stride * size)});
  };
  for (int part = 0, first = 0; first < run.count; ++part, first += lanes_ / parts(size)) {
    const int count = lanes_in(part, size, run.count);
    if (run.stride == 1) put(raw.parts[part], first, count);
    for (int lane = 0; lane < count && run.stride != 1; ++lane)
      put(from_byte(raw.parts[part], width, lane * size), first + lane, 1);
  }
}

Value Lanes::load_alternate(const Run& run, bool odd) const {
  const Value pairs = load(run, i32);
  return odd ? each(bit_and, {pairs, bits(upper_bits, 4)}) : each(shift_left, {pairs}, 16);
}

void Lanes::store_alternate(const Run& run, Value even, Value odd) const {
  store(run, i32, each(bit_or, {bf16_bits(even), odd}));
}

Value Lanes::call(Routine routine, std::span<const Value> x, std::span<const DType> dtypes,
                  DType output, int count) const {
  for (size_t i = 0; i < x.size(); ++i) store({in_call_area(i + 1), 1, lanes_}, dtypes[i], x[i]);
  const Id made =
      builder_->effect({.opcode = Opcode::call, .immediate = builder_->add_call({routine, count})});
  return load({in_call_area(0), 1, count, made + 1, builder_->depth()}, output);
}

Value Lanes::completed(Value result, Routine routine, std::span<const Value> x, int count) const {
  const int size = result.size;
  for (int part = 0; part < parts(size) && lanes_in(part, size, count) != 0; ++part) {
    for (size_t i = 0; i < x.size(); ++i) {
      builder_->effect({Opcode::store,
                        size,
                        bytes(size),
                        {x[i].parts[part], none, none},
                        bytes(size),
                        in_call_area(i + 1)});
    }
    const int64_t made = builder_->add_call({routine, lanes_in(part, size, count), lanes_ == 1});
    result.parts[part] =
        builder_->effect({recompute, size, bytes(size), {result.parts[part], none, none}, made});
  }
  return result;
}

Value Lanes::first_lanes(Value value, Value rest, int count) const {
  value = as_mask_of(value, rest.size);
  for (int part = 0; part < parts(rest.size); ++part) {
    const int taken = lanes_in(part, rest.size, count);
    Id& id = rest.parts[part];
    if (taken == lanes_ / parts(rest.size)) {
      id = value.parts[part];
    } else if (taken != 0) {
      id = builder_->value(
          {blend, rest.size, bytes(rest.size), {id, value.parts[part], none}, (1 << taken) - 1});
    }
  }
  return rest;
}

Value Lanes::upper_half(Value value, int count) const {
  const int half = count * value.size;
  const std::array<Id, 3> whole{value.parts[0], none, none};
  if (half == vector_bytes_) return {{value.parts[1], none}, value.size};
  return {{builder_->value(half >= 16 ? Instruction{extract, 2, half, whole, 1}
                                      : Instruction{shift_bytes, 4, 16, whole, half}),
           none},
          value.size};
}

}  // namespace tandem::codegen
