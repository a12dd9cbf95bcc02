#include <map>
#include <ranges>
#include <set>

#include "tandem/graph/internal/control_ops.h"
#include "tandem/graph/internal/schedule.h"
#include "tandem/ops/internal/assign_slice.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/float_mode.h"
#include "tandem/runtime/internal/prepare.h"

namespace tandem::detail {
namespace {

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
  Lowering(const Graph& graph, const TraceOptions& options, size_t first_invariant)
      : graph_(&graph), is_planned_(options.plan_memory), places_(graph.values.size()) {
    if (!graph.values.empty()) schedule_.device = graph.values[0].device();
    for (size_t i = 0; i < graph.arguments.size(); ++i)
      add_input(graph.arguments[i], Home::argument, i >= first_invariant).argument = i;
    for (const auto& capture : graph.variables) {
      const bool is_invariant = options.fold_constants && !capture.is_written();
      add_input(capture.initial, Home::variable, is_invariant).variable = &capture.variable.impl();
    }
    for (const auto& [value, tensor] : graph.constants)
      add_input(value, Home::constant, options.fold_constants).constant = tensor;
    if (options.plan_memory && options.reuse_in_place)
      checks_left_ = std::ranges::count_if(graph.nodes, may_fail);
    for (const Node& node : graph.nodes) add_node(node);
    for (const ValueId result : graph.results) schedule_.results.push_back(exit_of(result));
    for (const auto& [variable, initial, final] : graph.variables) {
      if (final != initial)
        schedule_.writes.push_back({&variable.impl(), places_[initial].buffer, exit_of(final)});
    }
    mark_own_results();
    find_lifetimes(schedule_);
  }

  Schedule take() { return std::move(schedule_); }

 private:
  BufferId add_buffer(Home home, const Spec& spec, bool is_invariant) {
    schedule_.buffers.push_back({home, spec, is_invariant});
    return static_cast<BufferId>(schedule_.buffers.size()) - 1;
  }

  Schedule::Buffer& add_input(ValueId value, Home home, bool is_invariant) {
    places_[value].buffer = add_buffer(home, graph_->values[value], is_invariant);
    return schedule_.buffers.back();
  }

  void mark_own_results() {
    std::vector<bool> is_taken(schedule_.buffers.size());
    for (const Schedule::Write& write : schedule_.writes) is_taken[write.final.place.buffer] = true;
    for (auto& [place, spec, is_own] : std::views::reverse(schedule_.results)) {
      const Schedule::Buffer& buffer = schedule_.buffers[place.buffer];
      is_own = buffer.home == Home::result && !is_taken[place.buffer] && place.offset == 0 &&
               spec == buffer.spec;
      is_taken[place.buffer] = true;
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
    for (const Spec& spec : outputs) step.outputs.push_back(add_buffer(home, spec, is_invariant));
    if (const int64_t bytes = step.kernel->workspace_bytes; bytes != 0)
      step.workspace = add_buffer(home, Spec(u8, {bytes}, schedule_.device), false);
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
      if (schedule_.buffers[source.buffer].is_invariant)
        step.recipe = Key(0, packing.layout, float_mode());
      found->second = add_step(std::move(step), {&spec, 1}).outputs[0];
    }
    return {found->second};
  }

