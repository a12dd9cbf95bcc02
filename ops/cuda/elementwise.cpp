// A Program becomes one kernel: load the inputs, evaluate each primitive's expression and round it,
// store the outputs.
#include "tandem/ops/cuda/kernels.h"

namespace tandem::cuda_backend {
namespace {

using detail::Program;

std::string value_of(const Program::Step& step, int& loads) {
  if (step.kind == Program::Kind::load) {
    return fmt::format("load<{1}>(p.inputs[{0}].data, at.offset(p.inputs[{0}].strides))", loads++,
                       type_name(step.dtype));
  }
  if (step.kind == Program::Kind::number)
    return fmt::format("__longlong_as_double({:#x}ULL)", std::bit_cast<uint64_t>(step.number));
  if (step.op->expression == nullptr)
    fail("{}: the op has no kernel for a GPU; set Op::expression", step.op->name);
  return step.op->expression;
}

std::string body_of(const Program& given) {
  const Program program = given.rewritten(
      [](const Op& op) { return op.expression == nullptr && op.formula != nullptr; });
  std::string text;
  int value = 0;
  int loads = 0;
  for (const Program::Step& step : program.steps) {
    text += fmt::format("Wide<{}> v{};\n{{ ", type_name(step.dtype), value);
    char name = 'a';
    for (const int operand : step.operands)
      text += fmt::format("const auto {} = v{}; ", name++, operand);
    text += fmt::format("v{} = widen(narrow<{}>({})); }}\n", value++, type_name(step.dtype),
                        value_of(step, loads));
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const int output = program.outputs[i];
    text += fmt::format("store<{}>(p.outputs[{}], index, v{});\n",
                        type_name(program.steps[output].dtype), i, output);
  }
  return fmt::format(
      "for_each_index(p.space.count, [&](Int index) {{\nat_position(p.space, index, [&](const "
      "auto& at) {{\n{}}});\n}});",
      text);
}

// It lays out an ElementwiseParams, whose counts the host knows only now.
class ProgramKernel final : public Kernel {
 public:
  ProgramKernel(Gpu& gpu, const Program& program, std::span<const Spec> inputs)
      : sources_(program.loaded_inputs()),
        outputs_(program.outputs.size()),
        function_(gpu, "", fmt::format("ElementwiseParams<{}, {}>", sources_.size(), outputs_),
                  body_of(program)) {
    std::vector<Strides> strides;
    strides.reserve(sources_.size());
    for (const int source : sources_)
      strides.push_back(broadcast_strides(inputs[source], program.layout.rank()));
    const Loops loops(program.layout.shape(), program.layout.memory_order(), strides);
    space_ = space_of(loops);
    for (size_t input = 0; input < sources_.size(); ++input) {
      strided_.push_back(strides_of(loops, input));
      // A thread loads all of its inputs before it stores.
      for (size_t output = 0; output < outputs_; ++output)
        may_overwrite.push_back({static_cast<int>(output), sources_[input]});
    }
    if (sizeof(space_) + std::span(strided_).size_bytes() + (outputs_ * sizeof(void*)) >
        max_params_bytes)
      fail("fused: a program of {} inputs is too large for a GPU", sources_.size());
  }

  void run(const Buffers& buffers) const override {
    alignas(8) std::array<std::byte, max_params_bytes> params;
    auto* inputs = reinterpret_cast<Strided*>(new (params.data()) IndexSpace(space_) + 1);
    for (size_t i = 0; i < sources_.size(); ++i)
      (new (inputs + i) Strided(strided_[i]))->data = buffers.inputs[sources_[i]];
    std::copy_n(buffers.outputs, outputs_, reinterpret_cast<void**>(inputs + sources_.size()));
    function_.launch(params.data(), space_.count);
  }

 private:
  static constexpr size_t max_params_bytes = 4096;

  std::vector<int> sources_;
  size_t outputs_;
  Function function_;
  IndexSpace space_;
  std::vector<Strided> strided_;
};

}  // namespace

KernelPtr prepare_program(Gpu& gpu, const Program& program, std::span<const Spec> inputs) {
  return std::make_unique<ProgramKernel>(gpu, program, inputs);
}

SharedKernel conversion(Gpu& gpu, const Spec& from, const Spec& to) {
  return prepare_program(gpu, Program::of(ops::cast, {&from, 1}, to), {&from, 1});
}

}  // namespace tandem::cuda_backend
