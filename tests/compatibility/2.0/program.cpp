// Written against release 2.0. It must build and pass, as it is, with every later one. It uses what
// that release added to the program of 1.0. Its expected values are worked out by hand.
#include <tandem/models/language/language_model.h>
#include <tandem/models/onnx/custom.h>
#include <tandem/models/recipes/recipe.h>
#include <tandem/tandem.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <source_location>
#include <sstream>

namespace td = tandem;
namespace nn = td::nn;
using std::filesystem::path;
using td::Tensor;

namespace {

int failures = 0;

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (!holds) std::cerr << "failed on line " << where.line() << '\n';
  failures += holds ? 0 : 1;
}

bool near(const Tensor& x, const std::vector<double>& wanted, double tolerance = 1e-5) {
  return std::ranges::equal(x.to_vector<double>(), wanted, [&](double a, double b) {
    return std::abs(a - b) <= tolerance * std::max(std::abs(b), 1.0);
  });
}

void use_ops() {
  const Tensor x = td::tensor({3.F, -1.F, 2.F, 4.F}, {2, 2});
  const td::Variable w{x};
  expect(near(x[-1], {2, 4}) && near(x[x > 2], {3, 4}) && near(w[0], {3, -1}));
  expect(near(td::sort(x), {-1, 3, 2, 4}) && near(td::prod(x), {-24}));
  expect(near(td::flip(td::cumprod(x[1], 0), {0}), {8, 2}) && near(x[0] % 2, {1, 1}));
  expect(near(td::round(td::linspace(0, 1, 3)) + td::asinh(td::zeros({3})), {0, 0, 1}));
  expect(near((td::arange(4) << 1) & 4, {0, 0, 4, 4}) && near(td::norm(x), {std::sqrt(30.0)}));
  expect(
      near(td::integer_matmul(td::cast(td::abs(x), td::u8), td::cast(x, td::i8)), {11, 1, 14, 14}));
  expect(near(td::cross_entropy(td::zeros({2, 2}), td::tensor<int64_t>({0, td::ignored_label})),
              {std::log(2.0)}));
  expect(near(td::from_dlpack(td::to_dlpack_versioned(x)), {3, -1, 2, 4}));
  std::ostringstream text;
  text << x.dtype() << x.shape() << ' ' << x.device();
  expect(text.str() == "f32[2,2] cpu");
}

void use_algebra() {
  const Tensor a = td::tensor({2.0, 1.0, 1.0, 2.0}, {2, 2});
  expect(near(td::einsum("ij,jk->ik", {a, td::inverse(a)}), {1, 0, 0, 1}));
  expect(near(td::solve(a, td::tensor({3.0, 3.0})), {1, 1}) && near(td::det(a), {3}));
  expect(near(td::slogdet(a).log_abs, {std::log(3.0)}) && near(td::eigh(a).values, {1, 3}));
  expect(near(td::diagonal(td::square(td::cholesky(a))), {2, 1.5}) &&
         near(td::tril(a), {2, 0, 1, 2}));
  expect(near(td::rfft(td::flatten(a)), {6, 0, 1, 1, 0, 0}));
  expect(near(td::irfft(td::rfft(a)), {2, 1, 1, 2}));
}

struct Totals {
  Tensor running;
  std::optional<Tensor> halved;
};

void use_control_flow(td::Mode mode) {
  const auto run = td::trace(
      [](const Tensor& xs) {
        const auto [total, running] =
            td::scan([](const Tensor& sum, const Tensor& x) { return std::pair{sum + x, sum + x}; },
                     td::zeros({}), xs);
        const Tensor small = td::while_loop([](const Tensor& s) { return s > 1; },
                                            [](const Tensor& s) { return s / 2; }, total);
        return Totals{running, td::cond(small > 0, [&] { return small; }, [&] { return -small; })};
      },
      mode, {.fuse_loops = true, .generate_code = true});
  const Totals totals = run(td::tensor({1.F, 2.F, 3.F}));
  expect(near(totals.running, {1, 3, 6}) && near(totals.halved.value_or(Tensor()), {0.75}));

  const auto positive = td::trace(
      [](const Tensor& x) {
        return td::topk(x, td::specialize(td::sum(x > 0.F)).item<int64_t>()).values;
      },
      mode);
  expect(near(positive(td::tensor({1.F, -2.F, 3.F})), {3, 1}));
  expect(near(positive(td::tensor({-4.F, 5.F, 0.F})), {5}));
}

