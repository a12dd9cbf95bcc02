// Runs elementwise ops, alone or fused. The output is cut into tiles that fit in L1; for each tile,
// inputs that are not contiguous in it are gathered, and then the routines run one after another.
#include <cstring>
#include <limits>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/loops.h"
#include "tandem/ops/fused.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

constexpr int max_arity = 8;
constexpr int max_registers = 256;
constexpr int64_t scratch_bytes = 32 << 10;

constexpr int64_t tile_multiple = 64;
constexpr int64_t elements_beyond_cache = 128 << 10;

// A register holds one tile of a value. The inputs come first, then one for each instruction.
struct Instruction {
  Routine routine;
  int arity;
  std::array<int, max_arity> operands;
};

struct Code {
  std::vector<int64_t> element_bytes;  // By register.
  std::vector<Instruction> instructions;
  std::vector<int> outputs;

  int emit(const Op& op, const std::vector<int>& operands, DType input, DType output) {
    if (operands.size() > max_arity) {
      fail("{}: got {} inputs; an elementwise op takes at most {}", op.name, operands.size(),
           max_arity);
    }
    Instruction instruction{find_routine(op, input, output), static_cast<int>(operands.size()), {}};
    std::ranges::copy(operands, instruction.operands.begin());
    instructions.push_back(instruction);
    element_bytes.push_back(size_of(output));
    return static_cast<int>(element_bytes.size()) - 1;
  }
};

// A 16-bit step becomes: widen its operands, run the f32 routine, round the result.
Code compile(const Program& program, std::span<const Spec> inputs) {
  Code code;
  std::vector<DType> dtypes;
  std::vector<int> registers;
  for (const Spec& input : inputs) {
    registers.push_back(static_cast<int>(dtypes.size()));
    dtypes.push_back(input.dtype());
    code.element_bytes.push_back(size_of(input.dtype()));
  }
  const auto convert = [&](int source, DType from, DType to) {
    return from == to ? source : code.emit(ops::cast, {source}, from, to);
  };
  for (const Program::Step& step : program.steps) {
    const bool is_conversion = step.op->routine == ops::cast.routine;
    const auto working = [&](DType dtype) { return is_conversion ? dtype : compute_dtype(dtype); };
    std::vector<int> operands;
    operands.reserve(step.operands.size());
    for (const int value : step.operands) {
      operands.push_back(convert(registers[value], dtypes[value], working(dtypes[value])));
    }
    const int result =
        code.emit(*step.op, operands, working(dtypes[step.operands.back()]), working(step.dtype));
    registers.push_back(convert(result, working(step.dtype), step.dtype));
    dtypes.push_back(step.dtype);
  }
  for (const int value : program.outputs) code.outputs.push_back(registers[value]);
  return code;
}

// For each register, the one that the last instruction to read it writes.
std::vector<int> last_readers(const Code& code) {
  std::vector<int> last(code.element_bytes.size(), 0);
  auto writes = static_cast<int>(last.size() - code.instructions.size());
  for (const Instruction& instruction : code.instructions) {
    for (int i = 0; i < instruction.arity; ++i) last[instruction.operands[i]] = writes;
    ++writes;
  }
  return last;
}

std::vector<Kernel::Overwrite> safe_overwrites(const Code& code, int inputs) {
  const std::vector<int> last = last_readers(code);
  std::vector<Kernel::Overwrite> pairs;
  for (int output = 0; output < std::ssize(code.outputs); ++output) {
    for (int input = 0; input < inputs; ++input) {
      if (last[input] <= code.outputs[output]) pairs.push_back({output, input});
    }
  }
  return pairs;
}

template <class T>
void gather_tile(const T* source, int64_t row_stride, int64_t column_stride, int64_t rows,
                 int64_t columns, T* tile) {
  for (int64_t row = 0; row < rows; ++row, source += row_stride, tile += columns) {
    if (column_stride == 0) {
      std::fill_n(tile, columns, *source);
    } else if (column_stride == 1) {
      std::memcpy(tile, source, columns * sizeof(T));
    } else {
      for (int64_t i = 0; i < columns; ++i) tile[i] = source[i * column_stride];
    }
  }
}

