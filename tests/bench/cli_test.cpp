// The program itself, as a user runs it.
#include <nlohmann/json.hpp>
#include <sys/wait.h>

#include "tandem/tests/support/png_writer.h"

using nlohmann::json;

namespace {

struct Outcome {
  int status;
  std::string out, err;
};

Outcome bench(const ScratchFolder& folder, const std::string& arguments) {
  const int status = std::system(
      ("cd '" + folder / "" + "' && '" BENCH_PROGRAM "' " + arguments + " >out 2>err").c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "out"),
          read_file(folder / "err")};
}

json rows(const ScratchFolder& folder, const std::string& arguments) {
  const Outcome outcome = bench(folder, arguments + " --json");
  REQUIRE_MESSAGE(outcome.status == 0, outcome.err);
  const json report = json::parse(outcome.out);
  CHECK(report.at("schema") == 1);
  CHECK(report.at("machine").at("flushes_denormals") == false);
  return report.at("results");
}

}  // namespace

TEST_CASE("list counts weights and batch norm statistics") {
  const json listed = rows(ScratchFolder(), "list");
  CHECK(listed.at(4).at("workload") == "resnet50-v1.5");
  CHECK(listed.at(4).at("parameters") == 25'557'032 + 53'120);
}

TEST_CASE("run gives a row for each mode, in the order asked") {
  const ScratchFolder folder;
  const json both = rows(folder, "run chain --batch 1000 --mode graph,eager --warmup 2 --iters 3");
  REQUIRE(both.size() == 2);
  for (const json& row : both) {
    for (const char* field : {"median_s", "mean_s", "p99_s", "first_call_s", "items_per_s",
                              "cpu_utilization", "peak_bytes"})
      CHECK(row.at(field) > 0);
    CHECK(row.at("warmup_s").size() == 2);
    CHECK(row.at("samples_s").size() == 3);
    CHECK(row.at("ops") == 8);
    CHECK(row.at("max_rel_error") == 0);
  }
  CHECK(both[0].at("mode") == "graph");
  CHECK(both[0].at("kernels") == 1);
  CHECK(both[1].at("kernels") == 8);
  const json alone = rows(folder, "run cnn --task train --mode graph --warmup 0 --iters 1").at(0);
  CHECK_FALSE(alone.contains("max_rel_error"));
  CHECK(alone.at("warmup_s").empty());
  CHECK(alone.at("arena_bytes") >= alone.at("arena_bound_bytes"));
}

TEST_CASE("run reads weights and inputs, and writes outputs and graphs") {
  const ScratchFolder folder;
  const td::nn::Sequential model = td::zoo::cnn(10, {8, 12});
  model.eval();
  td::save_weights(model, folder / "w.safetensors");
  const Tensor x = td::randn({3, 8, 12, 1});
  td::save_npy(folder / "x.npy", x);
  const json timed = rows(folder,
                          "run cnn --data-format nhwc --weights w.safetensors --input x.npy "
                          "--output y.npy --dump-graph passes --warmup 0 --iters 1");
  CHECK(timed.at(0).at("batch") == 3);
  CHECK(relative_error(td::load_npy(folder / "y.npy"), model(td::transpose(x, {0, 3, 1, 2}))) <=
        1e-5);
  CHECK(read_file(folder / "passes/0-traced.dot").starts_with("digraph"));
}

TEST_CASE("classify prints the five best classes, with names from a Windows text file") {
  const ScratchFolder folder;
  td::save_safetensors(
      folder / "w", {{{"1.weight", td::zeros({128, 784})},
                      {"1.bias", td::zeros({128})},
                      {"3.weight", td::zeros({10, 128})},
                      {"3.bias", td::tensor({9.F, 1.F, 2.F, 8.F, 3.F, 4.F, 5.F, 0.F, 0.F, 0.F})}}});
  write_png(folder / "a.png", 3, 2, PNG_FORMAT_GRAY, std::vector<uint8_t>(6));
  folder.write(
      "names",
      "\xef\xbb\xbf\"zero\"\r\n1\r\n2\r\nthree, or so \r\n\r\n4\r\n5\r\n6\r\n7\r\n8\r\n9\r\n\r\n");
  const json found =
      rows(folder, "classify a.png --model mlp --weights w --labels names --mode eager,graph");
  CHECK(found.at(0).at("predictions") == found.at(1).at("predictions"));
  const json& best = found.at(0).at("predictions");
  CHECK(best.size() == 5);
  CHECK(best[0].at("label") == "\"zero\"");
  CHECK(best[1].at("label") == "three, or so");
  CHECK(best[2].at("class") == 6);
}

TEST_CASE("bad input ends with status 1, and bad usage with 2") {
  const ScratchFolder folder;
  td::save_npy(folder / "x.npy", td::ones({1, 5}));
  td::save_weights(td::zoo::mlp(), folder / "mlp.safetensors");
  folder.write("few", "a\nb\n");
  for (const auto& [arguments, status, message] :
       std::vector<std::tuple<std::string, int, std::string>>{
           {"run mlp --input x.npy", 1, "x.npy: holds f32[1,5]"},
           {"run cnn --weights mlp.safetensors", 1, "do not fit the model"},
           {"run mlp --output absent/y.npy", 1, "cannot be written"},
           {"classify x.npy --model mlp --weights mlp.safetensors", 1, "not a JPEG"},
           {"classify x.npy --model mlp --weights mlp.safetensors --labels few", 1,
            "has 2 name(s)"},
           {"run nothing", 2, "resnet18"},
           {"run mlp --batch 0", 2, "--batch"},
           {"run mlp --mode lazy", 2, "lazy"},
           {"run mlp --image-size 3x", 2, "HxW"},
           {"classify a.png", 2, "--weights"},
           {"dance", 2, "dance"}}) {
    const Outcome outcome = bench(folder, arguments);
    INFO(outcome.err);
    CHECK(outcome.status == status);
    CHECK(outcome.err.find(message) != std::string::npos);
    CHECK(outcome.out.empty());
  }
}
