// What must not be misread, lost or obeyed: numbers, files, signals and names.
#include <set>
#include <sstream>

#include "tandem/tests/bench/program.h"
#include "tandem/tests/support/png_writer.h"

namespace {

namespace fs = std::filesystem;

const std::string small_fit = "fit mlp --data synthetic --image-size 2 --samples 8 --batch 4 ";

bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

void check_refused(const ScratchFolder& folder, const std::string& arguments,
                   const std::vector<std::string>& parts) {
  const Outcome outcome = bench(folder, arguments);
  INFO(arguments, ": ", outcome.err);
  CHECK(outcome.status == 2);
  for (const std::string& part : parts) CHECK(has(outcome.err, part));
}

void write_class_folders(const ScratchFolder& folder, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    fs::create_directories(folder / ("data/" + name));
    write_png(folder / ("data/" + name + "/a.png"), 2, 2, PNG_FORMAT_RGB,
              std::vector<uint8_t>(12, 100));
  }
}

int64_t saved_step(const std::string& path) {
  return td::load_safetensors(path).tensors.at("training/step").item<int64_t>();
}

}  // namespace

TEST_CASE("no flag of any command reads a number as another") {
  const ScratchFolder folder;
  int count = 0;
  for (const std::string command :
       {"", "run mlp", "profile mlp", "dispatch", "fit mlp --data synthetic", "dqn", "diff a b",
        "classify a --weights w", "detect a --weights w", "export mlp --output a", "suite eager",
        "suite keras", "suite precision", "suite yolo"}) {
    std::istringstream help(bench(folder, command + " --help").out);
    for (std::string flag, type; help >> type; flag = type) {
      if (!flag.starts_with("--") ||
          !(type.starts_with("INT") || type.starts_with("UINT") || type.starts_with("FLOAT")))
        continue;
      ++count;
      check_refused(folder, (command + " ").append(flag).append(" 0,001"), {flag, "comma"});
    }
  }
  CHECK(count > 70);
  for (const std::string flag :
       {"--lr nan", "--lr inf", "--lr 1e-3x", "--lr 1e-999", "--steps 0x10", "--steps 1e3",
        "--steps 1_0", "--steps true", "--seed -1", "--loss-scale 0,5", "--loss-scale dynamic:inf",
        "--dim n=0x10", "--anchors 10,nan", "--dispatch-delay 0,5ms", "--dispatch-delay nans",
        "--image-size 0x10"})
    check_refused(folder, small_fit + flag, {flag.substr(0, flag.find(' '))});
  check_refused(folder, small_fit + "--checkpoint= --json", {"--checkpoint", "empty"});
  check_refused(folder, "diff a b --tolerance nan", {"--tolerance", "NaN"});
  check_refused(folder, "dispatch --elements 1,024", {"--elements", "thousands"});
  const json row =
      rows(folder, small_fit + "--steps 010 --seed 010 --lr +.5e-2 --augment FLIP").at(0);
  CHECK(row.at("steps") == 10);
  CHECK(row.at("seed") == 10);
  CHECK(row.at("learning_rate") == 0.005);
  CHECK(rows(folder, "dispatch add --elements 010 --iters 1 --mode eager").at(0).at("elements") ==
        10);
}

TEST_CASE("no output replaces an input, by any path, nor weights unasked") {
  const ScratchFolder folder;
  rows(folder, small_fit + "--steps 1 --checkpoint c");
  folder.write("r.json", bench(folder, small_fit + "--steps 1 --json").out);
  folder.write("m.onnx", "model");
  folder.write("m.onnx.data", "model");
  folder.write("m.weights", "model");
  folder.write("text", std::string(300, 'a'));
  folder.write("index", R"({"weight_map": {"w": "text"}})");
  td::save_npy(folder / "x.npy", td::ones({1, 1, 2, 2}));
  write_class_folders(folder, {"a", "b"});
  fs::copy_file(folder / "c", folder / "d");
  fs::create_symlink("c", folder / "link");
  fs::create_hard_link(folder / "c", folder / "hard");
  const auto contents = [&] {
    std::string all;
    for (const char* name :
         {"c", "d", "r.json", "m.onnx", "m.weights", "text", "x.npy", "data/a/a.png"})
      all += read_file(folder / name);
    return all;
  };
  const std::string before = contents();
  for (const std::string& command : std::vector<std::string>{
           "fit m.onnx --data synthetic --checkpoint m.onnx", "export m.onnx --output ./m.onnx",
           "fit gpt-tiny --data text --checkpoint text",
           small_fit + "--weights c --checkpoint link",
           small_fit + "--weights c --log-dir new --checkpoint new/../link",
           "fit mlp --data data --checkpoint data/a/a.png", "run mlp --weights c --output hard",
           "run mlp --weights link --output output=data/../c", "run mlp --weights c --save-case c",
           "run mlp --input x.npy --output x.npy", "run m.onnx --output /Relu_output_0=m.onnx",
           "run mlp --weights index --output text", "profile mlp --weights c --trace c",
           "report r.json --output r.json", "detect data/a/a.png --weights c --output data/a"})
    check_refused(folder, command + " --overwrite", {"would replace"});
  for (const std::string& command : std::vector<std::string>{
           small_fit + "--checkpoint c", small_fit + "--checkpoint text",
           small_fit + "--log-dir new --checkpoint new/../c", "run mlp --output m.onnx.data",
           small_fit + "--resume c --checkpoint d", "run mlp --output c", "export mlp --output c",
           "run mlp --save-case c", "report r.json --output c", "run mlp --output m.onnx",
           "export yolov3-tiny --output m.weights"})
    check_refused(folder, command, {"--overwrite"});
  check_refused(folder, "run mlp --output new --save-case ./new", {"both write"});
  check_refused(folder, small_fit + "--log-dir logs --checkpoint logs/metric.log", {"both write"});
  CHECK((contents() == before));

  rows(folder, small_fit + "--steps 2 --resume link --checkpoint c");
  CHECK(saved_step(folder / "c") == 2);
  rows(folder, small_fit + "--steps 1 --checkpoint c --overwrite");
  CHECK(saved_step(folder / "c") == 1);
  for (int again = 0; again < 2; ++again)
    rows(folder, "run mlp --iters 1 --warmup 0 --output y.npy --save-case case");
}

