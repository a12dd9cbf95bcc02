// Each of our ops in ONNX's operators.
#include "tandem/models/onnx/internal/emitter.h"
#include "tandem/ops/conv.h"
#include "tandem/ops/create.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/attributes.h"
#include "tandem/ops/pool.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::onnx_format {
namespace {

using Integers = std::vector<int64_t>;
using Names = std::vector<std::string>;

// One node. Its data is cast to `dtype`, and so is its result unless that is a bool or an index.
struct Site {
  const tandem::Node& node;
  Emitter& out;
  DType dtype;

  const Spec& spec(size_t input) const { return out.spec(node.inputs[input]); }
  std::string operator[](size_t input) const { return out.value(node.inputs[input], dtype); }
  std::string as(size_t input, DType own) const { return out.value(node.inputs[input], own); }
  std::string number(Scalar value) const { return out.constant(full({}, value, dtype)); }
  std::string list(const Integers& values) const { return out.constant(tensor(values)); }
  std::string output_shape(bool may_infer) const {
    return out.sizes([](const Graph& graph,
                        const tandem::Node& own) { return graph.values[own.outputs[0]].shape(); },
                     may_infer);
  }
  Names all() const {
    Names names;
    for (size_t i = 0; i < node.inputs.size(); ++i) names.push_back((*this)[i]);
    return names;
  }
};

using Translation = std::function<std::string(const Site&)>;

Translation plainly(const char* op) {
  return [op](const Site& s) { return s.out.add(op, s.all()); };
}

Translation along_last_axis(const char* op) {
  return [op](const Site& s) { return s.out.add(op, {s[0]}, {{"axis", int64_t{-1}}}); };
}

Integers reduced_axes(const Site& s) {
  Integers axes;
  for (int axis = 0; axis < s.spec(0).rank(); ++axis) {
    if (s.node.attrs.as<ReduceAttrs>().reduces(axis)) axes.push_back(axis);
  }
  return axes;
}

Translation reduction(const char* op) {
  return [op](const Site& s) {
    return s.out.add(op, {s[0], s.list(reduced_axes(s))},
                     {{"keepdims", s.node.attrs.as<ReduceAttrs>().keepdims},
                      {"noop_with_empty_axes", int64_t{1}}});
  };
}

// Along one axis, or else along all.
Translation position_of(const char* op) {
  return [op](const Site& s) {
    const Integers axes = reduced_axes(s);
    const bool is_flat = axes.size() != 1;
    const std::string x = is_flat ? s.out.add("Reshape", {s[0], s.list({-1})}) : s[0];
    const std::string found = s.out.add(op, {x}, {{"axis", is_flat ? 0 : axes[0]}});
    return s.out.add("Reshape", {found, s.output_shape(true)});
  };
}

Attributes attributes_of(const Window& window) {
  const Padding2d& pad = window.padding;
  return {{"kernel_shape", Integers{window.size.height, window.size.width}},
          {"strides", Integers{window.stride.height, window.stride.width}},
          {"pads", Integers{pad.top, pad.left, pad.bottom, pad.right}}};
}

Translation convolution(bool is_transposed) {
  return [is_transposed](const Site& s) {
    const auto [epilogue, window, groups, image] = s.node.attrs.as<ConvAttrs>();
    Attributes attributes = attributes_of(window);
    attributes["dilations"] = Integers{window.dilation.height, window.dilation.width};
    attributes["group"] = groups;
    if (!is_transposed) return s.out.add("Conv", s.all(), attributes);
    const auto unreached = [&](int64_t Size2d::* side, int64_t padding) {
      return (image.*side + padding - ((window.size.*side - 1) * window.dilation.*side) - 1) %
             window.stride.*side;
    };
    attributes["output_padding"] =
        Integers{unreached(&Size2d::height, window.padding.top + window.padding.bottom),
                 unreached(&Size2d::width, window.padding.left + window.padding.right)};
    return s.out.add("ConvTranspose", s.all(), attributes);
  };
}

Translation pool(bool averages) {
  return [averages](const Site& s) {
    const auto attrs = s.node.attrs.as<PoolAttrs>();
    Attributes attributes = attributes_of(attrs.window);
    if (averages) attributes["count_include_pad"] = attrs.count_include_pad;
    return s.out.add(averages ? "AveragePool" : "MaxPool", {s[0]}, attributes);
  };
}

// A dense layer keeps its weight's own shape.
std::string product(const Site& s) {
  const bool has_bias = s.node.inputs.size() > 2;
  const Tensor& weight = s.out.known(s.node.inputs[1]);
  if (is_float(s.dtype) && s.spec(0).rank() == 2 && weight.defined() && weight.rank() == 2 &&
      weight.dtype() == s.dtype && !weight.spec().is_row_major()) {
    Names inputs{s[0], s.out.constant(transpose(weight), s.node.inputs[1])};
    if (has_bias) inputs.push_back(s[2]);
    return s.out.add("Gemm", inputs, {{"transB", int64_t{1}}});
  }
  const std::string y = s.out.add("MatMul", {s[0], s[1]});
  return has_bias ? s.out.add("Add", {y, s[2]}) : y;
}

std::string sliced(const Site& s) {
  const auto bound = [&](int64_t lengths) {
    return s.out.sizes([lengths](const Graph&, const tandem::Node& own) {
      return Dims{own.attrs[1] + (lengths * own.attrs[2] * own.attrs[3])};
    });
  };
  return s.out.add(
      "Slice", {s[0], bound(0), bound(1), s.list({s.node.attrs[0]}), s.list({s.node.attrs[3]})});
}

std::string sliced_at(const Site& s) {
  const auto [axis, step, length] = s.node.attrs.as<SliceAtAttrs>();
  const std::string places = s.out.constant(arange(0, length * step, step));
  return s.out.add("Gather", {s[1], s.out.add("Add", {s.as(0, i64), places})}, {{"axis", axis}});
}

const std::map<std::string_view, Translation>& translations() {
  using S = const Site&;
  const Translation same = [](S s) { return s[0]; };
  static const std::map<std::string_view, Translation> by_op{
      {"cast", same},
      {"copy", same},
      {"transfer", same},
      {"stop_gradient", same},
      {"check_indices", same},
      {"slice_offset", [](S s) { return s.out.add("Reshape", {s[0], s.list({})}); }},
      {"relu", plainly("Relu")},
      {"leaky_relu",
       [](S s) {
         return s.out.add("LeakyRelu", {s[0]},
                          {{"alpha", s.out.known(s.node.inputs[1]).item<double>()}});
       }},
      {"sigmoid", plainly("Sigmoid")},
      {"tanh", plainly("Tanh")},
      {"add", plainly("Add")},
      {"subtract", plainly("Sub")},
      {"multiply", plainly("Mul")},
      {"divide", plainly("Div")},
      {"pow", plainly("Pow")},
      {"maximum", plainly("Max")},
      {"minimum", plainly("Min")},
      {"negative", plainly("Neg")},
      {"abs", plainly("Abs")},
      {"sign", plainly("Sign")},
      {"sqrt", plainly("Sqrt")},
      {"exp", plainly("Exp")},
      {"log", plainly("Log")},
      {"sin", plainly("Sin")},
      {"cos", plainly("Cos")},
      {"erf", plainly("Erf")},
      {"floor", plainly("Floor")},
      {"equal", plainly("Equal")},
      {"less", plainly("Less")},
      {"less_equal", plainly("LessOrEqual")},
      {"not_equal", [](S s) { return s.out.add("Not", {s.out.add("Equal", s.all())}); }},
      {"square", [](S s) { return s.out.add("Mul", {s[0], s[0]}); }},
      {"rsqrt", [](S s) { return s.out.add("Reciprocal", {s.out.add("Sqrt", {s[0]})}); }},
      {"log1p", [](S s) { return s.out.add("Log", {s.out.add("Add", {s[0], s.number(1)})}); }},
      {"multiply_add",
       [](S s) { return s.out.add("Add", {s.out.add("Mul", {s[0], s[1]}), s[2]}); }},
      {"where", [](S s) { return s.out.add("Where", {s.as(0, boolean), s[1], s[2]}); }},
      {"sum", reduction("ReduceSum")},
      {"max", reduction("ReduceMax")},
      {"min", reduction("ReduceMin")},
      {"argmax", position_of("ArgMax")},
      {"argmin", position_of("ArgMin")},
      {"softmax", along_last_axis("Softmax")},
      {"log_softmax", along_last_axis("LogSoftmax")},
      {"cumsum",
       [](S s) {
         return s.out.add("CumSum", {s[0], s.out.constant(tensor(int64_t{-1}))},
                          {{"reverse", s.node.attrs[0]}});
       }},
      {"top_indices",
       [](S s) {
         return s.out.add("TopK", {s[0], s.list({s.node.attrs[0]})}, {{"largest", s.node.attrs[1]}},
                          2);
       }},
      {"matmul", product},
      {"conv2d", convolution(false)},
      {"conv2d_input_gradient", convolution(true)},
      {"max_pool2d", pool(false)},
      {"avg_pool2d", pool(true)},
      {"concat", [](S s) { return s.out.add("Concat", s.all(), {{"axis", s.node.attrs[0]}}); }},
      {"gather",
       [](S s) {
         return s.out.add("GatherElements", {s[0], s.as(1, i64)}, {{"axis", s.node.attrs[0]}});
       }},
      {"scatter_add",
       [](S s) {
         return s.out.add("ScatterElements", {s[0], s.as(1, i64), s[2]},
                          {{"axis", s.node.attrs[0]}, {"reduction", "add"}});
       }},
      {"slice", sliced},
      {"slice_at", sliced_at},
      {"reshape",
       [](S s) {
         const bool is_empty = s.spec(0).numel() == 0;
         return s.out.add("Reshape", {s[0], s.output_shape(!is_empty)},
                          {{"allowzero", int64_t{is_empty}}});
       }},
      {"broadcast_to", [](S s) { return s.out.add("Expand", {s[0], s.output_shape(false)}); }},
      {"transpose",
       [](S s) {
         const std::span<const int64_t> order = s.node.attrs.words();
         return order.empty() ? s[0]
                              : s.out.add("Transpose", {s[0]},
                                          {{"perm", Integers(order.begin(), order.end())}});
       }},
  };
  return by_op;
}

}  // namespace

std::string translate(const tandem::Node& node, Emitter& out) {
  const std::string_view name = node.op->name;
  const auto found = translations().find(name);
  if (found == translations().end())
    fail("export_onnx: the op {} in '{}' has no counterpart in ONNX", name, node.scope);
  const DType result = out.spec(node.outputs[0]).dtype();
  const bool compares = name.starts_with("less") || name.ends_with("equal") ||
                        name.starts_with("arg") || name == "top_indices";
  const DType natural = compares ? out.spec(node.inputs[0]).dtype() : result;
  // Few of ONNX's operators take bools or bytes.
  const DType dtype = name == "cast" ? natural : std::max(natural, i32);
  const std::string output = found->second({node, out, dtype});
  return compares || dtype == result ? output
                                     : out.add("Cast", {output}, {{"to", code_of(result)}});
}

}  // namespace tandem::onnx_format
