#include "tandem/models/nn/matrix_layer.h"

#include "tandem/ops/index.h"
#include "tandem/ops/matmul.h"
#include "tandem/runtime/autocast.h"
#include "tandem/runtime/core_ops.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::nn {

void MatrixLayer::set_weight(const Tensor& values, WeightFormat format) {
  const Spec own = stands_for_.value_or(weight.spec());
  if (values.shape() != own.shape() || !is_float(values.dtype()))
    fail("set_weight: got {} for a weight {}; pass floats of its shape", values.spec(), own);
  const DType* dtype = std::get_if<DType>(&format);
  const bool is_plain = dtype != nullptr && *dtype == own.dtype();
  if (!is_plain && (own.dtype() == f64 || (dtype != nullptr && compute_dtype(*dtype) != f32))) {
    fail("a weight {} cannot be stored as {}; f16, bf16 and f32 can be as each other, q8 or q4",
         own, std::visit([](auto chosen) { return to_string(chosen); }, format));
  }
  const NoGrad no_grad;
  const Device device = weight.spec().device();
  if (dtype != nullptr) {
    weight = Variable(cast(values, *dtype).to(device), trains());
    weight_scales.reset();
  } else {
    const QuantizedMatrix matrix = quantize(values.dtype() == f64 ? cast(values, f32) : values,
                                            std::get<Quantization>(format));
    const Variable scales(matrix.scales.to(device), false);
    trains_as_floats_ = trains();
    weight = Variable(matrix.codes.to(device), false);
    weight_scales = scales;
  }
  stands_for_ = is_plain ? std::nullopt : std::optional(own);
}

Tensor MatrixLayer::weight_values() const {
  return weight_scales ? dequantize(quantized(*weight_scales)) : weight.value();
}

Tensor MatrixLayer::product(const Tensor& x, const Tensor& bias) const {
  if (weight_scales) return linear(x, quantized(*weight_scales), bias);
  if (!stands_for_ || autocast_dtype()) return linear(x, weight, bias);
  const Autocast own(stands_for_->dtype());
  return linear(x, weight, bias);
}

Tensor MatrixLayer::rows(const Tensor& ids) const {
  const Tensor values =
      weight_scales ? embedding(ids, quantized(*weight_scales)) : embedding(ids, weight);
  return stands_for_ ? cast(values, stands_for_->dtype()) : values;
}

QuantizedMatrix MatrixLayer::quantized(const Variable& scales) const {
  return {weight, scales, weight_shape()[0], weight_shape()[1]};
}

}  // namespace tandem::nn
