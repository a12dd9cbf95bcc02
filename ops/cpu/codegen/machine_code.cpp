#include "tandem/ops/cpu/codegen/machine_code.h"

#include <map>

#include "tandem/ops/cpu/codegen/nest_vectoriser.h"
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

bool is_wanted() { return detail::context.generates_code && has_generator(); }

}  // namespace

bool has_generator() { return formulas::widest_vectors() != formulas::Vectors::baseline; }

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

std::shared_ptr<const MachineCode> MachineCode::of(const detail::Program& program,
                                                   std::span<const Spec> inputs,
                                                   std::span<const int> outputs) {
  if (!is_wanted() || needs_routines(program)) return nullptr;
  nests::Procedure procedure;
  nests::Nest nest{.steps = program.steps};
  const auto add = [&](nests::Buffer::Kind kind, DType dtype, int r, int64_t stride) {
    procedure.buffers.push_back({kind, Spec(dtype, {}), r});
    return nests::Access{static_cast<int>(procedure.buffers.size()) - 1, 0, {stride}, {stride}};
  };
  for (nests::Step& step : nest.steps) {
    if (step.kind != nests::StepKind::load) continue;
    const Spec& input = inputs[std::exchange(step.input, std::ssize(nest.loads))];
    nest.loads.push_back(add(nests::Buffer::Kind::input, input.dtype(), step.input,
                             memory_extent(input) == 1 ? 0 : 1));
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const int value = program.outputs[i];
    nest.stores.push_back(
        {add(nests::Buffer::Kind::output, nest.steps[value].dtype, outputs[i], 1), value});
  }
  const int64_t lanes = nest.lanes(formulas::vector_bytes());
  for (const int64_t count : {vectors_in_flight(nest) * lanes, lanes, int64_t{1}}) {
    nest.sizes = {count};
    nest.is_vectorised = count > 1;
    procedure.statements.push_back(
        {.kind = nests::Statement::Kind::range, .count = count, .body = {{.nest = nest}}});
  }
  const auto code = of(procedure);
  return code && code->workspace_bytes == 0 ? code : nullptr;
}

void MachineCode::rethrow_from_routine() {
  if (from_routine) std::rethrow_exception(std::exchange(from_routine, nullptr));
}

bool run_call(const Call& call, std::byte* area) noexcept {
  std::array<const void*, detail::max_arity> operands;
  for (size_t i = 0; i < operands.size(); ++i) operands[i] = area + ((i + 1) * Call::pitch);
  try {
    call.routine(operands.data(), area, call.count);
    return true;
  } catch (...) {
    from_routine = std::current_exception();
    return false;
  }
}

}  // namespace tandem::codegen
