// Encodes a function's loops, addresses and calls, into pages that are first only writable and then
// only executable.
#include "tandem/ops/cpu/codegen/machine_code.h"

#ifdef __x86_64__
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <map>
#include <ranges>

#include "tandem/ops/cpu/codegen/x86_vectors.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::codegen {
namespace {

using Kind = nests::Statement::Kind;
using Xbyak::Reg64;

constexpr int call_area_bytes = (detail::max_arity + 1) * Call::pitch;
constexpr int most_stack_bytes = 32 << 10;

// rdi points to the inputs, rsi to the outputs, and r14 is the workspace. rax and rdx are spare.
constexpr std::array integer_registers{Reg64::RBX, Reg64::RCX, Reg64::R8,  Reg64::R9,
                                       Reg64::R10, Reg64::R11, Reg64::R12, Reg64::R13};

// Where loops keep their counters and cursors, and the pointers that they read. The innermost ones
// take registers first.
struct IntegerPlaces {
  IntegerPlaces(const nests::Procedure& procedure, const Function& function);

  Location new_slot() { return {Location::Kind::on_stack, std::exchange(end, end + 8)}; }

  int end = call_area_bytes;
  Location next_index = new_slot();  // Of those that the ranges take.
  Location end_index = new_slot();
  std::vector<Location> counters, cursors;
  std::vector<std::map<int, Location>> pointers;  // By loop, and then by buffer.
};

IntegerPlaces::IntegerPlaces(const nests::Procedure& procedure, const Function& function)
    : counters(function.loops.size()),
      cursors(function.cursors.size()),
      pointers(function.loops.size()) {
  struct Open {
    std::map<int, int> reads;  // By buffer.
    size_t taken = 0;          // Registers, by the loops inside.
  };
  std::vector<Open> open(1);
  for (const Id id : function.order) {
    const Instruction& instruction = function.instructions[id];
    if (const int buffer = instruction.address.buffer;
        buffer >= 0 && !procedure.buffers[buffer].is_temporary())
      ++open.back().reads[buffer];
    if (instruction.opcode == Opcode::begin) open.emplace_back();
    if (instruction.opcode != Opcode::end) continue;
    auto [reads, taken] = std::move(open.back());
    open.pop_back();
    const auto place = [&, &taken = taken] {
      return taken < integer_registers.size()
                 ? Location{Location::Kind::in_register, integer_registers[taken++]}
                 : new_slot();
    };
    const Loop& loop = function.loops[instruction.immediate];
    if (loop.kind <= Kind::range) counters[instruction.immediate] = place();
    for (const int cursor : loop.cursors) cursors[cursor] = place();
    std::vector<std::pair<int, int>> busiest(reads.begin(), reads.end());
    std::ranges::sort(busiest, {},
                      [](const auto& own) { return std::pair(-own.second, own.first); });
    for (const auto& [buffer, count] : busiest) {
      if (taken < integer_registers.size()) pointers[instruction.immediate][buffer] = place();
    }
    open.back().taken = std::max(open.back().taken, taken);
  }
}

class Encoder : VectorEncoder {
 public:
  Encoder(std::span<std::byte> pages, const nests::Procedure& procedure, const Function& function,
          const IntegerPlaces& integers, std::span<const Call> calls, const Memory& slots)
      : VectorEncoder(pages, slots),
        buffers_(procedure.buffers),
        function_(&function),
        integers_(&integers),
        calls_(calls) {}

  /// Gives the bytes that it took.
  size_t write(const Allocation& allocation, const std::byte* constants, int frame_bytes,
               int vector_bytes) {
    const std::array saved{rbx, r12, r13, r14, r15};
    push(rbp);
    mov(rbp, rsp);
    for (const Reg64& own : saved) push(own);
    and_(rsp, -64);
    // Page by page, so that it cannot step over the stack's guard.
    for (int left = frame_bytes; left > 0; left -= 2048) {
      sub(rsp, std::min(left, 2048));
      mov(ptr[rsp], rax);
    }
    mov(r14, rdx);
    mov(r15, reinterpret_cast<uint64_t>(constants));
    assign(integers_->next_index, rcx);
    assign(integers_->end_index, r8);
    for (const Located& located : allocation.code) write(located);
    L(end_);
    lea(rsp, ptr[rbp - (8 * saved.size())]);
    for (const Reg64& own : saved | std::views::reverse) pop(own);
    pop(rbp);
    vzeroupper();
    ret();
    if (!calls_.empty()) write_caller(vector_bytes);
    return getSize();
  }

