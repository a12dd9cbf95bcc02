// Which initializers train, and which train together.
#include <onnx/onnx_pb.h>

#include "tandem/tests/onnx/support.h"

namespace {

// Field numbers of metadata_props, which the library may be too old to know.
constexpr int graph_metadata = 16, node_metadata = 9, value_metadata = 4;

void add_metadata(google::protobuf::MessageLite& message, int field, const std::string& key,
                  const std::string& value) {
  onnx::StringStringEntryProto entry;
  entry.set_key(key);
  entry.set_value(value);
  google::protobuf::UnknownFieldSet fields;
  fields.AddLengthDelimited(field, entry.SerializeAsString());
  std::string bytes;
  REQUIRE(fields.SerializeToString(&bytes));
  REQUIRE(message.MergeFromString(bytes));
}

// With the notes that PyTorch's exporter makes.
td::OnnxModel load_noted(const Document& document) {
  const ScratchFolder folder;
  write_document(folder / "model.onnx", document);
  onnx::ModelProto model;
  REQUIRE(model.ParseFromString(read_file(folder / "model.onnx")));
  onnx::GraphProto& graph = *model.mutable_graph();
  add_metadata(graph, graph_metadata, "pkg.torch.export.ExportedProgram.graph_signature",
               document.torch_signature);
  for (int i = 0; i < graph.node_size(); ++i) {
    add_metadata(*graph.mutable_node(i), node_metadata, "pkg.torch.onnx.fx_node",
                 document.nodes[i].torch_call);
  }
  for (const auto& [name, sources] : document.folded_from) {
    onnx::ValueInfoProto& info = *graph.add_value_info();
    info.set_name(name);
    add_metadata(info, value_metadata, "pkg.onnxscript.optimizer.folded_from", sources);
  }
  return td::load_onnx(folder.write("noted.onnx", model.SerializeAsString()));
}

// `a` and `b` are fresh layer norms, so the file has only the weights of `a`.
Document two_norms(const std::string& second) {
  const auto norm = [](const std::string& x, const std::string& y, const std::string& layer) {
    return Node{
        "LayerNormalization",
        y,
        {x, "a.weight", "a.bias"},
        {y},
        {},
        "%" + y +
            " : [num_users=1] = call_function[target=torch.ops.aten.layer_norm.default](args = (%" +
            x + ", [3], %p_" + layer + "_weight, %p_" + layer + "_bias), kwargs = {})"};
  };
  Document document{.opset = 20,
                    .inputs = {open_value("x")},
                    .outputs = {open_value("y")},
                    .initializers = {{"a.weight", td::ones({3})}, {"a.bias", td::zeros({3})}},
                    .nodes = {norm("x", "h", "a"), norm("h", "y", second)}};
  for (const std::string& layer : std::set<std::string>{"a", second}) {
    for (const char* part : {"weight", "bias"}) {
      document.torch_signature += "p_" + layer + "_" + part;
      document.torch_signature += ": PARAMETER target='" + layer + "." + part + "'\n";
    }
  }
  return document;
}

std::string names_in(const td::OnnxModel& model) {
  std::set<std::string> sorted;
  for (const auto& [name, variable] : model.state())
    sorted.insert(name + (variable.trainable() ? " " : "! "));
  std::string names;
  for (const std::string& name : sorted) names += name;
  return names;
}

void train(const td::nn::AnyModule& model, td::Mode mode = td::Mode::eager) {
  const Tensor x = td::tensor({1.F, 2.F, 4.F, 0.F, -3.F, 1.F}, {2, 3});
  td::fit(model, td::nn::SGD(model.parameters(), 0.1), td::mse_loss, td::TensorDataset(x, x * x),
          {.mode = mode, .batch = 2, .epochs = 3});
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
