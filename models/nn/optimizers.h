// Optimizers, with PyTorch's update rules. They compose public ops, and keep everything that
// changes in Variables, so one trace serves every step and every learning rate.
#pragma once

#include <vector>

#include "tandem/autodiff/tape.h"
#include "tandem/runtime/variable.h"

namespace tandem::nn {

/// A copy shares its state with the original.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Takes one gradient for each parameter. An undefined one leaves its parameter alone.
  void step(TensorSpan gradients) const;
  /// One step on the gradient of `loss`, for the trainable parameters that the tape saw read.
  void minimize(Tape& tape, const Tensor& loss) const;

  const std::vector<Variable>& parameters() const { return parameters_; }
  /// A 0-d f64.
  const Variable& learning_rate() const { return learning_rate_; }
  void set_learning_rate(double rate) const;

 protected:
  Optimizer(std::vector<Variable> parameters, double learning_rate);
  Optimizer(const Optimizer&) = default;
  Optimizer& operator=(const Optimizer&) = default;

  virtual void update(TensorSpan gradients) const = 0;
  /// Zeros for each parameter, in its compute dtype.
  std::vector<Variable> zero_state() const;

 private:
  std::vector<Variable> parameters_;
  Variable learning_rate_;
};

struct SGDOptions {
  double momentum = 0;
  double weight_decay = 0;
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
                const AdamOptions& options = {});

 private:
  void update(TensorSpan gradients) const override;

  AdamOptions options_;
  Variable steps_;
  std::vector<Variable> means_, mean_squares_;
};

}  // namespace tandem::nn
