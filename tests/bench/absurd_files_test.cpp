// Small files that ask for much: each must be refused by name, before the memory is taken.
#include <sys/resource.h>

#include "tandem/tests/bench/program.h"

namespace {

using namespace std::string_literals;

std::string repeated(const std::string& text, size_t count) {
  std::string all;
  for (size_t i = 0; i < count; ++i) all += text;
  return all;
}

std::string safetensors(const std::string& header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header;
}

std::string head_of_shape(const std::string& shape, const std::string& end) {
  return safetensors(R"({"fc.weight": {"dtype": "F32", "shape": )" + shape +
                     R"(, "data_offsets": [0, )" + end + "]}}");
}

void check_refused(const ScratchFolder& folder, const std::string& command, const std::string& file,
                   const std::string& bytes, const std::string& reason) {
  folder.write(file, bytes);
  const Outcome outcome = bench(folder, command);
  INFO(command, ": ", outcome.err);
  CHECK(outcome.status == 1);
  CHECK(outcome.err.find(file) != std::string::npos);
  CHECK(outcome.err.find(reason) != std::string::npos);
  rusage used{};
  getrusage(RUSAGE_CHILDREN, &used);
  CHECK(used.ru_maxrss < 2'000'000);
}

}  // namespace

TEST_CASE("absurd weights and checkpoints are refused by name") {
  const ScratchFolder folder;
  const std::string load = "run resnet18 --weights bad.st";
  check_refused(folder, load, "bad.st", head_of_shape("[1099511627776, 0]", "0"), "classes");
  check_refused(folder, load, "bad.st", head_of_shape("[1000, 1000000000]", "4000000000000"),
                "cut off");
  check_refused(folder, load, "bad.st", safetensors(repeated("[", 1'000'000)), "nests too deeply");
  check_refused(folder, load, "bad.st", safetensors("[" + repeated("0,", 3'000'000)), "2^21");

  rows(folder, "fit mlp --data synthetic --image-size 2 --steps 1 --checkpoint good.st");
  for (const auto& [name, value] :
       std::map<std::string, std::string>{{"recipe.optimizer", "foo"},
                                          {"recipe.batch", "0"},
                                          {"recipe.samples", "2000000000"},
                                          {"recipe.loss-scale", "-1"},
                                          {"recipe.freeze", "nothing"},
                                          {"height", "100000"}}) {
    td::TensorFile file = td::load_safetensors(folder / "good.st");
    json settings = json::parse(file.metadata["tandem.settings"]);
    settings[name] = value;
    file.metadata["tandem.settings"] = settings.dump();
    td::save_safetensors(folder / "bad.st", file);
    check_refused(folder, "fit mlp --data synthetic --resume bad.st", "bad.st",
                  read_file(folder / "bad.st"), value);
  }
}

TEST_CASE("absurd data, lists and results are refused by name") {
  const ScratchFolder folder;
  folder.write("train-labels-ubyte", "\0\0\x08\x01\x40\0\0\0"s);
  check_refused(folder, "fit mlp --data .", "train-images-ubyte",
                "\0\0\x08\x03\x40\0\0\0\0\0\0\x01\0\0\0\x01"s, "at most");
  check_refused(
      folder, "run mlp --input a.npy", "a.npy",
      "\x93NUMPY\x01\0\x41\0{'descr': '<f4', 'fortran_order': False, 'shape': (99999999999,)}"s,
      "cut off");
  check_refused(folder, "fit yolov3-tiny --data synthetic --labels names", "names",
                repeated("a\n", 1'000'000), "at most");
  check_refused(folder, "fit yolov3-tiny --data .", "a.xml",
                "<annotation>" + repeated("<object/>", 100'000) + "</annotation>", "objects");
  const std::string start = R"({"schema": 1, "results": [)";
  const std::string row = R"({"workload": "a", "elements": 1, "median_s": 1, "kernel_s": 1})";
  check_refused(folder, "diff a.json a.json", "a.json",
                start + repeated(row + ",", 20'000) + row + "]}", "rows");
  check_refused(folder, "diff a.json a.json", "a.json", start + R"(], "machine": 1})", "machine");
  check_refused(folder, "report a.json --output a.html", "a.json", start + row + "]}", "mode");
#if TANDEM_ONNX
  // A graph of 2^23 bytes, all empty nodes.
  check_refused(folder, "run a.onnx", "a.onnx",
                "\x3a\x80\x80\x80\x04" + repeated("\x0a\0"s, 1 << 22), "limit");
#endif
}

TEST_CASE("diff gives a suite's wall_time the tolerance of any other time") {
  const ScratchFolder folder;
  for (const std::string seconds : {"0.5", "0.51", "0.6"})
    folder.write(seconds,
                 R"({"schema": 1, "results": [{"workload": "a", "wall_time": )" + seconds + "}]}");
  CHECK(bench(folder, "diff 0.5 0.51").status == 0);
  CHECK(bench(folder, "diff 0.5 0.6").status == 1);
}
