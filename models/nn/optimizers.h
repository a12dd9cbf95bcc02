// Optimizers, with PyTorch's update rules. They compose public ops, and keep everything that
// changes in Variables, so one trace serves every step and every learning rate.
#pragma once

#include <vector>

#include "tandem/autodiff/tape.h"
#include "tandem/models/nn/module.h"

namespace tandem::nn {

/// A copy shares its state with the original.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Takes one gradient for each parameter. An undefined one leaves its parameter alone. That of a
  /// 16-bit parameter may be f32.
  void step(TensorSpan gradients) const;
  /// The gradient of `loss` for each parameter; undefined for those that are frozen or that the
  /// tape did not see read.
  TensorList gradients(Tape& tape, const Tensor& loss) const;

  void minimize(Tape& tape, const Tensor& loss) const { step(gradients(tape, loss)); }

  /// All that changes, for a checkpoint. A parameter's own is under its index, as in `0/exp_avg`.
  const std::vector<NamedVariable>& state() const { return state_; }

  const std::vector<Variable>& parameters() const { return parameters_; }
  /// A 0-d f64.
  const Variable& learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate) const;

 protected:
  Optimizer(std::vector<Variable> parameters, double learning_rate);
  Optimizer(const Optimizer&) = default;
  Optimizer& operator=(const Optimizer&) = default;

  virtual void update(TensorSpan gradients) const = 0;
  /// Adds a Variable to the state.
  Variable add_state(const std::string& name, const Tensor& initial);
  /// Adds zeros for each parameter, in its compute dtype.
  std::vector<Variable> add_zeros(const std::string& name);

 private:
  std::vector<Variable> parameters_;
  std::vector<NamedVariable> state_;
  Variable learning_rate_;
};

struct SGDOptions {
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  SGD(std::vector<Variable> parameters, double learning_rate, const SGDOptions& options = {});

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

/// All parameters share one step count.
class Adam : public Optimizer {
 public:
  explicit Adam(std::vector<Variable> parameters, double learning_rate = 1e-3,
                const AdamOptions& options = {})
      : Adam(std::move(parameters), learning_rate, options, 0) {}

 protected:
  Adam(std::vector<Variable> parameters, double learning_rate, const AdamOptions& options,
       double decoupled_decay);

 private:
  void update(TensorSpan gradients) const override;

  AdamOptions options_;
  double decoupled_decay_;
  Variable steps_;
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
  explicit AdamW(std::vector<Variable> parameters, double learning_rate = 1e-3,
                 const AdamWOptions& options = {})
      : Adam(std::move(parameters), learning_rate, {options.beta1, options.beta2, options.eps},
             options.weight_decay) {}
};

}  // namespace tandem::nn
