// Runs a Program with no compiler. The index space is cut into tiles that fit in L1; for each tile,
// inputs that are not contiguous in it are gathered, and then the routines run one after another.
#pragma once

#include "tandem/ops/cpu/elementwise/code.h"
#include "tandem/ops/cpu/kernels.h"
#include "tandem/ops/cpu/strided_copy.h"

namespace tandem::cpu_backend {

class Interpreter {
 public:
  Interpreter(const detail::Program& program, std::span<const Spec> inputs);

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
  const void* load(const void* input, int r, int64_t first, int64_t count, std::byte* scratch,
                   Gathered& gathered) const;
  void prefetch_share(const void* const* registers, int64_t count, int64_t share) const;
  void run_rows(const void** registers, const Tile& tile) const;
  void run_segment(const Segment& segment, const void* const* registers, int64_t count) const;

  Code code_;
  Loops loops_;
  std::vector<StridedCopy> gathers_;      // By input register, to its scratch.
  std::vector<int64_t> scratch_offsets_;  // By register, in bytes per element of the tile.
  std::vector<int> streamed_;             // The registers that are prefetched.
  int64_t tile_, tile_elements_;  // What the scratch has room for, and what a whole tile holds.
  bool runs_by_rows_ = false;
};

}  // namespace tandem::cpu_backend
