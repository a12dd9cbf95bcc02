// Matrices in 8 or 4 bits, for inference. docs/precision.md has their accuracy and format.
#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

enum class Quantization : uint8_t { q8, q4 };
using enum Quantization;

std::string to_string(Quantization format);

/// Each block of 32 values along a row is integer codes times one scale.
struct QuantizedMatrix {
  Tensor codes;   ///< i8 for q8. For q4, u8 with two codes in each.
  Tensor scales;  ///< bf16
  int64_t rows = 0;
  int64_t columns = 0;
};

/// Rounds an f16, bf16 or f32 matrix. A block that is not finite becomes NaN. This reads the values
/// on the host, so it cannot be traced.
QuantizedMatrix quantize(const Tensor& matrix, Quantization format);

/// The f32 values that it stands for.
Tensor dequantize(const QuantizedMatrix& matrix);

/// `x weight^T + bias`, in the dtype of `x` or of an Autocast. The products are of integers: `x` is
/// first rounded to 8 bits, in blocks of 32. Its gradient ignores that; the weight gets none.
Tensor linear(const Tensor& x, const QuantizedMatrix& weight, const Tensor& bias = {});

/// The rows of `table` that `ids` name, in f32.
Tensor embedding(const Tensor& ids, const QuantizedMatrix& table);

namespace ops {
/// (f32 [count,columns], codes, scales) and (checked ids, codes, scales), all row-major.
extern const Op quantized_matmul, quantized_rows;
}  // namespace ops

}  // namespace tandem
