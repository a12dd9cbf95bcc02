// The inputs of an ONNX file, at the command line.
#include <bit>

#include "tandem/tests/bench/program.h"

namespace {

// A protobuf field of under 128 bytes, or a small number. bench's tests do not link protobuf.
std::string field(int number, const std::string& bytes) {
  REQUIRE(bytes.size() < 128);
  return std::string{static_cast<char>((number * 8) + 2), static_cast<char>(bytes.size())} + bytes;
}
std::string field(int number, int value) {
  return {static_cast<char>(number * 8), static_cast<char>(value)};
}

// y = x - shift, all f32[2]. `shift` is the first input, and is [1, 2] by default.
std::string shifting_model() {
  const auto value = [](const std::string& name) {
    const std::string shape = field(1, field(1, 2));
    return field(1, name) + field(2, field(1, field(1, 1) + field(2, shape)));
  };
  const auto numbers = std::bit_cast<std::array<char, 8>>(std::array{1.F, 2.F});
  const std::string initializer = field(1, 2) + field(2, 1) + field(8, "shift") +
                                  field(9, std::string(numbers.begin(), numbers.end()));
  const std::string node = field(1, "x") + field(1, "shift") + field(2, "y") + field(4, "Sub");
  const std::string graph = field(1, node) + field(5, initializer) + field(11, value("shift")) +
                            field(11, value("x")) + field(12, value("y"));
  return field(1, 8) + field(7, graph) + field(8, field(2, 17));
}

}  // namespace

TEST_CASE("bench takes an input's default, unless --input gives it" *
          doctest::skip(TANDEM_ONNX == 0)) {
  const ScratchFolder folder;
  folder.write("m.onnx", shifting_model());
  td::save_npy(folder / "x.npy", td::tensor({10.F, 20.F}));
  td::save_npy(folder / "shift.npy", td::tensor({5.F, 7.F}));
  td::save_npy(folder / "long.npy", td::zeros({3}));
  const std::string run = "run m.onnx --warmup 0 --iters 1 --output y.npy ";
  for (const auto& [inputs, expected] :
       std::map<std::string, Values>{{"--input x.npy", {9, 18}},
                                     {"--input x.npy --input shift.npy", {5, 13}},
                                     {"--input shift=shift.npy --input x=x.npy", {5, 13}}}) {
    for (const char* mode : {" --mode eager", " --mode graph"}) {
      rows(folder, std::string(run).append(inputs).append(mode));
      CHECK_MESSAGE(values(td::load_npy(folder / "y.npy")) == expected, inputs, mode);
    }
  }
  const Outcome outcome = bench(folder, run + "--input shift=long.npy");
  CHECK(outcome.status == 1);
  CHECK_MESSAGE(outcome.err.find("'shift' is 2 in the model, but 3") != std::string::npos,
                outcome.err);
}
