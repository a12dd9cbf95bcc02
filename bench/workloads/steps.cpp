#include "tandem/bench/workloads/steps.h"

#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr int64_t default_training_batch = 16;
constexpr double learning_rate = 1e-3;

using Update = std::function<void(const TensorList& gradients)>;

Step step_of(const Forward& forward, const Loss& loss, const std::vector<Variable>& parameters,
             const Update& update) {
  return [=](const TensorList& inputs) {
    Tape tape;
    const Tensor value = loss(forward(inputs[0]), inputs);
    update(tape.gradient(value, PoolVector<Source>(parameters.begin(), parameters.end())));
    return TensorList{value};
  };
}

}  // namespace

Subject training_step(const Forward& forward, const Loss& loss,
                      const std::shared_ptr<const nn::Optimizer>& optimizer,
                      const std::string& scope, TensorList inputs) {
  const Update update = [optimizer](const TensorList& gradients) { optimizer->step(gradients); };
  Subject subject{step_of(forward, loss, optimizer->parameters(), update), std::move(inputs)};
  if (scope == "step") return subject;
  subject.trace_parts = [=](const Variant& variant) {
    const auto traced = trace(forward, variant.mode, variant.options);
    const Update own_update =
        scope == "split" ? Update(trace(update, variant.mode, variant.options)) : update;
    return TracedStep{step_of(traced, loss, optimizer->parameters(), own_update),
                      [traced] { return traced.stats().plan; }};
  };
  return subject;
}

Workload classifier_workload(const nn::AnyModule& model, const Forward& forward,
                             const Tensor& input, const Shape& labels_shape, int64_t classes,
                             const Flags& flags) {
  require_at_most_inputs(flags, flags.trains() ? 2 : 1);
  Workload workload{
      {.batch = input.size(0), .parameters = count_parameters(model)}, {}, model.state()};
  model.train(flags.trains());
  if (!flags.trains()) {
    workload.subject = {[=](const TensorList& inputs) { return TensorList{forward(inputs[0])}; },
                        {input}};
    return workload;
  }
  const Tensor labels =
      flags.inputs.size() == 2 ? load_npy(flags.inputs[1]) : randint(0, classes, labels_shape);
  const Loss loss = [](const Tensor& logits, const TensorList& inputs) {
    return cross_entropy(logits, inputs[1]);
  };
  workload.subject =
      training_step(forward, loss, std::make_shared<nn::SGD>(model.parameters(), learning_rate),
                    flags.trace_scope, {input, labels});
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

void require_at_most_inputs(const Flags& flags, size_t count) {
  if (flags.inputs.size() > count) {
    throw UsageError(fmt::format("{} takes {} --input file(s) with --task {}, not {}",
                                 flags.workload, count, flags.task, flags.inputs.size()));
  }
}

void require_batch(const Flags& flags, int64_t batch) {
  if (flags.batch.value_or(batch) != batch) {
    fail("{}: holds a batch of {}, but --batch is {}; leave --batch out", flags.inputs[0], batch,
         flags.batch.value_or(0));
  }
}

int64_t batch_of(const Flags& flags) {
  return flags.batch.value_or(flags.trains() ? default_training_batch : 1);
}

}  // namespace tandem::bench
