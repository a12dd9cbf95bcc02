// A contraction's epilogue, as its CPU kernels see it. finish_vectors.h applies it to registers.
#pragma once

#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/internal/epilogue.h"

namespace tandem::cpu_backend {

/// What is done to a sum before it is stored, in this order. A null operand leaves its step out.
template <class T>
struct Finish {
  const T* partial = nullptr;  ///< The output, where it holds the sum's earlier terms.
  const T* bias = nullptr;
  const T* scale = nullptr;
  const T* shift = nullptr;   ///< Null exactly if `scale` is.
  const T* addend = nullptr;  ///< Laid out like the output, and may be the output.
  bool relu = false;
  const T* slope = nullptr;
  const T* cap = nullptr;
  const T* skip = nullptr;  ///< Laid out like the output.

  /// The epilogue that a contraction's flags and operands describe.
  static Finish of(int64_t flags, const Buffers& buffers) {
    const auto operand = [&](int64_t flag) {
      return (flags & flag) != 0 ? buffers.in<T>(detail::epilogue_input(flags, flag)) : nullptr;
    };
    return {.bias = operand(Epilogue::bias),
            .scale = operand(Epilogue::scale),
            .shift = operand(Epilogue::shift),
            .addend = operand(Epilogue::residual),
            .relu = (flags & Epilogue::relu) != 0,
            .slope = operand(Epilogue::leaky_relu),
            .cap = operand(Epilogue::cap),
            .skip = operand(Epilogue::skip)};
  }

  Finish from_column(int64_t column) const {
    Finish moved = *this;
    for (const T** operand :
         {&moved.partial, &moved.bias, &moved.scale, &moved.shift, &moved.addend, &moved.skip}) {
      if (*operand != nullptr) *operand += column;
    }
    return moved;
  }

  /// For one piece of a sum that builds up in `output`. An addend that no scale comes before joins
  /// the first piece, so that it may be the output.
  Finish for_piece(int64_t piece, int64_t pieces, const T* output) const {
    Finish own = piece + 1 == pieces ? *this : Finish();
    own.partial = piece == 0 ? partial : output;
    own.bias = piece == 0 ? bias : nullptr;
    if (scale == nullptr) own.addend = piece == 0 ? addend : nullptr;
    return own;
  }

  /// The result at `column` of the output row that starts at `row_offset`.
  T operator()(T sum, int64_t row_offset, int64_t column) const {
    if (partial != nullptr) sum += partial[row_offset + column];
    if (bias != nullptr) sum += bias[column];
    if (scale != nullptr) sum = (sum * scale[column]) + shift[column];
    if (addend != nullptr) sum += addend[row_offset + column];
    if (relu && sum <= 0) sum = 0;
    if (slope != nullptr && sum <= 0) sum *= *slope;
    if (cap != nullptr && !(sum <= *cap) && sum == sum) sum = *cap;  // NOLINT(misc-redundant-*)
    return skip != nullptr ? sum + skip[row_offset + column] : sum;
  }
};

/// Lets a contraction's output take the place of the operands of these steps. Only a kernel that
/// stores no partial sums in the output may name `skip`, or a `residual` that follows a scale.
inline void allow_overwriting(Kernel& kernel, const KernelRequest& request, int64_t steps) {
  const int64_t flags = request.attrs[0];
  for (const int64_t flag : {Epilogue::residual, Epilogue::skip}) {
    if ((flags & steps & flag) != 0)
      kernel.may_overwrite.push_back({.output = 0, .input = detail::epilogue_input(flags, flag)});
  }
}

}  // namespace tandem::cpu_backend
