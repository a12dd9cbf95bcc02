#include "tandem/ops/cuda/elementwise.h"

namespace tandem::cuda_backend {
namespace {

using detail::Program;

// Fewer points are better spread over more threads. Their kernel is then the same for any strides.
constexpr int64_t least_points_for_lanes = 4096;

std::string value_of(const Program::Step& step) {
  if (step.kind == Program::Kind::number)
    return fmt::format("__longlong_as_double({:#x}ULL)", std::bit_cast<uint64_t>(step.number));
  if (step.op->expression == nullptr)
    fail("{}: the op has no kernel for a GPU; set Op::expression", step.op->name);
  return step.op->expression;
}

// `n` is a value as it would be stored, and `v` as it is computed with.
std::string steps_of(const Program& program) {
  std::string text;
  int loads = 0;
  for (int value = 0; const Program::Step& step : program.steps) {
    text += fmt::format("{} n{};\n{{ ", type_name(step.dtype), value);
    for (char name = 'a'; const int operand : step.operands)
      text += fmt::format("const auto {} = v{}; ", name++, operand);
    text +=
        step.kind == Program::Kind::load
            ? fmt::format("n{} = m{}.values[lane];", value, loads++)
            : fmt::format("n{} = narrow<{}>({});", value, type_name(step.dtype), value_of(step));
    text += fmt::format(" }}\nconst auto v{0} = widen(n{0});\n", value++);
  }
  return text;
}

const char* spacing_of(int64_t step, int lanes) {
  if (lanes == 1 || step == 1) return "adjacent";
  return step == 0 ? "same" : "apart";
}

class ProgramKernel final : public Kernel {
 public:
  ProgramKernel(Gpu& gpu, const Program& program, std::span<const Spec> inputs)
      : pointwise_(program, inputs, program.layout.numel() >= least_points_for_lanes),
        function_(gpu, "", pointwise_.params_type(),
                  fmt::format("run_everywhere<{}, {}>(p, {});", pointwise_.lanes,
                              index_type(program.layout.numel(), inputs), pointwise_.code)),
        threads_(ceil_div(program.layout.numel(), pointwise_.lanes)) {
    // A thread loads all of its inputs before it stores.
    for (const int input : pointwise_.sources) {
      for (size_t output = 0; output < pointwise_.output_count; ++output)
        may_overwrite.push_back({static_cast<int>(output), input});
    }
  }

  void run(const Buffers& buffers) const override {
    Parameter parameter;
    pointwise_.append_to(parameter, [&](int i) { return buffers.inputs[i]; }, buffers.outputs);
    function_.launch(parameter.data(), threads_);
  }

