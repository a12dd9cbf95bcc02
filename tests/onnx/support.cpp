#include "tandem/tests/onnx/support.h"

#include <cmath>

td::OnnxModel load(const Document& document) {
  const ScratchFolder folder;
  write_document(folder / "model.onnx", document);
  return td::load_onnx(folder / "model.onnx");
}

void check_close(const Tensor& actual, const Tensor& expected, double margin) {
  REQUIRE(td::to_string(actual.shape()) == td::to_string(expected.shape()));
  REQUIRE(actual.dtype() == expected.dtype());
  const td::DType dtype = expected.dtype();
  if (!is_float(dtype)) {
    CHECK_MESSAGE(actual.to_vector<int64_t>() == expected.to_vector<int64_t>(),
                  td::to_string(actual));
    return;
  }
  const double step = dtype == td::bf16  ? 0x1p-7
                      : dtype == td::f16 ? 0x1p-10
                      : dtype == td::f32 ? 0x1p-20
                                         : 0x1p-48;
  const Values own = values(actual);
  const Values right = values(expected);
  const auto [wrong, wanted] = std::ranges::mismatch(own, right, [&](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) ||
           (std::isfinite(b) && std::abs(a - b) <= margin + (step * std::abs(b)));
  });
  if (wrong != own.end())
    FAIL_CHECK("element ", wrong - own.begin(), " is ", *wrong, ", not ", *wanted);
}

void check_output(const td::OnnxModel& model, const Tensors& inputs, const Tensor& expected) {
  check_close(model(inputs)[0], expected);
  INFO("in graph mode");
  check_close(td::trace(model)(inputs)[0], expected);
}
