#include "tandem/models/nn/optimizers.h"

#include <cmath>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/math.h"

namespace tandem::nn {
namespace {

using detail::widened;

void require_within(const char* name, double value, double below = INFINITY) {
  if (!(value >= 0) || value >= below)
    fail("optimizer: {} is {}; use 0 or more, and less than {}", name, value, below);
}

Tensor decayed(const Tensor& gradient, const Variable& parameter, double weight_decay) {
  return weight_decay == 0 ? widened(gradient)
                           : multiply_add(widened(parameter), weight_decay, widened(gradient));
}

// Adds `direction * size` to the parameter.
void move_along(const Variable& parameter, const Tensor& direction, const Tensor& size) {
  parameter.assign(cast(multiply_add(direction, cast(size, direction.dtype()), widened(parameter)),
                        parameter.dtype()));
}

}  // namespace

Optimizer::Optimizer(std::vector<Variable> parameters, double learning_rate)
    : parameters_(std::move(parameters)), learning_rate_(zeros({}, f64), false) {
  if (parameters_.empty())
    fail("optimizer: got no parameters; a module must list its layers in members()");
  for (const Variable& parameter : parameters_)
    detail::require_float("optimizer", parameter.spec());
  set_learning_rate(learning_rate);
}

void Optimizer::set_learning_rate(double rate) const {
  require_within("the learning rate", rate);
  learning_rate_.assign(full({}, rate, f64));
}

std::vector<Variable> Optimizer::zero_state() const {
  std::vector<Variable> state;
  state.reserve(parameters_.size());
  for (const Variable& parameter : parameters_) {
    state.emplace_back(
        full_like(parameter.spec().dense(compute_dtype(parameter.dtype()), parameter.shape()), 0),
        false);
  }
  return state;
}

void Optimizer::step(TensorSpan gradients) const {
  if (gradients.size() != parameters_.size()) {
    fail("optimizer: got {} gradient(s) for {} parameter(s); pass one for each, in order",
         gradients.size(), parameters_.size());
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined() && (gradients[i].shape() != parameters_[i].shape() ||
                                   gradients[i].dtype() != parameters_[i].dtype())) {
      fail(
          "optimizer: gradient {} is {}, but its parameter is {}; pass them in the order of "
          "parameters()",
          i, gradients[i].spec(), parameters_[i].spec());
    }
  }
  const NoGrad no_grad;
  update(gradients);
}

void Optimizer::minimize(Tape& tape, const Tensor& loss) const {
  PoolVector<size_t> positions;
  PoolVector<Source> sources;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!tape.has_read(parameters_[i])) continue;
    positions.push_back(i);
    sources.emplace_back(parameters_[i]);
  }
  if (sources.empty()) {
    fail(
        "optimizer: the tape read none of its {} parameter(s); call the model after opening the "
        "tape, and give the optimizer that model's parameters",
        parameters_.size());
  }
  TensorList found = tape.gradient(loss, sources);
  TensorList gradients(parameters_.size());
  for (size_t i = 0; i < found.size(); ++i) gradients[positions[i]] = std::move(found[i]);
  step(gradients);
}

SGD::SGD(std::vector<Variable> parameters, double learning_rate, const SGDOptions& options)
    : Optimizer(std::move(parameters), learning_rate), options_(options) {
  require_within("momentum", options.momentum);
  require_within("weight_decay", options.weight_decay);
  if (options.momentum != 0) velocities_ = zero_state();
}

void SGD::update(TensorSpan gradients) const {
  const Tensor size = -learning_rate().value();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    Tensor direction = decayed(gradients[i], parameters()[i], options_.weight_decay);
    if (options_.momentum != 0) {
      direction = multiply_add(velocities_[i], options_.momentum, direction);
      velocities_[i].assign(direction);
    }
    move_along(parameters()[i], direction, size);
  }
}

Adam::Adam(std::vector<Variable> parameters, double learning_rate, const AdamOptions& options)
    : Optimizer(std::move(parameters), learning_rate),
      options_(options),
      steps_(zeros({}, i64)),
      means_(zero_state()),
      mean_squares_(zero_state()) {
  require_within("beta1", options.beta1, 1);
  require_within("beta2", options.beta2, 1);
  require_within("eps", options.eps);
  require_within("weight_decay", options.weight_decay);
}

void Adam::update(TensorSpan gradients) const {
  const auto [beta1, beta2, eps, weight_decay] = options_;
  steps_.assign(steps_ + 1);
  // In f64, because 1 - beta^t cancels in the first steps.
  const Tensor steps = cast(steps_, f64);
  const Tensor size = learning_rate() / (pow(beta1, steps) - 1);
  const Tensor correction = rsqrt(1 - pow(beta2, steps));
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    const Tensor gradient = decayed(gradients[i], parameters()[i], weight_decay);
    const Tensor mean = multiply_add(means_[i], beta1, gradient * (1 - beta1));
    const Tensor mean_square =
        multiply_add(mean_squares_[i], beta2, square(gradient) * (1 - beta2));
    means_[i].assign(mean);
    mean_squares_[i].assign(mean_square);
    move_along(parameters()[i],
               mean / multiply_add(sqrt(mean_square), cast(correction, mean.dtype()), eps), size);
  }
}

}  // namespace tandem::nn
