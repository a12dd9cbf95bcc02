// A few channels of a trained model's states are far larger than the rest. They magnify the
// rounding errors of the columns that they meet, and coarsen their own block's rounding. So before
// a matrix that follows a norm is quantised, those columns are scaled up, and the norm's outputs
// down. In exact arithmetic, that changes nothing.
#pragma once

#include "tandem/models/language/decoder.h"

namespace tandem::detail {

/// Finds such channels by taking some tokens through the model, layer by layer as it is loaded.
/// Which tokens they are matters little.
class Balancer {
 public:
  /// `vectors` are some rows of the token embedding. Any position embedding has been loaded.
  Balancer(const Decoder& model, const Tensor& vectors);

  /// For the next norm and the matrix after it, or some of its rows. Divides the norm's outputs by
  /// the result, by which the matrix's columns must then be multiplied.
  Tensor column_scales(const Decoder::Norm& norm, const Tensor& matrix) const;

  void pass_attention(const Decoder::Block& block);
  void pass_mlp(const Decoder::Block& block) { states_ = block.with_mlp(states_); }

 private:
  Tensor states_;
  std::optional<Rotation> rotation_;
};

}  // namespace tandem::detail
