#include "tandem/models/nn/optimizers.h"

#include <cmath>
#include <map>

#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/join.h"
#include "tandem/ops/math.h"
#include "tandem/ops/view.h"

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

Tensor scaled(const Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

// Adds `direction * size` to the parameter, after multiplying it by `kept` if that is defined.
void move_along(const Variable& parameter, const Tensor& direction, const Tensor& size,
                const Tensor& kept = {}) {
  Tensor start = widened(parameter);
  if (kept.defined()) start *= cast(kept, start.dtype());
  parameter.assign(
      cast(multiply_add(direction, cast(size, start.dtype()), start), parameter.dtype()));
}

// An f64 number for each parameter. All are computed and rounded together, so that the ops on them
// do not multiply with the parameters.
class PerParameter {
 public:
  explicit PerParameter(const Tensor& values) : wide_(values), narrow_(cast(values, f32)) {}

  // A view that broadcasts to `like`, in its dtype.
  Tensor at(size_t parameter, const Tensor& like) const {
    const auto index = static_cast<int64_t>(parameter);
    const Tensor one = slice(like.dtype() == f64 ? wide_ : narrow_, 0, index, index + 1);
    return like.rank() == 0 ? reshape(one, {}) : one;
  }

 private:
  Tensor wide_, narrow_;
};

}  // namespace

ParameterGroups::ParameterGroups(const std::vector<Variable>& first) { add(first, {}); }

ParameterGroups::ParameterGroups(std::initializer_list<Variable> first) { add(first, {}); }

ParameterGroups& ParameterGroups::add(const std::vector<Variable>& group, const GroupFactors& own) {
  require_within("a group's learning_rate_factor", own.learning_rate_factor);
  require_within("a group's weight_decay_factor", own.weight_decay_factor);
  for (const Variable& variable : group) {
    const auto index =
        std::ranges::find(variables, variable.id(), &Variable::id) - variables.begin();
    if (index == std::ssize(variables)) variables.push_back(variable);
    factors.resize(variables.size());
    factors[index] = own;
  }
  return *this;
}

Optimizer::Optimizer(ParameterGroups parameters, double learning_rate)
    : groups_(std::move(parameters)), learning_rate_(add_state("learning_rate", zeros({}, f64))) {
  if (groups_.variables.empty())
    fail("optimizer: got no parameters; a module must list its layers in members()");
  for (const Variable& parameter : groups_.variables)
    detail::require_float("optimizer", parameter.spec());
  set_learning_rate(learning_rate);
}

void Optimizer::set_learning_rate(double rate) const {
  require_within("the learning rate", rate);
  learning_rate_.assign(full({}, rate, f64));
}

Variable Optimizer::add_state(const std::string& name, const Tensor& initial) {
  const Device device = groups_.variables.empty() ? cpu() : groups_.variables[0].spec().device();
  shared_state_.push_back({name, Variable(initial.to(device), false)});
  return shared_state_.back().variable;
}

std::vector<Variable> Optimizer::add_zeros(const std::string& name) {
  std::vector<Variable> added;
  added.reserve(parameters().size());
  for (const Variable& parameter : parameters()) {
    const Spec spec = parameter.spec().dense(compute_dtype(parameter.dtype()), parameter.shape());
    added.emplace_back(full_like(spec, 0), false);
  }
  state_by_parameter_.emplace_back(name, added);
  return added;
}

Variable Optimizer::add_step_counts() {
  return counts_.emplace_back(add_state("step", zeros({std::ssize(parameters())}, i64)));
}

std::vector<NamedVariable> Optimizer::state(const std::vector<NamedVariable>& model_state) const {
  std::map<uint64_t, std::string> names;
  for (const auto& [name, variable] : model_state) names.try_emplace(variable.id(), name);
  std::vector<NamedVariable> state, counts;
  for (const NamedVariable& entry : shared_state_) {
    const bool is_count = std::ranges::count(counts_, entry.variable.id(), &Variable::id) != 0;
    (is_count ? counts : state).push_back(entry);
  }
  for (size_t i = 0; i < parameters().size(); ++i) {
    const std::string& owner =
        names.try_emplace(parameters()[i].id(), std::to_string(i)).first->second;
    for (const auto& [name, variable] : counts)
      state.push_back({fmt::format("{}/{}", owner, name), variable});
    for (const auto& [name, variables] : state_by_parameter_)
      state.push_back({fmt::format("{}/{}", owner, name), variables[i]});
  }
  return state;
}

void Optimizer::step(TensorSpan gradients) const {
  if (gradients.size() != parameters().size()) {
    fail("optimizer: got {} gradient(s) for {} parameter(s); pass one for each, in order",
         gradients.size(), parameters().size());
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined() &&
        (gradients[i].shape() != parameters()[i].shape() ||
         compute_dtype(gradients[i].dtype()) != compute_dtype(parameters()[i].dtype()))) {
      fail(
          "optimizer: gradient {} is {}, but its parameter is {}; pass them in the order of "
          "parameters()",
          i, gradients[i].spec(), parameters()[i].spec());
    }
  }
  const NoGrad no_grad;
  update(gradients);
}

