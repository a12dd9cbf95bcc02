// What a device must do beyond the op table and the pitfalls. It runs on a GPU and on the stand-in.
#include <cmath>
#include <thread>

#include "tandem/ops/internal/registry.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/tests/support/checks.h"

namespace {

namespace nn = td::nn;

const td::Op hypot_op = td::elementwise_op<2>(
    "hypot", [](auto a, auto b) { return std::hypot(a, b); }, nullptr, "hypot(a, b)");
const td::Op host_only_op = td::elementwise_op<1>("host_only", [](auto a) { return a; });

}  // namespace

TEST_CASE("every op has a CUDA kernel, and one that has none is an error") {
  for (const td::Op* op : td::registered_ops()) {
    if (op->shape == nullptr || op == &td::ops::transfer) continue;
    CHECK_MESSAGE(static_cast<bool>(td::backend_of(td::default_device()).kernel_for(*op)),
                  op->name);
  }
  const Tensor x = td::tensor({3.F});
  for (const td::Mode mode : modes) {
    CHECK(same(td::trace([](const Tensor& a) { return td::apply(hypot_op, {a, a + 1}); }, mode)(x),
               {5}));
    check_error(
        [&] {
          td::trace([](const Tensor& a) { return td::apply(host_only_op, {a}) + 1; }, mode)(x);
        },
        {"host_only:", "Op::expression"});
  }
}

TEST_CASE(
    "tensors move both ways, with their gradients, and only numbers and indices follow unasked") {
  const td::DeviceScope on_host(td::cpu());
  const Tensor large = td::transpose(td::randn({2500, 2000}));  // More than the pinned ring holds.
  CHECK(td::all(large.to(td::cuda()).to(td::cpu()) == large).item<bool>());

  const Variable weight(td::tensor({1.F, 2.F, 3.F}));
  const Variable factor(td::tensor(2.F));
  for (const td::Mode mode : modes) {
    weight.assign(td::tensor({1.F, 2.F, 3.F}));
    const auto step = td::trace(
        [&](const Tensor& rows) {
          td::Tape tape;
          const Tensor loss = td::sum(td::take(weight.value().to(td::cuda()), rows) * factor);
          const Tensors gradients = tape.gradient(loss, {weight, factor});
          weight.assign(weight + gradients[0]);
          return Tensors{loss, gradients[1]};
        },
        mode);
    for (const double call : {0, 1, 2, 3}) {
      const Tensors results = step(td::tensor({0, -1}));
      CHECK(results[0].device() == td::cuda());
      CHECK(results[1].device() == td::cpu());
      CHECK(same(results[1], {4 + (4 * call)}));
    }
  }
  const Tensor there = td::ones({3}).to(td::cuda());
  CHECK_NOTHROW(td::check_gradients([](const Tensors& x) { return x[0] * x[1]; }, {there, there}));
  check_error([&] { there + weight; }, {"add:", "is on cpu", "is on cuda:0", ".to(device)"});
  check_error([&] { there.span<float>(); }, {"span:", "cuda:0"});
  CHECK(td::to_string(there) == "f32[3] on cuda:0 [1, 1, 1]");
  check_error([] { td::cuda(200); }, {"no GPU 200"});
}

TEST_CASE("casts and random numbers are the CPU's") {
  const Values edges{0,   -0.5, 1.5,  255.9, 256,  -1,       2049,        65520,
                     3e9, -3e9, 1e19, -1e19, 1e-7, HUGE_VAL, not_a_number};
  const auto both = [](const auto& make) {
    const Tensor there = make();
    const td::DeviceScope on_host(td::cpu());
    CHECK(there.device() == td::cuda());
    return relative_error(there, make());
  };
  for (const td::DType from : {td::f32, td::i64}) {
    for (const td::DType to : td::all_dtypes) {
      INFO(to_string(from), " to ", to_string(to));
      CHECK(both([&] { return td::cast(td::cast(td::tensor(edges), from), to); }) == 0);
    }
  }
  for (const td::DType dtype : {td::f16, td::bf16, td::f32, td::f64})
    CHECK(both([&] { return td::rand({1001}, dtype, td::Generator(-3)); }) == 0);
  CHECK(both([] { return td::randn({1001}, td::f32, td::Generator(3)); }) <=
        1e-6);  // Their sines differ.
}

