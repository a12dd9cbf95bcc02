// Runs a Program on tiles of its index space that fit in L1. For each tile, inputs that are not
// contiguous in it are gathered. Then the routines run one after another, or their machine code.
#pragma once

#include "tandem/ops/cpu/elementwise/code.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/strided_copy.h"

namespace tandem::codegen {
class MachineCode;
}  // namespace tandem::codegen

namespace tandem::cpu_backend {

class Interpreter {
 public:
  Interpreter(const detail::Program& program, std::span<const Spec> inputs,
              bool may_generate = true);

  const Code& code() const { return code_; }
  int64_t tile_elements() const { return tile_elements_; }

  /// Computes these runs of the outputs' elements. `first_input` stands in for that of `buffers`.
  void run(const void* first_input, const Buffers& buffers, std::span<const Range> runs) const;

 private:
  struct Tile {
    int64_t rows, columns;
  };
  struct Gathered;

  int64_t assign_scratch();
  Tile tile_at(int64_t first, int64_t most) const;
  bool is_read_alone(int r) const;
  const void* load(const void* input, int r, int64_t first, int64_t count, std::byte* scratch,
                   Gathered& gathered) const;
  void run_rows(const void** registers, const Tile& tile) const;
  void compute(const void** registers, int64_t count) const;

  Code code_;
  std::shared_ptr<const codegen::MachineCode> generated_;
  Loops loops_;
  std::vector<StridedCopy> gathers_;      // By input register, to its scratch.
  std::vector<int64_t> scratch_offsets_;  // By register, in bytes per element of the tile.
  int64_t tile_, tile_elements_;  // What the scratch has room for, and what a whole tile holds.
  bool runs_by_rows_ = false;
  bool is_flat_ = false;  // Machine code reads every input where it lies, so it needs no tiles.
};

}  // namespace tandem::cpu_backend
