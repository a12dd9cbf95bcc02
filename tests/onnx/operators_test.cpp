// Corners of single operators that ONNX's own cases leave out.
#include <cmath>

#include "tandem/tests/onnx/support.h"

namespace {

using td::onnx_format::Attributes;

constexpr int64_t odd = (int64_t{1} << 53) + 1;  // No f64 holds it.
constexpr int64_t on = 1;

Tensor floats(const Values& list, td::DType dtype = td::f32) {
  return td::cast(td::tensor(list), dtype);
}
Tensor integers(const Integers& list, td::DType dtype = td::i64) {
  return td::cast(td::tensor(list), dtype);
}
Tensor row(const Tensor& x) { return td::expand_dims(x, 0); }
Tensor column(const Tensor& x) { return td::expand_dims(x, -1); }
Tensor tokens(const Tensor& x) { return td::reshape(x, {1, 1, -1, 1}); }

td::OnnxModel model_of(Node node, const Tensors& inputs, td::DType result, int64_t opset = 23) {
  Document document{.opset = opset, .outputs = {open_value("y", result)}};
  for (const Tensor& input : inputs) {
    node.inputs.push_back("x" + std::to_string(node.inputs.size()));
    document.inputs.push_back(open_value(node.inputs.back(), input.dtype()));
  }
  node.outputs = {"y"};
  document.nodes = {node};
  return load(document);
}

void check(const std::string& op, const Tensors& inputs, const Tensor& expected,
           const Attributes& attributes = {}, int64_t opset = 23) {
  INFO(op, " of ", td::to_string(inputs[0]));
  check_output(model_of({.op = op, .attributes = attributes}, inputs, expected.dtype(), opset),
               inputs, expected);
}

}  // namespace

TEST_CASE("each operator follows its own version") {
  for (const int64_t opset : {6, 24, 29})
    check("Relu", {floats({-1, 2})}, floats({0, 2}), {}, opset);
  const Tensor eight = td::cast(td::arange(8), td::f32);
  check("Resize", {eight, floats({0.7})}, floats({0, 2, 3, 5, 6}), {}, 10);  // ONNX Runtime's.
  check("Resize", {eight, floats({1.1})}, eight, {}, 10);
  check("Softmax", {td::zeros({1, 2, 2})}, td::full({1, 2, 2}, 0.25), {}, 11);
  check("Softmax", {td::zeros({1, 2, 2})}, td::full({1, 2, 2}, 0.5), {}, 13);
  check("Mod", {floats({-5, 5}), floats({3, -HUGE_VAL})}, floats({1, -HUGE_VAL}), {}, 28);
  check("Gemm", {floats({1, 2}), column(floats({3, 4}))}, floats({11}), {}, 29);
  // From opset 24 on, a short mask hides the keys past its end.
  const Tensor ones = tokens(td::ones({2}));
  const Tensors masked{ones, ones, tokens(floats({1, 3})), td::zeros({2, 1})};
  check("Attention", masked, tokens(floats({2, 2})));
  check("Attention", masked, ones, {}, 24);

  const Warnings warnings;
  check("Relu", {floats({-1, 2})}, floats({0, 2}), {}, 99);
  CHECK(warnings.text.find("opset 99") != std::string::npos);
}

TEST_CASE("a value that is left out spreads no NaN") {
  const Tensor ones = tokens(td::ones({2}));
  const Tensor value = tokens(floats({1, 3}));
  const Tensor second_hidden = td::reshape(floats({0, 0, -HUGE_VAL, -HUGE_VAL}), {2, 2});
  check("Attention", {ones, ones, value, second_hidden}, tokens(floats({2, 0})));
  for (const Tensor& mask : {td::tensor({false, true}), floats({-HUGE_VAL, 0})})
    check("Attention", {ones, ones, value, row(mask)}, tokens(floats({0, 3})), {{"is_causal", on}});
  const Tensors operands{row(floats({2})), row(floats({3})), floats({NAN})};
  check("Gemm", operands, row(floats({6})), {{"beta", 0.0}});
  check("Gemm", operands, row(floats({12})), {{"alpha", 2.0}, {"beta", 0.0}});
  check("Elu", {floats({HUGE_VAL, -HUGE_VAL, -1e-10})}, floats({HUGE_VAL, -1, -1e-10}));
  check("Resize", {floats({1, HUGE_VAL}), floats({2})}, floats({1, HUGE_VAL, HUGE_VAL, HUGE_VAL}),
        {{"mode", "linear"}}, 10);
  check("PRelu", {floats({2}), floats({HUGE_VAL})}, floats({2}));
}

