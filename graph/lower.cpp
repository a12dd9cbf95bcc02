#include <map>

#include "tandem/graph/internal/schedule.h"
#include "tandem/runtime/internal/float_mode.h"
#include "tandem/runtime/internal/prepare.h"

namespace tandem::detail {
namespace {

using Home = Schedule::Home;
using Place = Schedule::Place;
using Step = Schedule::Step;

// An elementwise op's bits do not depend on the settings, so graphs under any may share them.
Key recipe_of(const Signature& call) {
  const auto [threads, library, winograd, tf32, deterministic] =
      call.op.elementwise ? Settings() : context.settings;
  return Key(reinterpret_cast<intptr_t>(&call.op), call.attrs.key(), call.inputs, float_mode(),
             threads, library, winograd, tf32, deterministic);
}

class Lowering {
 public:
  Lowering(const Graph& graph, const TraceOptions& options)
      : graph_(&graph), is_planned_(options.plan_memory), places_(graph.values.size()) {
    if (!graph.values.empty()) schedule_.device = graph.values[0].device();
    for (size_t i = 0; i < graph.arguments.size(); ++i)
      add_input(graph.arguments[i], Home::argument, i, false);
    for (const auto& capture : graph.variables) {
      add_input(capture.initial, Home::variable, schedule_.variables.size(),
                options.fold_constants && !capture.is_written());
      schedule_.variables.push_back(&capture.variable.impl());
    }
    for (const auto& [value, tensor] : graph.constants) {
      add_input(value, Home::constant, schedule_.constants.size(), options.fold_constants);
      schedule_.constants.push_back(tensor);
    }
    for (const Node& node : graph.nodes) add_node(node);
    for (const ValueId result : graph.results) schedule_.results.push_back(exit_of(result));
    for (int i = 0; i < std::ssize(graph.variables); ++i) {
      const Graph::Capture& capture = graph.variables[i];
      if (capture.is_written())
        schedule_.writes.push_back({i, places_[capture.initial].buffer, exit_of(capture.final)});
    }
    mark_own_results();
  }

  Schedule take() { return std::move(schedule_); }

 private:
  BufferId add_buffer(const Schedule::Buffer& buffer, bool is_invariant) {
    schedule_.buffers.push_back(buffer);
    is_invariant_.push_back(is_invariant);
    return static_cast<BufferId>(schedule_.buffers.size()) - 1;
  }

  void add_input(ValueId value, Home home, size_t index, bool is_invariant) {
    places_[value].buffer =
        add_buffer({home, graph_->values[value], static_cast<int>(index)}, is_invariant);
  }

  void mark_own_results() {
    std::vector<bool> is_taken(schedule_.buffers.size());
    for (const Schedule::Write& write : schedule_.writes) is_taken[write.final.place.buffer] = true;
    for (auto& [place, spec, is_own] : schedule_.results) {
      const Schedule::Buffer& buffer = schedule_.buffers[place.buffer];
      is_own = buffer.home == Home::result && !is_taken[place.buffer] && place.offset == 0 &&
               spec == buffer.spec;
      if (is_own) is_taken[place.buffer] = true;
    }
  }

  Schedule::Exit exit_of(ValueId value) {
    Home& home = schedule_.buffers[places_[value].buffer].home;
    if (home == Home::arena) home = Home::result;
    return {places_[value], graph_->values[value]};
  }

  // A step with a recipe goes to the prelude.
  Step& add_step(Step step, std::span<const Spec> outputs) {
    const bool is_invariant = step.recipe.has_value();
    const Home home = is_invariant ? Home::prelude : Home::arena;
    for (const Spec& spec : outputs) step.outputs.push_back(add_buffer({home, spec}, is_invariant));
    if (const int64_t bytes = step.kernel->workspace_bytes; bytes != 0)
      step.workspace = add_buffer({home, Spec(u8, {bytes}, schedule_.device)}, false);
    return (is_invariant ? schedule_.prelude : schedule_.steps).emplace_back(std::move(step));
  }

