// ONNX Runtime's operators on codes that are a float operator between two conversions.
#include "tandem/models/onnx/internal/quantized.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/join.h"
#include "tandem/ops/view.h"

namespace tandem::onnx_format {
namespace {

// The input `first` is the scale of the result, and the next its zero point.
Tensor result_codes(const Call& c, const Tensor& values, size_t first, DType dtype) {
  return codes_near(values / reshape(c[first], {}), per_slice(c.optional(first + 1), 0, 0), dtype);
}

// The operator `plain`, on the values of the first `operands` inputs that are codes.
Operator around(std::string_view name, const char* plain, size_t operands,
                std::string_view attributes = "") {
  return {name, 1, attributes, [=](const Call& c) {
            Attributes own = c.node.attributes;
            own.erase("channels_last");
            own.erase("opset");
            TensorList values;
            for (size_t i = 0; i < operands; ++i) values.push_back(coded_input(c, 3 * i).values());
            const int last = values[0].rank() - 1;
            const bool is_turned = c.flag("channels_last") && last > 1;
            if (is_turned) values[0] = with_axis_moved(values[0], last, 1);
            Tensor y = run_operator(c, plain, std::move(own), c.get<int64_t>("opset", 13), values);
            if (is_turned) y = with_axis_moved(y, 1, last);
            return result_codes(c, y, 3 * operands, c[0].dtype());
          }};
}

Tensor qlinear_concat(const Call& c) {
  std::vector<Tensor> parts;
  for (size_t first = 2; first < c.inputs.size(); first += 3)
    parts.push_back(result_codes(c, coded_input(c, first).values(), 0, c[1].dtype()));
  return concat(parts, resolve_axis("axis", c.get<int64_t>("axis"), c[2].spec()));
}

Tensor qlinear_where(const Call& c) {
  return result_codes(c, where(c[0], coded_input(c, 1).values(), coded_input(c, 4).values()), 7,
                      c[1].dtype());
}

}  // namespace

std::vector<Operator> qlinear_operators() {
  return {
      around("com.microsoft.QLinearAdd", "Add", 2),
      around("com.microsoft.QLinearMul", "Mul", 2),
      around("com.microsoft.QLinearSigmoid", "Sigmoid", 1),
      around("com.microsoft.QLinearLeakyRelu", "LeakyRelu", 1, "alpha"),
      around("com.microsoft.QLinearSoftmax", "Softmax", 1, "axis opset"),
      around("com.microsoft.QLinearGlobalAveragePool", "GlobalAveragePool", 1, "channels_last"),
      around("com.microsoft.QLinearAveragePool", "AveragePool", 1,
             "kernel_shape strides pads auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode "
             "count_include_pad dilations=1 channels_last"),
      {"com.microsoft.QLinearConcat", 1, "axis", qlinear_concat},
      {"com.microsoft.QLinearWhere", 1, "", qlinear_where},
  };
}

}  // namespace tandem::onnx_format
