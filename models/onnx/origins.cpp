// What each of a model's Variables was in release 1.0, which took the initializers as they are.
#include "tandem/models/io/internal/origin.h"
#include "tandem/models/onnx/internal/plan.h"

namespace tandem::onnx_format {

void note_origins(Plan& plan, const std::vector<Value>& linked,
                  std::span<const Variable> variables) {
  std::map<size_t, detail::Former> formers;
  for (int64_t id = 0, parameters = 0; id < std::ssize(linked); ++id) {
    const Value& value = linked[id];
    if (value.is_variable())
      formers[id] = {value.name, value.role == Role::statistic ? -1 : parameters++};
  }
  std::vector<detail::Origin> origins;
  bool differs = formers.size() != variables.size();
  for (int64_t parameters = 0; const Value& value : plan.values) {
    if (value.variable < 0) continue;
    detail::Origin& origin = origins.emplace_back(
        detail::Origin{value.name, value.role == Role::statistic ? -1 : parameters++});
    if (formers.contains(value.linked_id)) {
      origin.former = formers[value.linked_id];
    } else {
      origin.constant = variables[value.variable].value();
    }
    differs |= !origin.former || origin.former->name != origin.name ||
               origin.former->number != origin.number;
  }
  std::map<std::string, int> offsets;
  for (Step& step : plan.steps) {
    if (!step.restores_tie) continue;
    const size_t linked_id = plan.values[step.outputs[0]].linked_id;
    const int64_t variable = plan.values[step.inputs[0]].variable;
    if (variable < 0 || !formers.contains(linked_id)) continue;
    const detail::Former& former = formers[linked_id];
    const int earlier = offsets[former.name]++;
    step.tied_copy = std::ssize(origins[variable].copies);
    origins[variable].copies.push_back(
        {former, former.name + ".offset" + (earlier == 0 ? "" : fmt::format("_{}", earlier)),
         linked[linked_id].stored.shape(), step.node.op == "Transpose"});
    differs = true;
  }
  for (size_t i = 0; differs && i < variables.size(); ++i)
    detail::set_origin(variables[i], std::move(origins[i]));
}

}  // namespace tandem::onnx_format
