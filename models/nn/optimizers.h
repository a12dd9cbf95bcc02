// Optimizers, with PyTorch's update rules. They compose public ops, and keep everything that
// changes in Variables, so one trace serves every step and every learning rate.
#pragma once

#include <vector>

#include "tandem/autodiff/tape.h"
#include "tandem/models/nn/module.h"

namespace tandem::nn {

/// What a group of parameters multiplies the optimizer's settings by.
struct GroupFactors {
  double learning_rate_factor = 1;
  double weight_decay_factor = 1;
};

/// What an optimizer updates: a list of Variables, or several groups of them.
struct ParameterGroups {
  ParameterGroups(const std::vector<Variable>& first);
  ParameterGroups(std::initializer_list<Variable> first);

  /// A Variable that is there already moves to this group.
  ParameterGroups& add(const std::vector<Variable>& group, const GroupFactors& own);

  std::vector<Variable> variables;
  std::vector<GroupFactors> factors;
};

/// A copy shares its state with the original.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Takes one gradient for each parameter. An undefined one leaves its parameter alone. That of a
  /// 16-bit parameter may be f32.
  void step(TensorSpan gradients) const;
  /// The same, for a trace that learns only as it runs whether a gradient exists. Where a
  /// parameter's condition, a 0-d bool, is defined and false, it and its state stay as they are.
  void step_if(TensorSpan conditions, TensorSpan gradients) const;
  /// The gradient of `loss` for each parameter; undefined for those that are frozen, and for those
  /// that `loss` does not depend on.
  TensorList gradients(Tape& tape, const Tensor& loss) const;

  void minimize(Tape& tape, const Tensor& loss) const { step(gradients(tape, loss)); }

  /// All that changes, for a checkpoint. A parameter's own is under its name in `model_state`, as
  /// in `fc.bias/exp_avg`, or else under its index.
  std::vector<NamedVariable> state(const std::vector<NamedVariable>& model_state = {}) const;

  const std::vector<Variable>& parameters() const { return groups_.variables; }
  /// A 0-d f64.
  const Variable& learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate) const;

 protected:
  Optimizer(ParameterGroups parameters, double learning_rate);
  Optimizer(const Optimizer&) = default;
  Optimizer& operator=(const Optimizer&) = default;

  virtual void update(TensorSpan gradients) const = 0;
  const GroupFactors& factors(size_t parameter) const { return groups_.factors[parameter]; }

  /// Adds a Variable to the state.
  Variable add_state(const std::string& name, const Tensor& initial);
  /// Adds zeros for each parameter, in its compute dtype.
  std::vector<Variable> add_zeros(const std::string& name);
  /// Adds one i64 vector, with a 0 for each parameter. `state` lists it as `step` under the name of
  /// each.
  Variable add_step_counts();

 private:
  ParameterGroups groups_;
  std::vector<NamedVariable> shared_state_;
  std::vector<std::pair<std::string, std::vector<Variable>>> state_by_parameter_;
  std::vector<Variable> counts_;
  Variable learning_rate_;
};

struct SGDOptions {
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  SGD(ParameterGroups parameters, double learning_rate, const SGDOptions& options = {});

 private:
  void update(TensorSpan gradients) const override;

  SGDOptions options_;
  std::vector<Variable> velocities_;
};

struct AdamOptions {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;  ///< Added to the gradient.
};

/// Each parameter counts the steps in which it had a gradient.
class Adam : public Optimizer {
 public:
  explicit Adam(ParameterGroups parameters, double learning_rate = 1e-3,
                const AdamOptions& options = {});

 protected:
  Adam(ParameterGroups parameters, double learning_rate, const AdamOptions& options,
       double decoupled_decay);

 private:
  void update(TensorSpan gradients) const override;

  AdamOptions options_;
  double decoupled_decay_;
  Variable steps_;
  Tensor rate_factors_;
  std::vector<Variable> means_, mean_squares_;
};

struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;  ///< Each step shrinks a weight by this times the rate.
};

class AdamW : public Adam {
 public:
  explicit AdamW(ParameterGroups parameters, double learning_rate = 1e-3,
                 const AdamWOptions& options = {});
};

}  // namespace tandem::nn
