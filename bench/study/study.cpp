#include "tandem/bench/study/study.h"

namespace tandem {

Study study(const StudyOptions& options, const bench::Subject& subject) {
  Study result{options, "f32", num_threads(), dispatch_delay(), {}, {}};
  const auto floats = std::ranges::find_if(subject.inputs, is_float, &Tensor::dtype);
  if (floats != subject.inputs.end()) result.dtype = to_string(floats->dtype());
  if (!options.parameters) {
    int64_t elements = 0;
    for (const auto& capture : graph_of(subject.step, subject.inputs).variables)
      elements += capture.variable.spec().numel();
    result.options.parameters = elements;
  }
  std::vector<bench::Variant> variants;
  variants.reserve(options.modes.size());
  for (const Mode mode : options.modes) variants.push_back({mode, options.trace});
  if (!variants.empty()) result.runs = bench::measure(subject, variants, options.measure);
  if (options.profiles) result.profile = bench::profile(subject, options.measure);
  return result;
}

}  // namespace tandem