void use_transforms(td::Mode mode) {
  // The sum of x^3, by a loop.
  const auto cubes = [](const Tensor& x) {
    return td::sum(
        td::scan([&](const Tensor& p) { return std::pair{p * x, Tensor()}; }, x, 2).first);
  };
  const auto dot = [](const Tensor& w, const Tensor& x) { return td::sum(w * x); };
  const auto all = td::trace(
      [&](const Tensor& x) {
        const auto [value, slope] = td::value_and_grad(cubes)(x);
        return std::vector{value,
                           slope,
                           td::jvp(cubes, x, td::ones({2})).second,
                           td::hessian(cubes)(x),
                           td::jacobian([](const Tensor& y) { return y * y[0]; })(x),
                           td::vmap(td::grad(dot), {td::shared, 0})(x, td::stack({x, -x}, 0))};
      },
      mode);
  const std::vector<Tensor> found = all(td::tensor({1.F, 2.F}));
  expect(near(found[0], {9}) && near(found[1], {3, 12}) && near(found[2], {15}));
  expect(near(found[3], {6, 0, 0, 12}) && near(found[4], {2, 0, 2, 1}));
  expect(near(found[5], {1, 2, -1, -2}));
}

void use_layers() {
  // With equal scores, a query gives the mean of the values that it sees.
  const Tensor zeros = td::zeros({1, 1, 2, 2});
  const Tensor values = td::tensor({1.F, 2.F, 3.F, 6.F}, {1, 1, 2, 2});
  expect(near(td::attention(zeros, zeros, values, {.is_causal = true}), {1, 2, 2, 4}));
  const auto cache = nn::KeyValueCache::of(1, 1, 8, 2, td::f16);
  expect(near(cache.attend(zeros, zeros, values, td::tensor({0})), {1, 2, 2, 4}));
  const td::Rotation rotation(td::tensor({0}), 2, td::rotary_frequencies(2, 10000));
  const double cosine = std::cos(1.0);
  const double sine = std::sin(1.0);
  expect(near(td::rotary_embedding(values, rotation),
              {1, 2, (3 * cosine) - (6 * sine), (6 * cosine) + (3 * sine)}));
  expect(near(nn::RMSNorm(2)(td::tensor({1.F, 7.F})), {0.2, 1.4}));

  // With weights of zero, each gate is half open and each candidate 0.
  const nn::LSTM lstm(3, 1, {.batch_first = true});
  for (const td::Variable& weight : lstm.parameters()) weight.assign(weight * 0);
  const Tensor one = td::ones({1, 1, 1});
  const auto [y, state] = lstm(td::ones({1, 2, 3}), nn::LSTM::State{one, one});
  expect(near(y, {std::tanh(0.5) / 2, std::tanh(0.25) / 2}) && near(state.second, {0.25}));
  const nn::Sequential mixed{nn::Conv1d(2, 4, 3), nn::GroupNorm(2, 4), nn::Tanh(),
                             nn::GRU(6, 5, {.batch_first = true, .return_sequences = false})};
  expect(mixed(td::ones({3, 2, 8})).shape() == td::Shape{3, 5});
}

// The files hold the row -8 to 7, twice, and half of that.
void use_quantised_weights(const path& stored) {
  const Tensor row = td::cast(td::arange(32) % 16 - 8, td::f32);
  const std::vector<double> matrix = td::stack({row, row / 2}, 0).to_vector<double>();
  for (const auto& [format, file] : {std::pair(td::q8, "q8"), std::pair(td::q4, "q4")}) {
    const auto layer = nn::Linear(32, 2, {.bias = false}).with_weights_dtype(format);
    td::load_weights(layer, stored / (std::string(file) + ".safetensors"));
    expect(near(layer.weight_values(), matrix, 0.04));
    expect(near(layer(td::ones({1, 32})), {-16, -8}, 0.02));
    expect(near(td::dequantize(td::quantize(td::stack({row, row / 2}, 0), format)), matrix, 0.04));
  }
}

#if HAS_ONNX
// The stored file is an export of this function, with a symbolic batch.
void use_onnx(const path& stored, const path& scratch) {
  const td::Variable weight{td::tensor({1.F, -2.F, 3.F, 4.F}, {2, 2})};
  const auto function = [&](const Tensor& x) {
    const auto step = [&](const Tensor& h) {
      return std::pair{td::relu(td::matmul(h, weight)), Tensor()};
    };
    return td::max(td::scan(step, x, 2).first, 1);
  };
  const Tensor x = td::tensor({1.F, 0.F, 0.F, 1.F, 1.F, 1.F}, {3, 2});
  td::export_onnx(scratch / "model.onnx", {.symbolic_batch = true}, function, x);
  for (const path& folder : {stored, scratch}) {
    const td::OnnxModel model = td::load_onnx(folder / "model.onnx");
    expect(near(td::trace(model)(x), {1, 15, 10}) && model.parameters().size() == 1);
    expect(near(model(td::OnnxModel::ByName{{"input", x}}).at("output"), {1, 15, 10}));
    expect(model.all_inputs().at(0).name == "input");
  }
  td::register_onnx_operator("", "MatMul", [](const td::OnnxNode& node) {
    return std::vector{node.inputs.at(0) * node.attribute<double>("factor", 3.0)};
  });
  expect(near(td::load_onnx(stored / "model.onnx")(x), {9, 9, 9}));
}
#endif

