#include "tandem/models/nn/internal/running_statistics.h"
#include "tandem/models/nn/layers.h"
#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/internal/statistics.h"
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
  if (c.sources[3].variable == nullptr || c.sources[4].variable == nullptr) return is_stated;
  const Variable* scale = c.sources[1].variable;
  return c.is_training && (is_stated || !c.is_training_file) &&
         (scale == nullptr || scale->trainable());
}

Outputs batch_normalised(const Call& c) {
  const Tensor& mean = c[3];
  const Tensor& variance = c[4];
  const size_t outputs = c.node.outputs.size();
  // Each may have a float type of its own.
  const auto like_input = [&](size_t input) { return cast(c[input], compute_dtype(c[0].dtype())); };
  if (!uses_batch(c, c.flag("training_mode") || outputs > 1)) {
    return {std::array{
        batch_norm(c[0], like_input(3), like_input(4), like_input(1), like_input(2), epsilon(c)),
        mean, variance}};
  }
  const BatchNormResult batch = batch_norm_training(c[0], like_input(1), like_input(2), epsilon(c));
  const auto kept = c.get<double>("momentum", 0.9);
  if (c.sources[3].variable != nullptr && c.sources[4].variable != nullptr)
    nn::update_running_statistics(*c.sources[3].variable, *c.sources[4].variable, batch, 1 - kept);
  if (outputs == 1) return batch.output;
  const auto blended = [&](const Tensor& running, const Tensor& own) {
    return cast(detail::widened(running) * kept + own * (1 - kept), running.dtype());
  };
  return {std::array{batch.output, blended(mean, batch.mean), blended(variance, batch.variance)}};
}

struct Standardised {
  Tensor value, inverse_stddev;
};

// As `layer_norm` does, but for weights of any shape.
Standardised standardise(const Tensor& x, const Dims& axes, double eps) {
  const Tensor centred = detail::roughly_centred(detail::widened(x), axes);
  const Tensor scale = detail::inverse_deviation(centred, axes, eps);
  return {multiply_add(centred, scale, -(mean(centred, axes, true) * scale)), scale};
}

Outputs layer_normalised(const Call& c) {
  const Dims axes = axes_from(c.axis(-1), c[0]);
  const auto [unit, inverse_stddev] = standardise(c[0], axes, epsilon(c));
  const Tensor y = cast(c.has(2) ? multiply_add(unit, c[1], c[2]) : unit * c[1], c[0].dtype());
  if (c.node.outputs.size() == 1) return y;
  const DType stashed = c.dtype("stash_type", f32);
  return {std::array{y, cast(mean(detail::widened(c[0]), axes, true), stashed),
                     cast(inverse_stddev, stashed)}};
}

Tensor rms_normalised(const Call& c) {
  const Tensor x = detail::widened(c[0]);
  const int first = c.axis(-1);
  const Tensor squares = squares_over(x, axes_from(first, x));
  const auto count = static_cast<double>(merged(x.shape(), first, x.rank()).back());
  const Tensor scale = cast(rsqrt(multiply_add(squares, 1 / count, epsilon(c))), x.dtype());
  return cast(x * scale * c[1], c[1].dtype());
}

// Each channel is a group of its own, unless the node says otherwise. Before opset 21, a group has
// one weight for all its channels.
Tensor group_normalised(const Call& c) {
  const Tensor& x = c[0];
  const auto groups = c.get<int64_t>("num_groups", x.size(1));
  if (x.numel() == 0) return x;
  const int64_t channels = part_size(x.size(1), groups);
  const Tensor grouped = reshape(x, {x.size(0), groups, -1});
  const Tensor unit = reshape(standardise(grouped, {2}, epsilon(c)).value, x.shape());
  const auto by_channel = [&](const Tensor& weight) {
    Shape shape = Shape::filled(x.rank() - 1, 1);
    shape[0] = x.size(1);
    if (c.opset >= 21 || weight.numel() != groups) return reshape(weight, shape);
    return reshape(broadcast_to(reshape(weight, {groups, 1}), {groups, channels}), shape);
  };
  return cast(multiply_add(unit, by_channel(c[1]), by_channel(c[2])), x.dtype());
}

// Its body in older libraries takes a difference of squares, which loses digits.
Tensor mean_variance_normalised(const Call& c) {
  const auto listed = c.get<Integers>("axes", Integers{0, 2, 3});
  const Axes axes = listed.empty() ? Axes() : Axes(listed);
  const Tensor x = detail::widened(c[0]);
  return cast(
      (x - mean(x, axes, true)) / (sqrt(var(x, axes, true)) + c.get<double>("epsilon", 1e-9)),
      c[0].dtype());
}

// Zeros stay zeros.
Tensor unit_vectors(const Call& c) {
  const Tensor x = detail::widened(c[0]);
  const Tensor length =
      vector_norm(x, static_cast<double>(c.get<int64_t>("p", 2)), c.axis(-1), true);
  return cast(x / where(length == 0, 1, length), c[0].dtype());
}

}  // namespace

std::vector<Operator> norm_operators() {
  return {
      {"BatchNormalization", 7, "epsilon momentum spatial=1 training_mode", batch_normalised,
       Operator::any, 5},
      {"LayerNormalization", 17, "axis epsilon stash_type", layer_normalised, Operator::any, 3},
      {"RMSNormalization", 23, "axis epsilon stash_type", rms_normalised},
      {"InstanceNormalization", 1, "epsilon", group_normalised},
      {"GroupNormalization", 18, "epsilon num_groups stash_type", group_normalised},
      {"MeanVarianceNormalization", 9, "axes epsilon", mean_variance_normalised},
      {"LpNormalization", 1, "axis p=1|2", unit_vectors},
  };
}

}  // namespace tandem::onnx_format
