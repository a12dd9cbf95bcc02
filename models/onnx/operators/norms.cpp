#include "tandem/models/nn/internal/running_statistics.h"
#include "tandem/models/nn/layers.h"
#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/math.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

double epsilon(const Call& c) { return c.get<double>("epsilon", 1e-5); }

// With its statistics in Variables, it follows the module's mode as a BatchNorm layer does. But one
// that a training file leaves in inference mode stays so, like one whose scale is frozen.
bool uses_batch(const Call& c, bool is_stated) {
  if (c.variables[3] == nullptr || c.variables[4] == nullptr) return is_stated;
  return c.is_training && (is_stated || !c.is_training_file) &&
         (c.variables[1] == nullptr || c.variables[1]->trainable());
}

Outputs batch_normalised(const Call& c) {
  const Tensor& mean = c[3];
  const Tensor& variance = c[4];
  const size_t outputs = c.node.outputs.size();
  if (!uses_batch(c, c.flag("training_mode") || outputs > 1))
    return {std::array{batch_norm(c[0], mean, variance, c[1], c[2], epsilon(c)), mean, variance}};
  const BatchNormResult batch = batch_norm_training(c[0], c[1], c[2], epsilon(c));
  const auto kept = c.get<double>("momentum", 0.9);
  if (c.variables[3] != nullptr && c.variables[4] != nullptr)
    nn::update_running_statistics(*c.variables[3], *c.variables[4], batch, 1 - kept);
  if (outputs == 1) return batch.output;
  return {std::array{batch.output, mean * kept + batch.mean * (1 - kept),
                     variance * kept + batch.variance * (1 - kept)}};
}

struct Standardised {
  Tensor value, mean, inverse_stddev;
};

// Over the axes from `first` on, in at least 32 bits.
Standardised standardise(const Tensor& given, int first, double eps, bool centres = true) {
  Dims axes;
  for (int axis = first; axis < given.rank(); ++axis) axes.push_back(axis);
  Standardised result{cast(given, compute_dtype(given.dtype())), {}, {}};
  if (centres) result.value -= result.mean = mean(result.value, axes, true);
  result.inverse_stddev = rsqrt(mean(square(result.value), axes, true) + eps);
  result.value *= result.inverse_stddev;
  return result;
}

Outputs layer_normalised(const Call& c) {
  const auto [unit, mean, inverse_stddev] =
      standardise(c[0], c.axis(-1), epsilon(c), c.node.op == "LayerNormalization");
  const Tensor y = c.has(2) ? multiply_add(unit, c[1], c[2]) : unit * c[1];
  return {std::array{cast(y, c[0].dtype()), mean, inverse_stddev}};
}

// Each channel is a group of its own, unless the node says otherwise.
Tensor group_normalised(const Call& c) {
  const Tensor& x = c[0];
  const Tensor groups = reshape(x, {x.size(0), c.get<int64_t>("num_groups", x.size(1)), -1});
  const Tensor unit = reshape(standardise(groups, 2, epsilon(c)).value, x.shape());
  Shape channels = Shape::filled(x.rank() - 1, 1);
  channels[0] = x.size(1);
  return cast(multiply_add(unit, reshape(c[1], channels), reshape(c[2], channels)), x.dtype());
}

}  // namespace

std::vector<Operator> norm_operators() {
  return {
      {"BatchNormalization", 7, "epsilon momentum spatial=1 training_mode", batch_normalised,
       Operator::any, 5},
      {"LayerNormalization", 17, "axis epsilon stash_type", layer_normalised, Operator::any, 3},
      {"RMSNormalization", 23, "axis epsilon stash_type", layer_normalised},
      {"InstanceNormalization", 1, "epsilon", group_normalised},
      {"GroupNormalization", 21, "epsilon num_groups stash_type", group_normalised},
  };
}

}  // namespace tandem::onnx_format
