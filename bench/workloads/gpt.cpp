// gpt-tiny: one decoded token, or one training step on whole sequences.
#include "tandem/bench/workloads/steps.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr zoo::GptOptions size;

Tensor tokens_for(const WorkloadOptions& options, const Execution& execution) {
  if (options.inputs.empty())
    return randint(0, size.vocab_size, {batch_of(options), size.max_positions},
                   Generator(~execution.seed));
  return load_tokens(options, size.vocab_size, size.max_positions);
}

}  // namespace

nn::AnyModule gpt_model() { return zoo::Gpt(); }

// To infer, all tokens but the last fill the cache, and each iteration decodes the last.
Workload gpt_workload(const WorkloadOptions& options, const Execution& execution) {
  const Tensor tokens = tokens_for(options, execution);
  nn::AnyModule any =
      detail::make_model(gpt_model, first_weights(options.model.weights, execution));
  if (options.trains())
    return classifier_workload(any, any, tokens, tokens.shape(), size.vocab_size, options);

  require_at_most_inputs(options, 1);
  const zoo::Gpt model = any.as<zoo::Gpt>();
  const zoo::Gpt::Cache cache =
      model.make_cache(tokens.size(0), execution.autocast().value_or(f32));
  const int64_t last = tokens.size(1) - 1;
  model(slice(tokens, 1, 0, last), cache, tensor(int64_t{0}));
  const Step decode = [=](const TensorList& inputs) {
    return TensorList{cast(model(inputs[0], cache, inputs[1]), f32)};
  };
  Workload workload;
  workload.options.batch = tokens.size(0);
  workload.options.parameters = detail::count_parameters(any.state());
  workload.subject = {decode, {contiguous(slice(tokens, 1, last, last + 1)), tensor(last)}};
  workload.state = any.state();
  add_cache_state(workload, cache);
  return workload;
}

}  // namespace tandem::bench
