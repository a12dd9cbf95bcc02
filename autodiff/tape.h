#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "tandem/runtime/variable.h"

namespace tandem {
namespace detail {
class Recording;
}  // namespace detail

struct Persistent {};
inline constexpr Persistent persistent;

/// What a gradient is taken with respect to. It borrows, so use it only as a parameter.
struct GradientSource {
  GradientSource(const Tensor& tensor) : tensor(&tensor) {}
  GradientSource(const Variable& variable) : variable(&variable) {}

  const Tensor* tensor = nullptr;
  const Variable* variable = nullptr;
};

/// Records this thread's ops for reverse-mode differentiation. It watches every trainable Variable
/// that is read, and the tensors given to `watch`. Tapes nest: an outer one records an inner one's
/// `gradient`, which gives higher derivatives. Use a tape only on the thread that made it.
class Tape : detail::Pinned {
 public:
  Tape();
  /// Allows several calls of `gradient`, and keeps recording between them. A gradient depends on
  /// what the tape watches like any other result, unless it is taken in a NoGrad scope.
  explicit Tape(Persistent);
  ~Tape();

  /// Later ops on this float tensor are recorded.
  void watch(const Tensor& tensor);

  /// The gradient of the one-element `target`. It ends the recording, and frees saved tensors as
  /// it goes. A source that `target` does not depend on gets zeros; one that the tape could not
  /// have watched is an error.
  Tensor gradient(const Tensor& target, GradientSource source);
  std::vector<Tensor> gradient(const Tensor& target, std::initializer_list<GradientSource> sources);
  std::vector<Tensor> gradient(const Tensor& target, const std::vector<Tensor>& sources);
  std::vector<Tensor> gradient(const Tensor& target, const std::vector<Variable>& sources);
  /// The form that calls no malloc.
  TensorList gradient(const Tensor& target, const PoolVector<GradientSource>& sources);
  /// The same, with an undefined tensor for a source that `target` does not depend on.
  TensorList gradient_if_any(const Tensor& target, std::span<const GradientSource> sources);

  /// The vector-Jacobian product: the gradient of the sum of all `targets[i] * upstreams[i]`.
  std::vector<Tensor> vjp(TensorSpan targets, TensorSpan upstreams,
                          std::initializer_list<GradientSource> sources);
  TensorList vjp(TensorSpan targets, TensorSpan upstreams, std::span<const GradientSource> sources);

  /// Whether `variable` was read, while trainable, under this tape.
  bool watches(const Variable& variable) const;

 private:
  std::unique_ptr<detail::Recording> recording_;
};

}  // namespace tandem
