// Which initializers train, and which train together.
#include "tandem/tests/onnx/support.h"

namespace {

void train(const td::nn::AnyModule& model, td::Mode mode = td::Mode::eager) {
  const Tensor x = td::tensor({1.F, 2.F, 4.F, 0.F, -3.F, 1.F}, {2, 3});
  td::fit(model, td::nn::SGD(model.parameters(), 0.1), td::mse_loss, td::TensorDataset(x, x * x),
          {.mode = mode, .batch = 2, .epochs = 3});
}

// The warnings from training x * `name`, which the exporter computed from `history`.
std::string warnings_of_fold(const std::string& name, const std::string& history,
                             const Tensor& folded, bool also_reads_w = false) {
  const Warnings warnings;
  const std::string added = also_reads_w ? "w" : "b";
  train(load_noted(
      {.opset = 20,
       .inputs = {open_value("x")},
       .outputs = {open_value("y")},
       .initializers = {{name, folded},
                        {"b", td::randn({3})},
                        {also_reads_w ? "w" : "unused", td::randn({3})}},
       .nodes = {{"Mul", "", {"x", name}, {"h"}, {}}, {"Add", "", {"h", added}, {"y"}, {}}},
       .torch_signature = "p_w: PARAMETER target='w'\np_b: PARAMETER target='b'\n"
                          "b_m: BUFFER target='m'\n",
       .folded_from = {{name, history}}}));
  return warnings.text;
}

}  // namespace

TEST_CASE("weights that PyTorch's exporter merged train apart") {
  const Warnings warnings;
  for (const td::Mode mode : {td::Mode::eager, td::Mode::graph}) {
    const td::OnnxModel model = load_noted(two_norms("b"));
    CHECK(names_in(model) == "a.bias a.weight b.bias b.weight ");
    const td::nn::Sequential layers{td::nn::LayerNorm(3), td::nn::LayerNorm(3)};
    train(model, mode);
    train(layers, mode);
    const Tensor x = td::randn({2, 3});
    CHECK(relative_error(model(x), layers(x)) < 1e-5);
  }
  CHECK(warnings.text.empty());
}

TEST_CASE("weights that are tied stay so") {
  const Warnings warnings;
  Document document = two_norms("a");
  document.torch_signature = two_norms("b").torch_signature;
  const td::OnnxModel model = load_noted(document);
  CHECK(names_in(model) == "a.bias a.weight ");
  train(model);
  CHECK(warnings.text.empty());
}

TEST_CASE("training names the shared weights of a file that cannot tell a merge from a tie") {
  const Warnings warnings;
  const td::OnnxModel model = load(two_norms("b"));
  model(td::ones({1, 3}));
  CHECK(warnings.text.empty());
  train(model);
  CHECK(warnings.text.find("'a.weight', 'a.bias'") != std::string::npos);
}

TEST_CASE("a bias of zeros that the exporter dropped trains, and a buffer does not") {
  const td::OnnxModel model =
      load_noted({.opset = 20,
                  .inputs = {open_value("x")},
                  .outputs = {open_value("y")},
                  .initializers = {{"fc.weight", td::randn({3, 3})}, {"mask", td::randn({3})}},
                  .nodes = {{"Gemm",
                             "",
                             {"x", "fc.weight"},
                             {"h"},
                             {{"transB", int64_t{1}}},
                             "%h = call_function[target=torch.ops.aten.linear.default](args = (%x, "
                             "%p_fc_weight, %p_fc_bias), kwargs = {})"},
                            {"Add",
                             "",
                             {"h", "mask"},
                             {"y"},
                             {},
                             "%y = call_function[target=torch.ops.aten.add.Tensor](args = (%h, "
                             "%b_mask), kwargs = {})"}},
                  .torch_signature = "p_fc_weight: PARAMETER target='fc.weight'\n"
                                     "p_fc_bias: PARAMETER target='fc.bias'\n"
                                     "b_mask: BUFFER target='mask' persistent=True\n"});
  CHECK(names_in(model) == "fc.bias fc.weight mask! ");
}

