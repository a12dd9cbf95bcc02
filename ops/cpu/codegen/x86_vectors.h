// The vector instructions, for AVX2 and AVX-512. Registers of 16 and 32 bytes are encoded alike on
// both, and only the first 16 are used. AVX-512's mask register holds no value between two.
#pragma once

#include <xbyak/xbyak.h>

#include "tandem/ops/cpu/codegen/registers.h"

namespace tandem::codegen {

/// It overwrites rax, k1 and the last vector register at will. r15 points to the constants.
class VectorEncoder : public Xbyak::CodeGenerator {
 protected:
  using Operand = Xbyak::Operand;
  using Memory = Xbyak::RegExp;
  using Vector = Xbyak::Xmm;

  VectorEncoder(std::span<std::byte> pages, const Memory& slots)
      : CodeGenerator(pages.size(), pages.data()), slots_(slots) {}

  static Vector vector(int index, int bytes) {
    const auto kind = bytes > 32 ? Operand::ZMM : bytes > 16 ? Operand::YMM : Operand::XMM;
    return {kind, index};
  }
  static Vector spare(int bytes) { return vector(vector_registers, bytes); }

  Memory memory_of(Location location) const {
    return location.kind == Location::Kind::on_stack ? slots_ + location.index
                                                     : r15 + location.index;
  }

  /// Calls `use(operand)` with a register or with memory.
  void with(Location location, int bytes, const auto& use) {
    location.is_register() ? use(vector(location.index, bytes)) : use(ptr[memory_of(location)]);
  }

  /// Its own register, or else the spare one.
  Vector in_register(Location location, int bytes) {
    if (location.is_register()) return vector(location.index, bytes);
    vmovups(spare(bytes), ptr[memory_of(location)]);
    return spare(bytes);
  }

  void move(Location target, Location source, int bytes) {
    if (!target.is_register()) {
      vmovups(ptr[memory_of(target)], in_register(source, bytes));
    } else if (target != source) {
      with(source, bytes, [&](const Operand& x) { vmovups(vector(target.index, bytes), x); });
    }
  }

  void load_splat(const Vector& target, const Operand& source, int size) {
    if (size == 4) {
      vbroadcastss(target, source);
    } else if (target.isXMM()) {
      vmovddup(target, source);
    } else {
      vbroadcastsd(as_wide(target), source);
    }
  }

  /// These touch no byte past `bytes`. They are made of the same pieces, so that the processor can
  /// hand a store straight to a load.
  void load_bytes(int target, const Memory& at, int bytes) {
    if (bytes == 16 || bytes == 32 || bytes == 64) {
      vmovups(vector(target, bytes), ptr[at]);
    } else if (bytes > 32) {
      set_mask((1 << (bytes / 4)) - 1);
      vmovups(vector(target, 64) | k1 | T_z, ptr[at]);
    } else if (bytes > 16) {
      load_bytes(vector_registers, at + 16, bytes - 16);
      vmovups(vector(target, 16), ptr[at]);
      vinsertf128(Xbyak::Ymm(target), Xbyak::Ymm(target), spare(16), 1);
    } else {
      const Vector x = vector(target, 16);
      bytes >= 8 ? vmovq(x, ptr[at]) : bytes >= 4 ? vmovd(x, ptr[at]) : vpxor(x, x, x);
      if (bytes >= 12) vpinsrd(x, x, ptr[at + 8], 2);
      if ((bytes & 2) != 0) vpinsrw(x, x, ptr[at + (bytes & 12)], (bytes & 12) / 2);
      if ((bytes & 1) != 0) vpinsrb(x, x, ptr[at + (bytes - 1)], bytes - 1);
    }
  }

  void store_bytes(const Memory& at, int source, int bytes) {
    if (bytes == 16 || bytes == 32 || bytes == 64) {
      vmovups(ptr[at], vector(source, bytes));
    } else if (bytes > 32) {
      set_mask((1 << (bytes / 4)) - 1);
      vmovups(ptr[at] | k1, vector(source, 64));
    } else if (bytes > 16) {
      vmovups(ptr[at], vector(source, 16));
      vextractf128(spare(16), Xbyak::Ymm(source), 1);
      store_bytes(at + 16, vector_registers, bytes - 16);
    } else {
      const Vector x = vector(source, 16);
      if (bytes >= 4) bytes >= 8 ? vmovq(ptr[at], x) : vmovd(ptr[at], x);
      if (bytes >= 12) vpextrd(ptr[at + 8], x, 2);
      if ((bytes & 2) != 0) vpextrw(ptr[at + (bytes & 12)], x, (bytes & 12) / 2);
      if ((bytes & 1) != 0) vpextrb(ptr[at + (bytes - 1)], x, bytes - 1);
    }
  }

