// Runs a plan, step by step.
#include "tandem/graph/internal/cuts.h"
#include "tandem/graph/internal/step_budgets.h"
#include "tandem/graph/internal/tracer.h"
#include "tandem/models/io/internal/origin.h"
#include "tandem/models/onnx/internal/plan.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

constexpr size_t max_unrolled_steps = 200'000;
constexpr int64_t most_numbers_in_a_signature = 64;

// In a trace, an argument that shapes are computed from joins the signature, which saves cuts. So
// does a flag or a count that decides which steps run. Those can also be chosen as the graph runs,
// so it is no error if its value cannot be had.
Tensor specialized_if_setting(const Tensor& x, const Value& value) {
  const bool is_size = value.is_read_on_host && x.numel() <= most_numbers_in_a_signature;
  const bool is_flag = value.decides_steps && x.numel() == 1 && !is_float(x.dtype());
  if (!is_tracing() || (!is_size && !is_flag)) return x;
  try {
    const Tensor known = detail::GraphTracer::current().known_values(x);
    return known.defined() ? known : x;
  } catch (const Error&) {
    if (is_size) throw;
    return x;
  }
}

// A copy that release 1.0 trained apart from its weight keeps what they came to differ by.
Tensor with_offset(const Tensor& tied, const Variable& weight, int64_t index) {
  const detail::Origin* origin = detail::origin_of(weight);
  if (origin == nullptr) return tied;
  const detail::TiedCopy& copy = origin->copies[index];
  if (!copy.has_offset.get() || !copy.offset) return tied;
  return cast(cast(tied, copy.offset->dtype()) + *copy.offset, tied.dtype());
}

class Interpreter {
 public:
  Interpreter(const Plan& plan, std::span<const Variable> variables, bool is_training)
      : plan_(&plan),
        computed_(plan.values.size()),
        variables_(variables),
        is_training_(is_training) {}

  TensorList run(std::span<const Tensor> inputs) {
    for (const size_t id : plan_->given_values) {
      const Value& value = plan_->values[id];
      if (const Tensor& x = inputs[value.input]; x.defined())
        computed_[id] = specialized_if_setting(x, value);
    }
    run_body(0);
    TensorList results;
    for (const size_t id : plan_->results()) results.push_back(read(id));
    return results;
  }

 private:
  class BodiesOfStep final : public Subgraphs {
   public:
    BodiesOfStep(Interpreter& owner, const Step& step) : owner_(&owner), step_(&step) {
      if (step.bodies.empty()) return;
      const Body& first = owner.plan_->bodies[step.bodies[0]];
      declared = first.declared.get();
      is_read_on_host = first.is_read_on_host;
    }

    TensorList run(size_t index, TensorList arguments) const override {
      return owner_->run_subgraph(step_->bodies[index], std::move(arguments));
    }

   private:
    Interpreter* owner_;
    const Step* step_;
  };

  Tensor read(size_t id) const {
    const Value& value = plan_->values[id];
    if (computed_[id].defined()) return computed_[id];
    return value.variable >= 0 ? variables_[value.variable].value() : value.stored;
  }

  Source source_of(size_t id) const {
    const Value& value = plan_->values[id];
    if (computed_[id].defined()) return {};
    return {value.variable >= 0 ? &variables_[value.variable] : nullptr, value.stored.defined()};
  }

  TensorList run_subgraph(size_t index, TensorList arguments) {
    const Body& body = plan_->bodies[index];
    if (is_tracing()) traced_steps_ += body.steps.size() + 1;
    if (traced_steps_ > plan_->steps.size() + max_unrolled_steps) {
      fail("its loops unroll to over {} nodes in a trace; run the model eagerly",
           max_unrolled_steps);
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (body.arguments[i] != 0) computed_[body.arguments[i]] = std::move(arguments[i]);
    }
    run_body(index);
    TensorList results;
    for (const size_t id : body.results) results.push_back(std::exchange(computed_[id], {}));
    return results;
  }

  void run_body(size_t body) {
    for (const size_t index : plan_->bodies[body].steps) {
      const Step& step = plan_->steps[index];
      try {
        run_step(step);
      } catch (const Error&) {
        rethrow_at(fmt::format("in the {} node '{}'", step.node.op, step.node.name));
      }
      // A value from outside stays, as this body may run again.
      for (const size_t id : step.inputs) {
        const Value& value = plan_->values[id];
        if (std::cmp_equal(value.last_step, index) && value.body == body) computed_[id] = {};
      }
    }
  }

  // Constants and shapes stay on the host until they meet a tensor that is not.
  void run_step(const Step& step) {
    TensorList operands;
    PoolVector<Source> sources;
    Device device = cpu();
    for (const size_t id : step.inputs) {
      Tensor& operand = operands.emplace_back(read(id));
      sources.push_back(source_of(id));
      if (!operand.defined()) continue;
      if (device.is_cpu()) device = operand.device();
      if (operands.size() <= step.op->first_host_input || !is_tracing()) continue;
      // What is computed from it later then needs no cut of its own.
      operand = specialize(operand);
      if (computed_[id].defined()) computed_[id] = operand;
    }
    for (size_t i = 0; i < std::min(operands.size(), step.op->first_host_input); ++i) {
      if (operands[i].defined() && operands[i].rank() > 0) operands[i] = operands[i].to(device);
    }
    const DeviceScope beside(device);
    std::optional<NameScope> scope;
    if (detail::wants_names()) scope.emplace(step.node.name);
    const BodiesOfStep bodies(*this, step);
    Outputs made = step.op->run({step.node, step.node.opset, operands, sources, is_training_,
                                 plan_->is_training_file, &bodies, &sequence_items_});
    if (step.tied_copy >= 0) {
      const Variable& weight = variables_[plan_->values[step.inputs[0]].variable];
      made[0] = with_offset(made[0], weight, step.tied_copy);
    }
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      if (step.outputs[i] == 0 || plan_->values[step.outputs[i]].last_step < 0) continue;
      if (i >= made.size() || !made[i].defined()) fail("it has no output {}", i);
      computed_[step.outputs[i]] = std::move(made[i]);
    }
  }

  const Plan* plan_;
  TensorList computed_;
  TensorList sequence_items_;
  std::span<const Variable> variables_;
  bool is_training_;
  size_t traced_steps_ = 0;
};

}  // namespace

TensorList run_plan(const Plan& plan, std::span<const Tensor> inputs,
                    std::span<const Variable> variables, bool is_training) {
  return Interpreter(plan, variables, is_training).run(inputs);
}

void rethrow_at(std::string_view place) {
  try {
    throw;
  } catch (const detail::NeedsSteps&) {
    throw;
  } catch (const detail::NeedsArgument&) {
    throw;
  } catch (const OutOfMemory& error) {
    fail<OutOfMemory>("{}: {}", place, error.what());
  } catch (const detail::NeedsValues& error) {
    fail<detail::NeedsValues>("{}: {}", place, error.what());
  } catch (const Error& error) {
    fail("{}: {}", place, error.what());
  }
}

}  // namespace tandem::onnx_format
