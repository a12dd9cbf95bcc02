// Round trips. bench/checks/check_zoo.py has ONNX Runtime read the exports.
#include "tandem/tests/onnx/support.h"

namespace {

// It is exported with a symbolic batch, and run at other sizes.
template <class Function>
void check_round_trip(const Function& function, Shape shape) {
  const ScratchFolder folder;
  td::export_onnx(folder / "f.onnx", {.symbolic_batch = true}, function, td::randn(shape));
  const td::OnnxModel imported = td::load_onnx(folder / "f.onnx");
  for (const int64_t batch : {1, 3}) {
    shape[0] = batch;
    const Tensor x = td::randn(shape);
    const Tensors expected{function(x)};
    const Tensors actual = imported(Tensors{x});
    REQUIRE(actual.size() == expected.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      INFO("output ", i);
      CHECK(actual[i].shape() == expected[i].shape());
      CHECK(actual[i].dtype() == expected[i].dtype());
      CHECK(relative_error(actual[i], expected[i]) < 1e-5);
    }
  }
}

}  // namespace

TEST_CASE("an export computes what its function does, at any batch size") {
  const Variable weight(td::randn({4, 2, 3, 3}));
  const Variable token(td::randn({1, 1, 5}));
  check_round_trip(
      [&](const Tensor& x) {
        const int64_t batch = x.size(0);
        const Tensor rows = td::reshape(x, {batch, -1, 5});
        const Tensor with_token = td::concat({td::broadcast_to(token, {batch, 1, 5}), rows}, 1);
        const td::TopK top = td::topk(rows, 2);
        return Tensors{
            td::conv2d(x, weight, {}, {.stride = 2, .padding = {0, 1, 2, 1}, .groups = 2}),
            td::conv_transpose2d(x, weight, td::ones({2}), {.stride = 2, .padding = 1}, {1, 0}),
            td::avg_pool2d(td::pad(x, {{0, 0}, {0, 0}, {1, 0}, {0, 2}}), 3, {2, 1, false}),
            td::max_pool2d(td::leaky_relu(x), 2),
            td::scaled_dot_product_attention(with_token, with_token, with_token,
                                             {.is_causal = true}),
            td::layer_norm(td::gelu(rows), td::ones({5})) + td::zeros({batch, 1, 1}),
            td::slice(td::reshape(x, {batch * 4, 6, 5}), 0, 1, batch * 4, 1),
            top.values,
            top.indices,
            td::argmax(x, 1),
            td::argmin(x),
            td::cumsum(x > 0, 2, true),
            td::logical_and(x > 0, x != 1),
            td::softplus(td::max(x, {1, 3})),
            td::mean(x),
            td::var(x + 1e4, {0, 2}),
            td::truncate_divide(x, 0.25),
            td::truncate_divide(td::argmax(x, 1) - 2, td::argmin(x, 1)),
            td::cast(x * 1e-5, td::f16) * 1e5,
            td::multiply_add(td::matmul(rows, td::transpose(token, {0, 2, 1})), td::full({1}, inf),
                             td::ones({1})),
            td::log_softmax(x, 1),
            td::take(x, td::tensor({2, -1}), 2),
            td::slice_at(x, 3, td::tensor(1), 2),
            x};
      },
      {2, 4, 6, 5});
}

TEST_CASE("a decoder's parts export, as do attention's gradient and attention in a loop") {
  check_round_trip(
      [](const Tensor& x) {
        const Tensor at = td::argmax(td::slice(td::flatten(x, 1), 1, 0, 3), 1);
        const Tensor query = td::rotary_embedding(
            td::slice(td::rms_norm(x, td::ones({4})), 2, 0, 2), at, td::rotary_frequencies(4));
        const Tensor key = td::slice(x, 1, 0, 2);
        td::Tape tape;
        tape.watch(x);
        const Tensor attended = td::attention(x, x, x, {.is_causal = true});
        const Tensor gradient = tape.gradient(td::sum(td::square(attended)), x);
        const auto again = [](const Tensor& y) {
          return std::pair{td::attention(y, y, y), Tensor()};
        };
        return Tensors{td::attention(query, key, key, {.positions = at}), gradient,
                       td::scan(again, x, 2).first};
      },
      {2, 4, 5, 4});
}

