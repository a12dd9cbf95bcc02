// A procedure as x86-64 code in this process.
#pragma once

#include "tandem/ops/cpu/codegen/function.h"

namespace tandem::codegen {

/// Whether this CPU has the instructions. The system may still refuse the pages.
bool has_generator();

/// Whether it has, and the kernels that this thread now prepares may be machine code.
bool is_wanted();

/// Whether some step has no instructions, so that code would call its routine for each vector.
bool needs_routines(const detail::Program& program);

class MachineCode : detail::Pinned {
 public:
  /// Null unless it is wanted, and can be made. Equal procedures share theirs, which is freed with
  /// its last user.
  static std::shared_ptr<const MachineCode> of(const nests::Procedure& procedure);

  virtual ~MachineCode() = default;

  /// Its ranges take the indices from `begin` to `end`.
  void run(const Buffers& buffers, int64_t begin = 0, int64_t end = 0) const {
    entry_(buffers.inputs, buffers.outputs, buffers.workspace, begin, end);
    if (calls_routines_) rethrow_from_routine();
  }

 protected:
  bool calls_routines_ = false;
  void (*entry_)(const void* const*, void* const*, std::byte*, int64_t, int64_t) = nullptr;

 private:
  static void rethrow_from_routine();
};

/// What generated code calls. No exception can pass through that, so one waits until it returns.
void run_call(const Call& call, std::byte* area) noexcept;

/// Null if the system refuses executable pages, or the function needs too much of the stack.
std::unique_ptr<MachineCode> encode(const nests::Procedure& procedure, const Function& function,
                                    int vector_bytes);

}  // namespace tandem::codegen
