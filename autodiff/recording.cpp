#include "tandem/autodiff/internal/recording.h"

#include <typeinfo>

#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem::detail {
namespace {

void for_each_tape(const auto& visit) {
  for_each_recorder([&](Recorder& recorder) {
    if (typeid(recorder) == typeid(Recording)) visit(static_cast<Recording&>(recorder));
  });
}

}  // namespace

size_t SlotTable::cell_of(uint64_t id) const {
  const size_t mask = cells_.size() - 1;
  size_t cell = quick_mix(0, id) & mask;
  while (cells_[cell].id != id && cells_[cell].id != 0) cell = (cell + 1) & mask;
  return cell;
}

void SlotTable::insert(uint64_t id, Slot slot) {
  if (++used_ * 2 > cells_.size()) {
    for (const Cell& cell : std::exchange(cells_, PoolVector<Cell>(cells_.size() * 4))) {
      if (cell.id != 0) cells_[cell_of(cell.id)] = cell;
    }
  }
  cells_[cell_of(id)] = {id, slot};
}

Recording::Recording(bool persistent) : Recorder(persistent), tracer_(context.tracer) {
  calls_.entries.reserve(4);
  calls_.operands.reserve(16);
  calls_.specs.reserve(4);
}

void Recording::record(const Op& op, Inputs inputs, const Attrs& attrs,
                       std::span<const Tensor> outputs) {
  if (op.stops_gradient ||
      std::ranges::none_of(outputs,
                           [](const Tensor& output) { return is_float(output.dtype()); }) ||
      std::ranges::all_of(
          inputs, [&](TensorRef input) { return slot_of(input->impl().id) == untracked; })) {
    return;
  }
  auto& [slots, entries, operands, specs, recent_specs, all_attrs, scopes, custom_gradients] =
      calls_;
  const bool has_attrs = !attrs.words().empty() || attrs.payload;
  if (has_attrs) all_attrs.push_back(attrs);
  const Entry entry{&op,
                    operands.size(),
                    has_attrs ? all_attrs.size() : 0,
                    static_cast<int>(inputs.size()),
                    static_cast<int>(outputs.size()),
                    nullptr};
  Reads reads = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    operands.push_back({slot_of(inputs[i]->impl().id), calls_.store(inputs[i]->spec()), {}});
    if (operands.back().slot != untracked) reads |= op.reads[std::min(i, op.reads.size() - 1)];
  }
  for (int i = 0; i < entry.inputs && reads != 0; ++i) {
    if ((reads & reads_input(i)) != 0) operands[entry.first_operand + i].saved = *inputs[i];
  }
  for (int i = 0; i < entry.outputs; ++i) {
    const Slot slot = is_float(outputs[i].dtype()) ? slots++ : untracked;
    if (slot != untracked) table_.insert(outputs[i].impl().id, slot);
    operands.push_back({slot, 0, (reads & reads_output(i)) != 0 ? outputs[i] : Tensor()});
  }
  entries.push_back(entry);
  if (context.scope != nullptr) {
    scopes.resize(entries.size());
    scopes.back() = *context.scope;
  }
}

void Recording::record_custom(const Op& op, Inputs inputs, std::span<const Tensor> outputs,
                              const std::shared_ptr<const Backward>& backward) {
  const size_t before = calls_.entries.size();
  record(op, inputs, no_attrs, outputs);
  if (calls_.entries.size() != before) calls_.entries.back().backward = backward;
}

void Recording::on_read(const Variable& variable, const Tensor& value) {
  ++variable_reads_;
  if (variable.trainable()) track_read(variable, value);
}

void Recording::track_read(const Variable& variable, const Tensor& value) {
  const Slot next = calls_.slots;
  if (track_as(variable.id(), value) == next) variables.push_back(variable);
}

Slot Recording::track_as(uint64_t id, const Tensor& tensor) {
  Slot slot = slot_of(id);
  if (slot == untracked) table_.insert(id, slot = calls_.slots++);
  table_.insert(tensor.impl().id, slot);
  return slot;
}

RecordedCalls& Recording::close() {
  stop_listening();
  return calls_;
}

void Recording::require_same_trace(const char* method) const {
  if (tracer_ == context.tracer) return;
  fail(
      "{}: the tape was opened outside this trace; open it inside the traced function, or the loop "
      "or branch that uses it",
      method);
}

void Recording::watch(const Tensor& tensor) {
  if (!is_float(tensor.dtype()))
    fail("watch: {} has no gradient; cast it to a float dtype", tensor.spec());
  require_same_trace("watch");
  if (context.tracer != nullptr) context.tracer->on_watch(tensor);
  if (slot_of(tensor.impl().id) == untracked) table_.insert(tensor.impl().id, calls_.slots++);
}

Slot Recording::slot_of_source(const GradientSource& source) const {
  if (source.variable != nullptr) {
    const Slot slot = slot_of(source.variable->id());
    if (slot == untracked && !source.variable->trainable()) {
      fail(
          "gradient: the Variable {} is not trainable; call set_trainable(true) before the tape "
          "reads it, or leave it out",
          source.variable->spec());
    }
    return slot;
  }
  const Slot slot = slot_of(source.tensor->impl().id);
  if (slot == untracked) {
    fail("gradient: the tape did not watch the source {}; call tape.watch(x) before using it",
         source.tensor->spec());
  }
  return slot;
}

TensorList Recording::gradients(std::span<const Tensor> targets, std::span<const Tensor> upstreams,
                                std::span<const GradientSource> sources) {
  if (is_spent_)
    fail(
        "gradient: this tape has given its gradient; for several, use td::Tape "
        "tape{{td::persistent}}");
  require_same_trace("gradient");
  PoolVector<Slot> slots_asked;
  slots_asked.reserve(targets.size() + sources.size());
  for (const Tensor& target : targets) slots_asked.push_back(slot_of(target.impl().id));
  for (const GradientSource& source : sources) slots_asked.push_back(slot_of_source(source));

  const GradientQuestion question{std::span(slots_asked).first(targets.size()), upstreams,
                                  std::span(slots_asked).last(sources.size())};
  if (is_persistent) return persistent_gradients(question);
  stop_listening();
  is_spent_ = true;
  return run_backward(calls_, question, false);
}

TensorList Recording::persistent_gradients(const GradientQuestion& question) {
  while (const auto index =
             earlier_gradients_.empty() ? std::nullopt : earlier_gradient_behind(question))
    record_earlier_gradient(*index);
  stop_listening();
  TensorList results;
  try {
    results = run_backward(calls_, question, true);
  } catch (...) {
    start_listening();
    throw;
  }
  start_listening();
  if (serial() > context.paused_through) note_gradients(question, results);
  return results;
}

void record_custom(const Op& op, Inputs inputs, std::span<const Tensor> outputs,
                   const std::shared_ptr<const Backward>& backward) {
  for_each_tape([&](Recording& tape) { tape.record_custom(op, inputs, outputs, backward); });
}

void record_read(const Variable& variable, const Tensor& value) {
  for_each_tape([&](Recording& tape) { tape.track_read(variable, value); });
}

std::vector<const Recording*> listening_tapes() {
  std::vector<const Recording*> tapes;
  for_each_tape([&](const Recording& tape) { tapes.push_back(&tape); });
  return tapes;
}

bool is_tracked(uint64_t id) {
  bool tracked = false;
  for_each_tape([&](const Recording& tape) { tracked = tracked || tape.slot_of(id) != untracked; });
  return tracked;
}

}  // namespace tandem::detail