TEST_CASE("a module's export keeps its names, and can be fine-tuned") {
  const td::nn::Sequential model = td::zoo::cnn(3, 8);
  model(td::randn({8, 1, 8, 8}) * 3 + 1);  // Gives its batch norms some statistics.
  const ScratchFolder folder;
  check_error([&] { td::export_onnx(folder / "f.onnx", {}, model, td::ones({2, 1, 8, 8})); },
              {"eval()"});
  CHECK_FALSE(std::filesystem::exists(folder / "f.onnx"));
  model.eval();
  check_round_trip(model, {1, 1, 8, 8});

  const Tensor images = td::randn({12, 1, 8, 8});
  td::export_onnx(folder / "f.onnx", {.input_names = {"images"}}, model, images);
  const td::OnnxModel imported = td::load_onnx(folder / "f.onnx");
  CHECK(imported.inputs()[0].name == "images");
  CHECK(imported.state()[0].name == "0.weight");
  const td::FitResult result =
      td::fit(imported, td::nn::Adam(imported.parameters()), td::cross_entropy,
              td::TensorDataset(images, td::randint(0, 3, {12})), {.batch = 12, .epochs = 30});
  CHECK(result.step_losses.back() < result.step_losses[0] / 10);
}

TEST_CASE("what depends on the batch size by more than a shape cannot be symbolic") {
  const ScratchFolder folder;
  const auto refused = [&](const auto& function, const std::string& why) {
    check_error(
        [&] {
          td::export_onnx(folder / "f.onnx", {.symbolic_batch = true}, function, td::ones({4, 2}));
        },
        {why});
  };
  refused([](const Tensor& x) { return x / x.size(0); }, "a constant changes");
  refused([](const Tensor& x) { return td::slice(x, 0, 0, x.size(0) / 2); },
          "does not grow in step");
  refused([](const Tensor& x) { return x.size(0) > 8 ? x : -x; }, "ops change");
}

TEST_CASE("an exported log_softmax keeps a result near 0, whatever a runtime's operator gives") {
  const ScratchFolder folder;
  const Tensor x = td::tensor({1e-10F, -20.F, 3.F, 3.F, 0.F, -inf}, {3, 2});
  td::export_onnx(folder / "f.onnx", {}, [](const Tensor& own) { return td::log_softmax(own); }, x);
  Document document = td::onnx_format::read_document(folder / "f.onnx");
  for (Node& node : document.nodes) {
    node.is_safeguard = false;
    if (node.op == "LogSoftmax") node.op = "Softmax";
  }
  check_output(load(document), {x},
               td::tensor({-2.0611536e-9F, -20.F, -0.6931472F, -0.6931472F, 0.F, -inf}, {3, 2}));
}

TEST_CASE("an export that reads an argument, or what it computes, on the host says which") {
  const ScratchFolder folder;
  const td::OnnxModel model = load({.opset = 18,
                                    .inputs = {open_value("end")},
                                    .outputs = {open_value("y")},
                                    .initializers = {{"one", td::tensor(1.F)}},
                                    .nodes = {{"Range", "", {"one", "end", "one"}, {"y"}, {}}}});
  check_error([&] { td::export_onnx(folder / "f.onnx", {}, model, td::tensor(4.F)); },
              {"reads its f32[] argument on the host", "make it a constant"});
  const auto positive = [](const td::Tensor& x) { return x[x > 0]; };
  check_error([&] { td::export_onnx(folder / "f.onnx", {}, positive, td::ones({3})); },
              {"reads a computed value on the host", "td::where"});
  check_error([&] { td::trace(positive).prepare(td::Shape{3}); },
              {"a value computed from its f32[3] argument", "pass a tensor with values"});
}