void Optimizer::step_if(TensorSpan conditions, TensorSpan gradients) const {
  if (conditions.size() != parameters().size()) {
    fail("optimizer: got {} condition(s) for {} parameter(s); pass one for each, in order",
         conditions.size(), parameters().size());
  }
  const NoGrad no_grad;
  PoolVector<std::tuple<Tensor, Variable, Tensor>> kept;
  const auto keep = [&](const Tensor& unless, const Variable& variable) {
    kept.emplace_back(unless, variable, variable.value());
  };
  for (size_t i = 0; i < conditions.size(); ++i) {
    if (!conditions[i].defined()) continue;
    keep(conditions[i], parameters()[i]);
    for (const auto& [name, variables] : state_by_parameter_) keep(conditions[i], variables[i]);
  }
  if (!kept.empty() && !counts_.empty()) {
    const Tensor always = full({}, true, boolean).to(counts_[0].spec().device());
    TensorList all;
    for (const Tensor& condition : conditions)
      all.push_back(condition.defined() ? condition : always);
    for (const Variable& counts : counts_) keep(stack(all), counts);
  }
  step(gradients);
  for (const auto& [condition, variable, before] : kept)
    variable.assign(where(condition, variable, before));
}

TensorList Optimizer::gradients(Tape& tape, const Tensor& loss) const {
  PoolVector<size_t> positions;
  PoolVector<GradientSource> sources;
  for (size_t i = 0; i < parameters().size(); ++i) {
    if (!tape.watches(parameters()[i])) continue;
    positions.push_back(i);
    sources.emplace_back(parameters()[i]);
  }
  if (sources.empty()) {
    fail(
        "optimizer: the tape read none of its {} parameter(s); call the model after opening the "
        "tape, and give the optimizer that model's parameters",
        parameters().size());
  }
  TensorList found = tape.gradient_if_any(loss, sources);
  TensorList all(parameters().size());
  for (size_t i = 0; i < found.size(); ++i) all[positions[i]] = std::move(found[i]);
  return all;
}

SGD::SGD(ParameterGroups parameters, double learning_rate, const SGDOptions& options)
    : Optimizer(std::move(parameters), learning_rate), options_(options) {
  require_within("momentum", options.momentum);
  require_within("weight_decay", options.weight_decay);
  if (options.momentum != 0) velocities_ = add_zeros("momentum_buffer");
}

void SGD::update(TensorSpan gradients) const {
  const Tensor size = -learning_rate().value();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    Tensor direction = decayed(gradients[i], parameters()[i],
                               options_.weight_decay * factors(i).weight_decay_factor);
    if (options_.momentum != 0) {
      const Tensor velocity = multiply_add(velocities_[i], options_.momentum, direction);
      velocities_[i].assign(velocity);
      direction =
          options_.nesterov ? multiply_add(velocity, options_.momentum, direction) : velocity;
    }
    move_along(parameters()[i], direction, scaled(size, factors(i).learning_rate_factor));
  }
}

Adam::Adam(ParameterGroups parameters, double learning_rate, const AdamOptions& options)
    : Adam(std::move(parameters), learning_rate, options, 0) {}

Adam::Adam(ParameterGroups parameters, double learning_rate, const AdamOptions& options,
           double decoupled_decay)
    : Optimizer(std::move(parameters), learning_rate),
      options_(options),
      decoupled_decay_(decoupled_decay),
      steps_(add_step_counts()),
      means_(add_zeros("exp_avg")),
      mean_squares_(add_zeros("exp_avg_sq")) {
  require_within("weight_decay", decoupled_decay);
  require_within("beta1", options.beta1, 1);
  require_within("beta2", options.beta2, 1);
  require_within("eps", options.eps);
  require_within("weight_decay", options.weight_decay);
  std::vector<double> rates(this->parameters().size());
  for (size_t i = 0; i < rates.size(); ++i) rates[i] = factors(i).learning_rate_factor;
  if (std::ranges::count(rates, 1.0) != std::ssize(rates))
    rate_factors_ = tensor(rates).to(steps_.spec().device());
}

void Adam::update(TensorSpan gradients) const {
  const auto [beta1, beta2, eps, weight_decay] = options_;
  const Tensor next = steps_ + 1;
  if (std::ranges::all_of(gradients, &Tensor::defined)) {
    steps_.assign(next);
  } else {
    PoolVector<int64_t> taken;
    for (const Tensor& gradient : gradients) taken.push_back(gradient.defined() ? 1 : 0);
    const int64_t count = std::ssize(taken);
    steps_.assign(steps_ + tensor(taken.data(), count, i64, {count}).to(next.device()));
  }
  // In f64, because 1 - beta^t cancels in the first steps.
  const Tensor steps = cast(next, f64);
  const Tensor size = learning_rate() / (pow(beta1, steps) - 1);
  const PerParameter sizes(rate_factors_.defined() ? size * rate_factors_ : size);
  const PerParameter corrections(rsqrt(1 - pow(beta2, steps)));

  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    const Tensor gradient =
        decayed(gradients[i], parameters()[i], weight_decay * factors(i).weight_decay_factor);
    const Tensor mean = multiply_add(means_[i], beta1, gradient * (1 - beta1));
    const Tensor mean_square =
        multiply_add(mean_squares_[i], beta2, square(gradient) * (1 - beta2));
    means_[i].assign(mean);
    mean_squares_[i].assign(mean_square);
    const double decay =
        decoupled_decay_ * factors(i).weight_decay_factor * factors(i).learning_rate_factor;
    const Tensor kept = decay == 0 ? Tensor() : multiply_add(learning_rate(), -decay, 1);
    move_along(parameters()[i],
               mean / multiply_add(sqrt(mean_square), corrections.at(i, mean), eps),
               sizes.at(i, mean), kept);
  }
}

AdamW::AdamW(ParameterGroups parameters, double learning_rate, const AdamWOptions& options)
    : Adam(std::move(parameters), learning_rate, {options.beta1, options.beta2, options.eps},
           options.weight_decay) {}

}  // namespace tandem::nn
