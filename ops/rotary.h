// Rotary position embeddings (Su et al., 2021), in Hugging Face's form: of a head's first 2n
// elements, i and i + n are a pair, which is turned by its position times the ith frequency.
#pragma once

#include "tandem/runtime/dispatch.h"

namespace tandem {

/// `base^(-2i / width)` for each i below `width / 2`, in f32. Scale these for a longer context.
Tensor rotary_frequencies(int64_t width, double base = 10000);

/// The angles of some positions. One serves the queries and keys of every layer.
class Rotation {
 public:
  /// For `count` positions from `first` on, which is one integer, or one for each row of a batch.
  /// `frequencies` is [n].
  Rotation(const Tensor& first, int64_t count, const Tensor& frequencies);
  /// Both are [positions,n], or [batch,positions,n].
  Rotation(const Tensor& cos, const Tensor& sin);

 private:
  friend Tensor rotary_embedding(const Tensor& x, const Rotation& rotation);

  explicit Rotation(const Tensor& angles);

  // What a pair's first and second elements add to both: [batch or 1,1,positions,2,n].
  Tensor of_first_, of_second_;
};

/// Turns `x`, which is [batch,heads,positions,width]. Elements past the first 2n stay as they are.
/// The result has the dtype of `x`, and is rounded once.
Tensor rotary_embedding(const Tensor& x, const Rotation& rotation);

/// The same with `Rotation(first, x.size(2), frequencies)`.
Tensor rotary_embedding(const Tensor& x, const Tensor& first, const Tensor& frequencies);

}  // namespace tandem
