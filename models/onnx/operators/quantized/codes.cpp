// Between floats and codes.
#include "tandem/models/onnx/internal/quantized.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

// The input, a scale or a zero point, so that it broadcasts against input 0.
Tensor spread(const Call& c, size_t input) {
  if (!c.has(input)) return {};
  const Tensor& x = c[0];
  const Tensor& given = c[input];
  if (given.numel() == 1) return reshape(given, {});
  const int axis = c.axis(1);
  const int64_t size = x.size(axis);
  const auto block = c.get<int64_t>("block_size", 0);
  Shape shape = block > 0 ? x.shape() : Shape{size};
  if (block > 0) shape[axis] = (size / block) + (size % block != 0 ? 1 : 0);
  if (block < 0 || given.shape() != shape) {
    fail("its {} is {}, which does not suit axis {} of {} with block_size {}",
         input == 1 ? "scale" : "zero point", given.spec(), axis, x.spec(), block);
  }
  if (block == 0) return per_slice(given, x.rank(), axis);
  shape.insert(axis + 1, std::min(block, size));
  const Tensor repeated = broadcast_to(expand_dims(given, axis + 1), shape);
  return slice(reshape(repeated, merged(shape, axis, axis + 2)), axis, 0, size);
}

Tensor quantize_linear(const Call& c) {
  const DType dtype = c.has(2) ? c[2].dtype() : c.dtype("output_dtype", u8);
  if (dtype != u8 && dtype != i8) fail("its codes are {}, but only u8 and i8 are supported", dtype);
  const DType precision = c.dtype("precision", f32);
  return codes_near(cast(c[0], precision) / cast(spread(c, 1), precision), spread(c, 2), dtype);
}

Tensor dequantize_linear(const Call& c) {
  const DType dtype = c.dtype("output_dtype", c[1].dtype());
  return cast(Coded{c[0], cast(spread(c, 1), f32), spread(c, 2)}.values(), dtype);
}

Outputs dynamic_quantize_linear(const Call& c) {
  const auto [codes, scale, zero] = quantized_to_fit(c[0]);
  return {std::array{codes, scale, zero}};
}

}  // namespace

Tensor Coded::values() const {
  if (!is_integer(codes.dtype())) fail("got {}, but needs integer codes", codes.spec());
  return cast(zero.defined() ? cast(codes, i32) - cast(zero, i32) : codes, f32) * scale;
}

Tensor per_slice(const Tensor& parameter, int rank, int axis) {
  if (!parameter.defined()) return {};
  if (parameter.numel() == 1) return reshape(parameter, {});
  if (parameter.rank() != 1) return parameter;
  Shape shape = Shape::filled(axis < 0 ? -axis : std::max(rank - axis, 1), 1);
  shape[0] = parameter.numel();
  return reshape(parameter, shape);
}

Coded coded_input(const Call& c, size_t first, int axis) {
  const int rank = c[first].rank();
  return {c[first], per_slice(cast(c[first + 1], f32), rank, axis),
          per_slice(c.optional(first + 2), rank, axis)};
}

// Beside `large`, floats are whole numbers, so adding it rounds. That is far quicker than `round`,
// and differs only for steps that saturate anyway.
Tensor codes_near(const Tensor& steps, const Tensor& zero, DType dtype) {
  const DType wide = std::max(steps.dtype(), f32);
  const double large = wide == f64 ? 0x1.8p52 : 0x1.8p23;
  const Tensor whole = cast(steps, wide) + large;
  return cast(zero.defined() ? whole + (cast(zero, wide) - large) : whole - large, dtype);
}

// For all zeros, the scale is ONNX Runtime's 1.
Coded quantized_to_fit(const Tensor& x) {
  const Tensor wide = stop_gradient(cast(x, f32));
  const Tensor measured = x.numel() == 0 ? zeros({}) : wide;
  const Tensor low = minimum(min(measured), 0);
  const Tensor high = maximum(max(measured), 0);
  const Tensor scale = where(high == low, 1, (high - low) / 255);
  const Tensor zero = codes_near(-low / scale, {}, u8);
  return {codes_near(wide / scale, zero, u8), scale, zero};
}

Tensor run_operator(const Call& c, std::string op, Attributes attributes, int64_t opset,
                    std::span<const Tensor> inputs) {
  const Node node{std::move(op), c.node.name, {}, {"y"}, std::move(attributes)};
  std::set<std::string> unsupported;
  const Operator* found = find_operator(node, opset, unsupported);
  if (found == nullptr) fail("Tandem does not support {}", *unsupported.begin());
  const std::vector<Source> sources(inputs.size());
  return found->run({node, opset, inputs, sources, false, false})[0];
}

std::vector<Operator> code_operators() {
  std::vector<Operator> all{
      {"DynamicQuantizeLinear", 11, "", dynamic_quantize_linear, Operator::any, 3}};
  for (const char* name : {"QuantizeLinear", "com.microsoft.QuantizeLinear"}) {
    all.push_back({name, 10, "axis block_size output_dtype=0|2|3 precision=0|1|10|11|16 saturate",
                   quantize_linear});
  }
  for (const char* name : {"DequantizeLinear", "com.microsoft.DequantizeLinear"})
    all.push_back({name, 10, "axis block_size output_dtype=0|1|10|16", dequantize_linear});
  return all;
}

}  // namespace tandem::onnx_format
