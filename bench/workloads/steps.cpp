#include "tandem/bench/workloads/steps.h"

#include "tandem/bench/study/internal/harness.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr int64_t default_training_batch = 16;
constexpr double learning_rate = 1e-3;

using Update = std::function<void(const TensorList& gradients)>;

using LossOfAll = std::function<Tensor(const TensorList& outputs, const TensorList& inputs)>;

// The model takes the first `model_inputs` of the step's inputs.
Subject training_subject(const Step& forward, size_t model_inputs, const LossOfAll& loss,
                         const std::shared_ptr<const nn::Optimizer>& optimizer,
                         const std::string& scope, TensorList inputs) {
  const auto step_of = [=, parameters = optimizer->parameters()](const Step& model,
                                                                 const Update& update) -> Step {
    return [=](const TensorList& all) {
      Tape tape;
      const Tensor value = loss(model({all.data(), all.data() + model_inputs}), all);
      update(
          tape.gradient(value, PoolVector<GradientSource>(parameters.begin(), parameters.end())));
      return TensorList{value};
    };
  };
  const Update update = [optimizer](const TensorList& gradients) { optimizer->step(gradients); };
  Subject subject{step_of(forward, update), std::move(inputs)};
  if (scope == "step") return subject;
  subject.trace_parts = [=](const Variant& variant) {
    const auto traced = trace(forward, variant.mode, variant.options);
    const Update own_update =
        scope == "split" ? Update(trace(update, variant.mode, variant.options)) : update;
    return TracedStep{step_of(traced, own_update), [traced] { return traced.stats().plan; }};
  };
  return subject;
}

Tensor mean_squares(const TensorList& outputs, const TensorList& /*inputs*/) {
  Tensor total = zeros({});
  for (const Tensor& output : outputs) {
    if (is_float(output.dtype())) total += mean(square(cast(output, f32)));
  }
  return total;
}

}  // namespace

Subject training_step(const Forward& forward, const Loss& loss,
                      const std::shared_ptr<const nn::Optimizer>& optimizer,
                      const std::string& scope, TensorList inputs) {
  return training_subject(
      [forward](const TensorList& own) { return TensorList{forward(own[0])}; }, 1,
      [loss](const TensorList& outputs, const TensorList& all) { return loss(outputs[0], all); },
      optimizer, scope, std::move(inputs));
}

Workload network_workload(const std::vector<nn::NamedVariable>& state, const Step& forward,
                          TensorList inputs, const WorkloadOptions& options) {
  const bool is_batched = !inputs.empty() && inputs[0].rank() > 0;
  Workload workload{
      {.batch = is_batched ? inputs[0].size(0) : 1, .parameters = detail::count_parameters(state)},
      {forward, inputs},
      state};
  if (!options.trains()) return workload;
  std::vector<Variable> parameters;
  for (const auto& [name, variable] : state) {
    if (variable.trainable()) parameters.push_back(variable);
  }
  if (parameters.empty()) fail("{}: has no weights to train", options.model.name);
  const size_t model_inputs = inputs.size();
  const Graph graph = graph_of(forward, inputs);
  LossOfAll loss = mean_squares;
  if (const Spec& first = graph.values[graph.results[0]];
      is_float(first.dtype()) && first.rank() == 2 && first.shape()[1] > 1) {
    inputs.push_back(randint(0, first.shape()[1], {first.shape()[0]}));
    loss = [](const TensorList& outputs, const TensorList& all) {
      return cross_entropy(outputs[0], all.back());
    };
  }
  workload.subject = training_subject(forward, model_inputs, loss,
                                      std::make_shared<nn::SGD>(parameters, learning_rate),
                                      options.trace_scope, std::move(inputs));
  return workload;
}

Workload classifier_workload(const nn::AnyModule& model, const Forward& forward,
                             const Tensor& input, const Shape& labels_shape, int64_t classes,
                             const WorkloadOptions& options) {
  require_at_most_inputs(options, options.trains() ? 2 : 1);
  Workload workload{{.batch = input.size(0), .parameters = detail::count_parameters(model.state())},
                    {},
                    model.state()};
  model.train(options.trains());
  if (!options.trains()) {
    workload.subject = {[=](const TensorList& inputs) { return TensorList{forward(inputs[0])}; },
                        {input}};
    return workload;
  }
  const Tensor labels =
      options.inputs.size() == 2 ? load_npy(options.inputs[1]) : randint(0, classes, labels_shape);
  const Loss loss = [](const Tensor& logits, const TensorList& inputs) {
    return cross_entropy(logits, inputs[1]);
  };
  workload.subject =
      training_step(forward, loss, std::make_shared<nn::SGD>(model.parameters(), learning_rate),
                    options.trace_scope, {input, labels});
  return workload;
}

Tensor load_float_input(const std::string& path) {
  const Tensor input = load_npy(path);
  if (!is_float(input.dtype()) || input.numel() == 0) {
    fail(
        "{}: holds {}, but the input must be floats, and not empty; --input is not preprocessed, "
        "so scale it and save it as float32",
        path, input.spec());
  }
  if (input.dtype() != f32) warn(fmt::format("{}: {} is cast to f32", path, input.spec()));
  return cast(input, f32).to(default_device());
}

Tensor load_tokens(const WorkloadOptions& options, int64_t vocab_size, int64_t max_positions) {
  const Tensor tokens = load_npy(options.inputs[0]);
  if (!is_integer(tokens.dtype()) || tokens.rank() != 2 || tokens.numel() == 0 ||
      tokens.size(1) > max_positions || min(tokens).item<int64_t>() < 0 ||
      max(tokens).item<int64_t>() >= vocab_size) {
    fail(
        "{}: holds {}, but {} takes integers from 0 to {}, as [batch,positions] with at most {} "
        "positions",
        options.inputs[0], tokens.spec(), options.model.name, vocab_size - 1, max_positions);
  }
  require_batch(options, tokens.size(0));
  return cast(tokens, i64).to(default_device());
}

void add_cache_state(Workload& workload, const std::vector<nn::KeyValueCache>& cache) {
  for (size_t i = 0; i < cache.size(); ++i) {
    workload.state.push_back({fmt::format("cache.{}.keys", i), cache[i].keys});
    workload.state.push_back({fmt::format("cache.{}.values", i), cache[i].values});
  }
}

void require_at_most_inputs(const WorkloadOptions& options, size_t count) {
  if (options.inputs.size() > count) {
    throw UsageError(fmt::format("{} takes {} --input file(s) with --task {}, not {}",
                                 options.model.name, count, options.task, options.inputs.size()));
  }
}

void require_batch(const WorkloadOptions& options, int64_t batch) {
  if (options.batch.value_or(batch) != batch) {
    fail("{}: holds a batch of {}, but --batch is {}; leave --batch out", options.inputs[0], batch,
         options.batch.value_or(0));
  }
}

int64_t batch_of(const WorkloadOptions& options) {
  return options.batch.value_or(options.trains() ? default_training_batch : 1);
}

}  // namespace tandem::bench
