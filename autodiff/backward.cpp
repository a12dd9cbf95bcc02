// The backward pass: one loop over a recording, last entry first.
#include "tandem/autodiff/internal/recording.h"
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
  RecordedCall(const Recording& recording, const Recording::Entry& entry,
               std::span<const Tensor> upstreams, Adjoints& adjoints)
      : recording_(&recording), entry_(&entry), upstreams_(upstreams), adjoints_(&adjoints) {}

  void run() {
    if (entry_->backward) {
      run_custom();
    } else if (entry_->op->gradient != nullptr) {
      entry_->op->gradient(*this);
    } else {
      fail("gradient: {} has no gradient rule; set Op::gradient, or use td::stop_gradient", name());
    }
  }

  const Tensor& upstream(int output) const override {
    return upstreams_[checked(output, entry_->outputs)];
  }
  const Tensor& input(int index) const override { return saved(input_operand(index)); }
  const Tensor& output(int index) const override {
    return saved(recording_->operands[entry_->first_operand + entry_->inputs +
                                      checked(index, entry_->outputs)]);
  }
  int input_count() const override { return entry_->inputs; }
  Spec input_spec(int index) const override {
    return recording_->spec_at(input_operand(index).spec);
  }
  Attrs attrs() const override { return recording_->attrs_at(entry_->attrs); }
  bool needs(int input) const override { return adjoints_->needs(input_operand(input).slot); }

  void set(int input, Tensor gradient) override {
    if (!needs(input)) return;
    const Recording::Operand& operand = input_operand(input);
    if (!recording_->matches(operand.spec, gradient.spec())) {
      const Spec spec = input_spec(input);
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

  const Recording::Operand& input_operand(int index) const {
    return recording_->operands[entry_->first_operand + checked(index, entry_->inputs)];
  }

  const Tensor& saved(const Recording::Operand& operand) const {
    if (!operand.saved.defined())
      fail("gradient: the rule of {} read a tensor that was not saved; add it to Op::reads",
           name());
    return operand.saved;
  }

  void run_custom() {
    std::vector<Tensor> gradients = (*entry_->backward)(upstreams_);
    if (std::ssize(gradients) != entry_->inputs) {
      fail("gradient: {} gave {} gradient(s) for {} input(s); return one for each", name(),
           gradients.size(), entry_->inputs);
    }
    for (int i = 0; i < entry_->inputs; ++i) {
      if (gradients[i].defined()) set(i, std::move(gradients[i]));
    }
  }

  const Recording* recording_;
  const Recording::Entry* entry_;
  std::span<const Tensor> upstreams_;
  Adjoints* adjoints_;
};

std::span<Recording::Operand> operands_of(Recording& recording, const Recording::Entry& entry) {
  return std::span(recording.operands).subspan(entry.first_operand, entry.inputs + entry.outputs);
}

bool reads_needed(std::span<const Recording::Operand> inputs, const Adjoints& adjoints) {
  return std::ranges::any_of(inputs, [&](const auto& input) { return adjoints.needs(input.slot); });
}

}  // namespace

TensorList run_backward(Recording& recording, std::span<const Slot> targets,
                        std::span<const Tensor> upstreams, std::span<const Slot> sources) {
  const Autocast as_recorded(std::nullopt);
  Adjoints adjoints(recording.slots);
  for (const Slot slot : sources) {
    if (slot != untracked) adjoints[slot].is_source = adjoints[slot].is_needed = true;
  }
  for (const Recording::Entry& entry : recording.entries) {
    const auto operands = operands_of(recording, entry);
    if (!reads_needed(operands.first(entry.inputs), adjoints)) continue;
    for (const auto& output : operands.last(entry.outputs)) {
      if (output.slot != untracked) adjoints[output.slot].is_needed = true;
    }
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    if (adjoints.needs(targets[i])) adjoints.add(targets[i], upstreams[i]);
  }

  TensorList received;
  for (auto entry = recording.entries.rbegin(); entry != recording.entries.rend(); ++entry) {
    const auto operands = operands_of(recording, *entry);
    if (reads_needed(operands.first(entry->inputs), adjoints)) {
      const auto index = static_cast<size_t>(recording.entries.rend() - entry) - 1;
      std::optional<NameScope> scope;
      if (index < recording.scopes.size()) scope.emplace(recording.scopes[index]);
      for (const auto& output : operands.last(entry->outputs)) {
        received.push_back(output.slot == untracked ? Tensor() : adjoints.take(output.slot));
      }
      if (std::ranges::any_of(received, &Tensor::defined))
        RecordedCall(recording, *entry, received, adjoints).run();
      received.clear();
    }
    if (recording.is_persistent) continue;
    for (auto& operand : operands) operand.saved = {};
    entry->backward = nullptr;
  }

  for (const Slot slot : sources)
    received.push_back(slot == untracked ? Tensor() : adjoints.take(slot));
  return received;
}

}  // namespace tandem::detail