  Place packed(Place source, const Packing& packing, const std::string& scope) {
    const auto [found, is_new] =
        packed_.try_emplace(Key(source.buffer, source.offset, packing.layout));
    if (is_new) {
      const Spec spec(u8, {packing.bytes}, schedule_.device);
      Step step{.kernel = packing.kernel,
                .inputs = {source},
                .packs = &packing,
                .scope = scope,
                .work = {2 * packing.bytes, 0}};
      if (is_invariant_[source.buffer]) step.recipe = Key(0, packing.layout, float_mode());
      found->second = add_step(std::move(step), {&spec, 1}).outputs[0];
    }
    return {found->second};
  }

  void add_node(const Node& node) {
    std::vector<Spec> inputs;
    std::vector<Spec> outputs;
    Step step{.may_fail = node.op->may_fail};
    for (const ValueId input : node.inputs) {
      inputs.push_back(graph_->values[input]);
      step.inputs.push_back(places_[input]);
    }
    if (node.op->view != nullptr) {
      const View view = node.op->view(inputs[0], node.attrs);
      const int64_t offset = view.spec.numel() == 0 ? 0 : view.offset * size_of(view.spec.dtype());
      places_[node.outputs[0]] = {step.inputs[0].buffer, step.inputs[0].offset + offset};
      return;
    }
    outputs.reserve(node.outputs.size());
    for (const ValueId output : node.outputs) outputs.push_back(graph_->values[output]);
    step.kernel = prepare_kernel({*node.op, inputs, node.attrs}, outputs);
    step.name = node.op->name;
    step.scope = node.scope;
    step.work = work_of({*node.op, inputs, node.attrs}, outputs);
    if (const std::optional<Packing>& packing = step.kernel->packing;
        packing && (is_planned_ || node.in_prelude)) {
      step.inputs[packing->input] = packed(step.inputs[packing->input], *packing, node.scope);
    }
    for (const Kernel::Overwrite pair : step.kernel->may_overwrite) {
      if (can_overwrite(step, pair, inputs, outputs[pair.output])) step.overwrites.push_back(pair);
    }
    if (node.in_prelude) step.recipe = recipe_of({*node.op, inputs, node.attrs});
    const Step& added = add_step(std::move(step), outputs);
    for (size_t i = 0; i < outputs.size(); ++i) places_[node.outputs[i]].buffer = added.outputs[i];
  }

  bool can_overwrite(const Step& step, Kernel::Overwrite pair, std::span<const Spec> inputs,
                     const Spec& output) const {
    const BufferId buffer = step.inputs[pair.input].buffer;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (step.inputs[i].buffer != buffer) continue;
      const bool is_allowed = std::ranges::any_of(
          step.kernel->may_overwrite,
          [&](Kernel::Overwrite other) { return other.output == pair.output && other.input == i; });
      if (!is_allowed || step.inputs[i].offset != 0 || inputs[i].shape() != output.shape() ||
          inputs[i].strides() != output.strides() || inputs[i].bytes() != output.bytes()) {
        return false;
      }
    }
    return schedule_.buffers[buffer].spec.bytes() == output.bytes();
  }

  const Graph* graph_;
  bool is_planned_;
  Schedule schedule_;
  std::vector<Place> places_;       // By value.
  std::vector<bool> is_invariant_;  // By buffer.
  std::map<Key, BufferId> packed_;
};

}  // namespace

Schedule lower(const Graph& graph, const TraceOptions& options) {
  return Lowering(graph, options).take();
}

std::vector<int> last_uses(const Schedule& schedule, const std::vector<Step>& steps) {
  std::vector<int> last(schedule.buffers.size(), -1);
  const auto count = static_cast<int>(steps.size());
  for (int index = 0; index < count; ++index) {
    for (const Place input : steps[index].inputs) last[input.buffer] = index;
    for (const BufferId output : steps[index].outputs) last[output] = index;
    if (steps[index].workspace != no_buffer) last[steps[index].workspace] = index;
  }
  for (const auto& result : schedule.results) last[result.place.buffer] = count;
  for (const auto& write : schedule.writes) last[write.final.place.buffer] = count;
  return last;
}

}  // namespace tandem::detail
