// Runs elementwise ops, alone or fused. The output is cut into tiles that fit in L1; for each tile,
// inputs that are not contiguous in it are gathered, and then the routines run one after another.
#include <cstring>

#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/tile_code.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/ops/internal/loops.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/rounding.h"
#include "tandem/runtime/parallel.h"

namespace tandem::cpu_backend {
namespace {

constexpr int max_registers = 256;
constexpr int64_t scratch_bytes = 32 << 10;

constexpr int64_t tile_multiple = 64;
constexpr int64_t long_row = 64;
constexpr int64_t elements_beyond_cache = 128 << 10;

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
    for (int r = 0; r < inputs_; ++r) {
      runs_by_rows_ |= loops_.size(0) >= long_row && loops_.stride(r, 0) == 1 &&
                       loops_.stride(r, 1) > loops_.size(0);
    }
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
    const std::vector<int> last = code_.last_readers();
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
    if (column_stride == 1 && (runs_by_rows_ || tile.rows == 1 || row_stride == tile.columns))
      return source;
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
    const auto shares = std::ssize(code_.segments);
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
      if (runs_by_rows_) {
        run_rows(registers.data(), tile);
        continue;
      }
      for (int64_t i = 0; i < std::ssize(code_.segments); ++i) {
        if (code_.segments.size() > 1)
          prefetch_share(registers.data(), tile.rows * tile.columns, i);
        run_segment(code_.segments[i], registers.data(), tile.rows * tile.columns);
      }
    }
  }

  // For an input with gaps between long rows, such as a slice of channels, which is read where it
  // lies.
  void run_rows(const void** registers, const Tile& tile) const {
    const auto step = [&](int r, int64_t elements) {
      registers[r] =
          static_cast<const std::byte*>(registers[r]) + (elements * code_.element_bytes[r]);
    };
    for (int64_t row = 0; row < tile.rows; ++row) {
      // The hardware does not fetch ahead across the gaps.
      for (int r = 0; r < inputs_; ++r) {
        if (loops_.stride(r, 0) != 1 || loops_.stride(r, 1) <= tile.columns) continue;
        const auto* ahead = static_cast<const std::byte*>(registers[r]) +
                            (2 * loops_.stride(r, 1) * code_.element_bytes[r]);
        for (int64_t offset = 0; offset < tile.columns * code_.element_bytes[r]; offset += 64)
          __builtin_prefetch(ahead + offset);
      }
      for (const Segment& segment : code_.segments) run_segment(segment, registers, tile.columns);
      for (int r = 0; r < inputs_; ++r)
        step(r, loops_.stride(r, 0) == 1 ? loops_.stride(r, 1) : tile.columns);
      for (const int r : code_.outputs) step(r, tile.columns);
    }
  }

  // The routines do what the stages leave.
  void run_segment(const Segment& segment, const void* const* registers, int64_t count) const {
    const int64_t done =
        segment.stages.empty()
            ? 0
            : run_stages(segment.stages.data(), registers, count,
                         code_.segments.size() == 1 ? streamed_ : std::span<const int>());
    const auto rest_of = [&](int r) {
      return static_cast<std::byte*>(const_cast<void*>(registers[r])) + (done * sizeof(float));
    };
    for (int index = segment.begin; index < segment.end && done < count; ++index) {
      const Instruction& instruction = code_.instructions[index];
      std::array<const void*, max_arity> operands;
      for (int i = 0; i < instruction.arity; ++i) operands[i] = rest_of(instruction.operands[i]);
      instruction.routine(operands.data(), rest_of(inputs_ + index), count - done);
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
  bool runs_by_rows_ = false;
};

KernelPtr prepare_program(const Program& program, const KernelRequest& request) {
  Code code(program, request.inputs);
  std::vector<Kernel::Overwrite> overwrites = code.safe_overwrites();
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