  /// Sets a bit of eax for each lane that is NaN.
  void find_nans(const Vector& x, int size) {
    constexpr auto unordered = static_cast<uint8_t>(Comparison::unordered);
    if (x.isZMM()) {
      size == 8 ? vcmppd(k1, x, x, unordered) : vcmpps(k1, x, x, unordered);
      kmovw(eax, k1);
      return;
    }
    const Vector mask = spare(x.isYMM() ? 32 : 16);
    size == 8 ? vcmppd(mask, x, x, unordered) : vcmpps(mask, x, x, unordered);
    size == 8 ? vmovmskpd(eax, mask) : vmovmskps(eax, mask);
  }

  /// Any instruction from `add` to `pack`.
  void compute(const Located& located) {
    const auto& [instruction, result, operands] = located;
    const int bytes = instruction.bytes;
    if (instruction.opcode == Opcode::fma) {
      multiply_add(located);
    } else if (instruction.opcode == Opcode::select) {
      select(located);
    } else if (instruction.opcode == Opcode::add_if_shared) {
      add_if_shared(located);
    } else if (operands[1].kind == Location::Kind::nowhere) {
      of_one(instruction, result.index, operands[0].index);
    } else {
      with(operands[1], instruction.opcode == Opcode::join ? bytes / 2 : bytes,
           [&](const Operand& b) {
             of_two(instruction, vector(result.index, bytes), vector(operands[0].index, bytes), b);
           });
    }
  }

 private:
  static Xbyak::Ymm as_wide(const Vector& x) {
    return Xbyak::Ymm(x.getIdx(), x.getKind(), static_cast<int>(x.getBit()));
  }

  void set_mask(int64_t bits) {
    mov(eax, bits);
    kmovw(k1, eax);
  }

  void multiply_add(const Located& located) {
    const bool is_wide = located.instruction.size == 8;
    const int bytes = located.instruction.bytes;
    const Location result = located.result;
    auto [a, b, c] = located.operands;
    if (result == b) std::swap(a, b);
    const Vector d = vector(result.index, bytes);
    if (result != a || result == c) {
      move(result, c, bytes);
      with(b, bytes, [&](const Operand& x) {
        const Vector y = vector(a.index, bytes);
        is_wide ? vfmadd231pd(d, y, x) : vfmadd231ps(d, y, x);
      });
    } else if (b.is_register()) {
      with(c, bytes, [&](const Operand& x) {
        const Vector y = vector(b.index, bytes);
        is_wide ? vfmadd213pd(d, y, x) : vfmadd213ps(d, y, x);
      });
    } else {
      const Vector y = in_register(c, bytes);
      is_wide ? vfmadd132pd(d, y, ptr[memory_of(b)]) : vfmadd132ps(d, y, ptr[memory_of(b)]);
    }
  }

  void select(const Located& located) {
    const bool is_wide = located.instruction.size == 8;
    const int bytes = located.instruction.bytes;
    const Vector d = vector(located.result.index, bytes);
    const Vector mask = vector(located.operands[0].index, bytes);
    const Vector if_false = in_register(located.operands[2], bytes);
    with(located.operands[1], bytes, [&](const Operand& if_true) {
      if (bytes < 64) {
        vblendvps(d, if_false, if_true, mask);
        return;
      }
      is_wide ? vpmovq2m(k1, mask) : vpmovd2m(k1, mask);
      is_wide ? vblendmpd(d | k1, if_false, if_true) : vblendmps(d | k1, if_false, if_true);
    });
  }

  void add_if_shared(const Located& located) {
    const Vector d = vector(located.result.index, 64);
    const Vector a = vector(located.operands[0].index, 64);
    with(located.operands[1], 64, [&](const Operand& b) { vptestmd(k1, a, b); });
    with(located.operands[2], 64, [&](const Operand& c) {
      if (located.result == located.operands[0]) {
        vpaddd(d | k1, a, c);
        return;
      }
      vpaddd(d, a, c);
      vpblendmd(d | k1, a, d);
    });
  }

  void compare(const Instruction& instruction, const Vector& d, const Vector& a, const Operand& b) {
    const bool is_wide = instruction.size == 8;
    const auto into = [&](const auto& mask) {
      const auto kind = static_cast<uint8_t>(instruction.immediate);
      if (instruction.opcode == Opcode::compare) {
        is_wide ? vcmppd(mask, a, b, kind) : vcmpps(mask, a, b, kind);
      } else if (instruction.opcode == Opcode::equal_integers) {
        is_wide ? vpcmpeqq(mask, a, b) : vpcmpeqd(mask, a, b);
      } else {
        is_wide ? vpcmpgtq(mask, a, b) : vpcmpgtd(mask, a, b);
      }
    };
    if (!d.isZMM()) {
      into(d);
      return;
    }
    into(k1);
    is_wide ? vpmovm2q(d, k1) : vpmovm2d(d, k1);
  }