TEST_CASE("an image that is shuffled, resized or padded keeps its channels innermost") {
  const Tensor plain = td::randn({2, 12, 5, 6});
  const Tensor image = td::with_memory_order(plain, {0, 2, 3, 1});
  for (const std::string nodes : {
           "s = Constant<value_ints = [2, 3, 4, 5, 6]>() a = Reshape(x, s)"
           "b = Transpose<perm = [0, 2, 1, 3, 4]>(a)"
           "t = Constant<value_ints = [2, -1, 5, 6]>() y = Reshape(b, t)",
           "y = DepthToSpace<blocksize = 2>(x)",
           "s = Constant<value_floats = [1.0, 1.0, 2.0, 1.5]>()"
           "y = Resize<mode = \"linear\">(x, , s)",
           "p = Constant<value_ints = [0, 0, 1, 2, 0, 0, 2, 1]>()"
           "y = Pad<mode = \"reflect\">(x, p)",
       }) {
    INFO(nodes);
    const td::OnnxModel model =
        parse("g (float[2,12,5,6] x) => (float[n,c,h,w] y) {" + nodes + "}");
    CHECK(model(image).strides()[1] == 1);
    check_output(model, {image}, model(plain));
  }
}

TEST_CASE("Gather with one constant index is a view") {
  const Tensor x = td::reshape(floats({1, 2, 3, 4, 5, 6}), {2, 3});
  const auto column_at = [](const std::string& index) {
    return parse("g (float[2,3] x) => (float[2] y) { i = Constant<value_int = " + index +
                 ">() y = Gather<axis = 1>(x, i) }");
  };
  check_output(column_at("-1"), {x}, floats({3, 6}));
  CHECK(column_at("0")(x).data() == x.data());
  check_error([&] { column_at("3")(x); }, {"index 3", "out of range"});
}

TEST_CASE("the steps inside an operator are wide enough") {
  const auto half = [](const Values& list) { return floats(list, td::f16); };
  const Tensor query = td::full({1, 1, 2, 4}, 150, td::f16);
  check("Attention", {query, query, tokens(half({1, 3}))}, tokens(half({2, 2})));
  const Tensor scale = floats({100000, 1.0001});
  check("RMSNormalization", {row(half({1, 1})), scale}, row(scale), {{"epsilon", 0.0}});
  check("RMSNormalization", {floats({1e30, -1e30}), floats({1, 1})}, floats({1, -1}));
  check("LayerNormalization", {half({6e4, -6e4}), half({1, 1})}, half({1, -1}));
  check("InstanceNormalization", {row(row(floats({1e30, -1e30}))), floats({1}), floats({0})},
        row(row(floats({1, -1}))));
  check("ReduceL2", {integers({60000, 80000}, td::i32)}, integers({100000}, td::i32));
  check("ReduceL2", {half({300, 400})}, half({500}));
  check("ReduceL2", {floats({3e30, 4e30})}, floats({5e30}));
  check("ReduceMean", {integers({INT32_MAX, INT32_MAX}, td::i32)}, integers({INT32_MAX}, td::i32));
  check("ReduceProd", {half({1000, 1000, 0x1p-10})}, half({976.5}));
  check("GlobalAveragePool", {td::full({1, 1, 4}, 6e4, td::f16)}, row(row(half({6e4}))));
  check("Sum", {half({6e4}), half({6e4}), half({-6e4})}, half({6e4}));
  check("Gemm", {row(half({300})), row(half({300}))}, row(half({45000})), {{"alpha", 0.5}});
  check("Einsum", {half({300}), half({300}), half({0.5})}, half({45000}),
        {{"equation", "i,i,i->i"}});
  check("Pow", {half({-1}), integers({2049})}, half({-1}));
}

TEST_CASE("inverse and hyperbolic functions keep their digits over their whole range") {
  const std::map<std::string, double (*)(double)> meanings{
      {"Asin", std::asin}, {"Acos", std::acos},   {"Atan", std::atan},   {"Sinh", std::sinh},
      {"Cosh", std::cosh}, {"Asinh", std::asinh}, {"Acosh", std::acosh}, {"Atanh", std::atanh}};
  for (const td::DType dtype : {td::f16, td::f32, td::f64}) {
    const Tensor sizes = floats(
        {0, 1e-20, 1e-4, 0.5, 0.999999, 1, 1.000001, 3, 89, 710, 2e9, 3e38, 1e308, HUGE_VAL, NAN},
        dtype);
    const Tensor x = td::concat({sizes, -sizes});
    for (const auto& [op, meaning] : meanings) {
      Values expected = values(x);
      std::ranges::transform(expected, expected.begin(), meaning);
      check(op, {x}, floats(expected, dtype));
    }
  }
}

