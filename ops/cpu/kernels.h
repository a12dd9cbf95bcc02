// What the CPU's kernels share.
#pragma once

#include "tandem/ops/cpu/tasks.h"
#include "tandem/ops/internal/kernels.h"

namespace tandem::nests {
struct Procedure;
}  // namespace tandem::nests

namespace tandem::cpu_backend {

AddKernels add_contractions, add_copies, add_draws, add_norms, add_pools, add_quantized,
    add_reductions, add_rows, add_ranking, add_decompositions, add_fourier, add_suppressions,
    add_attention;

/// The routine of a cast, or of a copy.
Routine conversion(DType input, DType output);

/// `number` as an element of this dtype.
inline uint64_t bits_of(double number, DType dtype) {
  const void* const source = &number;
  uint64_t bits = 0;
  conversion(f64, dtype)(&source, &bits, 1);
  return bits;
}

/// Runs a Program on inputs of these specs.
KernelPtr prepare_program(const detail::Program& program, std::span<const Spec> inputs,
                          int threads);

KernelPtr prepare_procedure(const nests::Procedure& procedure, int threads);

KernelPtr prepare_matmul(const KernelRequest& request);
/// The convolution, and the gradient of its input.
KernelPtr prepare_conv(const KernelRequest& request);
KernelPtr prepare_conv_weight_gradient(const KernelRequest& request);

/// What `prepare` gives, which knows no 16-bit float, with conversions around it if there is one.
KernelPtr prepare_widened(const KernelRequest& request, PrepareKernel prepare);

/// A matmul or any of the three convolution ops through oneDNN; null where it has no tuned kernel.
KernelPtr prepare_with_onednn(const KernelRequest& request);

struct Range {
  int64_t begin;
  int64_t size;
};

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
  if (dtype == i8) return visitor.template operator()<int8_t>();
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
