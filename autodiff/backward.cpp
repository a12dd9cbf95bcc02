// The backward pass: one loop over a recording, last entry first.
#include "tandem/autodiff/internal/recorded_calls.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/reduce.h"
#include "tandem/runtime/autocast.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

// Each slot's gradient so far. Gradients of slices wait as pieces, and one op sums them.
class Adjoints {
 public:
  explicit Adjoints(Slot slots) : states_(slots) {}

  struct State {
    Tensor dense;
    int newest_piece = -1;
    bool is_source = false;
    bool is_needed = false;  // It depends on a source.
  };
  State& operator[](Slot slot) { return states_[slot]; }
  bool needs(Slot slot) const { return slot != untracked && states_[slot].is_needed; }
  bool is_source(Slot slot) const { return slot != untracked && states_[slot].is_source; }

  void add(Slot slot, Tensor gradient) {
    Tensor& total = states_[slot].dense;
    total = total.defined() ? total + gradient : std::move(gradient);
  }

  void add_piece(Slot slot, Region region, int64_t size, Tensor values) {
    const int older = std::exchange(states_[slot].newest_piece, static_cast<int>(pieces_.size()));
    pieces_.push_back({std::move(region), size, std::move(values), older});
  }

  // The finished gradient, which only a source's slot keeps.
  Tensor take(Slot slot) {
    if (slot == untracked) return {};
    State& state = states_[slot];
    while (state.newest_piece >= 0) add(slot, sum_alike_pieces(state.newest_piece));
    return state.is_source ? state.dense : std::move(state.dense);
  }

 private:
  struct Piece {
    Region region;
    int64_t size;  // Of the whole axis.
    Tensor values;
    int older;
  };

  // Unlinks and sums the pieces that share the axis and step of the list's first.
  Tensor sum_alike_pieces(int& head) {
    const Piece& first = pieces_[head];
    TensorList begins;
    TensorList values;
    for (int* link = &head; *link >= 0;) {
      Piece& piece = pieces_[*link];
      if (piece.region.axis != first.region.axis || piece.region.step != first.region.step) {
        link = &piece.older;
        continue;
      }
      begins.push_back(std::move(piece.region.begin));
      values.push_back(std::move(piece.values));
      *link = piece.older;
    }
    return sum_slices(begins, values, first.region.axis, first.region.step, first.size);
  }

  PoolVector<State> states_;
  PoolVector<Piece> pieces_;
};

class RecordedCall final : public GradientCall {
 public:
  RecordedCall(RecordedCalls& calls, const RecordedCalls::Entry& entry,
               std::span<const Tensor> upstreams, Adjoints& adjoints)
      : calls_(&calls), entry_(&entry), upstreams_(upstreams), adjoints_(&adjoints) {}

  void run() {
    if (entry_->backward) {
      run_custom();
    } else if (entry_->op->gradient != nullptr) {
      entry_->op->gradient(*this);
    } else {
      fail<NeedsEager>(
          "gradient: {} has no gradient rule; set Op::gradient, or use td::stop_gradient", name());
    }
  }

  const Tensor& upstream(int output) const override {
    return upstreams_[checked(output, entry_->outputs)];
  }
  const Tensor& input(int index) const override { return saved(input_operand(index)); }
  const Tensor& output(int index) const override {
    return saved(
        calls_->operands[entry_->first_operand + entry_->inputs + checked(index, entry_->outputs)]);
  }
  int input_count() const override { return entry_->inputs; }
  Spec input_spec(int index) const override { return calls_->specs[input_operand(index).spec]; }
  Attrs attrs() const override {
    return entry_->attrs == 0 ? no_attrs : calls_->attrs[entry_->attrs - 1];
  }
  bool needs(int input) const override { return adjoints_->needs(input_operand(input).slot); }

  void set(int input, Tensor gradient) override {
    if (!needs(input)) return;
    const RecordedCalls::Operand& operand = input_operand(input);
    const Spec& spec = calls_->specs[operand.spec];
    if (gradient.shape() != spec.shape() || gradient.dtype() != spec.dtype() ||
        gradient.device() != spec.device()) {
      if (gradient.dtype() != spec.dtype() ||
          broadcast_shapes(spec.shape(), gradient.shape()) != gradient.shape()) {
        fail("gradient: the rule of {} gave {} for input {}, which is {}; give its shape and dtype",
             name(), gradient.spec(), input, spec);
      }
      gradient = sum_to_shape(gradient, spec.shape()).to(spec.device());
    }
    adjoints_->add(operand.slot, std::move(gradient));
  }

  void set_region(int input, Region region, Tensor values) override {
    if (!needs(input)) return;
    const int64_t size = input_spec(input).shape()[region.axis];
    adjoints_->add_piece(input_operand(input).slot, std::move(region), size, std::move(values));
  }

 private:
  const char* name() const { return entry_->op->name; }