TEST_CASE("integers and remainders are exact") {
  check("Div", {integers({odd, -7}), integers({1, 2})}, integers({odd, -3}));
  check("Mod", {integers({odd, -7, 7}), integers({2, 3, -3})}, integers({1, 2, -2}));
  check("Mod", {integers({odd, -7}), integers({2, 3})}, integers({1, -1}), {{"fmod", on}});
  check("Mod", {floats({1e20}), floats({3})}, floats({2}), {{"fmod", on}});
  check("Pow", {integers({3, odd, -1, 2}), integers({39, 1, -3, -1})},
        integers({4052555153018976267, odd, -1, 0}));
  const Tensor large = row(integers({4097}, td::i32));
  check("Gemm", {large, large}, row(integers({33570818}, td::i32)), {{"alpha", 2.0}});
  check("MatMul", {row(integers({odd})), row(integers({3}))}, row(integers({3 * odd})));
  check("ReduceMean", {integers({odd, odd})}, integers({odd}));
  check("ReduceMean", {integers({4, -1})}, integers({1}));
  check("ReduceProd", {integers({odd, 3})}, integers({3 * odd}));
  check("Clip", {integers({0}), td::tensor(odd)}, integers({odd}));
  check("Range", {td::tensor(odd), td::tensor(odd + 3), td::tensor(int64_t{2})},
        integers({odd, odd + 2}));
  check("Pad", {integers({1}), integers({1, 0}), td::tensor(odd)}, integers({odd, 1}));
  check("MaxPool", {row(row(integers({7, 255}, td::u8)))}, row(row(integers({255}, td::u8))),
        {{"kernel_shape", Integers{2}}});
}

TEST_CASE("an empty tensor gives what ONNX defines") {
  const Tensor second = integers({1});
  for (const auto& [op, identity] : std::map<std::string, double>{{"ReduceMax", -HUGE_VAL},
                                                                  {"ReduceMin", HUGE_VAL},
                                                                  {"ReduceLogSumExp", -HUGE_VAL},
                                                                  {"ReduceProd", 1},
                                                                  {"ReduceSum", 0},
                                                                  {"ReduceL1", 0},
                                                                  {"ReduceL2", 0},
                                                                  {"ReduceSumSquare", 0}}) {
    check(op, {td::zeros({2, 0}), second}, td::full({2, 1}, identity));
    check(op, {td::zeros({0, 2}), second}, td::zeros({0, 1}));
  }
  check("ReduceMax", {td::zeros({0}, td::i64)}, integers({INT64_MIN}));
  check("ReduceMin", {td::zeros({0}, td::u8)}, integers({255}, td::u8));
  check("ReduceMax", {td::zeros({0}, td::boolean)}, td::zeros({1}, td::boolean));

  check("Pad", {integers({1, 2, 3}), integers({-4, 2}), td::tensor(odd)}, integers({odd}));

  const Tensor none = td::zeros({0, 2, 3});
  const Tensor two = td::ones({2});
  check("InstanceNormalization", {none, two, two}, none);
  check("GroupNormalization", {none, two, two}, none, {{"num_groups", on}});
  check("BatchNormalization", {none, two, two, two, two}, none);
  check("LayerNormalization", {none, td::ones({3})}, none);
  check("RMSNormalization", {none, td::ones({3})}, none);
  check("Softmax", {none}, none, {}, 11);
  check("Flatten", {none}, td::zeros({0, 6}));
  check("Reshape", {none, integers({0, -1})}, td::zeros({0, 6}));
  check("Conv", {none, td::ones({4, 2, 3})}, td::zeros({0, 4, 1}));
  check("DepthToSpace", {td::zeros({0, 4, 1, 1})}, td::zeros({0, 1, 2, 2}),
        {{"blocksize", int64_t{2}}});
  const Tensor no_tokens = td::zeros({0, 2, 4});
  check("Attention", {no_tokens, no_tokens, no_tokens}, no_tokens,
        {{"q_num_heads", on}, {"kv_num_heads", on}});
  check("ScatterND", {two, td::zeros({0, 1}, td::i64), td::zeros({0})}, two);
}