  void add_node(const Node& node) {
    const std::vector<Spec> inputs = graph_->specs_of(node.inputs);
    Step step{.may_fail = may_fail(node), .name = node.op->name, .scope = node.scope};
    step.has_bodies = !bodies_of(node.attrs).empty();
    for (const ValueId input : node.inputs) step.inputs.push_back(places_[input]);
    if (node.op->view != nullptr) {
      const View view = node.op->view(inputs[0], node.attrs);
      const int64_t offset = view.spec.numel() == 0 ? 0 : view.offset * size_of(view.spec.dtype());
      places_[node.outputs[0]] = {step.inputs[0].buffer, step.inputs[0].offset + offset};
      return;
    }
    const Signature call{*node.op, inputs, node.attrs};
    const std::vector<Spec> outputs = graph_->specs_of(node.outputs);
    if (step.may_fail) --checks_left_;
    if (checks_left_ > 0 && node.op == &ops::assign_slice &&
        holds_variable(step.inputs[0].buffer)) {
      const auto in_role = [&](AssignSliceAttrs::Role role) {
        const Attrs attrs = Attrs::of(AssignSliceAttrs{node.attrs[0], role});
        return prepare_kernel({*node.op, inputs, attrs}, outputs);
      };
      step.kernel = in_role(AssignSliceAttrs::Role::keeps_old);
      if (step.kernel->workspace_bytes != 0) step.undo = in_role(AssignSliceAttrs::Role::undoes);
    } else {
      step.kernel = prepare_kernel(call, outputs);
    }
    step.work = work_of(call, outputs);
    if (const std::optional<Packing>& packing = step.kernel->packing;
        packing && (is_planned_ || node.in_prelude)) {
      step.inputs[packing->input] = packed(step.inputs[packing->input], *packing, node.scope);
    }
    for (const Kernel::Overwrite pair : step.kernel->may_overwrite) {
      if (can_overwrite(step, pair, inputs, outputs[pair.output])) step.overwrites.push_back(pair);
    }
    if (node.in_prelude) step.recipe = recipe_of(call);
    const Step& added = add_step(std::move(step), outputs);
    if (added.undo != nullptr) undoable_.insert(added.outputs[0]);
    for (size_t i = 0; i < outputs.size(); ++i) places_[node.outputs[i]].buffer = added.outputs[i];
  }

  // As the call found it, or after writes that can be undone.
  bool holds_variable(BufferId id) const {
    return schedule_.buffers[id].home == Home::variable || undoable_.contains(id);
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
  int64_t checks_left_ = 0;  // Counted only if a write in place could precede one.
  Schedule schedule_;
  std::vector<Place> places_;  // By value.
  std::map<Key, BufferId> packed_;
  std::set<BufferId> undoable_;
};

}  // namespace

Schedule lower(const Graph& graph, const TraceOptions& options, size_t first_invariant) {
  const auto lowered = [&] { return Lowering(graph, options, first_invariant).take(); };
  if (graph.values.empty() || graph.values[0].device().is_cpu()) return lowered();
  Schedule schedule;
  accelerator_of(graph.values[0].device()).compile_together([&] { schedule = lowered(); });
  return schedule;
}

void find_lifetimes(Schedule& schedule) {
  std::vector<Schedule::Buffer>& buffers = schedule.buffers;
  for (Schedule::Buffer& buffer : buffers) buffer.first = buffer.last = -1;
  int index = 0;
  const auto write = [&](BufferId id) {
    if (buffers[id].first < 0) buffers[id].first = index;
    buffers[id].last = index;
  };
  for (const Step& step : schedule.steps) {
    for (const Place input : step.inputs) buffers[input.buffer].last = index;
    std::ranges::for_each(step.outputs, write);
    if (step.workspace != no_buffer) write(step.workspace);
    ++index;
  }
  // What an undo reads outlives the last check, which might otherwise overwrite it.
  for (int last_check = -1; index-- > 0;) {
    const Step& step = schedule.steps[index];
    if (step.may_fail) last_check = std::max(last_check, index);
    if (step.undo == nullptr) continue;
    for (const BufferId id : {step.inputs[1].buffer, step.workspace})
      buffers[id].last = std::max(buffers[id].last, last_check + 1);
  }
  index = static_cast<int>(schedule.steps.size());
  for (const auto& result : schedule.results) buffers[result.place.buffer].last = index;
  for (const auto& update : schedule.writes) buffers[update.final.place.buffer].last = index;
}

}  // namespace tandem::detail