 private:
  struct Open {
    int loop;
    Xbyak::Label top, after;
  };

  static bool is_short(int64_t number) { return number == static_cast<int32_t>(number); }

  void with_integer(Location location, const auto& use) {
    location.is_register() ? use(Reg64(location.index)) : use(qword[rsp + location.index]);
  }
  void assign(Location target, const Reg64& value) {
    with_integer(target, [&](const Operand& x) { mov(x, value); });
  }
  void fetch(const Reg64& target, Location source) {
    with_integer(source, [&](const Operand& x) { mov(target, x); });
  }
  void increase(Location target, int64_t amount) {
    if (!is_short(amount)) mov(rax, amount);
    with_integer(target, [&](const Operand& x) {
      is_short(amount) ? add(x, static_cast<uint32_t>(amount)) : add(x, rax);
    });
  }

  Xbyak::Address pointer_to(const nests::Buffer& buffer) {
    return ptr[(buffer.kind == nests::Buffer::Kind::input ? rdi : rsi) + (8 * buffer.place)];
  }

  // It leaves rax free.
  Memory memory_at(const Address& address) {
    if (address.buffer == Address::call_area) return rsp + address.displacement;
    const nests::Buffer& buffer = buffers_[address.buffer];
    int64_t displacement = address.displacement + (buffer.is_temporary() ? buffer.place : 0);
    Reg64 base = r14;
    if (!buffer.is_temporary()) {
      const auto* const held = open_.empty() ? nullptr : &integers_->pointers[open_.back().loop];
      const bool is_held = held != nullptr && held->contains(address.buffer);
      base = is_held ? Reg64(held->at(address.buffer).index) : rdx;
      if (!is_held) mov(rdx, pointer_to(buffer));
    }
    const auto add_rax = [&] { lea(rdx, ptr[std::exchange(base, rdx) + rax]); };
    if (!is_short(displacement + 64) || !is_short(displacement)) {
      mov(rax, std::exchange(displacement, 0));
      add_rax();
    }
    if (address.cursor == none) return base + displacement;
    const Location cursor = integers_->cursors[address.cursor];
    if (cursor.is_register()) return base + Reg64(cursor.index) + displacement;
    fetch(rax, cursor);
    add_rax();
    return base + displacement;
  }

  void test_flag(Location flag) {
    flag.is_register() ? vmovd(eax, vector(flag.index, 16)) : mov(eax, ptr[memory_of(flag)]);
    test(eax, eax);
  }

  // A range's counter is how many indices would be left after this turn.
  void begin(int id, Location flag) {
    const Loop& loop = function_->loops[id];
    const Location counter = integers_->counters[id];
    Open& open = open_.emplace_back(Open{id});
    for (const int index : loop.cursors) {
      const Cursor& cursor = function_->cursors[index];
      if (loop.kind == Kind::range) {
        mov(rax, cursor.stride);
        imul(rax, qword[rsp + integers_->next_index.index]);
      } else {
        cursor.parent == none ? xor_(eax, eax) : fetch(rax, integers_->cursors[cursor.parent]);
      }
      assign(integers_->cursors[index], rax);
    }
    for (const auto& [buffer, place] : integers_->pointers[id])
      mov(Reg64(place.index), pointer_to(buffers_[buffer]));
    if (loop.kind == Kind::repeat) {
      mov(rax, loop.count);
      assign(counter, rax);
    } else if (loop.kind == Kind::range) {
      fetch(rax, integers_->end_index);
      sub(rax, qword[rsp + integers_->next_index.index]);
      assign(counter, rax);
      increase(counter, -loop.count);
      js(open.after, T_NEAR);
    } else {
      test_flag(flag);
      jz(open.after, T_NEAR);
    }
    if (loop.kind != Kind::if_true) align(32);
    L(open.top);
  }