TEST_CASE("a token that the exporter repeated is one weight, and training names a lost one") {
  const Warnings warnings;
  const Tensor token = td::randn({1, 3});
  const td::OnnxModel model = load_noted(
      {.opset = 20,
       .inputs = {open_value("x")},
       .outputs = {open_value("y")},
       .initializers = {{"expand", td::concat({token, token})}},
       .nodes = {{"Add", "", {"x", "expand"}, {"y"}, {}}},
       .torch_signature = "p_token: PARAMETER target='token'\np_gain: PARAMETER target='gain'\n",
       .folded_from = {{"expand", "['token', 'val_3']"}}});
  CHECK(names_in(model) == "token ");
  check_output(model, {td::zeros({1})}, td::concat({token, token}));
  train(model);
  CHECK(warnings.text.find("'gain' were folded away") != std::string::npos);
}

TEST_CASE("the older exporter's transposed copies are tied again, or named in training") {
  const Warnings warnings;
  const Tensor table = td::randn({3, 3});
  const td::OnnxModel model =
      load({.opset = 17,
            .inputs = {open_value("x")},
            .outputs = {open_value("y")},
            .initializers = {{"table", table},
                             {"id", td::tensor(Integers{1})},
                             {"onnx::MatMul_1", td::transpose(table)},
                             {"onnx::MatMul_2", td::randn({3, 3}) / 4}},
            .nodes = {{"Identity", "", {"onnx::MatMul_2"}, {"onnx::MatMul_3"}, {}},
                      {"Gather", "", {"table", "id"}, {"a"}, {}},
                      {"Add", "", {"x", "a"}, {"b"}, {}},
                      {"MatMul", "", {"b", "onnx::MatMul_2"}, {"c"}, {}},
                      {"MatMul", "", {"c", "onnx::MatMul_3"}, {"d"}, {}},
                      {"MatMul", "", {"d", "onnx::MatMul_1"}, {"e"}, {}},
                      {"Tanh", "", {"e"}, {"y"}, {}}}});
  CHECK(names_in(model) == "onnx::MatMul_2 onnx::MatMul_3 table ");
  train(model);
  CHECK(warnings.text.find("'onnx::MatMul_2', 'onnx::MatMul_3' are copies") != std::string::npos);
}

TEST_CASE("training names a parameter that was folded into an expression, but not a reshaped one") {
  const Tensor row = td::randn({1, 3});
  for (const std::string& text : {warnings_of_fold("mul", "['m', 'w']", row),
                                  warnings_of_fold("exp", "['w']", td::tensor(2.F)),
                                  warnings_of_fold("slice_1", "['w', 'val_0']", row),
                                  warnings_of_fold("val_3", "['sigmoid', 'w']", row),
                                  warnings_of_fold("expand", "['val_0', 'w']", td::randn({2, 3})),
                                  warnings_of_fold("exp", "['w']", row, true),
                                  warnings_of_fold("view", "['w']", row, true)}) {
    CHECK(text.find("weights 'w' were folded into") != std::string::npos);
    CHECK(text.find("optimize=False") != std::string::npos);
  }
  CHECK(warnings_of_fold("view_2", "['w', 'val_0']", row).empty());
  CHECK(warnings_of_fold("val_1", "['t', 'w']", row).empty());
  CHECK(warnings_of_fold("expand", "['val_0', 'w']", td::concat({row, row})).empty());
}

TEST_CASE("training names a batch norm that was folded into the layer before it") {
  const Warnings warnings;
  const td::OnnxModel model = load_noted(
      {.opset = 20,
       .inputs = {open_value("x")},
       .outputs = {open_value("y")},
       .initializers = {{"fc.weight", td::randn({3, 3})}, {"fc.bias", td::randn({3})}},
       .nodes = {{"Gemm",
                  "",
                  {"x", "fc.weight", "fc.bias"},
                  {"y"},
                  {},
                  "%y = call_function[target=torch.ops.aten.batch_norm.default](args = (%h, %p_g, "
                  "%b_m))"}},
       .torch_signature = "p_w: PARAMETER target='fc.weight'\np_b: PARAMETER target='fc.bias'\n"
                          "p_g: PARAMETER target='gain'\nb_m: BUFFER target='mean'\n"});
  CHECK(names_in(model) == "fc.bias fc.weight ");
  train(model);
  CHECK(warnings.text.find("weights 'gain' were folded away") != std::string::npos);
}

