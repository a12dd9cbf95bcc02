#include <onnx/onnx_pb.h>

#include "tandem/models/onnx/internal/document.h"
#include "tandem/tests/support/checks.h"

namespace {

using td::onnx_format::Document;
using Integers = std::vector<int64_t>;

td::OnnxValue open_value(const std::string& name, td::DType dtype = td::f32) {
  return {name, dtype, std::nullopt};
}

td::OnnxModel load(const Document& document) {
  const ScratchFolder folder;
  write_document(folder / "model.onnx", document);
  return td::load_onnx(folder / "model.onnx");
}

Document dense_layer() {
  return {.opset = 13,
          .inputs = {{"x", td::f32, std::vector<td::OnnxDim>{{{}, "batch"}, {2, ""}}}},
          .outputs = {open_value("y")},
          .initializers = {{"w", td::tensor({1.F, 2.F, 3.F, 4.F}, {2, 2})}},
          .nodes = {{"MatMul", "product", {"x", "w"}, {"y"}, {}}}};
}

// The scale and the variance are equal, so PyTorch would store them once.
Document norm_layer(bool for_training) {
  Document document{.opset = 15,
                    .inputs = {open_value("x")},
                    .outputs = {open_value("y")},
                    .initializers = {{"bn.weight", td::ones({2})},
                                     {"bn.bias", td::zeros({2})},
                                     {"bn.running_mean", td::zeros({2})}},
                    .nodes = {{"Identity", "", {"bn.weight"}, {"bn.running_var"}, {}},
                              {"BatchNormalization",
                               "",
                               {"x", "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"},
                               {"y"},
                               {}}}};
  if (for_training) {
    document.nodes[1].attributes["training_mode"] = int64_t{1};
    document.nodes[1].outputs = {"y", "mean", "variance"};
  }
  return document;
}

}  // namespace

TEST_CASE("an imported model takes inputs by position or by name, and checks them") {
  const td::OnnxModel model = load(dense_layer());
  CHECK(same(model(td::ones({1, 2})), {4, 6}));
  CHECK(same(model(td::OnnxModel::ByName{{"x", td::ones({2, 2})}}).at("y"), {4, 6, 4, 6}));
  check_error([&] { model(td::OnnxModel::ByName{{"z", td::ones({1, 2})}}); }, {"'x'"});
  check_error([&] { model(td::ones({1, 3})); }, {"'x' is f32[batch,2]", "f32[1,3]"});
  check_error([&] { model(td::ones({1, 2}, td::f64)); }, {"f64[1,2]"});
}

TEST_CASE("an input that decides a shape joins the trace key") {
  const td::OnnxModel model =
      load({.opset = 13,
            .inputs = {open_value("x"), open_value("rows", td::i64)},
            .outputs = {open_value("y")},
            .initializers = {{"rest", td::tensor(Integers{-1})}},
            .nodes = {{"Concat", "", {"rows", "rest"}, {"shape"}, {{"axis", int64_t{0}}}},
                      {"Reshape", "fold", {"x", "shape"}, {"y"}, {}}}});
  const auto traced = td::trace(model);
  for (const int64_t rows : {2, 3, 2})
    CHECK(traced(Tensors{td::randn({6}), td::tensor(Integers{rows})})[0].shape() ==
          Shape{rows, 6 / rows});
  CHECK(traced.stats().traces == 2);
  check_error([&] { traced(Tensors{td::ones({6}), td::tensor(Integers{4})}); },
              {"Reshape node 'fold'"});
}

TEST_CASE("everything that is unsupported is listed when the file is loaded") {
  Document document = dense_layer();
  document.opset = 99;
  document.nodes.insert(document.nodes.end(),
                        {{"LSTM", "", {"y"}, {"a"}, {}},
                         {"Det", "", {"a"}, {"b"}, {}},
                         {"MaxPool", "", {"b"}, {"c", "d"}, {{"kernel_shape", Integers{2, 2, 2}}}},
                         {"Resize", "", {"c"}, {"e"}, {{"antialias", int64_t{1}}}}});
  check_error([&] { load(document); },
              {"model.onnx", "opset 99", "LSTM", "Det", "MaxPool with 2 outputs",
               "MaxPool in more than two dimensions", "Resize with antialias 1"});
  document = dense_layer();
  document.nodes[0].inputs[1] = "missing";
  check_error([&] { load(document); }, {"damaged", "'missing'"});
}

