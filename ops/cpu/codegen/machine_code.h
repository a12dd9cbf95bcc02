// A procedure as x86-64 code in this process.
#pragma once

#include "tandem/ops/cpu/codegen/function.h"

namespace tandem::codegen {

/// Whether this CPU has the instructions. The system may still refuse the pages.
bool has_generator();

/// Whether some step has no instructions, so that code would call its routine for each vector.
bool needs_routines(const detail::Program& program);

class MachineCode : detail::Pinned {
 public:
  /// Null unless the kernels that this thread now prepares may be machine code, and can be. Equal
  /// procedures share theirs, which is freed with its last user.
  static std::shared_ptr<const MachineCode> of(const nests::Procedure& procedure);

  /// For a range of a program's elements. Its inputs come in the order of its loads, and each is
  /// contiguous or one number. `outputs` has the places of those among the buffers. Routines run
  /// best on tiles, so it is also null if the program needs one.
  static std::shared_ptr<const MachineCode> of(const detail::Program& program,
                                               std::span<const Spec> inputs,
                                               std::span<const int> outputs);

  virtual ~MachineCode() = default;

  /// Its ranges take the indices from `begin` to `end`.
  void run(const Buffers& buffers, int64_t begin = 0, int64_t end = 0) const {
    entry_(buffers.inputs, buffers.outputs, buffers.workspace, begin, end);
    if (calls_routines_) rethrow_from_routine();
  }

  int64_t workspace_bytes = 0;

 protected:
  bool calls_routines_ = false;
  void (*entry_)(const void* const*, void* const*, std::byte*, int64_t, int64_t) = nullptr;

 private:
  static void rethrow_from_routine();
};

/// What generated code calls. No exception can pass through that, so it then gives false, and the
/// code returns at once.
bool run_call(const Call& call, std::byte* area) noexcept;

/// Null if the system refuses executable pages.
std::unique_ptr<MachineCode> encode(const nests::Procedure& procedure, const Function& function,
                                    int vector_bytes);

}  // namespace tandem::codegen
