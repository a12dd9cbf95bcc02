// Loss scaling keeps small f16 gradients from vanishing. It composes ops, so it traces:
//
//   td::UndoLog undo;  // Before the forward pass, which writes batch norm's statistics.
//   td::Tape tape;
//   td::Tensor loss = td::cross_entropy(model(x), y);
//   auto [gradients, are_finite] = scaler.unscale(optimizer.gradients(tape, scaler.scale(loss)));
//   optimizer.step(gradients);
//   scaler.update(are_finite, undo);
#pragma once

#include "tandem/models/nn/module.h"
#include "tandem/runtime/undo_log.h"

namespace tandem::nn {

struct LossScalerOptions {
  double scale = 128;
  /// A dynamic scale halves at each step with an infinite or NaN gradient, which is taken back. A
  /// static one checks nothing.
  bool is_dynamic = true;
  /// It doubles at the clean step that follows this many in a row.
  int64_t growth_interval = 1000;
};

/// A copy shares its state with the original.
class LossScaler {
 public:
  explicit LossScaler(const LossScalerOptions& options = {});

  struct Unscaled {
    TensorList gradients;  ///< f32 where they were 16-bit.
    Tensor are_finite;
  };

  Tensor scale(const Tensor& loss) const;
  Unscaled unscale(TensorSpan gradients) const;

  /// Adapts a dynamic scale. Unless `are_finite`, every Variable in `undo` gets its old value back.
  void update(const Tensor& are_finite, UndoLog& undo) const;

  bool is_dynamic() const { return options_.is_dynamic; }
  double current_scale() const { return scale_.value().item<double>(); }
  int64_t skipped_steps() const { return skipped_steps_.value().item<int64_t>(); }
  std::vector<NamedVariable> state() const;

 private:
  LossScalerOptions options_;
  Variable scale_, clean_steps_, skipped_steps_;
};

}  // namespace tandem::nn