TEST_CASE("a run is saved when its terminal closes, its scheduler warns or its reader ends") {
  for (const auto& [name, status] : {std::pair("HUP", 129), std::pair("USR2", 140)}) {
    const ScratchFolder folder;
    const Outcome outcome =
        bench(folder,
              small_fit +
                  "--steps 100000000 --log-dir logs >/dev/null 2>&1 & while kill -0 $! "
                  "&& [ ! -s logs/metric.log ]; do sleep 0.02; done; kill -" +
                  name + " $!; wait $!",
              "env --default-signal ");
    CHECK(outcome.status == status);
    CHECK(saved_step(folder / "mlp-interrupted-1.safetensors") > 0);
  }
  const ScratchFolder folder;
  bench(folder, small_fit + "--steps 100000000 2>&1 | head -n 1",
        "timeout -s KILL 60 env --default-signal ");
  CHECK(saved_step(folder / "mlp-interrupted-1.safetensors") > 0);
}

TEST_CASE("what is printed to a closed stream reaches no file") {
  const ScratchFolder folder;
  folder.write("closed", "exec \"$@\" <&- 2>&-");
  rows(folder, small_fit + "--steps 3 --log-dir logs --checkpoint c", "sh closed ");
  std::istringstream lines(read_file(folder / "logs/metric.log"));
  int count = 0;
  for (std::string line; std::getline(lines, line); ++count) CHECK(json::accept(line));
  CHECK(count > 0);
  folder.write("closed", "exec \"$@\" >&-");
  CHECK(bench(folder, "list mlp", "sh closed ").status == 1);
}

TEST_CASE("names that are not UTF-8 stay apart, and none controls the terminal") {
  const ScratchFolder folder;
  write_class_folders(folder, {"caf\xe9", "caf\xe8", "\x1b[2Jred\nline\xc2\x9b"});
  const std::string fit = "fit mlp --data data --image-size 2 --checkpoint c --resume --steps ";
  CHECK(has(bench(folder, fit + "1").err, "UTF-8"));
  CHECK(rows(folder, fit + "2").at(0).at("first_step") == 1);

  fs::copy_file(folder / "data/caf\xe9/a.png", folder / "\x1b.png");
  const std::string shown = bench(folder, "classify ?.png --weights c").out;
  for (const char* name : {"caf\\xe9", "caf\\xe8", R"(\x1b[2Jred\nline\u009b)", "\\x1b.png"})
    CHECK(has(shown, name));
  CHECK_FALSE(has(bench(folder, "classify ?.png --weights c --json").out, "\xc2\x9b"));

  folder.write("labels", "caf\xe9\r\ncaf\xe8\r\nthé\r\n");
  const Outcome labelled = bench(folder, "classify ?.png --weights c --labels labels --json");
  CHECK(has(labelled.err, "labels: a name is not UTF-8"));
  const json report = json::parse(labelled.out);
  std::set<std::string> labels;
  for (const json& found : report.at("results").at(0).at("predictions"))
    labels.insert(found.at("label").get<std::string>());
  CHECK(labels == std::set<std::string>{"caf\\xe8", "caf\\xe9", "thé"});

  td::save_safetensors(folder / "w", {{{"\x1b[2J\n  x", td::ones({})}}});
  CHECK(has(bench(folder, "run mlp --weights w").err, R"(\x1b[2J\n  x)"));
}
