// Written against release 1.0. It must build and pass, as it is, with every later one.
#include <tandem/models/data/idx.h>
#include <tandem/models/data/image.h>
#include <tandem/models/data/image_folder.h>
#include <tandem/models/data/voc.h>
#include <tandem/tandem.h>

#include <cmath>
#include <iostream>
#include <source_location>
#include <sstream>

namespace td = tandem;
namespace nn = td::nn;
using td::Tensor;

namespace {

int failures = 0;

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (!holds) std::cerr << "failed on line " << where.line() << '\n';
  failures += holds ? 0 : 1;
}

bool near(const Tensor& x, const std::vector<double>& wanted) {
  return std::ranges::equal(x.to_vector<double>(), wanted,
                            [](double a, double b) { return std::abs(a - b) < 1e-5; });
}

void use_tensors() {
  const Tensor x = td::tensor({1.F, 2.F, 3.F, 4.F}, {2, 2});
  expect(x.shape() == td::Shape{2, 2} && x.size(-1) == 2 && x.rank() == 2 && x.numel() == 4);
  expect(x.dtype() == td::f32 && x.device() == td::cpu() && x.span<float>()[3] == 4);
  expect(near(td::matmul(x, td::ones({2, 1})) + td::full({1}, 1) - td::zeros_like(td::sum(x)),
              {4, 8}));
  expect(near(td::concat({td::slice(x, 0, 1, 2), td::mean(x, 0, true)}, 1), {3, 4, 2, 3}));
  expect(near(td::where(x > 2, td::sqrt(td::square(x)), -td::relu(x)), {-1, -2, 3, 4}));
  expect(near(td::gather(x, td::argmax(x, 1, true), 1), {2, 4}));
  expect(near(td::take(td::transpose(x), td::arange(1), 0), {1, 3}));
  expect(near(td::cumsum(td::flatten(td::cast(x, td::bf16)), 0), {1, 3, 6, 10}));
  expect(near(td::topk(x, 1).values + td::sum(td::softmax(x), -1, true), {3, 5}));
  const Tensor image = td::reshape(x, {1, 1, 2, 2});
  expect(near(td::max_pool2d(td::conv2d(image, image, {}, {.stride = 1, .padding = 1}), 3), {30}));
  expect(near(td::from_dlpack(td::to_dlpack(td::from_buffer(x.span<float>().data(), {4}))),
              {1, 2, 3, 4}));
  expect(td::rand({2}, td::f32, td::Generator(7)).to_vector<float>() ==
         td::rand({2}, td::f32, td::Generator(7)).to_vector<float>());
  try {
    td::matmul(x, td::ones({3, 1}));
    expect(false);
  } catch (const td::Error& error) {
    expect(dynamic_cast<const td::OutOfMemory*>(&error) == nullptr);
  }
}

void use_tapes_and_traces() {
  for (const td::Mode mode : td::all_modes) {
    const td::Variable w{td::zeros({2, 1})};
    const auto step = td::trace(
        [&](const Tensor& x, const Tensor& y) {
          td::Tape tape;
          Tensor loss = td::mean(td::square(td::matmul(x, w) - y));
          w.assign(w - 0.01F * tape.gradient(loss, w));
          return loss;
        },
        mode, {.fuse_elementwise = true, .max_traces = 4});
    step.prepare(td::Shape{2, 2}, td::Shape{2, 1});
    expect(step(td::tensor({1.F, 2.F, 3.F, 4.F}, {2, 2}), td::ones({2, 1})).item<float>() == 1);
    expect(near(w.value(), {0.04, 0.06}) && step.stats().traces == (td::is_traced(mode) ? 1 : 0));
  }
  const Tensor x = td::tensor({3.0});
  td::Tape tape{td::persistent};
  tape.watch(x);
  const Tensor y = x * x;
  const td::NoGrad no_grad;
  const td::AsyncScope queued;
  expect(near(tape.gradient(y, {x})[0], {6}) && near(tape.vjp({y}, {x}, {x})[0], {18}));
  td::sync();
  expect(!td::to_string(td::graph_of([](const Tensor& a) { return a + 1; }, x)).empty());
}

constinit const td::Op cube = td::elementwise_op<1>(
    "cube", [](auto a) { return a * a * a; },
    [](td::GradientCall& call) { call.set(0, 3 * td::square(call.input(0)) * call.upstream()); });

