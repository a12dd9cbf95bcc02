#include "tandem/models/nn/init.h"

#include <cmath>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/random.h"
#include "tandem/runtime/internal/storage.h"

namespace tandem::nn {
namespace {

thread_local bool shapes_only = false;

Tensor without_values(const Shape& shape, DType dtype) {
  return detail::make_placeholder(detail::Storage::shapes_only,
                                  Spec(dtype, shape, default_device()));
}

// The connections of one unit on the other side of `axis`.
double fan(Shape shape, int axis) {
  if (axis < shape.size()) shape.erase(axis);
  return static_cast<double>(std::max<int64_t>(Spec(f32, shape).numel(), 1));
}

double fan_in(const Shape& shape) { return fan(shape, 0); }
double fan_out(const Shape& shape) { return fan(shape, 1); }

}  // namespace

ShapesOnly::ShapesOnly() : before_(std::exchange(shapes_only, true)) {}

ShapesOnly::~ShapesOnly() { shapes_only = before_; }

Tensor init::constant(const Shape& shape, double value, DType dtype) {
  return shapes_only ? without_values(shape, dtype) : full(shape, value, dtype);
}

Tensor init::uniform(const Shape& shape, double bound, DType dtype) {
  return shapes_only ? without_values(shape, dtype)
                     : multiply_add(rand(shape, dtype), 2 * bound, -bound);
}

Tensor init::normal(const Shape& shape, double stddev, DType dtype) {
  return shapes_only ? without_values(shape, dtype) : randn(shape, dtype) * stddev;
}

Tensor init::standard_normal(const Shape& shape, DType dtype) { return normal(shape, 1, dtype); }

Tensor init::fan_in_uniform(const Shape& shape, DType dtype) {
  return uniform(shape, 1 / std::sqrt(fan_in(shape)), dtype);
}

Tensor init::glorot_uniform(const Shape& shape, DType dtype) {
  return uniform(shape, std::sqrt(6 / (fan_in(shape) + fan_out(shape))), dtype);
}

Tensor init::he_normal(const Shape& shape, DType dtype) {
  return normal(shape, std::sqrt(2 / fan_in(shape)), dtype);
}

Tensor init::he_normal_fan_out(const Shape& shape, DType dtype) {
  return normal(shape, std::sqrt(2 / fan_out(shape)), dtype);
}

}  // namespace tandem::nn
