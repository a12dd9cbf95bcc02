#include <set>
#include <sstream>

#include "tandem/tests/bench/program.h"

TEST_CASE("suite eager reports under the published labels and fields") {
  const ScratchFolder folder;
  const json all = rows(folder, "suite eager --quick --model densenet --image-size 32 --iters 1");
  CHECK(read_file(folder / "err").starts_with("This will take about"));
  std::set<std::string> names;
  for (const json& row : all) {
    names.insert(row.at("name").get<std::string>());
    CHECK(row.at("iters") == 1);
    CHECK(row.at("extras").at("examples_per_sec") ==
          doctest::Approx(2 / row.at("wall_time").get<double>()));
  }
  CHECK(names.size() == 22);
  for (const std::string label :
       {"eager_apply", "eager_apply_async", "eager_apply_with_defun", "eager_train",
        "eager_train_async", "eager_train_with_defun", "eager_train_dataset",
        "eager_train_dataset_with_defun", "graph_apply", "graph_train"})
    CHECK(names.contains(label + "_cpu_batch_2_channels_last"));

  const json published =
      rows(folder, "suite eager --model resnet50 --label graph_apply --image-size 8");
  REQUIRE(published.size() == 1);
  CHECK(published[0].at("batch") == 64);
  CHECK(published[0].at("warmup") == 3);
  CHECK(published[0].at("iters") == 30);
  CHECK(bench(folder, "suite eager --label nonsense").status == 2);
  CHECK(bench(folder, "suite").status == 2);
}

TEST_CASE("suite keras takes the original's flags, and writes its logs") {
  const ScratchFolder folder;
  const std::string small =
      "suite keras --model=MobileNet --image-size 32 --num_gpus 0 --batch_size=2 ";
  const json row = rows(folder, small +
                                    "--eager True --num_images 5 --use_synthetic_data "
                                    "--callbacks examplespersecondcallback,LoggingMetricCallback "
                                    "--benchmark_log_dir logs")
                       .at(0);
  CHECK(row.at("mode") == "eager");
  CHECK(row.at("steps") == 6);
  std::map<std::string, std::vector<int>> steps;
  std::istringstream lines(read_file(folder / "logs/metric.log"));
  for (std::string line; std::getline(lines, line);) {
    const json record = json::parse(line);
    steps[record.at("name")].push_back(record.at("global_step"));
  }
  CHECK(steps["current_examples_per_sec"] == std::vector{1, 2, 3, 4, 5, 6});
  CHECK(steps["train_accuracy"] == std::vector{1, 2, 3, 3, 4, 5, 6, 6});
  CHECK(steps["loss"] == std::vector{3, 6, 3, 6});
  const json run = json::parse(read_file(folder / "logs/benchmark_run.log"));
  CHECK(run.at("dataset").at("name") == "ImageNet_Synthetic");
  CHECK(run.at("run_parameters").at(1) == json{{"name", "num_eval_images"}, {"long_value", 5}});

  for (const char* flag : {"--callbacks=", "-noeager -synth", "--eager=false"})
    CHECK(rows(folder, small + "--num_images 2 --train_epochs 1 " + flag).at(0).at("mode") ==
          "graph");
  for (const char* mistake : {"--nouse_synthetic_data", "--use_synthetic_data=False",
                              "--callbacks other", "--eager --dist_strat"})
    CHECK(bench(folder, small + mistake).status == 2);
  CHECK(bench(folder, "suite keras").status == 2);
}

TEST_CASE("suite precision sets 16 bits against 32, in both formats") {
  const json all =
      rows(ScratchFolder(),
           "suite precision --quick --model vgg16 --image-size 32 --warmup 1 --iters 2");
  REQUIRE(all.size() == 8);
  for (const json& row : all) {
    CHECK(row.at("weights_dtype") == row.at("dtype"));
    CHECK(row.at("warmup_s").size() == 1);
    CHECK(row.at("stddev_s") >= 0);
    CHECK(row.at("logits_against_baseline") < 0.01);
    CHECK((row.at("logits_against_baseline") > 0) == (row.at("dtype") == "f16"));
  }
}