Loops loops_over(const KernelRequest& request) {
  const Spec& output = request.outputs[0];
  std::vector<Strides> strides;
  for (const Spec& input : request.inputs)
    strides.push_back(broadcast_strides(input, output.rank()));
  return {output.shape(), output.memory_order(), strides};
}

class TileKernel final : public Kernel {
 public:
  TileKernel(Code code, const KernelRequest& request)
      : code_(std::move(code)),
        inputs_(static_cast<int>(request.inputs.size())),
        loops_(loops_over(request)) {
    const int64_t bytes_per_element = assign_scratch();
    tile_ = std::max(scratch_bytes / bytes_per_element / tile_multiple, int64_t{1}) * tile_multiple;
    if (bytes_per_element * tile_ > scratch_bytes || code_.element_bytes.size() > max_registers) {
      fail("{}: a program of {} steps is too large to fuse", request.op.name,
           code_.instructions.size());
    }
    tile_columns_ = std::min(tile_, loops_.size(0));
    tile_rows_ = std::min(tile_ / tile_columns_, loops_.size(1));
    if (code_.instructions.size() > 1 && loops_.count() >= elements_beyond_cache) {
      streamed_ = code_.outputs;
      for (int r = 0; r < inputs_; ++r) {
        if (loops_.stride(r, 0) == 1 &&
            (loops_.size(1) == 1 || loops_.stride(r, 1) == loops_.size(0)))
          streamed_.push_back(r);
      }
    }
    tiles_per_row_ = ceil_div(loops_.size(0), tile_columns_);
    tiles_per_plane_ = tiles_per_row_ * ceil_div(loops_.size(1), tile_rows_);
    tiles_ = tiles_per_plane_ * (loops_.count() / loops_.size(0) / loops_.size(1));
    parts_ = useful_parts(request.threads, loops_.count() * std::ssize(code_.instructions), tiles_);
  }

  void run(const Buffers& buffers) const override {
    parallel_for(parts_, tiles_,
                 [&](int64_t begin, int64_t end, int) { run_tiles(buffers, begin, end); });
  }

 private:
  struct Tile {
    int64_t plane, row, column, rows, columns;
  };

