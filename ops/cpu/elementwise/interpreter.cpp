#include "tandem/ops/cpu/elementwise/interpreter.h"

#include "tandem/ops/cpu/codegen/machine_code.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/internal/routine_kernel.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

constexpr int max_inputs = nests::most_steps;
constexpr int max_registers = 2048;
constexpr int64_t scratch_bytes = 32 << 10;

constexpr int64_t tile_multiple = 64;
constexpr int64_t long_row = 64;
constexpr int64_t large_plane = 256;

Loops loops_over(const detail::Program& program, std::span<const Spec> inputs) {
  std::vector<Strides> strides;
  for (const int input : program.loaded_inputs())
    strides.push_back(broadcast_strides(inputs[input], program.layout.rank()));
  return {program.layout.shape(), program.layout.memory_order(), strides};
}

}  // namespace

Interpreter::Interpreter(const detail::Program& program, std::span<const Spec> inputs,
                         bool may_generate)
    : code_(program, inputs),
      generated_(may_generate && code_.instructions.size() > 1
                     ? codegen::MachineCode::of(program, inputs, code_.outputs)
                     : nullptr),
      loops_(loops_over(program, inputs)) {
  const int64_t bytes_per_element = assign_scratch();
  const int64_t room = scratch_bytes / std::max<int64_t>(bytes_per_element, 1);
  tile_ = room - (room % (room < tile_multiple ? 8 : tile_multiple));
  if (tile_ == 0 || code_.inputs() > max_inputs || code_.element_bytes.size() > max_registers) {
    fail("fused: a program of {} steps is too large", code_.instructions.size());
  }
  const Spec& layout = program.layout;
  gathers_.reserve(code_.inputs());
  is_flat_ = generated_ && loops_.size(0) == loops_.count();
  for (int r = 0; r < code_.inputs(); ++r) {
    is_flat_ &= loops_.stride(r, 0) == 0 || loops_.stride(r, 0) == 1;
    runs_by_rows_ |= loops_.size(0) >= long_row && loops_.stride(r, 0) == 1 &&
                     loops_.stride(r, 1) > loops_.size(0);
    // On its own, an input often has fewer and longer loops than all have together.
    const Strides strides = broadcast_strides(inputs[code_.sources[r]], layout.rank());
    gathers_.emplace_back(Loops(layout.shape(), layout.memory_order(), {strides, layout.strides()}),
                          code_.element_bytes[r]);
  }
  // Within one plane, more inputs can be read where they lie.
  const int64_t plane = loops_.size(0) * loops_.size(1);
  const bool spans_planes = plane < large_plane && !runs_by_rows_;
  tile_elements_ = box_at(loops_, 0, spans_planes ? tile_ : std::min(tile_, plane)).count;
}

// Gives every input, and every intermediate while it lives, a place in the scratch. Returns the
// bytes per element of the tile that all registers touch.
int64_t Interpreter::assign_scratch() {
  const std::vector<int>& last = code_.last_readers;
  const auto registers = static_cast<int>(last.size());
  std::vector<int> holders;
  int64_t bytes = 0;
  scratch_offsets_.resize(registers);
  for (int r = 0; r < registers; ++r) {
    const bool is_intermediate = r >= code_.inputs() && std::ranges::count(code_.outputs, r) == 0;
    if (is_intermediate && generated_) continue;
    const auto free = std::ranges::find_if(holders, [&](int holder) {
      return last[holder] <= r && code_.element_bytes[holder] == code_.element_bytes[r];
    });
    if (is_intermediate && free != holders.end()) {
      scratch_offsets_[r] = scratch_offsets_[std::exchange(*free, r)];
      continue;
    }
    scratch_offsets_[r] = std::exchange(bytes, bytes + code_.element_bytes[r]);
    if (is_intermediate) holders.push_back(r);
  }
  return bytes;
}

// A box of whole rows, or else part of a row.
Interpreter::Tile Interpreter::tile_at(int64_t first, int64_t most) const {
  const Box box = box_at(loops_, first, std::min(most, tile_elements_));
  if (box.axis == 0) return {1, box.count};
  return {box.axis == 1 ? box.steps : box.count / loops_.size(0), loops_.size(0)};
}

// What an input's scratch holds. A broadcast input is often the same for every tile.
struct Interpreter::Gathered {
  const std::byte* source;
  int64_t count;
};

// Machine code needs no tile of a number.
bool Interpreter::is_read_alone(int r) const {
  const Loops& loops = gathers_[r].loops();
  return generated_ && loops.size(0) == loops.count() && loops.stride(0) == 0;
}

const void* Interpreter::load(const void* input, int r, int64_t first, int64_t count,
                              std::byte* scratch, Gathered& gathered) const {
  if (is_read_alone(r)) return input;
  const Loops& loops = gathers_[r].loops();
  const int64_t offset = first < loops.size(0) ? first * loops.stride(0) : loops.offset(0, first);
  const std::byte* source =
      static_cast<const std::byte*>(input) + (offset * code_.element_bytes[r]);
  if (loops.stride(0) == 1 && (runs_by_rows_ || count <= loops.size(0))) return source;
  if (gathered.source != source || gathered.count < count) {
    gathered = {source, count};
    gathers_[r](source, scratch, 0, count);
  }
  return scratch;
}

