// A Hugging Face folder as a workload: one decoded token.
#include "tandem/models/language/language_model.h"

#include "tandem/bench/workloads/steps.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

Tensor context_for(const WorkloadOptions& options, const Execution& execution,
                   const DecoderOptions& size) {
  constexpr int64_t usual_positions = 128;
  require_at_most_inputs(options, 1);
  return options.inputs.empty()
             ? randint(0, size.vocab_size,
                       {batch_of(options), std::min(usual_positions, size.max_positions)},
                       Generator(~execution.seed))
             : load_tokens(options, size.vocab_size, size.max_positions);
}

// As if none were quantised.
int64_t count_weights(const Decoder& network) {
  const nn::ShapesOnly shapes_only;
  return detail::count_parameters(Decoder(network.options).state());
}

}  // namespace

bool is_model_folder(const std::string& name) {
  const auto others = other_workloads();
  std::error_code ignored;
  return zoo::find_model(name) == nullptr &&
         std::ranges::find(others, name, &WorkloadInfo::name) == others.end() &&
         std::filesystem::is_directory(name, ignored);
}

// All tokens but the last fill the cache, and each iteration decodes the last.
Workload language_model_workload(const WorkloadOptions& options, const Execution& execution) {
  if (options.trains() || options.is_for_export || !options.model.weights.empty() ||
      options.model.image_size || !options.dims.empty()) {
    throw UsageError(
        fmt::format("{} is a model folder, which can only decode, and takes no --weights, "
                    "--image-size or --dim",
                    options.model.name));
  }
  const Decoder network =
      load_language_model(options.model.name, execution.weight_format()).network;
  const Tensor tokens = context_for(options, execution, network.options);
  const int64_t last = tokens.size(1) - 1;
  const Decoder::Cache cache =
      network.make_cache(tokens.size(0), last + 1, execution.autocast().value_or(f32));
  if (last > 0) network(slice(tokens, 1, 0, last), cache, tensor(int64_t{0}));
  const Step decode = [=](const TensorList& inputs) {
    return TensorList{network.logits(network(inputs[0], cache, inputs[1]))};
  };
  Workload workload;
  workload.options.batch = tokens.size(0);
  workload.options.parameters = count_weights(network);
  workload.subject = {decode, {contiguous(slice(tokens, 1, last, last + 1)), tensor(last)}};
  workload.state = network.state();
  add_cache_state(workload, cache);
  return workload;
}

}  // namespace tandem::bench
