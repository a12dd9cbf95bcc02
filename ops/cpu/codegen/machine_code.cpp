#include "tandem/ops/cpu/codegen/machine_code.h"

#include <map>

#include "tandem/ops/cpu/codegen/steps.h"
#include "tandem/ops/internal/routines.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/threads.h"

namespace tandem::codegen {
namespace {

thread_local std::exception_ptr from_routine;

using Known = std::map<Key, std::weak_ptr<const MachineCode>>;

Known& known() {
  static auto* const all = new Known;
  return *all;
}

std::mutex& guard() { return detail::mutex_across_forks<MachineCode>(); }

}  // namespace

bool has_generator() { return formulas::widest_vectors() != formulas::Vectors::baseline; }

bool is_wanted() { return detail::context.generates_code && has_generator(); }

// It tries each step on a scalar.
bool needs_routines(const detail::Program& program) {
  Builder builder;
  Steps steps;
  const Lanes one(builder, 1, formulas::vector_bytes());
  for (const nests::Step& step : program.steps) {
    if (step.kind != nests::StepKind::op) continue;
    std::vector<DType> dtypes;
    dtypes.reserve(step.operands.size());
    for (const int operand : step.operands) dtypes.push_back(program.steps[operand].dtype);
    const auto at = [&](size_t operand, size_t) { return one.number(1, dtypes[operand]); };
    Value result;
    steps.run(one, *step.op, {dtypes, at, std::array{1}}, step.dtype, {&result, 1});
  }
  return std::ranges::count(builder.finish().instructions, Opcode::call, &Instruction::opcode) != 0;
}

std::shared_ptr<const MachineCode> MachineCode::of(const nests::Procedure& procedure) {
  if (!is_wanted()) return nullptr;
  const Key key = procedure.key();
  std::shared_ptr<const MachineCode> code;
  {
    const std::scoped_lock lock(guard());
    if (const auto found = known().find(key); found != known().end()) code = found->second.lock();
  }
  if (code) return code;
  const int bytes = formulas::vector_bytes();
  std::unique_ptr<MachineCode> made = encode(procedure, vectorise(procedure, bytes), bytes);
  if (!made) return nullptr;
  code.reset(made.release(), [key](const MachineCode* unused) {
    delete unused;
    const std::scoped_lock lock(guard());
    if (const auto found = known().find(key); found != known().end() && found->second.expired())
      known().erase(found);
  });
  const std::scoped_lock lock(guard());
  known()[key] = code;
  return code;
}

void MachineCode::rethrow_from_routine() {
  if (from_routine) std::rethrow_exception(std::exchange(from_routine, nullptr));
}

void run_call(const Call& call, std::byte* area) noexcept {
  std::array<const void*, detail::max_arity> operands;
  for (size_t i = 0; i < operands.size(); ++i) operands[i] = area + ((i + 1) * Call::pitch);
  try {
    call.routine(operands.data(), area, call.count);
  } catch (...) {
    if (!from_routine) from_routine = std::current_exception();
  }
}

}  // namespace tandem::codegen
