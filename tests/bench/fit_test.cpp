#include <sstream>

#include "tandem/tests/bench/program.h"
#include "tandem/tests/support/idx_writer.h"
#include "tandem/tests/support/png_writer.h"

namespace {

// Class 0 is bright above, and class 1 below.
void write_idx_folder(const ScratchFolder& folder) {
  for (const std::string split : {"train", "t10k"}) {
    const Tensor labels = td::randint(0, 2, {65});
    const Tensor is_low = td::reshape(td::arange(8) >= 4, {8, 1});
    folder.write(split + "-images-idx3-ubyte",
                 idx_bytes(td::rand({65, 8, 8}) *
                           td::where(is_low == td::reshape(labels, {65, 1, 1}), 255, 80)));
    folder.write(split + "-labels-idx1-ubyte", idx_bytes(labels));
  }
}

std::string file_in(const std::string& folder, const std::string& prefix) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with(prefix)) return read_file(entry);
  }
  return "";
}

}  // namespace

TEST_CASE("fit learns from IDX files in every mode and dtype") {
  const ScratchFolder folder;
  write_idx_folder(folder);
  for (const auto& own : {std::pair<std::string, td::DType>{"--dtype f32", td::f32},
                          {"--dtype bf16", td::bf16},
                          {"--dtype f16", td::f16},
                          {"--weights-dtype bf16", td::bf16}}) {
    const std::string& precision = own.first;
    const td::DType dtype = own.second;
    INFO(precision);
    const json runs =
        rows(folder,
             "fit cnn --data . --batch 16 --epochs 8 --mode eager,async,replay,graph " + precision);
    for (const json& run : runs) {
      CHECK(run.at("accuracy") > 0.95);
      CHECK(run.at("epoch_s").size() == 8);
      CHECK(run.at("step_losses").size() == 40);
      CHECK(run.at("emulated") == td::is_emulated(dtype));
      CHECK((run.at("step_losses") == runs[0].at("step_losses") || run.at("mode") == "graph"));
    }
  }
}

TEST_CASE("fit resumes with the flags that it remembers, and logs each step") {
  const ScratchFolder folder;
  const std::string recipe =
      "fit mlp --data synthetic --samples 20 --batch 6 --seed 4 --optimizer sgd --momentum 0.9 "
      "--dtype f16 --augment flip,shift";
  const Values whole = rows(folder, recipe + " --steps 9 --checkpoint a").at(0).at("step_losses");
  rows(folder, recipe + " --steps 5 --checkpoint b --resume --log-dir logs");
  const json rest =
      rows(folder, "fit mlp --data synthetic --steps 9 --checkpoint b --resume --log-dir logs")
          .at(0);
  CHECK(rest.at("step_losses") == Values(whole.begin() + 5, whole.end()));
  CHECK((read_file(folder / "a") == read_file(folder / "b")));

  std::map<int64_t, double> logged;
  std::istringstream lines(read_file(folder / "logs/metric.log"));
  for (std::string line; std::getline(lines, line);) {
    const json record = json::parse(line);
    if (record.at("name") == "train_loss")
      logged.try_emplace(record.at("global_step"), record.at("value"));
  }
  CHECK(logged.size() == 9);
  CHECK(logged[9] == whole[8]);
  CHECK(json::parse(read_file(folder / "logs/benchmark_run.log")).at("run_parameters").at(0) ==
        json{{"name", "batch_size"}, {"long_value", 6}});
  // A first record has 24 bytes, and TensorBoard's own writer gives that length this checksum.
  const std::string events = file_in(folder / "logs", "events.out.tfevents.");
  CHECK(events.find("brain.Event:2") != std::string::npos);
  CHECK(events.starts_with(std::string("\x18\0\0\0\0\0\0\0\xa3\x7f\x4b\x22", 12)));
}

TEST_CASE("more steps on resuming keep the schedule of the epochs") {
  const ScratchFolder folder;
  const std::string command = "fit mlp --data synthetic --samples 8 --batch 2 ";
  rows(folder, command + "--epochs 5 --steps 12 --checkpoint a");
  rows(folder, command + "--epochs 5 --steps 6 --checkpoint b");
  rows(folder, command + "--steps 12 --resume b");
  CHECK((read_file(folder / "a") == read_file(folder / "b")));
}