  // Gives every input, and every intermediate while it lives, a place in the scratch. Returns the
  // bytes per element of the tile that all registers touch.
  int64_t assign_scratch() {
    const std::vector<int> last = last_readers(code_);
    const auto registers = static_cast<int>(last.size());
    std::vector<int> holders;
    int64_t bytes = 0;
    scratch_offsets_.resize(registers);
    for (int r = 0; r < registers; ++r) {
      const bool is_intermediate = r >= inputs_ && std::ranges::count(code_.outputs, r) == 0;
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

  Tile tile_at(int64_t index) const {
    const int64_t in_plane = index % tiles_per_plane_;
    const int64_t row = in_plane / tiles_per_row_ * tile_rows_;
    const int64_t column = in_plane % tiles_per_row_ * tile_columns_;
    return {index / tiles_per_plane_, row, column, std::min(tile_rows_, loops_.size(1) - row),
            std::min(tile_columns_, loops_.size(0) - column)};
  }

  // What an input's scratch holds. A broadcast input is often the same for every tile.
  struct Gathered {
    const std::byte* source;
    int64_t count;
  };

  const void* load(const Buffers& buffers, int input, const Tile& tile, std::byte* scratch,
                   Gathered& gathered) const {
    const int64_t row_stride = loops_.stride(input, 1);
    const int64_t column_stride = loops_.stride(input, 0);
    const int64_t offset = loops_.offset(input, tile.plane, 2) + (tile.row * row_stride) +
                           (tile.column * column_stride);
    const std::byte* source = buffers.in<std::byte>(input) + (offset * code_.element_bytes[input]);
    if (column_stride == 1 && (tile.rows == 1 || row_stride == tile.columns)) return source;
    if (gathered.source != source || gathered.count < tile.rows * tile.columns) {
      gathered = {source, tile.rows * tile.columns};
      visit_bits(code_.element_bytes[input], [&]<class T>() {
        gather_tile(reinterpret_cast<const T*>(source), row_stride, column_stride, tile.rows,
                    tile.columns, reinterpret_cast<T*>(scratch));
      });
    }
    return scratch;
  }

  // The routines touch main memory in bursts, which the hardware does not see coming. So between
  // them, each operand that is read or written in place has one share of its next tile fetched.
  void prefetch_share(const void* const* registers, int64_t count, int64_t share) const {
    const auto shares = std::ssize(code_.instructions);
    for (const int r : streamed_) {
      const int64_t bytes = count * code_.element_bytes[r];
      const int64_t share_bytes = ceil_div(bytes, shares);
      const auto* next =
          static_cast<const std::byte*>(registers[r]) + bytes + (share * share_bytes);
      for (int64_t offset = 0; offset < share_bytes; offset += 64)
        __builtin_prefetch(next + offset);
    }
  }

  void run_tiles(const Buffers& buffers, int64_t begin, int64_t end) const {
    alignas(64) std::array<std::byte, scratch_bytes> scratch;
    std::array<const void*, max_registers> registers;
    std::array<Gathered, max_registers> gathered;
    const auto scratch_of = [&](size_t r) {
      return scratch.data() + (scratch_offsets_[r] * tile_);
    };
    std::fill_n(gathered.begin(), inputs_, Gathered{});
    for (size_t r = inputs_; r < scratch_offsets_.size(); ++r) registers[r] = scratch_of(r);

    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = tile_at(index);
      for (int r = 0; r < inputs_; ++r)
        registers[r] = load(buffers, r, tile, scratch_of(r), gathered[r]);
      const int64_t first =
          (((tile.plane * loops_.size(1)) + tile.row) * loops_.size(0)) + tile.column;
      for (size_t output = 0; output < code_.outputs.size(); ++output) {
        const int r = code_.outputs[output];
        registers[r] = buffers.out<std::byte>(output) + (first * code_.element_bytes[r]);
      }
      int result = inputs_;
      for (const Instruction& instruction : code_.instructions) {
        prefetch_share(registers.data(), tile.rows * tile.columns, result - inputs_);
        std::array<const void*, max_arity> operands;
        for (int i = 0; i < instruction.arity; ++i)
          operands[i] = registers[instruction.operands[i]];
        instruction.routine(operands.data(), const_cast<void*>(registers[result++]),
                            tile.rows * tile.columns);
      }
    }
  }

  Code code_;
  int inputs_;
  Loops loops_;
  std::vector<int64_t> scratch_offsets_;  // By register, in bytes per element of the tile.
  std::vector<int> streamed_;             // The registers that are prefetched.
  int64_t tile_, tile_rows_, tile_columns_;
  int64_t tiles_per_row_, tiles_per_plane_, tiles_;
  int parts_;
};

KernelPtr prepare_program(const Program& program, const KernelRequest& request) {
  Code code = compile(program, request.inputs);
  std::vector<Kernel::Overwrite> overwrites = safe_overwrites(code, program.inputs);
  const Spec& output = request.outputs[0];
  const bool laid_out_alike = std::ranges::all_of(request.inputs, [&](const Spec& input) {
    return input.numel() == output.numel() &&
           broadcast_strides(input, output.rank()) == output.strides();
  });
  KernelPtr kernel;
  if (request.op.elementwise && code.instructions.size() == 1 && laid_out_alike &&
      useful_parts(request.threads, output.numel()) == 1) {
    // Nothing to tile: this is the whole cost of a small eager op.
    kernel = make_kernel(
        [routine = code.instructions[0].routine, count = output.numel()](const Buffers& buffers) {
          routine(buffers.inputs, buffers.outputs[0], count);
        });
  } else {
    kernel = std::make_unique<TileKernel>(std::move(code), request);
  }
  kernel->may_overwrite = std::move(overwrites);
  return kernel;
}

}  // namespace

KernelPtr prepare_elementwise(const KernelRequest& request) {
  return prepare_program(Program::of(request.op, request.inputs.size(), request.outputs[0]),
                         request);
}

KernelPtr prepare_fused(const KernelRequest& request) {
  return prepare_program(*request.attrs.as<FusedAttrs>().program, request);
}

}  // namespace tandem::cpu_backend