TEST_CASE("an imported batch norm trains as the layer does, from either kind of file") {
  const Tensor x = td::randn({4, 2, 3}) * 2 + 1;
  for (const bool for_training : {false, true}) {
    const td::OnnxModel model = load(norm_layer(for_training));
    CHECK(model.is_training() == for_training);
    CHECK(model.parameters().size() == 2);
    const td::nn::BatchNorm layer(2);
    for (const td::nn::AnyModule& module : {td::nn::AnyModule(model), td::nn::AnyModule(layer)}) {
      const td::nn::SGD sgd(module.parameters(), 0.1);
      td::fit(module, sgd, td::mse_loss, td::TensorDataset(x, x * 3), {.batch = 4, .epochs = 3});
      module.eval();
    }
    CHECK(relative_error(model(x), layer(x)) < 1e-6);
    CHECK(relative_error(model(x), x) > 0.1);
    model.train();
    model.freeze("bn");
    CHECK(relative_error(model(x), layer(x)) < 1e-6);
  }
}

TEST_CASE("external data is read from the model's folder, and from nowhere else") {
  const ScratchFolder folder;
  write_document(folder / "whole.onnx", dense_layer());
  onnx::ModelProto proto;
  REQUIRE(proto.ParseFromString(read_file(folder / "whole.onnx")));
  onnx::TensorProto& weight = *proto.mutable_graph()->mutable_initializer(0);
  std::filesystem::create_directory(folder / "own");
  for (const char* name : {"own/data", "data"}) folder.write(name, "12345678" + weight.raw_data());
  weight.clear_raw_data();
  weight.set_data_location(onnx::TensorProto::EXTERNAL);
  const auto load_with = [&](const std::string& location, const std::string& offset) {
    weight.clear_external_data();
    for (const auto& [key, value] :
         {std::pair("location", location), std::pair("offset", offset)}) {
      auto& entry = *weight.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    }
    return td::load_onnx(folder.write("own/model.onnx", proto.SerializeAsString()));
  };
  CHECK(same(load_with("data", "8")(td::ones({1, 2})), {4, 6}));
  check_error([&] { load_with("data", "9"); }, {"cut off", "'w'"});
  check_error([&] { load_with("data", "-1"); }, {"no number"});
  check_error([&] { load_with("gone", "8"); }, {"'gone'", "beside the model"});
  check_error([&] { load_with("../data", "8"); }, {"outside the model's folder"});
  check_error([&] { load_with(folder / "data", "8"); }, {"outside the model's folder"});
}

TEST_CASE("a damaged file, or one of TensorFlow's, gets an error") {
  const ScratchFolder folder;
  check_error([&] { td::load_onnx(folder.write("graph.pb", "\n\x10\n\x01x\x12\x0bPlaceholder")); },
              {"graph.pb", "tf2onnx"});
  write_document(folder / "whole.onnx", norm_layer(true));
  const std::string whole = read_file(folder / "whole.onnx");
  for (size_t length = 0; length < whole.size(); ++length)
    check_error([&] { td::load_onnx(folder.write("cut.onnx", whole.substr(0, length))); },
                {"cut.onnx"});
}

TEST_CASE("corners that ONNX's own cases leave out") {
  const auto run = [](int64_t opset, td::onnx_format::Node node, const Tensors& inputs) {
    Document document{.opset = opset, .outputs = {open_value("y", inputs[0].dtype())}};
    for (const Tensor& input : inputs) {
      node.inputs.push_back("x" + std::to_string(node.inputs.size()));
      document.inputs.push_back(open_value(node.inputs.back(), input.dtype()));
    }
    node.outputs = {"y"};
    document.nodes = {node};
    return load(document)(inputs)[0];
  };
  const Tensor row = td::cast(td::arange(8), td::f32);
  CHECK(same(run(10, {"Resize"}, {row, td::tensor({0.7F})}), {0, 2, 3, 5, 6}));  // ONNX Runtime's.
  CHECK(same(run(10, {"Resize"}, {row, td::tensor({1.1F})}), values(row)));
  CHECK(same(run(13, {"ReduceL2"}, {td::cast(td::tensor({300.F, 400.F}), td::f16)}), {500}));
  CHECK(same(run(11, {"Softmax"}, {td::zeros({1, 2, 2})}), {0.25, 0.25, 0.25, 0.25}));
  CHECK(same(run(13, {"Softmax"}, {td::zeros({1, 2, 2})}), {0.5, 0.5, 0.5, 0.5}));
  const Tensor x = td::tensor({1.F, 2.F}, {1, 1, 2, 1});
  CHECK(same(run(23, {.op = "Attention", .attributes = {{"is_causal", int64_t{1}}}},
                 {x, x, x, td::tensor({false, true}, {1, 2})}),
             {0, 2}));

  Document narrow = norm_layer(true);
  narrow.inputs[0].dtype = td::f16;
  for (auto& [name, value] : narrow.initializers) value = td::cast(value, td::f16);
  CHECK(same(load(narrow)(td::ones({3, 2}, td::f16)), {0, 0, 0, 0, 0, 0}));
}
