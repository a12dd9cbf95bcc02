#include "tandem/ops/internal/registry.h"
#include "tandem/tests/bench/program.h"
#include "tandem/tests/support/png_writer.h"

TEST_CASE("list counts weights and batch norm statistics") {
  const json listed = rows(ScratchFolder(), "list");
  const auto resnet = std::ranges::find(listed, "resnet50-v1.5",
                                        [](const json& row) { return row.at("workload"); });
  REQUIRE(resnet != listed.end());
  CHECK(resnet->at("parameters") == 25'557'032 + 53'120);
  const json variables = rows(ScratchFolder(), "list resnet50-tf");
  CHECK(variables.size() == 320);
  CHECK(variables.at(0).at("variable") == "conv1.weight");
  CHECK(variables.at(0).at("shape") == json{64, 3, 7, 7});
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
           {"run nbody --task train", 2, "makes its own inputs"},
           {"run mlp --mode lazy", 2, "lazy"},
           {"run mlp --image-size 3x", 2, "HxW"},
           {"classify a.png", 2, "--weights"},
           {"dance", 2, "dance"},
           {"classify a.png --weights ''", 2, "is empty"},
           {"run mlp --dispatch-delay 20", 2, "such as"},
           {"dispatch nothing", 2, "matmul"},
           {"diff few few", 1, "few: is not a result file"},
           {"report x.npy --output a.html", 1, "x.npy: is not a result file"}}) {
    const Outcome outcome = bench(folder, arguments);
    INFO(outcome.err);
    CHECK(outcome.status == status);
    CHECK(outcome.err.find(message) != std::string::npos);
    CHECK(outcome.out.empty());
  }
}

TEST_CASE("eager, async and replay agree bit for bit on every workload and trace scope") {
  const ScratchFolder folder;
  std::vector<std::string> runs{"chain --batch 100000",
                                "lstm",
                                "lstm --task train --trace-scope forward",
                                "dqn-sliced --trace-scope split",
                                "cnn --task train --dtype bf16",
                                "gpt-tiny --weights-dtype f16"};
  for (const json& listed : rows(folder, "list")) {
    const std::string name = listed.at("workload");
    if (takes_photos(listed)) continue;  // The zoo's own test has them.
    const std::string size = name == "gpt-tiny" || !can_train(listed) ? " --batch 2" : "";
    if (can_train(listed)) runs.push_back(std::string(name).append(size).append(" --task train"));
    runs.push_back(name + size);
  }
  for (const std::string& run : runs) {
    INFO(run);
    const json timed =
        rows(folder, "run " + run + " --mode eager,async,replay --warmup 0 --iters 1");
    for (const json& row : timed) CHECK(row.at("max_rel_error") == 0);
    CHECK(timed.at(1).at("kernels") == timed.at(0).at("kernels"));
  }
}

TEST_CASE("profile explains a workload, and writes a trace") {
  const ScratchFolder folder;
  const json row = rows(folder,
                        "profile mlp --task train --batch 4 --iters 2 --warmup 0 --dispatch-delay "
                        "1us --trace t.json")
                       .at(0);
  CHECK(row.at("dispatch_delay_s") == 1e-6);
  CHECK(row.at("savings").size() == 6);
  const auto named = [&](const char* table, const char* name) {
    return *std::ranges::find(row.at(table), json(name),
                              [](const json& entry) { return entry.at("name"); });
  };
  // The last layer has a forward product and two backward ones; the first needs no input gradient.
  CHECK(named("eager_ops", "matmul").at("flops") == 2 * 4 * ((2 * 784 * 128) + (3 * 128 * 10)));
  CHECK(named("eager_modules", "3").at("flops") >= 3 * 2 * 4 * 128 * 10);
  const json& limits = row.at("limits");
  CHECK(limits.at("bandwidths").back().at("bytes") <= 8 << 20);
  CHECK(row.at("graph_kernels").size() > row.at("graph_ops").size());
  for (const json& kernel : row.at("graph_kernels")) {
    CHECK(kernel.at("calls") == 1);
    CHECK(kernel.at("arithmetic_limit_s").get<double>() * limits.at("flops_per_s").get<double>() ==
          doctest::Approx(kernel.at("flops").get<double>()));
    CHECK(kernel.at("limit_s") ==
          std::max(kernel.at("arithmetic_limit_s"), kernel.at("memory_limit_s")));
  }
  CHECK(json::parse(read_file(folder / "t.json")).at("traceEvents").size() > 40);
  CHECK(bench(folder, "run add --iters 1 --dispatch-delay 1us")
            .out.find("artificial delay of 1.00 us") != std::string::npos);
}

TEST_CASE("dispatch has a sample of every registered op") {
  const json timed = rows(ScratchFolder(), "dispatch all --elements 1,40 --mode eager --iters 1");
  for (const td::Op* op : td::registered_ops()) {
    CHECK_MESSAGE(std::ranges::count(timed, json(op->name),
                                     [](const json& row) { return row.at("workload"); }) >= 2,
                  op->name);
  }
  CHECK(std::ranges::count_if(timed, [](const json& row) { return row.contains("stages"); }) == 1);
}

TEST_CASE("dqn takes the same steps in the modes that share eager's bits") {
  for (const std::string env : {"gridworld", "cartpole"}) {
    const json runs = rows(ScratchFolder(),
                           "dqn --episodes 12 --batch 16 --mode eager,async,replay --env " + env);
    CHECK(runs[0].at("updates") > 10);
    CHECK(runs[0].at("resident_bytes").size() == 12);
    for (const json& run : runs) CHECK(run.at("last_loss") == runs[0].at("last_loss"));
  }
}

TEST_CASE("diff fails on a slowdown beyond the tolerance and the noise, or on more kernels") {
  const ScratchFolder folder;
  const auto write = [&](const char* name, const Values& samples, int kernels,
                         const char* workload = "mlp") {
    const json row{{"workload", workload},
                   {"mode", "graph"},
                   {"median_s", samples[1]},
                   {"samples_s", samples},
                   {"kernels", kernels}};
    folder.write(name, json{{"schema", 1}, {"results", {row}}}.dump());
  };
  write("old", {0.99, 1, 1.01}, 5);
  const auto status = [&](const Values& samples, int kernels, const std::string& flags = "") {
    write("new", samples, kernels);
    return bench(folder, "diff old new" + flags).status;
  };
  CHECK(status({1.02, 1.03, 1.04}, 4) == 0);
  CHECK(status({0.9, 1.2, 1.5}, 5) == 0);
  CHECK(status({1.19, 1.2, 1.21}, 5) == 1);
  CHECK(status({1.19, 1.2, 1.21}, 5, " --tolerance 0.25") == 0);
  CHECK(status({0.5, 0.5, 0.5}, 6) == 1);
  write("new", {1, 1, 1}, 5, "<b>cnn");
  CHECK(bench(folder, "diff old new").err.find("no measurement in common") != std::string::npos);

  REQUIRE(bench(folder, "report old new --output page.html").status == 0);
  CHECK(read_file(folder / "page.html").find("&#60;b&#62;cnn") != std::string::npos);
  CHECK(read_file(folder / "page.html").find("<b>") == std::string::npos);
}
