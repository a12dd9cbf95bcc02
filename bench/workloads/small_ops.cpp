// Workloads of many small ops, where dispatch matters.
#include "tandem/bench/workloads/steps.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

constexpr int64_t default_chain_elements = int64_t{1} << 22;

Tensor chain(const Tensor& x) {
  Tensor y = x * 1.5F;
  y = y + 0.25F;
  y = relu(y);
  y = y * x;
  y = y - 0.5F;
  y = abs(y);
  y = y * 0.75F;
  return y + x;
}

Tensor elements_for(const WorkloadOptions& options, const Execution& execution,
                    int64_t usual_count) {
  if (!options.model.weights.empty() || options.trace_scope != "step") {
    throw UsageError(
        fmt::format("{} has no model; leave out --weights and --trace-scope", options.model.name));
  }
  require_at_most_inputs(options, 1);
  const Tensor x = options.inputs.empty() ? randn({options.batch.value_or(usual_count)}, f32,
                                                  Generator(execution.seed))
                                          : load_float_input(options.inputs[0]);
  require_batch(options, x.numel());
  return cast(x, float_dtype(execution.dtype));
}

// One cell, unrolled over the steps, with PyTorch's order of gates.
struct Lstm : nn::Module<Lstm> {
  static constexpr int64_t steps = 32, features = 16, width = 32, classes = 10;

  void members(nn::Members& m) {
    m("input", input);
    m("recurrent", recurrent);
    m("output", output);
  }

  Tensor forward(const Tensor& x) const {
    Tensor hidden = zeros({x.size(0), width});
    Tensor cell = hidden;
    for (int64_t t = 0; t < x.size(1); ++t) {
      const Tensor gates = input(squeeze(slice(x, 1, t, t + 1), 1)) + recurrent(hidden);
      const auto gate = [&](int64_t index) {
        return slice(gates, 1, index * width, (index + 1) * width);
      };
      cell = sigmoid(gate(1)) * cell + sigmoid(gate(0)) * tanh(gate(2));
      hidden = sigmoid(gate(3)) * tanh(cell);
    }
    return output(hidden);
  }

  nn::Linear input{features, 4 * width};
  nn::Linear recurrent{width, 4 * width};
  nn::Linear output{width, classes};
};

}  // namespace

Workload chain_workload(const WorkloadOptions& options, const Execution& execution) {
  if (options.trains()) throw UsageError("chain has no weights; leave out --task train");
  const Tensor x = elements_for(options, execution, default_chain_elements);
  return {{.batch = x.numel(), .parameters = 0},
          {[](const TensorList& inputs) { return TensorList{chain(inputs[0])}; }, {x}}};
}

Workload add_workload(const WorkloadOptions& options, const Execution& execution) {
  const Tensor x = elements_for(options, execution, 1);
  if (options.trains() && x.numel() != 1)
    throw UsageError("add trains on one element; leave out --batch");
  const Step infer = [](const TensorList& inputs) { return TensorList{inputs[0] + inputs[1]}; };
  const Step train = [](const TensorList& inputs) {
    Tape tape;
    tape.watch(inputs[0]);
    return TensorList{tape.gradient(inputs[0] + inputs[1], inputs[0])};
  };
  return {{.batch = x.numel(), .parameters = 0},
          {options.trains() ? train : infer, {x, ones_like(x)}}};
}

nn::AnyModule lstm_model() { return Lstm(); }

Workload lstm_workload(const WorkloadOptions& options, const Execution& execution) {
  const Tensor x = options.inputs.empty() ? randn({batch_of(options), Lstm::steps, Lstm::features},
                                                  f32, Generator(~execution.seed))
                                          : load_float_input(options.inputs[0]);
  if (x.rank() != 3 || x.size(2) != Lstm::features)
    fail("{}: holds {}, but lstm takes [batch,steps,{}]; reshape it", options.inputs[0], x.spec(),
         Lstm::features);
  require_batch(options, x.size(0));
  const nn::AnyModule model =
      detail::make_model(lstm_model, first_weights(options.model.weights, execution));
  return classifier_workload(model, model, x, {x.size(0)}, Lstm::classes, options);
}

}  // namespace tandem::bench