TEST_CASE("Ctrl-C saves and stops") {
  const ScratchFolder folder;
  const Outcome outcome = bench(
      folder,
      "fit mlp --data synthetic --epochs 100000 --log-dir logs 2>/dev/null & "
      "while kill -0 $! && [ ! -s logs/metric.log ]; do sleep 0.02; done; kill -INT $!; wait $!");
  CHECK(outcome.status == 130);
  CHECK(td::load_safetensors(folder / "mlp-interrupted-1.safetensors")
            .tensors.at("training/step")
            .item<int>() > 0);
}

TEST_CASE("once training is over, SIGTERM ends a run that is stuck") {
  const ScratchFolder folder;
  // The results go to a pipe that is full.
  folder.write("stuck", R"(
    mkfifo pipe
    exec 3<>pipe
    dd if=/dev/zero of=pipe oflag=nonblock
    "$@" >pipe &
    while kill -0 $! && [ ! -e saved ]; do sleep 0.02; done
    for try in $(seq 200); do kill $! || break; sleep 0.05; done
    kill -9 $!
    wait $!)");
  const std::string run = "fit mlp --data synthetic --steps 1 --checkpoint saved";
  CHECK(bench(folder, run, "sh stuck ").status == 143);
}

TEST_CASE("a model fine-tunes on class folders, and classify then prints their names") {
  const ScratchFolder folder;
  for (const std::string name : {"blue sky", "red"}) {
    std::filesystem::create_directories(folder / ("data/" + name));
    for (int i = 0; i < 4; ++i) {
      std::vector<uint8_t> pixels(size_t{12} * 3, 10 * i);
      for (size_t j = name == "red" ? 0 : 2; j < pixels.size(); j += 3) pixels[j] = 250;
      write_png(folder / ("data/" + name + "/" + std::to_string(i) + ".png"), 4, 3, PNG_FORMAT_RGB,
                pixels);
    }
  }
  td::save_weights(td::zoo::resnet18(), folder / "pretrained");
  rows(folder,
       "fit resnet18 --data data --weights pretrained  --image-size 32 --epochs "
       "20 --checkpoint tuned");
  const json found = rows(folder, "classify data/red/0.png 'data/blue sky/0.png' --weights tuned");
  CHECK(found.at(0).at("predictions").at(0).at("label") == "red");
  CHECK(found.at(1).at("predictions").at(0).at("label") == "blue sky");
  CHECK(found.at(0).at("image_size") == "32x32");
  CHECK(same(td::load_safetensors(folder / "tuned").tensors.at("bn1.running_var"), Values(64, 1)));
}

TEST_CASE("gpt-tiny learns a text") {
  const ScratchFolder folder;
  std::string text;
  while (text.size() < 600) text += "abcde";
  folder.write("text", text);
  const Values losses =
      rows(folder, "fit gpt-tiny --data text --batch 2 --steps 25").at(0).at("step_losses");
  CHECK(losses.back() < losses.front() / 3);
}

TEST_CASE("fit says what went wrong") {
  const ScratchFolder folder;
  td::save_weights(td::zoo::mlp(), folder / "plain");
  for (const auto& [arguments, status, message] :
       std::vector<std::tuple<std::string, int, std::string>>{
           {"synthetic --lr 1e30", 1, "at step 2"},
           {"synthetic --lr 1e30 --check-nans", 1, "is the first op to give a NaN"},
           {"absent", 1, "absent: cannot be listed"},
           {".", 1, "no class folders"},
           {"synthetic --checkpoint absent/c", 1, "cannot be written"},
           {"synthetic --resume plain", 1, "no training state"},
           {"synthetic --resume", 2, "--checkpoint"},
           {"synthetic --lr nan", 2, "--lr"},
           {"synthetic --loss-scale big", 2, "dynamic"},
           {"synthetic --mode eager,graph --checkpoint c", 2, "one --mode"}}) {
    const Outcome outcome = bench(folder, "fit mlp --data " + arguments);
    INFO(outcome.err);
    CHECK(outcome.status == status);
    CHECK(outcome.err.find(message) != std::string::npos);
  }
}