TEST_CASE("the older exporter's two forms of one linear layer are tied, and those of two named") {
  const Warnings warnings;
  const Tensor weight = td::randn({3, 3}) / 4;
  Document document{
      .opset = 17,
      .inputs = {open_value("x")},
      .outputs = {open_value("y")},
      .initializers = {{"a.weight", weight},
                       {"a.bias", td::zeros({3})},
                       {"onnx::MatMul_1", td::transpose(weight)}},
      .nodes = {{"Gemm", "/a/Gemm", {"x", "a.weight", "a.bias"}, {"g"}, {{"transB", int64_t{1}}}},
                {"MatMul", "/a_1/MatMul", {"g", "onnx::MatMul_1"}, {"h"}, {}},
                {"Add", "/a_1/Add", {"a.bias", "h"}, {"y"}, {}}},
      .producer = "pytorch"};
  const td::OnnxModel model = load(document);
  CHECK(names_in(model) == "a.bias a.weight ");
  const Tensor x = td::randn({2, 3});
  CHECK(relative_error(model(x), td::linear(td::linear(x, weight), weight)) < 1e-6);
  train(model);
  CHECK(warnings.text.empty());

  document.nodes[1].name = "/b/MatMul";
  train(load(document));
  CHECK(warnings.text.find("'a.weight', 'onnx::MatMul_1' are copies") != std::string::npos);
}

TEST_CASE("an export keeps a tie, and its constants do not become weights") {
  const Warnings warnings;
  const Variable weight(td::randn({3, 3}));
  const Tensor mask = td::randn({3});
  const auto tied = [&](const Tensor& x) {
    return td::linear(td::matmul(x, weight) + mask, weight);
  };
  const ScratchFolder folder;
  const Tensor x = td::randn({2, 3});
  td::export_onnx(folder / "f.onnx", {.state = {{"w", weight}}}, tied, x);
  const td::OnnxModel model = td::load_onnx(folder / "f.onnx");
  CHECK(names_in(model) == "w ");
  CHECK(relative_error(model(x), tied(x)) < 1e-6);
  train(model);
  CHECK(warnings.text.empty());
}

TEST_CASE("the older exporter's buffers are told by use, value or name, or named in training") {
  const Warnings warnings;
  Document document{.opset = 17,
                    .inputs = {open_value("x")},
                    .outputs = {open_value("y")},
                    .initializers = {{"attn.bias", td::tensor({1.F, 0.F, 1.F})},
                                     {"causal", td::tensor({0.F, 0.F, -inf})},
                                     {"norm.running_mean", td::randn({3})},
                                     {"mask_token", td::randn({3})},
                                     {"logit_scale", td::tensor(0.5F)},
                                     {"fc.bias", td::zeros({3})}},
                    .nodes = {{"Cast", "", {"attn.bias"}, {"keep"}, {{"to", int64_t{9}}}},
                              {"Where", "", {"keep", "x", "mask_token"}, {"a"}, {}},
                              {"Sub", "", {"a", "norm.running_mean"}, {"b"}, {}},
                              {"Mul", "", {"b", "logit_scale"}, {"c"}, {}},
                              {"Add", "", {"c", "causal"}, {"d"}, {}},
                              {"Softmax", "", {"d"}, {"e"}, {}},
                              {"Add", "", {"fc.bias", "e"}, {"y"}, {}}},
                    .producer = "pytorch"};
  const td::OnnxModel model = load(document);
  CHECK(names_in(model) == "attn.bias! causal! fc.bias logit_scale mask_token norm.running_mean! ");
  train(model);
  CHECK(warnings.text.empty());

  document.initializers.emplace_back("shift", td::randn({3}));
  document.initializers.emplace_back("factor", td::tensor(2.F));
  document.nodes.push_back({"Sum", "", {"y", "shift", "factor"}, {"z"}, {}});
  document.outputs = {open_value("z")};
  train(load(document));
  CHECK(warnings.text.find("'shift' train, but may be buffers") != std::string::npos);
  CHECK(warnings.text.find("'factor' are 0-d") != std::string::npos);
}
