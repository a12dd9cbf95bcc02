#include "tandem/autodiff/internal/recording.h"

#include "tandem/ops/create.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/hash.h"

namespace tandem::detail {

namespace {

int64_t kind_word(const Spec& spec) {
  return (256 * spec.device().word()) + static_cast<int64_t>(spec.dtype());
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

Recording::Recording(bool persistent) : is_persistent(persistent), tracer_(context.tracer) {
  entries.reserve(4);
  operands.reserve(16);
  words_.reserve(64);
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
  const Entry entry{&op,
                    operands.size(),
                    words_.size(),
                    static_cast<int>(inputs.size()),
                    static_cast<int>(outputs.size()),
                    nullptr};
  words_.push_back(std::ssize(attrs.words()));
  for (const int64_t word : attrs.words()) words_.push_back(word);

  Reads reads = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Spec& spec = inputs[i]->spec();
    operands.push_back({slot_of(inputs[i]->impl().id), words_.size(), {}});
    if (operands.back().slot != untracked) reads |= op.reads[std::min(i, op.reads.size() - 1)];
    words_.push_back(kind_word(spec));
    words_.push_back(spec.rank());
    for (const int64_t size : spec.shape()) words_.push_back(size);
    for (const int64_t stride : spec.strides()) words_.push_back(stride);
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
  const size_t before = entries.size();
  record(op, inputs, no_attrs, outputs);
  if (entries.size() != before) entries.back().backward = backward;
}

void Recording::on_read(const Variable& variable, const Tensor& value) {
  if (slot_of(variable.id()) == untracked) {
    table_.insert(variable.id(), slots++);
    variables.push_back(variable);
  }
  table_.insert(value.impl().id, slot_of(variable.id()));
}

void Recording::watch(const Tensor& tensor) {
  if (!is_float(tensor.dtype()))
    fail("watch: {} has no gradient; cast it to a float dtype", tensor.spec());
  if (slot_of(tensor.impl().id) == untracked) table_.insert(tensor.impl().id, slots++);
}

Spec Recording::spec_at(size_t word) const {
  const auto rank = static_cast<size_t>(words_[word + 1]);
  const auto dims = std::span(words_).subspan(word + 2, 2 * rank);
  return {static_cast<DType>(words_[word] % 256), Shape(dims.first(rank)), Strides(dims.last(rank)),
          Device::from_word(words_[word] / 256)};
}

bool Recording::matches(size_t word, const Spec& spec) const {
  return words_[word] == kind_word(spec) &&
         std::ranges::equal(std::span(words_).subspan(word + 2, words_[word + 1]), spec.shape());
}

Attrs Recording::attrs_at(size_t word) const {
  return Attrs(std::span(words_).subspan(word + 1, words_[word]));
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
  if (tracer_ != context.tracer)
    fail("gradient: the tape was opened outside this trace; open it inside the traced function");
  PoolVector<Slot> slots_asked;
  slots_asked.reserve(targets.size() + sources.size());
  for (const Tensor& target : targets) slots_asked.push_back(slot_of(target.impl().id));
  for (const GradientSource& source : sources) slots_asked.push_back(slot_of_source(source));

  stop_listening();
  is_spent_ = !is_persistent;
  TensorList results;
  try {
    results = run_backward(*this, std::span(slots_asked).first(targets.size()), upstreams,
                           std::span(slots_asked).last(sources.size()));
  } catch (...) {
    if (is_persistent) start_listening();
    throw;
  }
  if (is_persistent) start_listening();
  for (size_t i = 0; i < sources.size(); ++i) {
    if (results[i].defined()) continue;
    results[i] = full_like(
        sources[i].tensor != nullptr ? sources[i].tensor->spec() : sources[i].variable->spec(), 0);
  }
  return results;
}

void record_custom(const Op& op, Inputs inputs, std::span<const Tensor> outputs,
                   Backward backward) {
  const auto shared = std::make_shared<const Backward>(std::move(backward));
  for_each_recorder([&](Recorder& recorder) {
    if (auto* tape = dynamic_cast<Recording*>(&recorder))
      tape->record_custom(op, inputs, outputs, shared);
  });
}

bool is_tracked(uint64_t id) {
  bool tracked = false;
  for_each_recorder([&](const Recorder& recorder) {
    const auto* tape = dynamic_cast<const Recording*>(&recorder);
    tracked = tracked || (tape != nullptr && tape->slot_of(id) != untracked);
  });
  return tracked;
}

}  // namespace tandem::detail