constinit const td::Op first{
    .name = "first",
    .shape =
        [](const td::Signature& call) { return std::vector{td::Spec(call.inputs[0].dtype(), {})}; },
    .kernels = {[](const td::KernelRequest&) {
      return td::make_kernel(
          [](const td::Buffers& buffers) { *buffers.out<double>() = *buffers.in<double>(0); });
    }}};

void use_own_ops() {
  td::check_gradients([](const std::vector<Tensor>& x) { return td::apply(cube, {x[0]}); },
                      {td::tensor({2.0})});
  expect(near(td::apply(first, {td::tensor({5.0, 6.0})}), {5}));
}

struct Network : nn::Module<Network> {
  nn::Conv2d conv{1, 4, 3, {.padding = 1, .bias = false, .init = nn::init::he_normal}};
  nn::BatchNorm2d norm{4};
  nn::Sequential head{nn::ReLU(), nn::AvgPool2d(2), nn::Flatten(), nn::Dropout(0.1),
                      nn::Linear(4, 2)};

  void members(nn::Members& m) {
    m("conv", conv);
    m("norm", norm);
    m("head", head);
  }
  Tensor forward(const Tensor& x) const { return head(norm(conv(x))); }
};

struct Signs : td::Dataset {
  int64_t size() const override { return 32; }
  td::Sample sample(int64_t index, const td::Generator& random) const override {
    return {td::rand({1, 2, 2}, td::f32, random) + 2 * (index % 2), td::tensor(index % 2)};
  }
};

struct CountSteps : td::Callback {
  void on_step_end(td::FitProgress& progress) override { steps = progress.step; }
  int64_t steps = 0;
};

void use_training() {
  td::manual_seed(1);
  td::set_num_threads(1);
  const Network model;
  const Signs data;
  const auto counter = std::make_shared<CountSteps>();
  std::ostringstream progress;
  const td::FitResult result = td::fit(
      model,
      nn::AdamW(nn::ParameterGroups(model.parameters())
                    .add({model.norm.bias}, {.weight_decay_factor = 0})),
      td::cross_entropy, data,
      {.mode = td::Mode::graph,
       .batch = 8,
       .epochs = 10,
       .clip_norm = 1,
       .scaler = nn::LossScaler(),
       .validation = &data,
       .metrics = {{"accuracy", td::accuracy}},
       .callbacks = {counter,
                     std::make_shared<td::LearningRateScheduler>(td::cosine_decay(0.05, 40)),
                     std::make_shared<td::EarlyStopping>(td::PlateauOptions{
                         .score = "val_accuracy", .higher_is_better = true, .patience = 99}),
                     std::make_shared<td::ProgressBar>(progress)},
       .communicator = td::is_mpi_launched() ? &td::mpi_world() : nullptr,
       .reduce_dtype = td::f16});
  expect(counter->steps == 40 && result.step_losses.size() == 40 && result.bytes_sent == 0);
  expect(result.validation.at("accuracy") == 1);
  expect(td::evaluate(model.clone(), td::cross_entropy, data).at("loss") < result.step_losses[0]);
  expect(model.state()[0].name == "conv.weight");
  const td::Study study = td::study({.name = "network",
                                     .modes = {td::Mode::eager},
                                     .profile = false,
                                     .measure = {.warmup = 0, .samples = 1}},
                                    model, td::ones({2, 1, 2, 2}));
  expect(study.runs[0].median_s > 0 && !study.json().empty() && !study.text().empty());
}

void use_files(const std::filesystem::path& stored) {
  const std::filesystem::path checkpoint = stored / "checkpoint.safetensors";
  const td::zoo::ModelInfo& info =
      *td::zoo::find_model(td::read_description(checkpoint).value_or(td::ModelDescription()).model);
  const nn::AnyModule model = info.make(td::zoo::stored_size(info, checkpoint));
  td::load_weights(model, checkpoint);
  const Tensor picture = td::full({5, 5, 3}, 128, td::u8);
  expect(near(model(td::preprocess_image(picture, 1, 2, info.preprocessing)),
              {0.01126439, 0.08154494}));
  expect(td::load_safetensors(checkpoint).metadata.at("tandem.format_version") == "1");
}

}  // namespace

int main(int /*argc*/, char** argv) try {
  use_tensors();
  use_tapes_and_traces();
  use_own_ops();
  use_training();
  use_files(argv[1]);
  return failures;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