TEST_CASE("a convolution keeps its input's memory order, and takes views that start anywhere") {
  const Tensor memory = td::randn({1 + (2 * 3 * 5 * 5)});
  const Tensor filters = td::randn({4, 3, 3, 3});
  const Tensor nchw = td::reshape(td::slice(memory, 0, 1, memory.numel()), {2, 3, 5, 5});
  const Tensor nhwc = td::with_memory_order(nchw, {0, 2, 3, 1});
  const Tensor expected = td::conv2d(nchw.to(td::cpu()), filters.to(td::cpu()));
  for (const Tensor& x : {nchw, nhwc}) {
    const Tensor y = td::conv2d(x, filters);
    CHECK(y.spec().memory_order() == x.spec().memory_order());
    CHECK(relative_error(y, expected) <= 2e-6);
  }
  const Tensor matrix = td::reshape(nchw, {10, 15});
  CHECK(relative_error(td::linear(matrix, matrix, td::slice(memory, 0, 1, 11)),
                       td::linear(matrix.to(td::cpu()), matrix.to(td::cpu()),
                                  td::slice(memory, 0, 1, 11).to(td::cpu()))) <= 2e-6);
}

TEST_CASE("f32 products round to TF32 only when that is allowed") {
  const Tensor image = td::with_memory_order(td::full({8, 64, 16, 16}, 1 + 0x1p-14), {0, 2, 3, 1});
  const auto excess = [&] {
    return td::stack({td::max(td::conv2d(image, td::ones({64, 64, 1, 1}))),
                      td::max(td::matmul(td::reshape(image, {-1, 64}), td::ones({64, 64})))}) -
           64;
  };
  CHECK(same(excess(), {0x1p-8, 0x1p-8}));
  td::set_tf32(true);
  CHECK(same(td::min(excess()), {0}));  // A library need not use what it is allowed.
  td::set_tf32(false);
}

TEST_CASE("a replay sees new inputs, weights and masks, and a bad label changes nothing") {
  const Variable weight(td::ones({4}));
  const auto step = td::trace([&](const Tensor& x, const Tensor& label) {
    weight.assign(weight + x);
    return Tensors{td::take(weight, label), td::dropout(td::ones({64}), 0.5)};
  });
  Tensors results;
  Tensors snapshots;
  double expected = 1;
  for (int call = 1; call <= 12; ++call) {
    if (call == 4) weight.assign(td::full({4}, expected = 100));
    if (call > 6) snapshots.push_back(weight);  // So it cannot be updated in place.
    const Tensors own = step(td::full({4}, call), td::tensor(1));
    CHECK(same(own[0], {expected += call}));
    CHECK((results.empty() || relative_error(own[1], results.back()) > 0));
    results.insert(results.end(), own.begin(), own.end());
    check_error([&] { step(td::ones({4}), td::tensor(4)); }, {"index 4"});
  }
  CHECK(same(results[0], {2}));
  CHECK(same(snapshots[0], Values(4, 115)));
  CHECK(step.stats().traces == 1);
}

TEST_CASE("many threads may call one traced function") {
  const Tensor weight = td::randn({8, 8});
  const auto function = [&](const Tensor& x) { return td::sum(td::tanh(td::matmul(x, weight))); };
  const auto traced = td::trace(function);
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&, thread] {
      for (int call = 0; call < 20; ++call) {
        const Tensor x = td::full({2, 8}, thread + (call / 20.0)).to(td::cuda());
        wrong += traced(x).item<float>() == function(x).item<float>() ? 0 : 1;
      }
    });
  }
  threads.clear();
  CHECK(wrong == 0);
}

