// First values for weights. Random ones come from the thread's default generator.
#pragma once

#include <functional>

#include "tandem/runtime/tensor.h"

namespace tandem::nn {

/// While it lives, this thread's new layers get shapes but no values, which costs neither time nor
/// memory. Their weights must be loaded or assigned before they run.
class ShapesOnly {
 public:
  ShapesOnly();
  ~ShapesOnly();
  ShapesOnly(const ShapesOnly&) = delete;
  ShapesOnly& operator=(const ShapesOnly&) = delete;

 private:
  bool before_;
};

namespace init {

/// Makes a weight of shape [out,in,...].
using Initializer = std::function<Tensor(const Shape& shape, DType dtype)>;

Tensor constant(const Shape& shape, double value, DType dtype);
/// Uniform on [-bound, bound).
Tensor uniform(const Shape& shape, double bound, DType dtype);

Tensor normal(const Shape& shape, double stddev, DType dtype);
Tensor standard_normal(const Shape& shape, DType dtype);

/// PyTorch's default: uniform within 1 / sqrt(fan in).
Tensor fan_in_uniform(const Shape& shape, DType dtype);
Tensor glorot_uniform(const Shape& shape, DType dtype);
/// He's, by fan in. Unlike Keras's, it is not truncated.
Tensor he_normal(const Shape& shape, DType dtype);
/// He's, by fan out, as torchvision's ResNets use.
Tensor he_normal_fan_out(const Shape& shape, DType dtype);

}  // namespace init
}  // namespace tandem::nn