 private:
  Pointwise pointwise_;
  Function function_;
  int64_t threads_;
};

}  // namespace

Program in_primitives(const Program& program) {
  return program.rewritten(
      [](const Op& op) { return op.expression == nullptr && op.formula != nullptr; });
}

std::vector<Strides> strides_of_loads(const Program& program, std::span<const Spec> inputs) {
  std::vector<Strides> strides;
  for (const int input : program.loaded_inputs())
    strides.push_back(broadcast_strides(inputs[input], program.layout.rank()));
  return strides;
}

std::vector<LaneAccess> accesses_of(const Program& program, size_t visited, const Loops& loops) {
  std::vector<LaneAccess> accesses;
  for (const Program::Step& step : program.steps) {
    if (step.kind == Program::Kind::load)
      accesses.push_back({step.dtype, loops.stride(accesses.size())});
  }
  for (const int output : std::span(program.outputs).subspan(visited))
    accesses.push_back(
        {program.steps[output].dtype, visited == 0 ? 1 : loops.stride(accesses.size())});
  return accesses;
}

int lane_count(const Program& program, std::span<const LaneAccess> accesses, const Loops& loops,
               bool takes_tail) {
  // Of one thread: for an operand, for all that it holds at once, and of its unrolled code.
  constexpr int64_t most_operand_bytes = 32;
  constexpr int64_t most_bytes = 384;
  constexpr int64_t most_steps = 1024;
  int64_t narrowest = 16;
  int64_t widest = 1;
  int64_t all = 0;
  for (const auto [dtype, step] : accesses) {
    if (step != 0) all += size_of(dtype);
    if (step != 1) continue;
    narrowest = std::min<int64_t>(narrowest, size_of(dtype));
    widest = std::max<int64_t>(widest, size_of(dtype));
  }
  const bool must_divide = !takes_tail || loops.size(0) != loops.count();
  auto lanes = static_cast<int>(16 / narrowest);
  while (lanes > 1 && (lanes * widest > most_operand_bytes || lanes * all > most_bytes ||
                       lanes * std::ssize(program.steps) > most_steps ||
                       (must_divide && loops.size(0) % lanes != 0)))
    lanes /= 2;
  return lanes;
}

std::string source_of(const Program& program, size_t visited, std::span<const LaneAccess> accesses,
                      int lanes) {
  const size_t loads = accesses.size() - (program.outputs.size() - visited);
  std::string declarations;
  std::string loaded;
  std::string stored;
  std::string results;
  for (size_t i = 0; i < accesses.size(); ++i) {
    declarations +=
        fmt::format("Lanes<{}, count, Spacing::{}> m{}(cursors[{}]);\n",
                    type_name(accesses[i].dtype), spacing_of(accesses[i].step, lanes), i, i);
    (i < loads ? loaded : stored) += fmt::format(", m{}", i);
    if (i >= loads)
      results += fmt::format("m{}.values[lane] = n{};\n", i, program.outputs[visited + i - loads]);
  }
  results += "if (lane < valid) visit(lane";
  for (size_t i = 0; i < visited; ++i) results += fmt::format(", v{}", program.outputs[i]);
  return fmt::format(
      "[](auto width, const auto* cursors, int valid, bool stores, const auto& visit) {{\n"
      "constexpr int count = decltype(width)::count;\n{}load_lanes<count>(valid{});\n"
      "#pragma unroll\nfor (int lane = 0; lane < count; ++lane) {{\n{}{});\n}}\n"
      "if (stores) store_lanes<count>(valid{});\n}}",
      declarations, loaded, steps_of(program), results, stored);
}

const char* index_type(int64_t count, std::span<const Spec> operands) {
  for (const Spec& operand : operands) count = std::max(count, memory_extent(operand));
  return count <= INT32_MAX ? "unsigned" : "Int";
}

Pointwise::Pointwise(const Program& given, std::span<const Spec> inputs, bool may_have_lanes)
    : output_count(given.outputs.size()) {
  const Program program = in_primitives(given);
  const Loops loops(program.layout.shape(), program.layout.memory_order(),
                    strides_of_loads(program, inputs));
  sources = program.loaded_inputs();
  space_ = space_of(loops);
  for (size_t load = 0; load < sources.size(); ++load) strided_.push_back(strides_of(loops, load));
  if (params_bytes() > Parameter::capacity)
    fail("fused: a program of {} inputs is too large for a GPU", sources.size());
  const std::vector<LaneAccess> accesses = accesses_of(program, 0, loops);
  if (may_have_lanes) lanes = lane_count(program, accesses, loops, true);
  code = source_of(program, 0, accesses, lanes);
}

std::string Pointwise::params_type() const {
  return fmt::format("ElementwiseParams<{}, {}>", sources.size(), output_count);
}

size_t Pointwise::params_bytes() const {
  return sizeof(space_) + std::span(strided_).size_bytes() + (output_count * sizeof(void*));
}

KernelPtr prepare_program(Gpu& gpu, const Program& program, std::span<const Spec> inputs) {
  return std::make_unique<ProgramKernel>(gpu, program, inputs);
}

SharedKernel conversion(Gpu& gpu, const Spec& from, const Spec& to) {
  return prepare_program(gpu, Program::of(ops::cast, {&from, 1}, to), {&from, 1});
}

}  // namespace tandem::cuda_backend
