#include "tandem/autodiff/tape.h"

#include "tandem/autodiff/internal/recording.h"
#include "tandem/ops/create.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

TensorList or_zeros(TensorList gradients, std::span<const GradientSource> sources) {
  for (size_t i = 0; i < sources.size(); ++i) {
    if (gradients[i].defined()) continue;
    gradients[i] = full_like(
        sources[i].tensor != nullptr ? sources[i].tensor->spec() : sources[i].variable->spec(), 0);
  }
  return gradients;
}

std::vector<Tensor> to_vector(TensorList tensors) {
  return {std::make_move_iterator(tensors.begin()), std::make_move_iterator(tensors.end())};
}

}  // namespace

Tape::Tape() : recording_(std::make_unique<detail::Recording>(false)) {}

Tape::Tape(Persistent /*persistent*/) : recording_(std::make_unique<detail::Recording>(true)) {}

Tape::~Tape() = default;

void Tape::watch(const Tensor& tensor) { recording_->watch(tensor); }

TensorList Tape::gradient(const Tensor& target, const PoolVector<GradientSource>& sources) {
  return or_zeros(gradient_if_any(target, sources), sources);
}

TensorList Tape::gradient_if_any(const Tensor& target, std::span<const GradientSource> sources) {
  if (target.numel() != 1 || !is_float(target.dtype())) {
    fail("gradient: the target is {}, but must be one float; reduce it with sum or mean",
         target.spec());
  }
  const uint64_t id = target.impl().id;
  if (id < recording_->serial() && recording_->slot_of(id) == detail::untracked) {
    fail("gradient: the target {} was not computed under this tape; open the tape first",
         target.spec());
  }
  const Tensor one = ones_like(target);
  return recording_->gradients({&target, 1}, {&one, 1}, sources);
}

Tensor Tape::gradient(const Tensor& target, GradientSource source) {
  return std::move(or_zeros(gradient_if_any(target, {&source, 1}), {&source, 1})[0]);
}

std::vector<Tensor> Tape::gradient(const Tensor& target,
                                   std::initializer_list<GradientSource> sources) {
  return to_vector(gradient(target, PoolVector<GradientSource>(sources)));
}

std::vector<Tensor> Tape::gradient(const Tensor& target, const std::vector<Tensor>& sources) {
  return to_vector(gradient(target, PoolVector<GradientSource>(sources.begin(), sources.end())));
}

std::vector<Tensor> Tape::gradient(const Tensor& target, const std::vector<Variable>& sources) {
  return to_vector(gradient(target, PoolVector<GradientSource>(sources.begin(), sources.end())));
}

std::vector<Tensor> Tape::vjp(TensorSpan targets, TensorSpan upstreams,
                              std::initializer_list<GradientSource> sources) {
  return to_vector(vjp(targets, upstreams, std::span(sources.begin(), sources.size())));
}

TensorList Tape::vjp(TensorSpan targets, TensorSpan upstreams,
                     std::span<const GradientSource> sources) {
  if (targets.size() != upstreams.size()) {
    fail("vjp: got {} upstream gradient(s) for {} target(s); pass one for each", upstreams.size(),
         targets.size());
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    if (targets[i].shape() != upstreams[i].shape() || targets[i].dtype() != upstreams[i].dtype()) {
      fail(
          "vjp: target {} is {}, but its upstream gradient is {}; give it the same shape and dtype",
          i, targets[i].spec(), upstreams[i].spec());
    }
  }
  return or_zeros(recording_->gradients(targets, upstreams, sources), sources);
}

bool Tape::watches(const Variable& variable) const {
  return recording_->slot_of(variable.id()) != detail::untracked;
}

}  // namespace tandem
