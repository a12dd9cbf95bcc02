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
    size_t spec;  ///< Inputs only: where `words` has the dtype and device, rank, shape and strides.
    Tensor saved;
  };

  struct Entry {
    const Op* op;
    size_t first_operand;  ///< The inputs, then the outputs.
    size_t attrs;          ///< Where `words` has them; or the number of an earlier gradient.
    int inputs, outputs;
    std::shared_ptr<const Backward> backward;  ///< Replaces the op's rule, if set.
  };

  std::span<Operand> operands_of(const Entry& entry) {
    return std::span(operands).subspan(entry.first_operand, entry.inputs + entry.outputs);
  }

  static int64_t kind_word(const Spec& spec) {
    return (256 * spec.device().word()) + static_cast<int64_t>(spec.dtype());
  }

  /// This and the next give where in `words` they put it.
  size_t store(const Spec& spec) {
    const size_t first = words.size();
    words.push_back(kind_word(spec));
    words.push_back(spec.rank());
    for (const int64_t size : spec.shape()) words.push_back(size);
    for (const int64_t stride : spec.strides()) words.push_back(stride);
    return first;
  }

  size_t store(const Attrs& attrs) {
    const size_t first = words.size();
    if (attrs.payload) payloads.push_back(attrs.payload);
    // The count of words, and above it the payload's number, counted from 1.
    words.push_back(std::ssize(attrs.words()) + (attrs.payload ? 256 * std::ssize(payloads) : 0));
    for (const int64_t word : attrs.words()) words.push_back(word);
    return first;
  }

  Spec spec_at(size_t word) const {
    const auto rank = static_cast<size_t>(words[word + 1]);
    const auto dims = std::span(words).subspan(word + 2, 2 * rank);
    return {static_cast<DType>(words[word] % 256), Shape(dims.first(rank)),
            Strides(dims.last(rank)), Device::from_word(words[word] / 256)};
  }

  /// Whether the spec stored at `word` has the dtype, device and shape of `spec`.
  bool matches(size_t word, const Spec& spec) const {
    return words[word] == kind_word(spec) &&
           std::ranges::equal(std::span(words).subspan(word + 2, words[word + 1]), spec.shape());
  }

  Attrs attrs_at(size_t word) const {
    Attrs attrs{std::span(words).subspan(word + 1, words[word] % 256)};
    if (words[word] >= 256) attrs.payload = payloads[(words[word] / 256) - 1];
    return attrs;
  }

  Slot slots = 0;
  PoolVector<Entry> entries;  ///< Each comes after those that give its inputs.
  PoolVector<Operand> operands;
  PoolVector<int64_t> words;
  PoolVector<std::shared_ptr<const Payload>> payloads;
  /// By entry, but only while names are wanted, so that a gradient is named after its op.
  std::vector<std::string> scopes;
  TensorList custom_gradients;  ///< Kept only in a trace.
};

/// Gives the gradient of each source, undefined where no target depends on it. Unless
/// `keeps_saved`, it frees the saved tensors as it goes.
TensorList run_backward(RecordedCalls& calls, const GradientQuestion& question, bool keeps_saved);

}  // namespace tandem::detail
