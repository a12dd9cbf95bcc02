// The workloads on libtorch, from C++. It takes worker.py's arguments and speaks its protocol.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <tandem/models/io/safetensors.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/version.h>

#include "samples.h"

namespace {

using at::Tensor;
using Weights = std::map<std::string, Tensor>;

struct Networks {
  Weights w;
  bool is_training;

  Tensor dense(const std::string& name, const Tensor& x) const {
    const auto bias = w.find(name + ".bias");
    return at::linear(x, w.at(name + ".weight"), bias == w.end() ? Tensor() : bias->second);
  }

  Tensor norm(const std::string& name, const Tensor& x) const {
    return at::batch_norm(x, w.at(name + ".weight"), w.at(name + ".bias"),
                          w.at(name + ".running_mean"), w.at(name + ".running_var"), is_training,
                          0.1, 1e-5, false);
  }

  Tensor unit(const std::string& conv, const std::string& bn, const Tensor& x,
              int64_t stride) const {
    const Tensor& filters = w.at(conv + ".weight");
    return norm(bn, at::conv2d(x, filters, {}, stride, filters.size(2) / 2));
  }

  Tensor cnn(Tensor x) const {
    x = at::max_pool2d(unit("4", "5", at::max_pool2d(unit("0", "1", x, 1).relu_(), 2), 1).relu_(),
                       2);
    return dense("12", norm("10", dense("9", x.flatten(1))).relu_());
  }

  Tensor resnet(Tensor x) const {
    x = at::max_pool2d(unit("conv1", "bn1", x, 2).relu_(), 3, 2, 1);
    for (const auto& [name, unused] : w) {
      if (!name.ends_with(".bn1.bias")) continue;
      const std::string block = name.substr(0, name.size() - 8);
      const bool is_bottleneck = w.contains(block + "bn3.bias");
      const int64_t stride = block.ends_with(".0.") && block != "layer1.0." ? 2 : 1;
      Tensor y = unit(block + "conv1", block + "bn1", x, is_bottleneck ? 1 : stride).relu_();
      y = unit(block + "conv2", block + "bn2", y, is_bottleneck ? stride : 1);
      if (is_bottleneck) y = unit(block + "conv3", block + "bn3", y.relu_(), 1);
      if (w.contains(block + "downsample.0.weight"))
        x = unit(block + "downsample.0", block + "downsample.1", x, stride);
      x = y.add_(x).relu_();
    }
    return dense("fc", at::adaptive_avg_pool2d(x, {1, 1}).flatten(1));
  }

  Tensor lstm(const Tensor& x) const {
    Tensor hidden = at::zeros({x.size(0), 32});
    Tensor cell = hidden;
    for (int64_t t = 0; t < x.size(1); ++t) {
      const auto gates = (dense("input", x.select(1, t)) + dense("recurrent", hidden)).chunk(4, 1);
      cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
      hidden = gates[3].sigmoid() * cell.tanh();
    }
    return dense("output", hidden);
  }

  // With a position it decodes one token, and the cache's last position is that token's.
  Tensor gpt(const Tensor& tokens, const Tensor& position) const {
    const auto normalised = [&](const std::string& name, const Tensor& x) {
      return at::layer_norm(x, x.size(2), w.at(name + ".weight"), w.at(name + ".bias"));
    };
    const Tensor& places = w.at("wpe.weight");
    Tensor x = at::embedding(w.at("wte.weight"), tokens) +
               (position.defined() ? at::embedding(places, position) : places);
    for (const std::string layer : {"0.", "1.", "2.", "3."}) {
      const std::string block = "h." + layer;
      auto parts = dense(block + "attn.c_attn", normalised(block + "ln_1", x))
                       .unflatten(2, {12, -1})
                       .transpose(1, 2)
                       .chunk(3, 1);
      for (int i = 1; i < 3 && position.defined(); ++i) {
        const Tensor& cache = w.at("cache." + layer + (i == 1 ? "keys" : "values"));
        cache.slice(2, -1).copy_(parts[i]);
        parts[i] = cache;
      }
      const Tensor attended = at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                               !position.defined());
      x = x + dense(block + "attn.c_proj", attended.transpose(1, 2).flatten(2));
      const Tensor hidden = dense(block + "mlp.c_fc", normalised(block + "ln_2", x));
      x = x + dense(block + "mlp.c_proj", at::gelu(hidden, "tanh"));
    }
    return at::linear(normalised("ln_f", x), w.at("wte.weight"));
  }

