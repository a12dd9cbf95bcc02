// An op is one static descriptor, known by its address. Executors and passes ask its traits, so
// adding an op changes none of them. docs/extending.md walks through one.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tandem/runtime/attrs.h"
#include "tandem/runtime/kernel.h"
#include "tandem/runtime/tensor.h"

namespace tandem {

/// A borrowed tensor, so that passing one to an op touches no reference count.
class TensorRef {
 public:
  TensorRef(const Tensor& tensor) : tensor_(&tensor) {}
  const Tensor& operator*() const { return *tensor_; }
  const Tensor* operator->() const { return tensor_; }

 private:
  const Tensor* tensor_;
};

using Inputs = std::span<const TensorRef>;

/// An op call without its values.
struct Signature {
  const Op& op;
  std::span<const Spec> inputs;
  const Attrs& attrs;
};

/// Checks a call and gives the specs of its outputs, which are dense. Throws Error on a bad call.
using ShapeRule = std::vector<Spec> (*)(const Signature&);

struct View {
  Spec spec;
  int64_t offset = 0;  ///< In elements, from the input's first.
};
using ViewRule = View (*)(const Spec& input, const Attrs&);

using Expansion = void (*)(Inputs, const Attrs&, std::span<Tensor> outputs);

/// Every `step`th index of `axis`, from `begin` on.
struct Region {
  int axis;
  int64_t step;
  Tensor begin;  ///< One i64, so that it may be computed.
};

/// What a gradient rule sees of one recorded call, and where it puts its results.
class GradientCall : detail::Pinned {
 public:
  virtual ~GradientCall() = default;

  /// The gradient of an output. Of several outputs, one that nothing used has an undefined one.
  virtual const Tensor& upstream(int output = 0) const = 0;
  /// Throw unless Op::reads names the tensor.
  virtual const Tensor& input(int index) const = 0;
  virtual const Tensor& output(int index = 0) const = 0;

  virtual int input_count() const = 0;
  virtual Spec input_spec(int index) const = 0;
  virtual Attrs attrs() const = 0;

  virtual bool needs(int input) const = 0;
  /// A gradient of a larger, broadcast shape is summed down to the input's.
  virtual void set(int input, Tensor gradient) = 0;
  /// A gradient that is zero outside `region`. It costs the size of `values`.
  virtual void set_region(int input, Region region, Tensor values) = 0;

  /// Sets an input's gradient to `compute()`, if it is needed.
  template <class Compute>
  void give(int input, const Compute& compute) {
    if (needs(input)) set(input, compute());
  }
};

/// Written with public ops, so that it can itself be taped and traced.
using GradientRule = void (*)(GradientCall&);

/// A set of a call's tensors. Bit 15 of each half stands for every later tensor too.
using Reads = uint32_t;
constexpr Reads reads_input(int index) { return 1U << std::min(index, 15); }
constexpr Reads reads_output(int index = 0) { return reads_input(index) << 16U; }
inline constexpr Reads reads_all = ~0U;

/// For each input, what its gradient reads; the last entry serves all later inputs. The tape
/// saves only what the needed gradients read.
using ReadsByInput = std::array<Reads, 3>;
inline constexpr ReadsByInput reads_nothing{};

namespace detail {

struct Program;
class NestWriter;
struct BatchCall;
using BatchRule = Tensor (*)(const BatchCall&);

/// What the passes may assume of a built-in op.
struct Traits {
  /// Marks a matmul or convolution: an op linear in input 1, its weight, that may take a bias and
  /// an epilogue. Among f16, bf16 and f32, the weight may have any: it is rounded to input 0's.
  std::optional<int> channel_axis = std::nullopt;  ///< Of its output; -1 is the last.

  enum class Kind : uint8_t {
    other,
    affine,        ///< Elementwise: its first input, scaled and shifted by the others.
    rectifier,     ///< Elementwise: it never decreases, and its gradient is a gate on its result.
    gate,          ///< Elementwise: its first input where its second is positive, and else 0.
    weighted_sum,  ///< Of each window, as are the next two. Its attributes begin with a Window.
    mean,
    largest,
  };
  Kind kind = Kind::other;

  /// For a gradient of a window op: that op, and which of its inputs the gradient is for.
  const Op* gradient_of = nullptr;
  int by_input = 0;
  bool is_for_training = false;  ///< Inference never runs it.
  bool sums_batch = false;       ///< Its batch rule can also give the sum of the results.
};

/// A typical call, which `bench dispatch` times.
struct SampleCall {
  /// Its inputs and attribute words, as in "vector indices 0". bench/micro/op_samples.cpp reads it.
  const char* arguments = "";
  /// If given, it is timed in place of `apply`, to go the way that the op's public function does.
  Tensor (*call)(const Op&, const TensorList& x) = nullptr;
};

}  // namespace detail

struct Op {
  const char* name;
  /// Names of the attribute words, for printing, as in "axis size:2 eps:real". A name may end in
  /// a count of words, or in :real, :dtype, :device or :list (all the remaining words).
  const char* attribute_names = "";

  // Exactly one of these three says what the op is.
  ShapeRule shape = nullptr;   ///< It runs a kernel.
  ViewRule view = nullptr;     ///< It reads its one input's memory under another spec.
  Expansion expand = nullptr;  ///< It is other ops, which a tape records as one.

  bool elementwise = false;  ///< It has a routine, broadcasts its inputs, and fuses.
  bool may_fail = false;     ///< Its kernel throws on bad values, such as an index.
  bool stops_gradient = false;
  /// Whether its CPU kernel takes this input as a slice of a wider image's channels. An elementwise
  /// op always does.
  bool (*reads_slice)(const Attrs&, size_t input) = nullptr;
  detail::Traits traits = {};
  /// For the profiler. By default, one for each element of the largest operand.
  int64_t (*flops)(const Signature&, const Spec& output) = nullptr;

  /// With no rule, asking for a gradient through the op throws.
  GradientRule gradient = nullptr;
  ReadsByInput reads{reads_all, reads_all, reads_all};

  /// Runs a batch of calls for td::vmap. An elementwise op needs none; another runs in a loop.
  detail::BatchRule batch = nullptr;

  /// An elementwise op's CPU routine, from the dtypes of its last input and its output.
  Routine (*routine)(DType input, DType output) = nullptr;
  /// A user's op brings its own. Each back end has a table for the built-in ops.
  std::array<PrepareKernel, device_kinds> kernels{};
  /// An elementwise op's result on a GPU, in C, from its inputs `a`, `b`, `c` and so on.
  const char* expression = nullptr;
  /// Unless it is a primitive: appends its body to a program, as primitives on these values. If it
  /// has an expression too, the body covers only part of the range, and gives NaN elsewhere.
  int (*formula)(detail::Program&, std::span<const int> operands, DType) = nullptr;
  /// Unless it is elementwise: writes a call as loop nests, or gives false if it cannot.
  bool (*nests)(detail::NestWriter&) = nullptr;

  detail::SampleCall sample = {};
};

}  // namespace tandem
