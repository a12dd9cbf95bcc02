// ONNX's own cases, from Debian's libonnx-testdata or the folder ONNX_TEST_DATA.
#include <onnx/onnx_pb.h>

#include <cmath>
#include <iostream>

#include "tandem/tests/support/checks.h"

namespace {

namespace fs = std::filesystem;

// The cases store bf16 as 16-bit integers.
Tensors tensors_in(const fs::path& folder, const std::string& kind,
                   const std::vector<td::OnnxValue>& declared) {
  Tensors tensors;
  for (const td::OnnxValue& value : declared) {
    onnx::TensorProto stored;
    REQUIRE(stored.ParseFromString(
        read_file(folder / (kind + "_" + std::to_string(tensors.size()) + ".pb"))));
    const Shape shape = std::vector<int64_t>(stored.dims().begin(), stored.dims().end());
    const std::string& bytes = stored.raw_data();
    tensors.push_back(
        stored.has_raw_data()
            ? td::tensor(bytes.data(), bytes.size() / size_of(value.dtype), value.dtype, shape)
            : td::tensor(std::vector(stored.float_data().begin(), stored.float_data().end()),
                         shape));
  }
  return tensors;
}

// With the tolerances of ONNX's test runner, for each element.
bool agrees(const Tensor& actual, const Tensor& expected) {
  const auto is_close = [](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) ||
           std::abs(a - b) <= 1e-7 + (1e-3 * std::abs(b));
  };
  return actual.shape() == expected.shape() &&
         std::ranges::equal(values(actual), values(expected), is_close);
}

// False if it is refused.
bool passes(const fs::path& folder) {
  // Its stored result is truncated. ONNX has since specified rounding to nearest, as we do.
  if (folder.filename() == "test_cast_FLOAT_to_BFLOAT16") return false;
  std::optional<td::OnnxModel> model;
  Tensors inputs;
  Tensors eager;
  try {
    model = td::load_onnx(folder / "model.onnx");
    inputs = tensors_in(folder / "test_data_set_0", "input", model->inputs());
    eager = (*model)(inputs);
  } catch (const td::Error&) {
    return false;
  }
  INFO(folder.filename());
  const Tensors expected = tensors_in(folder / "test_data_set_0", "output", model->outputs());
  CHECK(std::ranges::equal(eager, expected, agrees));
  CHECK(std::ranges::equal(td::trace(*model)(inputs), expected, agrees));
  return true;
}

}  // namespace

TEST_CASE("ONNX's cases pass in eager and graph mode, or are refused") {
  const char* given = std::getenv("ONNX_TEST_DATA");
  const fs::path root = given != nullptr ? given : "/usr/share/libonnx-testdata/data";
  if (!fs::exists(root)) {
    std::cout << "skipped: there is no " << root << "; install libonnx-testdata\n";
    return;
  }
  for (const std::string kind : {"node", "pytorch-converted", "pytorch-operator"}) {
    int passed = 0;
    int total = 0;
    for (const auto& entry : fs::directory_iterator(root / kind)) {
      passed += passes(entry.path()) ? 1 : 0;
      ++total;
    }
    std::cout << kind << ": " << passed << " of " << total << " pass\n";
    CHECK(passed >= (kind == "node" ? 500 : 15));
  }
}