  void end(int id, Location flag) {
    const Loop& loop = function_->loops[id];
    const Location counter = integers_->counters[id];
    const int64_t step = loop.kind == Kind::range ? loop.count : 1;
    Open& open = open_.back();
    for (const int cursor : loop.cursors)
      increase(integers_->cursors[cursor], function_->cursors[cursor].stride * step);
    loop.kind <= Kind::range ? increase(counter, -step) : test_flag(flag);
    if (loop.kind == Kind::range) jns(open.top);
    if (loop.kind == Kind::repeat || loop.kind == Kind::while_true) jnz(open.top);
    L(open.after);
    if (loop.kind == Kind::range) {
      increase(counter, step);
      fetch(rax, integers_->end_index);
      with_integer(counter, [&](const Operand& left) { sub(rax, left); });
      assign(integers_->next_index, rax);
    }
    open_.pop_back();
  }

  void make_call(int64_t index) {
    mov(rax, reinterpret_cast<uint64_t>(&calls_[index]));
    call(caller_);
  }

  // It keeps every register that holds a value, so a call costs the code around it nothing.
  void write_caller(int vector_bytes) {
    const std::array saved{rcx, rsi, rdi, r8, r9, r10, r11};
    const int bytes = vector_registers * vector_bytes;
    L(caller_);
    for (const Reg64& own : saved) push(own);
    lea(rsi, ptr[rsp + (8 * (saved.size() + 1))]);
    mov(rdi, rax);
    sub(rsp, bytes);
    for (int at = 0; at < bytes; at += vector_bytes)
      vmovups(ptr[rsp + at], vector(at / vector_bytes, vector_bytes));
    vzeroupper();
    mov(rax, reinterpret_cast<uint64_t>(&run_call));
    call(rax);
    test(al, al);
    jz(end_, T_NEAR);
    for (int at = 0; at < bytes; at += vector_bytes)
      vmovups(vector(at / vector_bytes, vector_bytes), ptr[rsp + at]);
    add(rsp, bytes);
    for (const Reg64& own : saved | std::views::reverse) pop(own);
    ret();
  }

  void recompute(const Located& located) {
    const Instruction& instruction = located.instruction;
    const Call& fallback = calls_[instruction.immediate];
    const Vector result = vector(located.result.index, instruction.bytes);
    Xbyak::Label done;
    move(located.result, located.operands[0], instruction.bytes);
    find_nans(result, instruction.size);
    test(eax, (1U << fallback.count) - 1);
    jz(done);
    make_call(instruction.immediate);
    fallback.gives_splat ? load_splat(result, ptr[rsp], instruction.size)
                         : load_bytes(result.getIdx(), rsp, fallback.count * instruction.size);
    L(done);
  }

  // A range streams through tensors that may be larger than the caches.
  void fetch_ahead(const Instruction& load) {
    constexpr int line = 64, distance = 2048;
    const Address& address = load.address;
    if (address.cursor != none && address.displacement % line == 0 && load.immediate >= 16 &&
        function_->loops[function_->cursors[address.cursor].loop].kind == Kind::range)
      prefetcht0(ptr[memory_at({address.buffer, address.cursor, address.displacement + distance})]);
  }

