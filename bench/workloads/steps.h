// What the workloads share.
#pragma once

#include "tandem/bench/study/internal/harness.h"
#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/nn/optimizers.h"
#include "tandem/models/nn/transformer.h"

namespace tandem::bench {

using Forward = std::function<Tensor(const Tensor&)>;
/// From the model's output and all of the step's inputs.
using Loss = std::function<Tensor(const Tensor&, const TensorList&)>;

/// A step that calls `forward` on input 0, takes the loss and updates, traced as `scope` says:
/// "forward", "split" or "step".
Subject training_step(const Forward& forward, const Loss& loss,
                      const std::shared_ptr<const nn::Optimizer>& optimizer,
                      const std::string& scope, TensorList inputs);

/// Inference, or training with plain SGD on labels that are random or the second `--input`.
Workload classifier_workload(const nn::AnyModule& model, const Forward& forward,
                             const Tensor& input, const Shape& labels_shape, int64_t classes,
                             const WorkloadOptions& options);

/// Inference, or training with plain SGD. Where the first output is [batch,classes], the loss is
/// the cross-entropy of random labels; otherwise it is each float output's mean square.
Workload network_workload(const std::vector<nn::NamedVariable>& state, const Step& forward,
                          TensorList inputs, const WorkloadOptions& options);

Tensor load_float_input(const std::string& path);
/// The first `--input`, as i64 [batch,positions].
Tensor load_tokens(const WorkloadOptions& options, int64_t vocab_size, int64_t max_positions);
void add_cache_state(Workload& workload, const std::vector<nn::KeyValueCache>& cache);
void require_at_most_inputs(const WorkloadOptions& options, size_t count);
/// Throws if `--batch` contradicts the input file.
void require_batch(const WorkloadOptions& options, int64_t batch);
int64_t batch_of(const WorkloadOptions& options);

Workload chain_workload(const WorkloadOptions& options, const Execution& execution);
Workload add_workload(const WorkloadOptions& options, const Execution& execution);
Workload lstm_workload(const WorkloadOptions& options, const Execution& execution);
Workload dqn_workload(const WorkloadOptions& options, const Execution& execution);
Workload gpt_workload(const WorkloadOptions& options, const Execution& execution);
Workload onnx_workload(const WorkloadOptions& options, const Execution& execution);
Workload language_model_workload(const WorkloadOptions& options, const Execution& execution);

nn::AnyModule lstm_model();
nn::AnyModule dqn_model();
nn::AnyModule gpt_model();

}  // namespace tandem::bench