void Interpreter::run(const void* first_input, const Buffers& buffers,
                      std::span<const Range> runs) const {
  alignas(64) std::array<std::byte, scratch_bytes> scratch;
  std::array<const void*, max_registers> registers;
  std::array<Gathered, max_inputs> gathered;
  const auto scratch_of = [&](size_t r) { return scratch.data() + (scratch_offsets_[r] * tile_); };
  const int inputs = code_.inputs();
  if (is_flat_) {
    for (const auto [begin, size] : runs) {
      for (int r = 0; r < inputs; ++r) {
        const void* input = code_.sources[r] == 0 ? first_input : buffers.inputs[code_.sources[r]];
        registers[r] = static_cast<const std::byte*>(input) +
                       (begin * loops_.stride(r, 0) * code_.element_bytes[r]);
      }
      for (size_t output = 0; output < code_.outputs.size(); ++output) {
        const int r = code_.outputs[output];
        registers[r] = buffers.out<std::byte>(output) + (begin * code_.element_bytes[r]);
      }
      compute(registers.data(), size);
    }
    return;
  }
  std::fill_n(gathered.begin(), inputs, Gathered{});
  for (size_t r = inputs; r < scratch_offsets_.size(); ++r) registers[r] = scratch_of(r);

  const auto run_tile = [&](int64_t first, const Tile& tile) {
    for (int r = 0; r < inputs; ++r) {
      const int source = code_.sources[r];
      registers[r] = load(source == 0 ? first_input : buffers.inputs[source], r, first,
                          tile.rows * tile.columns, scratch_of(r), gathered[r]);
    }
    for (size_t output = 0; output < code_.outputs.size(); ++output) {
      const int r = code_.outputs[output];
      registers[r] = buffers.out<std::byte>(output) + (first * code_.element_bytes[r]);
    }
    runs_by_rows_ ? run_rows(registers.data(), tile)
                  : compute(registers.data(), tile.rows * tile.columns);
  };
  for (const auto [begin, size] : runs) {
    for (int64_t first = begin; first < begin + size;) {
      const Tile tile = tile_at(first, begin + size - first);
      run_tile(first, tile);
      first += tile.rows * tile.columns;
    }
  }
}

// For an input with gaps between long rows, such as a slice of channels, which is read where it
// lies.
void Interpreter::run_rows(const void** registers, const Tile& tile) const {
  const auto step = [&](int r, int64_t elements) {
    registers[r] =
        static_cast<const std::byte*>(registers[r]) + (elements * code_.element_bytes[r]);
  };
  for (int64_t row = 0; row < tile.rows; ++row) {
    // The hardware does not fetch ahead across the gaps.
    for (int r = 0; r < code_.inputs(); ++r) {
      if (loops_.stride(r, 0) != 1 || loops_.stride(r, 1) <= tile.columns) continue;
      const auto* ahead = static_cast<const std::byte*>(registers[r]) +
                          (2 * loops_.stride(r, 1) * code_.element_bytes[r]);
      for (int64_t offset = 0; offset < tile.columns * code_.element_bytes[r]; offset += 64)
        __builtin_prefetch(ahead + offset);
    }
    compute(registers, tile.columns);
    for (int r = 0; r < code_.inputs(); ++r) {
      if (!is_read_alone(r)) step(r, loops_.stride(r, 0) == 1 ? loops_.stride(r, 1) : tile.columns);
    }
    for (const int r : code_.outputs) step(r, tile.columns);
  }
}

void Interpreter::compute(const void** registers, int64_t count) const {
  generated_ ? generated_->run({registers, const_cast<void**>(registers), nullptr}, 0, count)
             : code_.run(registers, count);
}

KernelPtr prepare_program(const detail::Program& program, std::span<const Spec> inputs,
                          int threads) {
  const Interpreter interpreter(program, inputs);
  const Code& code = interpreter.code();
  const Spec& layout = program.layout;
  const int64_t count = layout.numel();
  const int64_t tile = interpreter.tile_elements();
  const int parts =
      useful_parts(threads, count * std::ssize(code.instructions), ceil_div(count, tile));
  const bool laid_out_alike = std::ranges::all_of(inputs, [&](const Spec& input) {
    return input.numel() == count && broadcast_strides(input, layout.rank()) == layout.strides();
  });
  KernelPtr kernel;
  if (code.instructions.size() == 1 && laid_out_alike && parts == 1) {
    kernel = std::make_unique<detail::RoutineKernel>(code.instructions[0].routine, count);
  } else {
    kernel = make_kernel([=, tiles = ceil_div(count, tile)](const Buffers& buffers) {
      parallel_for(parts, tiles, [&](int64_t begin, int64_t end, int) {
        const Range run{begin * tile, std::min(end * tile, count) - (begin * tile)};
        interpreter.run(buffers.inputs[0], buffers, {&run, 1});
      });
    });
  }
  kernel->may_overwrite = code.safe_overwrites();
  return kernel;
}

}  // namespace tandem::cpu_backend
