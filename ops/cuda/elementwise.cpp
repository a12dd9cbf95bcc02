// An elementwise op, or a fused group of them, becomes one kernel: load the inputs, evaluate each
// step's expression and round it, store the outputs.
#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/cuda/launch.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/ops/math.h"
#include "tandem/ops/norm.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::cuda_backend {
namespace {

std::string body_of(const Program& program, std::span<const Spec> inputs) {
  std::string text;
  int value = 0;
  for (const Spec& input : inputs) {
    text += fmt::format(
        "const auto v{0} = load<{1}>(p.inputs[{0}].data, at.offset(p.inputs[{0}].strides));\n",
        value++, type_name(input.dtype()));
  }
  for (const Program::Step& step : program.steps) {
    if (step.op->expression == nullptr)
      fail("{}: the op has no kernel for a GPU; set Op::expression", step.op->name);
    text += fmt::format("Wide<{}> v{};\n{{ ", type_name(step.dtype), value);
    char name = 'a';
    for (const int operand : step.operands)
      text += fmt::format("const auto {} = v{}; ", name++, operand);
    text += fmt::format("v{} = widen(narrow<{}>({})); }}\n", value++, type_name(step.dtype),
                        step.op->expression);
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const int output = program.outputs[i];
    text += fmt::format("store<{}>(p.outputs[{}], index, v{});\n",
                        type_name(program.steps[output - program.inputs].dtype), i, output);
  }
  return fmt::format(
      "for_each_index(p.space.count, [&](Int index) {{\nat_position(p.space, index, [&](const "
      "auto& at) {{\n{}}});\n}});",
      text);
}

// The bytes of an ElementwiseParams, whose counts the host knows only now.
class ProgramKernel final : public Kernel {
 public:
  ProgramKernel(Gpu& gpu, const Program& program, std::span<const Spec> inputs)
      : function_(gpu, "",
                  fmt::format("ElementwiseParams<{}, {}>", inputs.size(), program.outputs.size()),
                  body_of(program, inputs)),
        inputs_(inputs.size()),
        outputs_(program.outputs.size()),
        count_(program.layout.numel()),
        params_(outputs_at() + (outputs_ * sizeof(void*))) {
    if (params_.size() > max_params_bytes)
      fail("fused: a program of {} inputs is too large for a GPU", inputs_);
    std::vector<Strides> strides;
    for (const Spec& input : inputs)
      strides.push_back(broadcast_strides(input, program.layout.rank()));
    const Loops loops(program.layout.shape(), program.layout.memory_order(), strides);
    const IndexSpace space = space_of(loops);
    std::memcpy(params_.data(), &space, sizeof(space));
    for (size_t input = 0; input < inputs_; ++input) {
      const Strided strided = strides_of(loops, input);
      std::memcpy(&params_[input_at(input)], &strided, sizeof(strided));
      // A thread loads all of its inputs before it stores.
      for (size_t output = 0; output < outputs_; ++output)
        may_overwrite.push_back({static_cast<int>(output), static_cast<int>(input)});
    }
  }

  void run(const Buffers& buffers) const override {
    alignas(8) std::array<std::byte, max_params_bytes> params;
    std::ranges::copy(params_, params.begin());
    for (size_t i = 0; i < inputs_; ++i)
      std::memcpy(&params[input_at(i)], static_cast<const void*>(&buffers.inputs[i]),
                  sizeof(void*));
    std::memcpy(&params[outputs_at()], static_cast<const void*>(buffers.outputs),
                outputs_ * sizeof(void*));
    function_.launch(params.data(), count_);
  }

 private:
  static constexpr size_t max_params_bytes = 4096;

  static size_t input_at(size_t input) { return sizeof(IndexSpace) + (input * sizeof(Strided)); }
  size_t outputs_at() const { return input_at(inputs_); }

  Function function_;
  size_t inputs_, outputs_;
  int64_t count_;
  std::vector<std::byte> params_;
};

}  // namespace

void install_expressions() {
  for (const auto& [op, expression] : std::initializer_list<std::pair<const Op*, const char*>>{
           {&ops::cast, "a"},
           {&ops::copy, "a"},
           {&ops::where, "a ? b : c"},
           {&ops::add, "a + b"},
           {&ops::subtract, "a - b"},
           {&ops::multiply, "a * b"},
           {&ops::divide, "a / b"},
           {&ops::truncate_divide, "truncated_quotient(a, b)"},
           {&ops::fmod, "truncated_remainder(a, b)"},
           {&ops::pow_slope, "b == 0 ? 0 : b * pow(a, b - 1)"},
           {&ops::normalise, "(a - b) * c + d"},
           {&ops::multiply_add, "a * b + c"},
           {&ops::maximum, "a >= b || a != a ? a : b"},
           {&ops::minimum, "a <= b || a != a ? a : b"},
           {&ops::negative, "-a"},
           {&ops::abs, "a <= 0 ? 0 - a : a"},
           {&ops::square, "a * a"},
           {&ops::sign, "a != a ? a : (a > 0) - (a < 0)"},
           {&ops::equal, "a == b"},
           {&ops::not_equal, "a != b"},
           {&ops::less, "a < b"},
           {&ops::less_equal, "a <= b"},
           {&ops::pow, "pow(a, b)"},
           {&ops::sqrt, "sqrt(a)"},
           {&ops::rsqrt, "1 / sqrt(a)"},
           {&ops::exp, "exp(a)"},
           {&ops::log, "log(a)"},
           {&ops::log1p, "log1p(a)"},
           {&ops::sin, "sin(a)"},
           {&ops::cos, "cos(a)"},
           {&ops::erf, "erf(a)"},
           {&ops::floor, "floor(a)"},
           {&ops::tanh, "tanh(a)"},
           {&ops::sigmoid, "1 / (1 + exp(-a))"},
           {&ops::leaky_relu, "a <= 0 ? a * b : a"},
           {&ops::leaky_relu_gradient, "b <= 0 ? a * c : a"},
           {&ops::relu, "a <= 0 ? 0 : a"},
           {&ops::relu_gradient, "b <= 0 ? 0 : a"}})
    op->expression = expression;
}

KernelPtr prepare_program(Gpu& gpu, const Program& program, std::span<const Spec> inputs) {
  return std::make_unique<ProgramKernel>(gpu, program, inputs);
}

KernelPtr prepare_elementwise(const KernelRequest& request) {
  return prepare_program(Gpu::of(request),
                         Program::of(request.op, request.inputs.size(), request.outputs[0]),
                         request.inputs);
}

KernelPtr prepare_fused(const KernelRequest& request) {
  return prepare_program(Gpu::of(request), *request.attrs.as<FusedAttrs>().program, request.inputs);
}

SharedKernel conversion(Gpu& gpu, const Spec& from, const Spec& to) {
  return prepare_program(gpu, Program::of(ops::cast, 1, to), {&from, 1});
}

}  // namespace tandem::cuda_backend