// A GPT-2 whose last norm gives its bias, so that the logits are always log(1) and log(3).
void use_language_model(const path& folder) {
  std::ofstream(folder / "config.json") << R"({"model_type": "gpt2", "vocab_size": 2, "n_embd": 2,
      "n_inner": 2, "n_layer": 1, "n_head": 1, "n_positions": 8})";
  std::ofstream(folder / "tokenizer.json") << R"({"decoder": {"type": "ByteLevel"},
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "model": {"type": "BPE", "merges": [], "vocab": {"a": 0, "b": 1}}})";
  td::TensorFile file;
  const auto add_layer = [&](const std::string& name, const td::Shape& shape) {
    file.tensors[name + ".weight"] = td::zeros(shape);
    file.tensors[name + ".bias"] = td::zeros({shape.back()});
  };
  for (const char* norm : {"h.0.ln_1", "h.0.ln_2", "ln_f"}) add_layer(norm, {2});
  for (const char* name : {"h.0.attn.c_proj", "h.0.mlp.c_fc", "h.0.mlp.c_proj"})
    add_layer(name, {2, 2});
  add_layer("h.0.attn.c_attn", {2, 6});
  file.tensors["wpe.weight"] = td::zeros({8, 2});
  file.tensors["wte.weight"] = td::eye(2);
  file.tensors["ln_f.bias"] = td::log(td::tensor({1.F, 3.F}));
  td::save_safetensors(folder / "model.safetensors", file);

  const td::LanguageModel model = td::load_language_model(folder, td::f32);
  const std::vector<int64_t> ids = model.tokenizer.encode("ba");
  expect(ids == std::vector<int64_t>{1, 0} && model.tokenizer.decode(ids) == "ba");
  expect(near(td::tensor(td::next_token_loss(model, ids)), {std::log(4.0)}));
  td::TextStream stream(model, "a", {.max_tokens = 3, .sampling = {.temperature = 1, .top_k = 1}});
  std::string text;
  while (const auto piece = stream.next()) text += *piece;
  expect(text == "bbb");
}

struct Weighted : nn::Module<Weighted> {
  td::Variable scale{td::zeros({})};

  void members(nn::Members& m) { m("scale", scale); }
  Tensor forward(const Tensor& x, const Tensor& mask) const { return scale * x * mask; }
};

// Each step of SGD at 0.25 halves the distance from 2.
void use_training(const path& stored, const path& scratch) {
  const Tensor ones = td::ones({4, 1});
  const auto data = std::make_shared<td::TensorDataset>(std::vector{ones, ones}, ones * 2);
  const td::TrainedModel own = td::train(
      Weighted(), td::mse_loss, {data, nullptr},
      {.steps = 3, .batch = 4, .optimizer = "sgd", .learning_rate = 0.25, .schedule = "constant"});
  expect(near(td::tensor(own.result.step_losses), {4, 1, 0.25}));
  expect(near(own.model.state().at(0).variable, {1.75}) && own.recipe.batch == 4);

  const td::TrainedModel resumed = td::train({.model = "mlp",
                                              .data = "synthetic",
                                              .steps = 6,
                                              .checkpoint = scratch / "next.safetensors",
                                              .resume_from = stored / "checkpoint.safetensors"});
  expect(resumed.result.first_step == 5 && resumed.recipe.optimizer == "sgd");
  expect(resumed.description.model == "mlp" && exists(scratch / "next.safetensors"));
  try {
    td::train({.model = "mlp", .data = "synthetic", .optimizer = "none"});
    expect(false);
  } catch (const td::RecipeError& error) {
    expect(std::string(error.what()).find("none") != std::string::npos);
  }
}

void use_study() {
  const auto step = [](const Tensor& x) { return td::tanh(x) * 2 + 1; };
  const td::Study study =
      td::study({.name = "step", .profile = false, .measure = {.warmup = 0, .samples = 1}}, step,
                td::ones({4}));
  expect(study.runs.size() == td::all_modes.size() && study.runs.back().kernels == 1);
  expect(study.json().find("\"median_s\"") != std::string::npos && !study.text().empty());
}

}  // namespace

int main(int /*argc*/, char** argv) try {
  std::string scratch = std::filesystem::temp_directory_path() / "tandem-XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) return 1;
  use_ops();
  use_algebra();
  for (const td::Mode mode : td::all_modes) {
    use_control_flow(mode);
    use_transforms(mode);
  }
  use_layers();
  use_quantised_weights(argv[1]);
#if HAS_ONNX
  use_onnx(argv[1], scratch);
#endif
  use_language_model(scratch);
  use_training(argv[1], scratch);
  use_study();
  std::filesystem::remove_all(scratch);
  return failures;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
