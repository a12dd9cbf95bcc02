// Which initializers are parameters, in a file of PyTorch's older exporter. It makes no notes, so
// only their uses, their values and their names can tell.
#include "tandem/models/onnx/internal/plan.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/reduce.h"

namespace tandem::onnx_format {
namespace {

constexpr auto buffer_endings =
    std::to_array<std::string_view>({"running_mean", "running_var", "mask", "masked_bias",
                                     "inv_freq", "_cached", "_cache", "epsilon"});
constexpr auto parameter_words =
    std::to_array<std::string_view>({"weight", "bias", "token", "embed", "gamma", "beta",
                                     "layer_scale", "logit_scale", "temperature"});
constexpr auto comparisons = std::to_array<std::string_view>(
    {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN"});
// An additive mask has this or less where it hides a score.
constexpr double masked_score = -1e4;

// The exporter names what it computed like onnx::MatMul_7, /fc/Constant_output_0 or 7.
bool is_member_name(std::string_view name) {
  return name.find_first_of(":/") == std::string_view::npos &&
         name.find_first_not_of("0123456789") != std::string_view::npos;
}

// Without the module's path, or the index in a list of parameters.
std::string_view own_name(std::string_view name) {
  name = name.substr(0, name.find_last_not_of("0123456789.") + 1);
  return name.substr(name.rfind('.') + 1);
}

bool passes_gradients(const Plan& plan, const Step& step) {
  if (step.node.op != "Cast") return std::ranges::count(comparisons, step.node.op) == 0;
  const Call call{step.node, plan.opset, {}, {}, false, false};
  return is_float(dtype_for(call.get<int64_t>("to", code_of(f32))).value_or(f32));
}

struct Uses {
  bool has_gradient = false;
  bool is_added = false;  // To something, as it is or in part.
  bool is_in_layer = false;
};

std::vector<Uses> uses_of_values(const Plan& plan) {
  std::vector<Uses> uses(plan.values.size());
  for (const size_t result : plan.results()) uses[result].has_gradient = true;
  for (auto step = plan.steps.rbegin(); step != plan.steps.rend(); ++step) {
    const std::string& op = step->node.op;
    const auto gives = [&](bool Uses::* property) {
      return std::ranges::any_of(step->outputs, [&](size_t id) { return uses[id].*property; });
    };
    const bool has_gradient = gives(&Uses::has_gradient) && passes_gradients(plan, *step);
    for (const size_t body : step->bodies) {
      for (const size_t result : plan.bodies[body].results)
        uses[result].has_gradient = has_gradient;
    }
    const bool is_view = op == "Slice" || op == "Unsqueeze" || op == "Reshape" || op == "Expand";
    const bool is_added = op == "Add" || (is_view && gives(&Uses::is_added));
    const bool is_layer =
        op == "Gemm" || op == "MatMul" || op.starts_with("Conv") || op.ends_with("Normalization");
    for (size_t i = 0; i < std::min(step->inputs.size(), step->op->first_host_input); ++i) {
      Uses& own = uses[step->inputs[i]];
      own.has_gradient |= has_gradient && step->reads_values_of(i);
      own.is_added |= is_added;
      own.is_in_layer |= is_layer && i > 0;
    }
  }
  return uses;
}

bool is_additive_mask(const Tensor& x) {
  const Tensor hides = x <= masked_score;
  return any(hides).item<bool>() && all(where(hides, hides, x == 0)).item<bool>();
}

}  // namespace

void find_plain_buffers(Plan& plan, const Document& document) {
  std::set<std::string_view> scalars;
  for (const auto& [name, tensor] : document.initializers) {
    if (is_float(tensor.dtype()) && tensor.rank() == 0) scalars.insert(name);
  }
  // The exporter's copies of those that are equal.
  for (const Node& node : document.nodes) {
    if (node.op == "Identity" && !node.inputs.empty() && scalars.contains(node.inputs[0]))
      scalars.insert(node.outputs.begin(), node.outputs.end());
  }
  const std::vector<Uses> uses = uses_of_values(plan);
  for (size_t id = 1; id < plan.values.size(); ++id) {
    Value& value = plan.values[id];
    if (!value.stored.defined() || (!value.is_weight && !scalars.contains(value.name))) continue;
    const std::string_view name = is_member_name(value.name) ? own_name(value.name) : "";
    const auto ends_name = [&](std::string_view ending) { return name.ends_with(ending); };
    const auto is_in_name = [&](std::string_view word) { return name.find(word) != name.npos; };
    if (!uses[id].has_gradient || std::ranges::any_of(buffer_endings, ends_name) ||
        (uses[id].is_added && is_additive_mask(value.stored))) {
      value.role = Role::statistic;
    } else if (std::ranges::any_of(parameter_words, is_in_name)) {
      value.is_weight = true;
    } else {
      value.may_be_either = !name.empty() && !uses[id].is_in_layer;
    }
  }
}

}  // namespace tandem::onnx_format
