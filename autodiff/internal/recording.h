// A tape's contents, in flat arrays: no walk or destructor recurses, however deep the tape.
// Tensors are known by their ids, so recording writes to none of them and keeps only those alive
// that a gradient rule will read.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "tandem/autodiff/tape.h"
#include "tandem/runtime/internal/listener.h"

namespace tandem::detail {

/// From the gradients of a call's outputs, undefined where unused, to those of its inputs.
using Backward = std::function<std::vector<Tensor>(std::span<const Tensor>)>;

/// Numbers the values that depend on something watched.
using Slot = int32_t;
inline constexpr Slot untracked = -1;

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
  /// One input or output of a recorded call.
  struct Operand {
    Slot slot;
    size_t spec;  ///< Inputs only: where `words` has the dtype and device, rank, shape and strides.
    Tensor saved;
  };

  struct Entry {
    const Op* op;
    size_t first_operand;  ///< The inputs, then the outputs.
    size_t attrs;          ///< Where `words` has their count, then their words.
    int inputs, outputs;
    std::shared_ptr<const Backward> backward;  ///< Replaces the op's rule, if set.
  };

  explicit Recording(bool persistent);

  void record(const Op& op, Inputs inputs, const Attrs& attrs,
              std::span<const Tensor> outputs) override;
  void on_read(const Variable& variable, const Tensor& value) override;
  void record_custom(const Op& op, Inputs inputs, std::span<const Tensor> outputs,
                     const std::shared_ptr<const Backward>& backward);
  void watch(const Tensor& tensor);

  Slot slot_of(uint64_t id) const { return table_.find(id); }
  Spec spec_at(size_t word) const;
  /// Whether the spec stored at `word` has the dtype, device and shape of `spec`.
  bool matches(size_t word, const Spec& spec) const;
  Attrs attrs_at(size_t word) const;

  /// Runs the backward pass.
  TensorList gradients(std::span<const Tensor> targets, std::span<const Tensor> upstreams,
                       std::span<const GradientSource> sources);

  Slot slots = 0;
  PoolVector<Entry> entries;
  PoolVector<Operand> operands;
  PoolVector<Variable> variables;
  /// By entry, but only while names are wanted, so that a gradient is named after its op.
  std::vector<std::string> scopes;
  const bool is_persistent;

 private:
  Slot slot_of_source(const GradientSource& source) const;

  SlotTable table_;
  PoolVector<int64_t> words_;
  const Tracer* tracer_;
  bool is_spent_ = false;
};

/// Gives the gradient of each of `sources`, undefined where it is zero.
TensorList run_backward(Recording& recording, std::span<const Slot> targets,
                        std::span<const Tensor> upstreams, std::span<const Slot> sources);

/// Tells every listening tape that `backward` differentiates the float `outputs`, which are new
/// identities, with respect to `inputs`. `op` only names the entry.
void record_custom(const Op& op, Inputs inputs, std::span<const Tensor> outputs, Backward backward);

/// Whether a listening tape tracks the tensor with this id.
bool is_tracked(uint64_t id);

}  // namespace tandem::detail
