// A tape's contents, in flat arrays: no walk or destructor recurses, however deep the tape. It
// keeps only those tensors alive that a gradient rule will read.
#pragma once

#include <memory>
#include <span>

#include "tandem/runtime/op.h"

namespace tandem::detail {

/// Numbers the values that depend on something watched.
using Slot = int32_t;
inline constexpr Slot untracked = -1;

using Flags = PoolVector<uint8_t>;

/// The gradient of a call that is no single op.
class Backward {
 public:
  virtual ~Backward() = default;

  /// From the gradients of the outputs to those of the inputs. Any may be undefined, for none.
  /// `wanted` has a flag for each input, and then for each output.
  virtual TensorList run(std::span<const Tensor> upstreams, const Flags& wanted) const = 0;

  /// One output may depend on another, so `run` goes on to give each output's whole gradient.
  bool links_outputs = false;
  /// After the upstreams, `run` takes each input's gradient so far, and gives that with its own
  /// terms added. So a loop's terms are summed in the order that its single ops' would be.
  bool continues_totals = false;
};

/// In the pool, since a steady call makes no malloc.
template <class Function>
std::shared_ptr<const Backward> make_backward(Function function, bool links_outputs = false) {
  struct Made final : Backward {
    explicit Made(Function&& function) : function(std::move(function)) {}
    TensorList run(std::span<const Tensor> upstreams, const Flags& wanted) const override {
      return function(upstreams, wanted);
    }
    Function function;
  };
  auto made = std::allocate_shared<Made>(PoolAllocator<Made>(), std::move(function));
  made->links_outputs = links_outputs;
  return made;
}

/// What to run a backward pass for.
struct GradientQuestion {
  std::span<const Slot> targets;
  std::span<const Tensor> upstreams;
  std::span<const Slot> sources;
};

struct RecordedCalls {
  /// One input or output of a recorded call.
  struct Operand {
    Slot slot;
    uint32_t spec;  ///< Inputs only: its place in `specs`.
    Tensor saved;
  };

  struct Entry {
    const Op* op;
    size_t first_operand;  ///< The inputs, then the outputs.
    /// Its place in `attrs` counted from 1, or 0 for none; or the number of an earlier gradient.
    size_t attrs;
    int inputs, outputs;
    std::shared_ptr<const Backward> backward;  ///< Replaces the op's rule, if set.
  };

  std::span<Operand> operands_of(const Entry& entry) {
    return std::span(operands).subspan(entry.first_operand, entry.inputs + entry.outputs);
  }

  /// Gives its place in `specs`. Most operands are like a recent one, and share that one's.
  uint32_t store(const Spec& spec) {
    uint32_t& place = recent_specs[spec.hash() % recent_specs.size()];
    if (place < specs.size() && specs[place] == spec) return place;
    specs.push_back(spec);
    return place = specs.size() - 1;
  }

  Slot slots = 0;
  PoolVector<Entry> entries;  ///< Each comes after those that give its inputs.
  PoolVector<Operand> operands;
  PoolVector<Spec> specs;
  std::array<uint32_t, 16> recent_specs{};  ///< By hash.
  PoolVector<Attrs> attrs;
  /// By entry, but only while names are wanted, so that a gradient is named after its op.
  std::vector<std::string> scopes;
  TensorList custom_gradients;  ///< Kept only in a trace.
};

/// Gives the gradient of each source, undefined where no target depends on it. Unless
/// `keeps_saved`, it frees the saved tensors as it goes.
TensorList run_backward(RecordedCalls& calls, const GradientQuestion& question, bool keeps_saved);

}  // namespace tandem::detail
