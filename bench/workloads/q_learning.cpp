#include "tandem/bench/workloads/q_learning.h"

#include "tandem/bench/study/internal/harness.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

Tensor picked_row_by_row(const Tensor& q, const Tensor& actions) {
  TensorList values;
  for (int64_t row = 0; row < q.size(0); ++row) {
    values.push_back(slice_at(slice(q, 0, row, row + 1), 1, slice(actions, 0, row, row + 1), 1));
  }
  return concat(values);
}

}  // namespace

nn::AnyModule q_network(int64_t features, int64_t actions) {
  return nn::Sequential{nn::Linear(features, 150), nn::ReLU(), nn::Linear(150, 100), nn::ReLU(),
                        nn::Linear(100, actions)};
}

Subject q_update(const nn::AnyModule& online, const nn::AnyModule& target, double discount,
                 bool is_sliced, const std::string& trace_scope) {
  const Loss loss = [=](const Tensor& q, const TensorList& inputs) {
    const Tensor wanted = [&] {
      const NoGrad no_grad;
      return inputs[2] + discount * (1 - inputs[4]) * max(target(inputs[3]), 1);
    }();
    const Tensor taken =
        is_sliced ? picked_row_by_row(q, inputs[1]) : gather(q, expand_dims(inputs[1], 1), 1);
    return mean(square(squeeze(taken, 1) - wanted));
  };
  return training_step(online, loss, std::make_shared<nn::Adam>(online.parameters(), 1e-3),
                       trace_scope, {});
}

nn::AnyModule dqn_model() { return q_network(64, 4); }

Workload dqn_workload(const WorkloadOptions& options, const Execution& execution) {
  require_at_most_inputs(options, 0);
  const int64_t batch = options.batch.value_or(default_dqn_batch);
  const nn::AnyModule online =
      detail::make_model(dqn_model, first_weights(options.model.weights, execution));
  Workload workload{
      {.task = "train", .batch = batch, .parameters = detail::count_parameters(online.state())},
      q_update(online, online.clone(), 0.9, options.model.name == "dqn-sliced",
               options.trace_scope),
      online.state()};
  const Generator noise(~execution.seed);
  workload.subject.inputs = {rand({batch, 64}, f32, noise), randint(0, 4, {batch}, noise),
                             randn({batch}, f32, noise), rand({batch, 64}, f32, noise),
                             cast(rand({batch}, f32, noise) < 0.1, f32)};
  return workload;
}

}  // namespace tandem::bench
