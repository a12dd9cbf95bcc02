// An op is one static descriptor, known by its address. Executors and passes ask its traits, so
// adding an op changes none of them. docs/extending.md walks through one. The built-in ones, in
// tandem::ops, may change in any release, as may all of tandem::detail.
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
class GradientCall {
 public:
  GradientCall() = default;
  GradientCall(const GradientCall&) = delete;
  GradientCall& operator=(const GradientCall&) = delete;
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

/// Marks a matmul or convolution: an op linear in input 1, its weight, whose kernels finish with
/// an epilogue. Attribute word 0 holds the epilogue's flags, and its operands follow the weight.
/// Among f16, bf16 and f32, the weight may have any: the kernel rounds it to the dtype of input 0.
struct Contraction {
  int output_channel_axis;  ///< Negative axes count from the end.
  int weight_channel_axis;
};

}  // namespace detail

struct Op {
  const char* name;
  /// Names of the attribute words, for printing, as in "axis size:2 eps:real". A name may end in
  /// a count of words, or in :real, :dtype, :device, :epilogue or :list (all the remaining words).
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
  std::optional<detail::Contraction> contraction = std::nullopt;  ///< For built-in ops only.
  /// For the profiler. By default, one for each element of the largest operand.
  int64_t (*flops)(const Signature&, const Spec& output) = nullptr;

  /// With no rule, asking for a gradient through the op throws.
  GradientRule gradient = nullptr;
  ReadsByInput reads{reads_all, reads_all, reads_all};

  // A user's op sets these itself. Each back end fills those of the built-in ops.
  /// An elementwise op's CPU routine, from the dtypes of its last input and its output.
  mutable Routine (*routine)(DType input, DType output) = nullptr;
  mutable std::array<PrepareKernel, device_kinds> kernels{};
  /// An elementwise op's result on a GPU, in C, from its inputs `a`, `b`, `c` and so on.
  mutable const char* expression = nullptr;
};

}  // namespace tandem
