#include "tandem/bench/micro/op_cases.h"

#include "tandem/bench/micro/stages.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

// The gradients of the op's float inputs, then its output, which a graph would otherwise drop. The
// last input is the upstream gradient.
auto with_backward(const decltype(OpSample::call)& call) {
  return [call](const TensorList& inputs) {
    Tape tape;
    PoolVector<GradientSource> sources;
    for (const Tensor& input : std::span(inputs).first(inputs.size() - 1)) {
      if (is_float(input.dtype())) tape.watch(*sources.emplace_back(input).tensor);
    }
    Tensor output = call(TensorList(inputs.begin(), inputs.end() - 1));
    TensorList results = tape.vjp({output}, {inputs.back()}, sources);
    results.push_back(std::move(output));
    return results;
  };
}

MicroCase case_of(const auto& call, const TensorList& inputs, Mode mode) {
  if (is_traced(mode)) {
    return {[traced = trace(call, mode), inputs](int64_t count) {
      for (int64_t i = 0; i < count; ++i) traced(inputs);
      sync();
    }};
  }
  return {[=](int64_t count) {
    std::optional<AsyncScope> queued;
    if (mode == Mode::async) queued.emplace();
    for (int64_t i = 0; i < count; ++i) call(inputs);
    sync();
  }};
}

}  // namespace

std::vector<MicroCase> cases_of(const OpSample& sample, const std::vector<Mode>& modes) {
  std::vector<MicroCase> cases{kernels_of(sample)};
  for (const Mode mode : modes) cases.push_back(case_of(sample.call, sample.inputs, mode));
  if (sample.has_gradient) {
    TensorList inputs = sample.inputs;
    inputs.push_back(ones_like(sample.call(sample.inputs)));
    for (const Mode mode : modes)
      cases.push_back(case_of(with_backward(sample.call), inputs, mode));
  }
  return cases;
}

}  // namespace tandem::bench
