// The listener behind a Tape. It knows tensors by their ids, so recording writes to none of them.
#pragma once

#include <optional>

#include "tandem/autodiff/internal/recorded_calls.h"
#include "tandem/autodiff/tape.h"
#include "tandem/runtime/internal/listener.h"

namespace tandem::detail {

/// An open-addressed map from tensor and Variable ids to slots.
class SlotTable {
 public:
  Slot find(uint64_t id) const { return cells_[cell_of(id)].slot; }
  void insert(uint64_t id, Slot slot);

 private:
  struct Cell {
    uint64_t id = 0;
    Slot slot = untracked;
  };
  size_t cell_of(uint64_t id) const;

  PoolVector<Cell> cells_ = PoolVector<Cell>(16);
  size_t used_ = 0;
};

class Recording final : public Recorder {
 public:
  explicit Recording(bool persistent);
  // In the pool, since a steady call makes no malloc.
  static void* operator new(size_t bytes) { return allocate(bytes); }
  static void operator delete(void* block, size_t bytes) { deallocate(block, bytes); }

  void record(const Op& op, Inputs inputs, const Attrs& attrs,
              std::span<const Tensor> outputs) override;
  void on_read(const Variable& variable, const Tensor& value) override;
  void record_custom(const Op& op, Inputs inputs, std::span<const Tensor> outputs,
                     const std::shared_ptr<const Backward>& backward);
  void track_read(const Variable& variable, const Tensor& value);
  void watch(const Tensor& tensor);
  /// Watches `tensor` as one of the tensors that `id` stands for, and gives their slot.
  Slot track_as(uint64_t id, const Tensor& tensor);
  /// Ends the recording, for whoever runs its backward passes.
  RecordedCalls& close();

  Slot slot_of(uint64_t id) const { return table_.find(id); }

  /// Runs the backward pass. A source that no target depends on gets an undefined tensor.
  TensorList gradients(std::span<const Tensor> targets, std::span<const Tensor> upstreams,
                       std::span<const GradientSource> sources);

  /// In a trace, what users' own rules have given.
  const TensorList& custom_gradients() const { return calls_.custom_gradients; }

  PoolVector<Variable> variables;

 private:
  using Entry = RecordedCalls::Entry;
  using Operand = RecordedCalls::Operand;

  struct EarlierGradient {
    PoolVector<Slot> targets;
    TensorList upstreams;
    PoolVector<Slot> sources;
    uint64_t paused_through;
  };

  void require_same_trace(const char* method) const;
  Slot slot_of_source(const GradientSource& source) const;
  TensorList persistent_gradients(const GradientQuestion& question);
  void note_gradients(const GradientQuestion& question, const TensorList& results);
  std::optional<size_t> earlier_gradient_behind(const GradientQuestion& question);
  void record_earlier_gradient(size_t index);
  void identify(const Tensor& twin, Slot slot, Slot first_new_slot, size_t first_new_operand);

  RecordedCalls calls_;
  SlotTable table_;
  PoolVector<EarlierGradient> earlier_gradients_;
  const Tracer* tracer_;
  int64_t variable_reads_ = 0;
  bool is_spent_ = false;
};

/// Tells every listening tape that `backward` differentiates the float `outputs`, which are new
/// identities, with respect to `inputs`. `op` only names the entry.
void record_custom(const Op& op, Inputs inputs, std::span<const Tensor> outputs,
                   const std::shared_ptr<const Backward>& backward);

/// Tells every listening tape that `value` was read while `variable` was trainable.
void record_read(const Variable& variable, const Tensor& value);

std::vector<const Recording*> listening_tapes();

/// Whether a listening tape tracks the tensor with this id.
bool is_tracked(uint64_t id);

}  // namespace tandem::detail
