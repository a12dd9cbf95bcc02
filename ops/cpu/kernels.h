// The CPU back end's entry points: one `prepare` for each kind of kernel.
#pragma once

#include "tandem/runtime/op.h"

namespace tandem::cpu_backend {

/// Holds Highway to the instruction sets that the environment allows. Call it before it picks one.
void limit_vectors();

/// Fills Op::routine of the built-in elementwise ops.
void install_routines();

/// The op's routine for these dtypes: a vector one where it exists, otherwise Op::routine's.
Routine find_routine(const Op& op, DType input, DType output);

/// The f32 routine for this CPU's widest vectors, or null if `op` has none.
Routine vector_routine(const Op& op);
/// The same for a cast between f32 and a 16-bit float.
Routine vector_conversion(DType input, DType output);

KernelPtr prepare_elementwise(const KernelRequest& request);
KernelPtr prepare_fused(const KernelRequest& request);

/// sum and mean.
KernelPtr prepare_sum(const KernelRequest& request);
/// variance, inverse_deviation and sum_squares.
KernelPtr prepare_squares(const KernelRequest& request);
KernelPtr prepare_extreme(const KernelRequest& request);
KernelPtr prepare_index_of_extreme(const KernelRequest& request);
KernelPtr prepare_channel_sums(const KernelRequest& request);
KernelPtr prepare_softmax(const KernelRequest& request);

KernelPtr prepare_concat(const KernelRequest& request);
KernelPtr prepare_slice_offset(const KernelRequest& request);
KernelPtr prepare_slice_at(const KernelRequest& request);
KernelPtr prepare_assign_slice(const KernelRequest& request);
KernelPtr prepare_sum_slices(const KernelRequest& request);
KernelPtr prepare_gather(const KernelRequest& request);
KernelPtr prepare_scatter_add(const KernelRequest& request);
KernelPtr prepare_check_indices(const KernelRequest& request);
KernelPtr prepare_cumsum(const KernelRequest& request);
KernelPtr prepare_suppression(const KernelRequest& request);
KernelPtr prepare_top_indices(const KernelRequest& request);

KernelPtr prepare_matmul(const KernelRequest& request);
/// The convolution, and the gradient of its input.
KernelPtr prepare_conv(const KernelRequest& request);
/// Whether it is an f32 convolution with one filter for each channel.
bool is_depthwise(const KernelRequest& request);
KernelPtr prepare_depthwise(const KernelRequest& request);
KernelPtr prepare_conv_weight_gradient(const KernelRequest& request);
KernelPtr prepare_pool(const KernelRequest& request);
KernelPtr prepare_random(const KernelRequest& request);

/// What `prepare` gives, which knows no 16-bit float, with conversions around it if there is one.
KernelPtr prepare_widened(const KernelRequest& request, PrepareKernel prepare);

/// A matmul or any of the three convolution ops through oneDNN; null where it has no tuned kernel.
KernelPtr prepare_with_onednn(const KernelRequest& request);

/// From one pixel of a channels-last image to the next. In a slice, it is more than the channels.
inline int64_t pixel_pitch(const Spec& image) {
  for (int axis = image.rank() - 1; axis >= 0; --axis) {
    if (axis != 1 && image.shape()[axis] > 1) return image.strides()[axis];
  }
  return image.shape()[1];
}

/// Calls `visitor.template operator()<T>()` for f32 or f64.
template <class Visitor>
KernelPtr visit_float(DType dtype, const Visitor& visitor) {
  return dtype == f64 ? visitor.template operator()<double>()
                      : visitor.template operator()<float>();
}

/// The same for any dtype. The 16-bit floats never reach these kernels; they are widened first.
template <class Visitor>
KernelPtr visit_computable(DType dtype, const Visitor& visitor) {
  if (is_float(dtype)) return visit_float(dtype, visitor);
  if (dtype == i64) return visitor.template operator()<int64_t>();
  if (dtype == i32) return visitor.template operator()<int32_t>();
  return dtype == u8 ? visitor.template operator()<uint8_t>() : visitor.template operator()<bool>();
}

/// Calls it with an unsigned type of the element's size, for kernels that only move values.
template <class Visitor>
decltype(auto) visit_bits(int64_t element_bytes, const Visitor& visitor) {
  if (element_bytes == 4) return visitor.template operator()<uint32_t>();
  if (element_bytes == 8) return visitor.template operator()<uint64_t>();
  if (element_bytes == 2) return visitor.template operator()<uint16_t>();
  return visitor.template operator()<uint8_t>();
}

/// Whether `candidate` replaces `best` in a search for the largest, in which the first NaN wins.
template <class T>
bool beats(T candidate, T best) {
  return !(candidate <= best) && best == best;  // NOLINT(misc-redundant-expression): NaN test
}

}  // namespace tandem::cpu_backend