TEST_CASE("a scatter combines the updates that share an index") {
  for (const auto& [reduction, middle] : std::map<std::string, int64_t>{
           {"none", 20}, {"add", 32}, {"mul", 400}, {"max", 20}, {"min", 2}, {"mean", 10}}) {
    INFO(reduction);
    const Tensor x = integers({1, 2, odd});
    const Tensor indices = integers({1, -2});
    const Tensor expected = integers({1, middle, odd});
    const Attributes attributes{{"reduction", reduction}};
    check("ScatterND", {x, column(indices), integers({10, 20})}, expected, attributes, 29);
    check("ScatterElements", {x, indices, integers({10, 20})}, expected, attributes, 29);
  }
  const Tensor x = floats({1, 2, 3});
  check("ScatterND", {x, column(integers({1, 1})), floats({10, 20})}, floats({1, 32, 3}),
        {{"reduction", "add"}});
  check("ScatterND", {floats({NAN, 2}), column(integers({0, 0})), floats({HUGE_VAL, 5})},
        floats({5, 2}));
  const Tensor many = td::arange(5000);
  check("ScatterND", {integers({0, 0, 0}), column(td::fmod(many, 3)), many},
        integers({4998, 4999, 4997}));
  const Tensors outside{x, column(integers({0, 3})), floats({10, 20})};
  check_error([&] { model_of({"ScatterND"}, outside, td::f32)(outside); }, {"index 3", "3 items"});
}

TEST_CASE("windows slide over any number of axes") {
  const Tensor cube = td::reshape(floats({1, 2, 3, 4, 5, 6, 7, 8}), {1, 1, 2, 2, 2});
  const auto tower = [](const Values& list) { return td::reshape(floats(list), {1, 1, -1, 1, 1}); };
  check("Conv", {cube, cube, floats({1})}, tower({1 + 5 + 12 + 21 + 32, 1 + 204}),
        {{"pads", Integers{1, 0, 0, 0, 0, 0}}});
  check("ConvTranspose", {tower({1, 2}), tower({1, 10})}, tower({10, 0, 2, 20, 0}),
        {{"strides", Integers{3, 1, 1}},
         {"pads", Integers{1, 0, 0, 0, 0, 0}},
         {"output_padding", Integers{1, 0, 0}}});
  const auto line = [](const Values& list) { return row(row(floats(list))); };
  check("ConvTranspose", {line({1, 2}), line({3}), floats({1})}, line({4, 7, 1, 1}),
        {{"output_shape", Integers{4}}});
  const Attributes dilated{
      {"kernel_shape", Integers{2}}, {"dilations", Integers{2}}, {"pads", Integers{1, 1}}};
  check("MaxPool", {line({-1, -5, -3, -2})}, line({-5, -1, -2, -3}), dilated);
  check("AveragePool", {line({1, 5, 3, 2})}, line({5, 2, 3.5, 3}), dilated);
  check("CausalConvWithState", {line({1, 2, 3}), line({10, 1})}, line({1, 2, 13}),
        {{"dilation", int64_t{2}}}, 29);
}

TEST_CASE("attention reads its cache, and stays in its window") {
  const Tensor zero = tokens(td::zeros({2}));
  const Tensors cached{
      zero, zero, tokens(floats({6, 12})), td::zeros({2, 4}), zero, tokens(floats({0, 3}))};
  check("Attention", cached, tokens(floats({3, 5.25})), {{"is_causal", on}});
  check("Attention", cached, tokens(floats({3, 5.25})), {{"is_causal", on}, {"softcap", 2.0}});
  check("Attention", cached, tokens(floats({4.5, 9})),
        {{"is_causal", on}, {"left_window_size", on}}, 25);
  check("TensorScatter", {tokens(floats({1, 2, 3})), tokens(floats({8, 9})), integers({2})},
        tokens(floats({9, 2, 8})), {{"mode", "circular"}}, 24);
}

TEST_CASE("the logarithm of a sum near 1 keeps its digits") {
  check("LogSoftmax", {floats({0, -40}, td::f64)}, floats({-std::exp(-40.0), -40}, td::f64));
  check_output(parse("g (float[n] x) => (float[1] y) { s = ReduceSum(x) y = Log(s) }"),
               {floats({1, 1e-9})}, floats({1e-9}));
  check("ReduceLogSum", {floats({HUGE_VAL, 1})}, floats({HUGE_VAL}));
}

TEST_CASE("an exported scatter can be imported") {
  const Tensors inputs{floats({1, 2, 3}), column(integers({0, 1})), floats({10, 20})};
  const ScratchFolder folder;
  td::export_onnx(folder / "f.onnx", {}, model_of({"ScatterND"}, inputs, td::f32), inputs);
  const td::OnnxModel imported = td::load_onnx(folder / "f.onnx");
  check_output(imported, inputs, floats({10, 20, 3}));
  check_output(imported, {inputs[0], column(integers({-1, 2})), inputs[2]}, floats({1, 2, 20}));
}