  void write(const Located& located) {
    const auto& [instruction, result, operands] = located;
    const auto immediate = static_cast<int>(instruction.immediate);
    switch (instruction.opcode) {
      case Opcode::load:
        fetch_ahead(instruction);
        return load_bytes(result.index, memory_at(instruction.address), immediate);
      case Opcode::load_splat:
        return load_splat(vector(result.index, instruction.bytes),
                          ptr[memory_at(instruction.address)], instruction.size);
      case Opcode::load_widened:
        return vcvtps2pd(vector(result.index, instruction.bytes),
                         ptr[memory_at(instruction.address)]);
      case Opcode::load_words:
        fetch_ahead(instruction);
        return vpmovzxwd(vector(result.index, instruction.bytes),
                         ptr[memory_at(instruction.address)]);
      case Opcode::load_halves:
        fetch_ahead(instruction);
        return vcvtph2ps(vector(result.index, instruction.bytes),
                         ptr[memory_at(instruction.address)]);
      case Opcode::widen_piece:
        return vcvtps2pd(vector(result.index, instruction.bytes),
                         ptr[memory_of(operands[0]) + (immediate * instruction.bytes / 2)]);
      case Opcode::store:
        return store_bytes(memory_at(instruction.address), operands[0].index, immediate);
      case Opcode::move: return move(result, operands[0], instruction.bytes);
      case Opcode::call: return make_call(immediate);
      case Opcode::recompute: return recompute(located);
      case Opcode::begin: return begin(immediate, operands[0]);
      case Opcode::end: return end(immediate, operands[0]);
      default: return compute(located);
    }
  }

  std::span<const nests::Buffer> buffers_;
  const Function* function_;
  const IntegerPlaces* integers_;
  std::span<const Call> calls_;
  std::deque<Open> open_;
  Xbyak::Label caller_, end_;
};

// The constants come first, and then the code.
class Pages final : public MachineCode {
 public:
  ~Pages() override { munmap(pages_.data(), pages_.size()); }

  bool fill(const nests::Procedure& procedure, const Function& function, int vector_bytes) {
    const Allocation allocation = allocate_registers(function);
    const IntegerPlaces integers(procedure, function);
    // A thread's stack may be small, so the slots of a very large function follow the arrays.
    const auto fixed_bytes = static_cast<int>(round_up(integers.end, 64));
    const auto slot_bytes = static_cast<int>(round_up(allocation.stack_bytes, 64));
    const bool fits_stack = slot_bytes <= most_stack_bytes;
    if (!fits_stack && procedure.array_bytes + slot_bytes > INT32_MAX) return false;
    const int frame_bytes = fixed_bytes + (fits_stack ? slot_bytes : 0);
    const Xbyak::RegExp slots =
        fits_stack ? Xbyak::util::rsp + fixed_bytes : Xbyak::util::r14 + procedure.array_bytes;
    workspace_bytes = procedure.array_bytes + (fits_stack ? 0 : slot_bytes);
    calls_ = function.calls;
    calls_routines_ = !calls_.empty();

    // Pages that stay untouched cost nothing.
    constexpr int64_t longest_item = 256;
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t start = round_up(std::ssize(allocation.constants), 64);
    const int64_t items = std::ssize(allocation.code) + std::ssize(function.cursors) + 16;
    const size_t most = round_up(start + (items * longest_item), page);
    void* const mapped =
        mmap(nullptr, most, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return false;
    pages_ = {static_cast<std::byte*>(mapped), most};
    std::ranges::copy(allocation.constants, pages_.begin());
    const size_t bytes =
        Encoder(pages_.subspan(start), procedure, function, integers, calls_, slots)
            .write(allocation, pages_.data(), frame_bytes, vector_bytes);
    const size_t used = round_up(start + static_cast<int64_t>(bytes), page);
    if (munmap(pages_.data() + used, most - used) == 0) pages_ = pages_.first(used);
    entry_ = reinterpret_cast<decltype(entry_)>(pages_.data() + start);
    return mprotect(pages_.data(), pages_.size(), PROT_READ | PROT_EXEC) == 0;
  }

 private:
  std::span<std::byte> pages_;
  std::vector<Call> calls_;
};

}  // namespace

std::unique_ptr<MachineCode> encode(const nests::Procedure& procedure, const Function& function,
                                    int vector_bytes) {
  auto pages = std::make_unique<Pages>();
  return pages->fill(procedure, function, vector_bytes) ? std::move(pages) : nullptr;
}

}  // namespace tandem::codegen
#else
std::unique_ptr<tandem::codegen::MachineCode> tandem::codegen::encode(
    const nests::Procedure& /*procedure*/, const Function& /*function*/, int /*vector_bytes*/) {
  return nullptr;
}
#endif