  int checked(int index, int count) const {
    if (index < 0 || index >= count)
      fail("gradient: the rule of {} used index {}, but the call has {} such tensors", name(),
           index, count);
    return index;
  }

  const RecordedCalls::Operand& input_operand(int index) const {
    return calls_->operands[entry_->first_operand + checked(index, entry_->inputs)];
  }

  const Tensor& saved(const RecordedCalls::Operand& operand) const {
    if (!operand.saved.defined())
      fail("gradient: the rule of {} read a tensor that was not saved; add it to Op::reads",
           name());
    return operand.saved;
  }

  TensorList upstreams_and_totals() {
    TensorList given(upstreams_.begin(), upstreams_.end());
    for (int i = 0; i < entry_->inputs; ++i)
      given.push_back(needs(i) ? std::move((*adjoints_)[input_operand(i).slot].dense) : Tensor());
    return given;
  }

  void run_custom() {
    const auto* outputs = &calls_->operands[entry_->first_operand + entry_->inputs];
    const int linked = entry_->backward->links_outputs ? entry_->outputs : 0;
    Flags wanted(entry_->inputs + entry_->outputs);
    for (int i = 0; i < entry_->inputs; ++i) wanted[i] = needs(i) ? 1 : 0;
    for (int i = 0; i < linked; ++i)
      wanted[entry_->inputs + i] = adjoints_->is_source(outputs[i].slot) ? 1 : 0;
    TensorList gradients = entry_->backward->continues_totals
                               ? entry_->backward->run(upstreams_and_totals(), wanted)
                               : entry_->backward->run(upstreams_, wanted);
    if (std::ssize(gradients) != entry_->inputs + linked) {
      fail("gradient: {} gave {} gradient(s) for {} input(s); return one for each", name(),
           gradients.size(), entry_->inputs);
    }
    for (int i = 0; i < entry_->inputs; ++i) {
      if (!gradients[i].defined() || !needs(i)) continue;
      if (is_tracing()) calls_->custom_gradients.push_back(gradients[i]);
      set(i, std::move(gradients[i]));
    }
    for (int i = 0; i < linked; ++i) {
      if (wanted[entry_->inputs + i] != 0)
        (*adjoints_)[outputs[i].slot].dense = std::move(gradients[entry_->inputs + i]);
    }
  }

  RecordedCalls* calls_;
  const RecordedCalls::Entry* entry_;
  std::span<const Tensor> upstreams_;
  Adjoints* adjoints_;
};

bool leads_to_a_source(RecordedCalls& calls, const RecordedCalls::Entry& entry,
                       const Adjoints& adjoints) {
  const auto operands = calls.operands_of(entry);
  const auto is_needed = [&](const auto& input) { return adjoints.needs(input.slot); };
  const auto is_source = [&](const auto& output) { return adjoints.is_source(output.slot); };
  return std::ranges::any_of(operands.first(entry.inputs), is_needed) ||
         (entry.backward && entry.backward->links_outputs &&
          std::ranges::any_of(operands.last(entry.outputs), is_source));
}

}  // namespace

TensorList run_backward(RecordedCalls& calls, const GradientQuestion& question, bool keeps_saved) {
  const auto [targets, upstreams, sources] = question;
  const Autocast as_recorded(std::nullopt);
  Adjoints adjoints(calls.slots);
  for (const Slot slot : sources) {
    if (slot != untracked) adjoints[slot].is_source = adjoints[slot].is_needed = true;
  }
  for (const RecordedCalls::Entry& entry : calls.entries) {
    if (!leads_to_a_source(calls, entry, adjoints)) continue;
    for (const auto& output : calls.operands_of(entry).last(entry.outputs)) {
      if (output.slot != untracked) adjoints[output.slot].is_needed = true;
    }
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    if (adjoints.needs(targets[i])) adjoints.add(targets[i], upstreams[i]);
  }

  TensorList received;
  received.reserve(sources.size());
  for (auto entry = calls.entries.rbegin(); entry != calls.entries.rend(); ++entry) {
    const auto operands = calls.operands_of(*entry);
    if (leads_to_a_source(calls, *entry, adjoints)) {
      const auto index = static_cast<size_t>(calls.entries.rend() - entry) - 1;
      std::optional<NameScope> scope;
      if (index < calls.scopes.size()) scope.emplace(calls.scopes[index]);
      for (const auto& output : operands.last(entry->outputs))
        received.push_back(adjoints.take(output.slot));
      if (std::ranges::any_of(received, &Tensor::defined))
        RecordedCall(calls, *entry, received, adjoints).run();
      received.clear();
    }
    if (keeps_saved) continue;
    for (auto& operand : operands) operand.saved = {};
    entry->backward = nullptr;
  }

  for (const Slot slot : sources) received.push_back(adjoints.take(slot));
  return received;
}

}  // namespace tandem::detail
