#pragma once

#include <optional>

#include "tandem/models/nn/module.h"

namespace tandem::nn {

/// What Linear and Embedding share: a weight matrix, which may be stored in fewer bits than the
/// layer computes in.
class MatrixLayer {
 public:
  explicit MatrixLayer(const Tensor& values) : weight(values) {}

  /// Replaces the weight by a new Variable of `values`, stored in `format`. The layer's inputs and
  /// outputs keep their dtype, so with f32 ones, 16 bits only save memory. A quantised weight is
  /// not trained.
  void set_weight(const Tensor& values, WeightFormat format);

  /// The weight as floats, however it is stored.
  Tensor weight_values() const;
  const Shape& weight_shape() const { return stands_for_ ? stands_for_->shape() : weight.shape(); }

  Variable weight;                        ///< If it is quantised, the codes.
  std::optional<Variable> weight_scales;  ///< Only if it is quantised.

 protected:
  /// `x weight^T + bias`
  Tensor product(const Tensor& x, const Tensor& bias = {}) const;
  Tensor rows(const Tensor& ids) const;

 private:
  friend class Members;

  QuantizedMatrix quantized(const Variable& scales) const;
  bool trains() const { return weight_scales ? trains_as_floats_ : weight.trainable(); }

  std::optional<Spec> stands_for_;  // The layer's own dtype and shape, if `weight` has others.
  bool trains_as_floats_ = false;   // While it is quantised.
};

}  // namespace tandem::nn