  void of_two(const Instruction& instruction, const Vector& d, const Vector& a, const Operand& b) {
    using enum Opcode;
    const bool is_wide = instruction.size == 8;
    const auto lanes = static_cast<uint8_t>(instruction.immediate);
    switch (instruction.opcode) {
      case Opcode::add: return is_wide ? vaddpd(d, a, b) : vaddps(d, a, b);
      case subtract: return is_wide ? vsubpd(d, a, b) : vsubps(d, a, b);
      case multiply: return is_wide ? vmulpd(d, a, b) : vmulps(d, a, b);
      case divide: return is_wide ? vdivpd(d, a, b) : vdivps(d, a, b);
      case larger: return is_wide ? vmaxpd(d, a, b) : vmaxps(d, a, b);
      case smaller: return is_wide ? vminpd(d, a, b) : vminps(d, a, b);
      case add_integers: return is_wide ? vpaddq(d, a, b) : vpaddd(d, a, b);
      case subtract_integers: return is_wide ? vpsubq(d, a, b) : vpsubd(d, a, b);
      case multiply_integers: return vpmulld(d, a, b);
      case signed_by: return vpsignd(d, a, b);
      case bit_and: return vandps(d, a, b);
      case bit_or: return vorps(d, a, b);
      case bit_xor: return vxorps(d, a, b);
      case and_not: return vandnps(d, a, b);
      case blend:
        if (!d.isZMM()) return is_wide ? vblendpd(d, a, b, lanes) : vblendps(d, a, b, lanes);
        set_mask(instruction.immediate);
        return is_wide ? vblendmpd(d | k1, a, b) : vblendmps(d | k1, a, b);
      case join:
        if (!d.isZMM()) return vinsertf128(as_wide(d), as_wide(a), b, 1);
        return vinsertf64x4(Xbyak::Zmm(d.getIdx()), Xbyak::Zmm(a.getIdx()), b, 1);
      default: return this->compare(instruction, d, a, b);
    }
  }

  void pack(int target, const Vector& a, int size) {
    const Vector d = vector(target, 16);
    if (a.isZMM()) return size == 2 ? vpmovdw(vector(target, 32), a) : vpmovdb(d, a);
    const Vector low = vector(a.getIdx(), 16);
    if (a.isYMM()) vextractf128(spare(16), as_wide(a), 1);
    vpackusdw(d, low, a.isYMM() ? spare(16) : low);
    if (size == 1) vpackuswb(d, d, d);
  }

  void of_one(const Instruction& instruction, int target, int source) {
    using enum Opcode;
    constexpr uint8_t down = 9, to_nearest = 0;
    const bool is_wide = instruction.size == 8;
    const int bytes = instruction.bytes;
    const auto count = static_cast<uint8_t>(instruction.immediate);
    const Vector d = vector(target, bytes);
    const Vector a = vector(source, bytes);
    const Vector half = vector(source, bytes / 2);
    switch (instruction.opcode) {
      case sqrt: return is_wide ? vsqrtpd(d, a) : vsqrtps(d, a);
      case floor:
        if (d.isZMM()) return is_wide ? vrndscalepd(d, a, down) : vrndscaleps(d, a, down);
        return is_wide ? vroundpd(d, a, down) : vroundps(d, a, down);
      case shift_left: return is_wide ? vpsllq(d, a, count) : vpslld(d, a, count);
      case shift_right: return is_wide ? vpsrlq(d, a, count) : vpsrld(d, a, count);
      case splat: return this->load_splat(d, vector(source, 16), instruction.size);
      case extract:
        if (bytes == 32) return vextractf64x4(d, Xbyak::Zmm(source), count);
        if (instruction.size == 4) return vextractf32x4(d, Xbyak::Zmm(source), count);
        return vextractf128(d, Xbyak::Ymm(source), count);
      case shift_bytes: return vpsrldq(d, a, count);
      case widen_float: return vcvtps2pd(d, half);
      case narrow_float: return vcvtpd2ps(vector(target, bytes / 2), a);
      case widen_integer: return vpmovsxdq(d, half);
      case integer_to_float: return is_wide ? vcvtdq2pd(d, half) : vcvtdq2ps(d, a);
      case from_half: return vcvtph2ps(d, half);
      case to_half: return vcvtps2ph(vector(target, bytes / 2), a, to_nearest);
      case unpack: return count == 2 ? vpmovzxwd(d, half) : vpmovzxbd(d, vector(source, 16));
      default: return this->pack(target, a, count);
    }
  }

  Memory slots_;  // Of the values that are not in registers.
};

}  // namespace tandem::codegen