TEST_CASE("freed blocks are reused, and running out is an error that leaves the GPU usable") {
  const auto allocations = [] { return td::memory_stats(td::cuda()).system_allocations; };
  const Tensor x = td::ones({5000});
  values(x * 2 + x);
  const size_t before = allocations();
  for (int i = 0; i < 10; ++i) values(x * i + x);
  CHECK(allocations() == before);
  check_error([] { td::zeros({int64_t{1} << 40}); },
              {"out of memory on cuda:0", "4398046511104 bytes"});
  CHECK(td::memory_stats(td::cuda()).cached_bytes <= 512);
  CHECK(same(td::sum(x), {5000}));
}

TEST_CASE(
    "a model that is moved trains as it does on the CPU, in every mode, and its checkpoint loads "
    "there") {
  const td::DeviceScope on_host(td::cpu());
  const ScratchFolder folder;
  const nn::Sequential original{td::zoo::cnn(3, 8, 2), nn::Dropout(0.1)};
  const td::TensorDataset data(td::randn({22, 2, 8, 8}), td::randint(0, 3, {22}));
  const auto train = [&](const nn::Sequential& model, td::Mode mode,
                         std::optional<td::DType> dtype) {
    td::manual_seed(1);
    return td::fit(
        model, nn::SGD(model.parameters(), 0.01, {.momentum = 0.9}), td::cross_entropy, data,
        {.mode = mode,
         .batch = 8,
         .epochs = 2,
         .autocast = dtype,
         .scaler = nn::LossScaler(),
         .validation = &data,
         .callbacks = {std::make_shared<td::LearningRateScheduler>(td::linear_decay(0.01, 6)),
                       std::make_shared<td::SaveCheckpoints>(folder / "saved")}});
  };
  const Values expected = train(original.clone(), td::Mode::eager, {}).step_losses;
  const Values eager = train(original.to(td::cuda()), td::Mode::eager, {}).step_losses;
  CHECK(relative_error(eager, expected) <= 1e-4);
  for (const td::Mode mode : {td::Mode::async, td::Mode::replay})
    CHECK(train(original.to(td::cuda()), mode, {}).step_losses == eager);
  // Dozens of layers round to 11 bits, in another order than the CPU's.
  CHECK(relative_error(train(original.to(td::cuda()), td::Mode::graph, td::f16).step_losses,
                       expected) <= 2e-2);
  const td::FitResult graph = train(original.to(td::cuda()), td::Mode::graph, {});
  CHECK(relative_error(graph.step_losses, expected) <= 1e-4);
  td::load_weights(original, folder / "saved");
  CHECK(relative_error({td::evaluate(original, td::cross_entropy, data).at("loss")},
                       {graph.validation.at("loss")}) <= 1e-4);
}

TEST_CASE("suppression among many boxes keeps the CPU's") {
  const Tensor corners = td::rand({2, 900, 2});
  const Tensor boxes = td::concat({corners, corners + 0.4}, 2);
  const Tensor scores = td::floor(td::rand({2, 900, 3}) * 64) / 64;  // With ties.
  const td::SuppressionOptions options{0.9, 0.3, 40};
  CHECK(values(td::non_max_suppression(boxes, scores, options)) ==
        values(td::non_max_suppression(boxes.to(td::cpu()), scores.to(td::cpu()), options)));
}

TEST_CASE("a whole epilogue on the device gives what the CPU's separate ops do") {
  const auto finished = [](const Tensors& in) {
    const bool is_image = in[0].rank() == 4;
    const Tensor sums =
        is_image ? td::conv2d(in[0], in[1], in[2]) : td::linear(in[0], in[1], in[2]);
    return td::minimum(td::leaky_relu(sums + in[3], 0.25), 1) + in[4];
  };
  for (const Shape& shape : {Shape{5, 4}, Shape{2, 4, 3, 3}}) {
    const Tensors in{td::randn(shape),
                     td::randn(shape.size() == 4 ? Shape{4, 4, 1, 1} : Shape{4, 4}), td::randn({4}),
                     td::randn(shape), td::randn(shape)};
    td::Graph graph;
    const Tensor found = td::trace(finished, keeping(graph))(in);
    CHECK(kernels_in(graph) == (shape.size() == 4 ? "conv2d" : "matmul"));
    const td::DeviceScope on_host(td::cpu());
    Tensors exact;
    for (const Tensor& operand : in) exact.push_back(td::cast(operand.to(td::cpu()), td::f64));
    CHECK(relative_error(found, finished(exact)) <= 1e-6);
  }
}

