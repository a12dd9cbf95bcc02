// A persistent tape's own gradients depend on what it watches. Recording every backward pass would
// make a Jacobian hold one for each row, so a pass is noted as one entry with no inputs. It is run
// again and recorded only if a later gradient passes through it.
#include <algorithm>

#include "tandem/autodiff/internal/recording.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/context.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/undo_log.h"

namespace tandem::detail {
namespace {

constinit const Op earlier_gradient{.name = "an earlier gradient"};

// Moves the items from `tail` on to just after `position`.
void splice(auto& items, size_t position, size_t tail) {
  const auto at = [&](size_t index) { return items.begin() + static_cast<ptrdiff_t>(index); };
  std::rotate(at(position + 1), at(tail), items.end());
}

}  // namespace

void Recording::note_gradients(const GradientQuestion& question, const TensorList& results) {
  const size_t first_operand = calls_.operands.size();
  bool has_new_slot = false;
  for (const Tensor& result : results) {
    const auto is_result = [&](const Tensor& upstream) {
      return upstream.impl().id == result.impl().id;
    };
    const bool is_new = result.defined() && slot_of(result.impl().id) == untracked &&
                        std::ranges::none_of(question.upstreams, is_result);
    if (is_new) table_.insert(result.impl().id, calls_.slots);
    calls_.operands.push_back({is_new ? calls_.slots++ : untracked, 0, {}});
    has_new_slot = has_new_slot || is_new;
  }
  if (!has_new_slot) {
    calls_.operands.resize(first_operand);
    return;
  }
  calls_.entries.push_back({&earlier_gradient, first_operand, earlier_gradients_.size(), 0,
                            static_cast<int>(results.size()), nullptr});
  earlier_gradients_.push_back({{question.targets.begin(), question.targets.end()},
                                {question.upstreams.begin(), question.upstreams.end()},
                                {question.sources.begin(), question.sources.end()},
                                context.paused_through});
}

// Slots rise with time, so a gradient can depend only on the sources whose slots are below its own,
// and on the others of its pass.
std::optional<size_t> Recording::earlier_gradient_behind(const GradientQuestion& question) {
  Slot first_source = calls_.slots;
  for (const Slot slot : question.sources) {
    if (slot != untracked) first_source = std::min(first_source, slot);
  }
  PoolVector<uint8_t> is_reached(calls_.slots);
  const auto reach = [&](Slot slot) {
    if (slot != untracked) is_reached[slot] = 1;
  };
  std::ranges::for_each(question.targets, reach);
  const auto was_reached = [&](Slot slot) { return slot != untracked && is_reached[slot] != 0; };
  const auto is_late_enough = [&](Slot slot) { return slot >= first_source; };
  for (size_t index = calls_.entries.size(); index-- > 0;) {
    const Entry& entry = calls_.entries[index];
    const auto outputs = calls_.operands_of(entry).last(entry.outputs);
    if (std::ranges::none_of(outputs, was_reached, &Operand::slot)) continue;
    if (entry.op == &earlier_gradient &&
        std::ranges::any_of(outputs, is_late_enough, &Operand::slot))
      return index;
    std::ranges::for_each(calls_.operands_of(entry).first(entry.inputs), reach, &Operand::slot);
  }
  return std::nullopt;
}

// Makes the result that was handed out as `slot` the same as its recorded twin.
void Recording::identify(const Tensor& twin, Slot slot, Slot first_new_slot,
                         size_t first_new_operand) {
  const Slot own = slot_of(twin.impl().id);
  if (own < first_new_slot) {
    calls_.entries.push_back({&ops::copy, calls_.operands.size(), 0, 1, 1, nullptr});
    calls_.operands.push_back({own, calls_.store(twin.spec()), {}});
    calls_.operands.push_back({slot, 0, {}});
    return;
  }
  table_.insert(twin.impl().id, slot);
  for (Operand& operand : std::span(calls_.operands).subspan(first_new_operand)) {
    if (operand.slot == own) operand.slot = slot;
  }
}

void Recording::record_earlier_gradient(size_t index) {
  const Entry entry = calls_.entries[index];
  const EarlierGradient earlier = earlier_gradients_[entry.attrs];
  const Override no_grad_as_then(context.paused_through, earlier.paused_through);
  RecordedCalls before = calls_;  // The pass reads this copy, because it adds to the original.
  before.entries.resize(index);
  const size_t first_new = calls_.entries.size();
  const int64_t reads_before = variable_reads_;
  UndoLog repeated_writes;
  const TensorList results =
      run_backward(before, {earlier.targets, earlier.upstreams, earlier.sources}, true);
  for (const auto& [variable, value] : repeated_writes.take()) variable.assign(value);
  if (variable_reads_ != reads_before) {
    fail(
        "gradient: one tape cannot differentiate a custom gradient that reads a Variable or draws "
        "random numbers; nest two tapes");
  }

  const auto outputs = before.operands_of(entry);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].slot != untracked && results[i].defined())
      identify(results[i], outputs[i].slot, before.slots, before.operands.size());
  }
  calls_.entries[index].outputs = 0;
  splice(calls_.entries, index, first_new);
  if (calls_.scopes.empty()) return;
  calls_.scopes.resize(calls_.entries.size());
  splice(calls_.scopes, index, first_new);
}

}  // namespace tandem::detail
