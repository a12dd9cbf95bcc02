// The layouts of the built-in ops' attribute words, which their kernels and the passes read.
#pragma once

#include "tandem/ops/window.h"
#include "tandem/runtime/tensor.h"

namespace tandem {

/// The flags in word 0 of a contraction's attributes, applied in this order.
struct Epilogue {
  static constexpr int64_t bias = 1;  ///< Adds one value per output channel.
  /// These two multiply by, then add, one value per output channel. They come only together, and
  /// after a bias.
  static constexpr int64_t scale = 2;
  static constexpr int64_t shift = 4;
  static constexpr int64_t residual = 8;  ///< Adds a tensor laid out like the output.
  static constexpr int64_t relu = 16;
  static constexpr int64_t leaky_relu = 32;  ///< Takes the slope, as one number.
  static constexpr int64_t cap = 64;         ///< The minimum with one number.
  static constexpr int64_t skip = 128;       ///< Adds a tensor as `residual` does, but last.
};

/// A further flag in that word, for a 1x1 f32 convolution on the CPU or its weight's gradient. The
/// image is read as `relu((x - centre) * scale + shift)`, with three more operands of one value per
/// channel.
struct Prologue {
  static constexpr int64_t scale_shift_relu = 256;
};

struct Window {
  Size2d size;
  Size2d stride;
  Padding2d padding;
  Size2d dilation;

  /// How many places the window has in an NCHW `image`. Throws, naming `op`, if it has none or if
  /// a setting is out of range.
  Size2d positions(const char* op, const Spec& image) const;
};

/// Shared by the convolution and its two gradients, which are each other's gradients too.
struct ConvAttrs {
  int64_t epilogue = 0;
  Window window;
  int64_t groups = 1;
  Size2d image;
};

struct PoolAttrs {
  Window window;
  int64_t count_include_pad = 0;
  Size2d image;
};

struct ReduceAttrs {
  int64_t mask;
  int64_t keepdims;

  bool reduces(int64_t axis) const { return ((mask >> axis) & 1) != 0; }
};

/// The attributes of ops::inverse_deviation.
struct DeviationAttrs {
  ReduceAttrs axes;
  double eps;
};

/// The attributes of ops::batch_norm_training and ops::channel_moments.
struct NormAttrs {
  double eps;
};

struct SliceAtAttrs {
  int64_t axis, step, length;
};

/// The attributes of ops::check_indices.
struct IndexRange {
  // NOLINTNEXTLINE(performance-enum-size): an attribute word
  enum class Reader : int64_t {
    gather,
    take,
    scatter_add,
    cross_entropy,
    one_hot,
    embedding,
    attention,
    categorical
  };

  Reader reader;
  int64_t size;

  int64_t lowest() const { return reader <= Reader::scatter_add ? -size : 0; }
  /// Whether `ignored_label` passes, unchanged.
  bool takes_padding() const { return reader == Reader::cross_entropy && size != 0; }
  [[noreturn]] void refuse(int64_t index, int64_t position) const;
};

namespace detail {

/// Row-major i64 indices from 0 to size - 1, or padding. The check is an op of its own, which reads
/// nothing else, so that a graph can run it early without moving the work that it guards.
Tensor checked_indices(const Tensor& indices, const IndexRange& range);

/// Zeros with `size` items along `axis`, to which piece i is added at every `step`th item from
/// `begins[i]` on. The tape uses it to sum the gradients of a value's slices.
Tensor sum_slices(TensorSpan begins, TensorSpan pieces, int axis, int64_t step, int64_t size);

}  // namespace detail

}  // namespace tandem