TEST_CASE("a folded batch norm, a residual and a large slope join the epilogue on the device") {
  const td::nn::BatchNorm norm(4);
  for (const auto& [name, variable] : norm.state()) variable.assign(td::rand({4}) + 0.5);
  norm.eval();
  const td::nn::Conv2d conv(4, 4, 1);
  const td::nn::Linear dense(4, 4);
  const auto block = [&](const Tensor& x) {
    return td::relu(norm(x.rank() == 4 ? conv(x) : dense(x)) + x);
  };
  for (const Tensor& x : {td::randn({5, 4}), td::randn({2, 4, 3, 3})}) {
    td::Graph graph;
    CHECK(relative_error(td::trace(block, keeping(graph))(x), block(x)) <= 1e-6);
    CHECK(kernels_in(graph) == (x.rank() == 4 ? "conv2d" : "matmul"));
  }
  const auto steep = [](const Tensor& x) { return td::leaky_relu(td::matmul(-x, x), 0x1p17); };
  CHECK(same(td::trace(steep)(td::full({1, 1}, 0.25, td::f16)), {-8192}));
}

TEST_CASE("the device keeps what a narrow dtype or an infinite logit could lose") {
  CHECK(same(td::full({2}, 0x1p-10, td::f16) * 0x1p17, {128, 128}));
  for (const td::DType dtype : {td::boolean, td::u8, td::f16}) {
    const Tensor x = td::ones({70'000}, dtype);
    CHECK(same(td::stack({td::mean(x), td::var(x), td::any(x), td::all(x)}), {1, 0, 1, 1}));
  }
  CHECK(same(td::mean(td::full({4}, INT64_MAX, td::i64)), {0x1p63}));
  const Tensor logits = td::tensor({inf, 0.F, inf, 0.F, inf, inf, -inf, -inf, 0.F, 0.F}, {5, 2});
  CHECK(same(td::cross_entropy(logits, td::tensor({0, 1, 0, 0, -100}), td::Reduction::none),
             {0, inf, not_a_number, not_a_number, 0}));
  check_error([&] { values(td::categorical(logits)); }, {"categorical:", "row 0"});
}

TEST_CASE("loops and branches give the CPU's results, with their gradients and Variables") {
  const auto outcome = [](td::Mode mode) {
    td::manual_seed(3);
    const Variable weight(td::randn({3, 3}));
    const Variable log(td::zeros({5, 3}), false);
    const auto step = [&](const Tensors& carry, const Tensor& x) {
      const Tensor mixed = td::matmul(carry[0], weight) + x + td::rand({3});
      const Tensor next =
          td::cond(td::sum(x) > 0, [&] { return td::tanh(mixed); }, [&] { return carry[0] / 2; });
      log.assign_slice(0, carry[1], next);
      return std::pair{Tensors{next, carry[1] + 1}, td::sum(next)};
    };
    const auto train = td::trace(
        [&](const Tensor& xs) {
          td::Tape tape;
          const Tensor position = td::tensor(int64_t{0}).to(td::cpu());
          const Tensor ys = td::scan(step, Tensors{td::ones({1, 3}), position}, xs).second;
          const Tensor gradient =
              td::while_loop([](const Tensor& g) { return td::max(td::abs(g)) > 0.3; },
                             [](const Tensor& g) { return td::transpose(g) / 2; },
                             tape.gradient(td::sum(ys), weight));
          weight.assign(weight - gradient);
          return ys;
        },
        mode);
    Tensors seen;
    for (int call = 0; call < 4; ++call) seen.push_back(train(td::randn({5, 3})));
    CHECK(seen.back().device() == td::default_device());
    seen.insert(seen.end(), {td::flatten(weight), td::flatten(log)});
    return td::concat(seen);
  };
  const Tensor expected = [&] {
    const td::DeviceScope on_host(td::cpu());
    return outcome(td::Mode::eager);
  }();
  for (const td::Mode mode : modes) CHECK(relative_error(outcome(mode), expected) < 1e-4);
}
