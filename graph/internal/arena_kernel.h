// A planned graph as one kernel: a flat list of prepared kernels, with every operand at a fixed
// offset in the arena, which is its workspace, or in one of its inputs or outputs.
#pragma once

#include "tandem/graph/internal/schedule.h"

namespace tandem::detail {

class ArenaKernel final : public Kernel {
 public:
  /// Its inputs and outputs are the `tensors` of `schedule`, which must outlive this.
  ArenaKernel(const Schedule& schedule, bool poisons_dead_memory);

  void run(const Buffers& buffers) const override;
  /// Steps [begin, end), uncounted.
  void run_steps(const Buffers& buffers, int begin, int end) const;

  int64_t bound_bytes = 0;  ///< The most that are live at once.

 private:
  enum class Base : uint8_t { arena, input, output };
  struct Address {
    Base base = Base::arena;
    int index = 0;
    int64_t offset = 0;
  };
  struct Launch {
    const Kernel* kernel;
    size_t first_operand;
    size_t inputs, outputs;  // Its operands are these, then the workspace.
  };
  struct DeadBytes {
    int after_step;
    int64_t offset, bytes;
  };

  /// Gives each buffer's address.
  std::vector<Address> plan(bool poisons_dead_memory);
  void poison(std::byte* arena, int before_step) const;

  const Schedule* schedule_;

  std::vector<Launch> launches_;
  std::vector<Address> operands_;
  size_t most_operands_ = 0;
  std::vector<DeadBytes> poison_;
};

}  // namespace tandem::detail