  Tensor q_values(const Tensor& x) const {
    return dense("4", dense("2", dense("0", x).relu_()).relu_());
  }

  Tensor q_loss(const std::vector<Tensor>& in, const Networks& target, bool is_sliced) const {
    const Tensor q = q_values(in[0]);
    std::vector<Tensor> rows;
    for (int64_t row = 0; is_sliced && row < q.size(0); ++row) rows.push_back(q[row][in[1][row]]);
    const Tensor taken = is_sliced ? at::stack(rows) : q.gather(1, in[1].unsqueeze(1)).squeeze(1);
    return at::mse_loss(taken, in[2] + 0.9 * (1 - in[4]) * target.q_values(in[3]).amax(1));
  }

  std::function<Tensor()> forward(const std::string& name, const std::vector<Tensor>& in) const {
    if (name == "add") return [&] { return in[0] + in[1]; };
    if (name == "chain")
      return [&] { return ((in[0] * 1.5 + 0.25).relu() * in[0] - 0.5).abs() * 0.75 + in[0]; };
    if (name == "mlp") return [&] { return dense("3", dense("1", in[0].flatten(1)).relu_()); };
    if (name == "cnn") return [&] { return cnn(in[0]); };
    if (name == "lstm") return [&] { return lstm(in[0]); };
    if (name == "gpt-tiny") return [&] { return gpt(in[0], is_training ? Tensor() : in[1]); };
    return [&] { return resnet(in[0]); };
  }
};

std::function<Tensor()> training(const std::function<Tensor()>& loss, const Weights& weights,
                                 bool is_adam) {
  std::vector<Tensor> trained, means, squares, counts;
  for (const auto& [name, weight] : weights) {
    if (name.find("running_") != std::string::npos) continue;
    means.push_back(at::zeros_like(weight));
    squares.push_back(at::zeros_like(weight));
    counts.push_back(at::zeros({}));
    trained.push_back(weight.requires_grad_());
  }
  return [=] {
    const Tensor value = loss();
    std::vector<Tensor> gradients = torch::autograd::grad({value}, trained);
    const at::NoGradGuard no_grad;
    if (is_adam) {
      for (Tensor& gradient : gradients) gradient = gradient.contiguous();
      at::_foreach_add_(counts, 1);
      at::_fused_adam_(trained, gradients, means, squares, {}, counts, 1e-3, 0.9, 0.999, 0, 1e-8,
                       false, false);
    } else {
      at::_foreach_add_(trained, gradients, -1e-3);
    }
    return value.detach();
  };
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::string workload = argv[3];
  const bool is_training = argv[4] == std::string("train");
  at::set_num_threads(std::stoi(argv[6]));
  const c10::InferenceMode inference(!is_training);
  Networks networks{{}, is_training};
  Networks target{{}, false};
  std::vector<Tensor> inputs;
  Tensor expected;
  for (const auto& [name, stored] : tandem::load_safetensors(argv[5]).tensors) {
    const auto dtype = stored.dtype() == tandem::i64 ? at::kLong : at::kFloat;
    const Tensor value = at::from_blob(const_cast<void*>(stored.data()),
                                       {stored.shape().begin(), stored.shape().end()}, dtype)
                             .clone();
    if (name == "output") {
      expected = value;
    } else if (name.starts_with("input.")) {
      inputs.push_back(value.dim() == 4 ? value.permute({0, 3, 1, 2}) : value);
    } else {
      networks.w[name.substr(6)] = value.dim() == 4 && !name.starts_with("state.cache.")
                                       ? value.contiguous(at::MemoryFormat::ChannelsLast)
                                       : value;
      if (workload.starts_with("dqn")) target.w[name.substr(6)] = value.clone();
    }
  }

  std::function<Tensor()> call = networks.forward(workload, inputs);
  if (workload.starts_with("dqn")) {
    call = training([&] { return networks.q_loss(inputs, target, workload == "dqn-sliced"); },
                    networks.w, true);
  } else if (is_training) {
    call = training(
        [&, logits = call] {
          return at::cross_entropy_loss(logits().flatten(0, -2), inputs[1].flatten());
        },
        networks.w, false);
  }
  const auto error = ((call() - expected).abs().max() / expected.abs().max()).item<double>();
  std::cout << R"({"version": ")" TORCH_VERSION R"(", "max_rel_error": )" << error << "}"
            << std::endl;
  for (double seconds = 0; std::cin >> seconds;) print_samples(call, seconds);
}
