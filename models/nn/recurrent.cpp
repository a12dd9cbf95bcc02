#include "tandem/models/nn/recurrent.h"

#include <cmath>

#include "tandem/models/nn/init.h"
#include "tandem/models/nn/internal/recurrence.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/create.h"
#include "tandem/ops/internal/rules.h"
#include "tandem/ops/join.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/random.h"
#include "tandem/ops/view.h"

namespace tandem::nn {
namespace {

// Between steps, a state may have more bits than the weights.
recurrence::Function state_times(Tensor weight, Tensor bias = {}) {
  return [weight = std::move(weight), bias = std::move(bias)](const Tensor& x) {
    return linear(cast(x, weight.dtype()), weight, bias);
  };
}

recurrence::Function input_times(Tensor weight, Tensor bias) {
  return [weight = std::move(weight), bias = std::move(bias)](const Tensor& x) {
    return linear(x, weight, bias);
  };
}

recurrence::Pass lstm_pass(const RecurrentLayers::Weights& own) {
  recurrence::LstmCell cell{state_times(own.weight_hh)};
  if (own.weight_hr) cell.projection = state_times(*own.weight_hr);
  const Tensor bias = own.bias_ih && own.bias_hh ? *own.bias_ih + *own.bias_hh : Tensor();
  return {input_times(own.weight_ih, bias), cell};
}

recurrence::Pass gru_pass(const RecurrentLayers::Weights& own) {
  return {input_times(own.weight_ih, own.bias_ih ? own.bias_ih->value() : Tensor()),
          recurrence::GruCell{
              state_times(own.weight_hh, own.bias_hh ? own.bias_hh->value() : Tensor())}};
}

}  // namespace

RecurrentLayers::RecurrentLayers(Kind kind, int64_t input_size, int64_t hidden_size,
                                 const RecurrentOptions& options)
    : input_size(input_size), hidden_size(hidden_size), options(options), kind_(kind) {
  if (input_size < 1 || hidden_size < 1 || options.num_layers < 1) {
    fail("{}: got input_size {}, hidden_size {} and num_layers {}; each must be at least 1", name(),
         input_size, hidden_size, options.num_layers);
  }
  if (options.proj_size < 0 || options.proj_size >= (kind == Kind::lstm ? hidden_size : 1)) {
    fail("{}: proj_size is {}; use 0, or for an LSTM less than its hidden_size", name(),
         options.proj_size);
  }
  if (options.dropout < 0 || options.dropout > 1)
    fail("{}: dropout is {}; use 0 to 1", name(), options.dropout);
  const int64_t gates = (kind == Kind::lstm ? 4 : 3) * hidden_size;
  const auto drawn = [&](const Shape& shape) {
    return Variable(
        init::uniform(shape, 1 / std::sqrt(static_cast<double>(hidden_size)), options.dtype));
  };
  for (int64_t pass = 0; pass < options.num_layers * directions(); ++pass) {
    const int64_t inputs = pass < directions() ? input_size : directions() * output_size();
    Weights own{drawn({gates, inputs}), drawn({gates, output_size()})};
    if (options.bias) {
      own.bias_ih.emplace(drawn({gates}));
      own.bias_hh.emplace(drawn({gates}));
    }
    if (options.proj_size > 0) own.weight_hr.emplace(drawn({options.proj_size, hidden_size}));
    weights.push_back(std::move(own));
  }
}

void RecurrentLayers::list_weights(Members& m) {
  for (int64_t pass = 0; Weights & own : weights) {
    const std::string suffix =
        fmt::format("_l{}{}", pass / directions(), pass % directions() == 0 ? "" : "_reverse");
    m("weight_ih" + suffix, own.weight_ih);
    m("weight_hh" + suffix, own.weight_hh);
    m("bias_ih" + suffix, own.bias_ih);
    m("bias_hh" + suffix, own.bias_hh);
    m("weight_hr" + suffix, own.weight_hr);
    ++pass;
  }
}

// With an axis for the batch, as `x` has by now.
Tensor RecurrentLayers::start_of(size_t part, const Tensor& given, const Tensor& x,
                                 bool has_batch) const {
  Shape shape{std::ssize(weights), x.size(1), part == 0 ? output_size() : hidden_size};
  if (!given.defined()) return full_like(Spec(x.dtype(), shape, x.device()), 0);
  if (!has_batch) shape.erase(1);
  if (given.shape() != shape || !is_float(given.dtype())) {
    fail("{}: the state has {}, but this input needs {}, with layers and directions first", name(),
         given.spec(), Spec(x.dtype(), shape));
  }
  return has_batch ? given : expand_dims(given, 1);
}

Tensor RecurrentLayers::run(Tensor x, std::span<Tensor> state, const Tensor& lengths,
                            bool is_training) const {
  if (x.rank() < 2 || x.rank() > 3 || x.size(-1) != input_size || !is_float(x.dtype())) {
    fail("{}: got {}, but needs floats of shape [{},{}]", name(), x.spec(),
         options.batch_first ? "batch,steps" : "steps,batch", input_size);
  }
  const bool has_batch = x.rank() == 3;
  x = !has_batch ? expand_dims(x, 1) : options.batch_first ? swapaxes(x, 0, 1) : x;
  if (lengths.defined() && (lengths.shape() != Shape{x.size(1)} || !is_integer(lengths.dtype()))) {
    fail("{}: the lengths are {}; pass an integer for each of the {} samples", name(),
         lengths.spec(), x.size(1));
  }
  for (size_t part = 0; part < state.size(); ++part)
    state[part] = start_of(part, state[part], x, has_batch);

  std::vector<std::vector<Tensor>> ends(state.size());
  std::vector<Tensor> outputs;
  for (int64_t index = 0; const Weights& own : weights) {
    recurrence::Pass pass = kind_ == Kind::lstm ? lstm_pass(own) : gru_pass(own);
    pass.is_reversed = !outputs.empty();
    recurrence::State start;
    for (const Tensor& part : state) start.push_back(part[index]);
    auto [output, last] = recurrence::run(pass, x, std::move(start), lengths);
    for (size_t part = 0; part < state.size(); ++part) ends[part].push_back(last[part]);
    outputs.push_back(std::move(output));
    if (++index % directions() != 0) continue;
    x = options.bidirectional ? concat(outputs, 2) : outputs[0];
    outputs.clear();
    if (is_training && options.dropout > 0 && index < std::ssize(weights))
      x = dropout(x, options.dropout);
  }

  for (size_t part = 0; part < state.size(); ++part)
    state[part] = has_batch ? stack(ends[part]) : squeeze(stack(ends[part]), 1);
  if (!options.return_sequences) {
    const Tensor last = concat(std::vector(ends[0].end() - directions(), ends[0].end()), 1);
    return has_batch ? last : squeeze(last, 0);
  }
  return !has_batch ? squeeze(x, 1) : options.batch_first ? swapaxes(x, 0, 1) : x;
}

LSTM::LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options)
    : RecurrentLayers(Kind::lstm, input_size, hidden_size, options) {}

std::pair<Tensor, LSTM::State> LSTM::forward(const Tensor& x, const State& start,
                                             const Tensor& lengths) const {
  std::array state{start.first, start.second};
  const Tensor output = run(x, state, lengths, is_training());
  return {output, {state[0], state[1]}};
}

GRU::GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options)
    : RecurrentLayers(Kind::gru, input_size, hidden_size, options) {}

std::pair<Tensor, GRU::State> GRU::forward(const Tensor& x, const State& start,
                                           const Tensor& lengths) const {
  Tensor state = start;
  const Tensor output = run(x, {&state, 1}, lengths, is_training());
  return {output, state};
}

}  // namespace tandem::nn
