// What NVIDIA's real libraries can check with no GPU.
#include <cuda_runtime_api.h>

#include <future>
#include <iostream>
#include <set>

#include "tandem/ops/cuda/compile/compiler.h"
#include "tandem/ops/cuda/conv_plan.h"
#include "tandem/ops/cuda/elementwise.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/tests/bench/program.h"

namespace {

namespace backend = td::cuda_backend;

// The whole zoo takes too long for every run of the tests.
bool takes_whole_zoo() { return std::getenv("TANDEM_TEST_WHOLE_ZOO") != nullptr; }

// Runs a program that is linked to the stand-in, which keeps in `folder` each source that it
// compiles. The cache is there too, so no kernel is in two of them.
void collect_sources(const ScratchFolder& folder, const std::string& command) {
  const std::string log = folder / "log";
  const int status =
      std::system(("TANDEM_CUDA_CACHE='" + folder / "cache" + "' STAND_IN_KEEP_SOURCES='" +
                   folder / "" + "' " + command + " >'" + log + "' 2>&1")
                      .c_str());
  CHECK_MESSAGE(status == 0, command, "\n", read_file(log));
}

std::vector<std::string> sources_in(const ScratchFolder& folder) {
  std::vector<std::string> sources;
  for (const auto& file : std::filesystem::directory_iterator(folder / "")) {
    if (file.path().extension() == ".cu") sources.push_back(read_file(file));
  }
  return sources;
}

// Gives the count of kernels.
size_t compile_sources(const ScratchFolder& folder) {
  const auto for_architecture = [&](int architecture) {
    size_t count = 0;
    for (const std::string& source : sources_in(folder)) {
      const std::string code = backend::compile(source, architecture);
      for (size_t i = 0; code.starts_with("\177ELF") &&
                         code.find(backend::kernel_name(i) + '\0') != std::string::npos;
           ++i)
        ++count;
    }
    return count;
  };
  std::future<size_t> ampere = std::async(std::launch::async, for_architecture, 80);
  const size_t count = for_architecture(90);
  CHECK(ampere.get() == count);
  return count;
}

// Those that are not among `seen` yet.
std::vector<backend::ConvProblem> convolutions_in(const td::Graph& graph,
                                                  std::set<std::string>& seen) {
  std::vector<backend::ConvProblem> problems;
  for (const td::Node& node : graph.nodes) {
    if (!std::string_view(node.op->name).starts_with("conv2d")) continue;
    const std::array inputs{graph.values[node.inputs[0]], graph.values[node.inputs[1]]};
    std::string key = node.op->name + to_string(inputs[0]) + to_string(inputs[1]);
    for (const int64_t word : node.attrs.words()) key += " " + std::to_string(word);
    if (seen.insert(key).second)
      problems.emplace_back(td::KernelRequest{
          *node.op, inputs, {&graph.values[node.outputs[0]], 1}, node.attrs, 1, {}});
  }
  return problems;
}

// The convolutions of a training step, with the first layer's input gradient.
std::vector<backend::ConvProblem> convolutions_of(const td::zoo::ModelInfo& info, int64_t batch,
                                                  std::set<std::string>& seen) {
  const td::nn::ShapesOnly shapes_only;
  const td::nn::AnyModule model = info.make(info.size);
  const auto step = [&](const Tensor& x) {
    td::Tape tape;
    tape.watch(x);
    Tensor loss = td::zeros({});
    for (const Tensor& output : model.outputs(x)) loss += td::sum(output);
    std::vector<Variable> parameters = model.parameters();
    td::PoolVector<td::GradientSource> sources(parameters.begin(), parameters.end());
    sources.emplace_back(x);
    return tape.gradient(loss, sources);
  };
  const td::Graph graph = td::graph_of(
      step, td::zeros({batch, info.size.channels, info.size.image.height, info.size.image.width}));
  return convolutions_in(graph, seen);
}

const std::string& h100() {
  static const std::string json = read_file(TANDEM_SOURCE_DIR "/tests/cuda/cudnn-sm90.json");
  return json;
}

// With the fallback for operands that are not aligned, which must fit the same workspace.
void check_plans(backend::ConvProblem problem, std::initializer_list<td::DType> dtypes) {
  for (const td::DType dtype : dtypes) {
    for (const td::Dims& order : {td::Dims{0, 1, 2, 3}, td::Dims{0, 2, 3, 1}}) {
      problem.dtype = dtype;
      problem.order = order;
      INFO(order);
      CHECK_NOTHROW(backend::ConvPlan(
          problem, {nullptr, h100()}, size_of(dtype),
          backend::ConvPlan(problem, {nullptr, h100()}, 16, 1 << 30).workspace_bytes()));
    }
  }
}

}  // namespace

TEST_CASE("workloads run on the stand-in, and NVRTC compiles their kernels for sm_80 and sm_90") {
  const ScratchFolder folder;
  const auto run = [&](const std::string& arguments) {
    collect_sources(folder, "'" STAND_IN_BENCH "' " + arguments + " --device cuda");
  };
  for (const json& listed : rows(folder, "list")) {
    const std::string name = listed.at("workload");
    if (takes_photos(listed) && !takes_whole_zoo() && name != "resnet50-v1.5" &&
        name != "yolov3-tiny")
      continue;
    const std::string small = !takes_photos(listed)           ? ""
                              : name.starts_with("inception") ? " --image-size 75 --mode graph"
                                                              : " --image-size 32 --mode graph";
    const std::string command =
        std::string("run ").append(name).append(small).append(" --warmup 0 --iters 1");
    run(command + " --batch 1");
    if (can_train(listed))
      run(command + " --task train --batch " + (name == "add" || name == "gpt-tiny" ? "1" : "4"));
  }
  run("run cnn --task train --batch 4 --dtype bf16 --data-format nhwc --feed host --mode "
      "eager,async,replay,graph --warmup 1 --iters 1");
  run("run mlp --task train --batch 4 --trace-scope split --warmup 2 --iters 1");
  run("fit cnn --data synthetic --samples 6 --batch 4 --image-size 8 --dtype f16 --optimizer adamw "
      "--clip-norm 1 --log-dir '" +
      folder / "logs" + "'");
  run("fit yolov3-tiny --data synthetic --samples 2 --classes 2 --epochs 1 --image-size 32");
  run("profile mlp --warmup 0 --iters 1");
  run("dispatch all --elements 4 --mode eager --iters 1");
  run("dqn --episodes 3 --batch 4");
  collect_sources(folder,
                  "'" STAND_IN_TESTS
                  "' --test-case='casts and*,large*,batch norm and its*,a kernel takes 64*'");
  CHECK(compile_sources(folder) > 100);
}

TEST_CASE("a second process compiles nothing") {
  const ScratchFolder folder;
  const std::string command = "'" STAND_IN_BENCH "' run dqn --warmup 0 --iters 1 --device cuda";
  collect_sources(folder, command);
  CHECK_FALSE(sources_in(folder).empty());
  for (const auto& file : std::filesystem::directory_iterator(folder / "")) {
    if (file.path().extension() == ".cu") std::filesystem::remove(file);
  }
  collect_sources(folder, command);
  CHECK(sources_in(folder).empty());
}

TEST_CASE("NVRTC makes 16-byte loads and stores of a large bf16 op, with 32-bit indices") {
  const td::Spec x(td::bf16, {64, 4096});
  const std::array inputs{x, td::Spec(td::bf16, {4096})};
  const backend::Pointwise add(td::detail::Program::of(td::ops::add, inputs, x), inputs, true);
  const backend::KernelSource kernel{"", add.params_type(),
                                     fmt::format("run_everywhere<{}, {}>(p, {});", add.lanes,
                                                 backend::index_type(x.numel(), inputs), add.code)};
  const std::string ptx = backend::compile(backend::program_source({&kernel, 1}), 91);
  for (const char* wanted : {"ld.global.v4", "st.global.v4", "cvt.rn.bf16.f32"})
    CHECK_MESSAGE(ptx.find(wanted) != std::string::npos, wanted);
  for (const char* unwanted : {".local", "div.s64", "div.u64"})
    CHECK_MESSAGE(ptx.find(unwanted) == std::string::npos, unwanted);
}

TEST_CASE("a GPU that is newer than NVRTC gets PTX, and one that is too old an error") {
  const std::string source = "extern \"C\" __global__ void run(float* x) { *x += 1; }";
  CHECK(backend::compile(source, 990).find(".entry run") != std::string::npos);
  CHECK(backend::compile(source, 91).find(".target sm_90") != std::string::npos);
  check_error([&] { backend::compile(source, 20); }, {"sm_20", "older CUDA"});
}

TEST_CASE("cuDNN plans the zoo's convolutions for an H100, in all three directions") {
  std::set<std::string> seen;
  for (const td::zoo::ModelInfo& info : td::zoo::models()) {
    if (!takes_whole_zoo() && !info.name.starts_with("resnet") && info.name != "cnn" &&
        info.name != "mobilenet")
      continue;
    for (const backend::ConvProblem& problem : convolutions_of(info, 16, seen))
      check_plans(problem, {td::f32, td::f16, td::bf16});
  }
  CHECK(seen.size() > 90);
}

TEST_CASE("cuDNN plans ResNet-50's convolutions with each epilogue") {
  using Relu = backend::ConvEpilogue::Relu;
  std::set<std::string> seen;
  int planned = 0;
  for (const td::zoo::ModelInfo& info : td::zoo::models()) {
    if (info.name != "resnet50-v1.5") continue;
    for (backend::ConvProblem problem : convolutions_of(info, 1, seen)) {
      if (problem.op != &td::ops::conv2d) continue;
      const auto plan = [&](backend::ConvEpilogue epilogue) {
        problem.epilogue = epilogue;
        const backend::ConvPlan made(problem, {nullptr, h100()}, 16, 1 << 30);
        ++planned;
      };
      for (const td::DType dtype : {td::f32, td::f16, td::bf16}) {
        for (const td::Dims& order : {td::Dims{0, 1, 2, 3}, td::Dims{0, 2, 3, 1}}) {
          problem.dtype = dtype;
          problem.order = order;
          INFO(to_string(problem.spec(0)), to_string(problem.spec(1)), order);
          for (const bool has_residual : {false, true}) {
            CHECK_NOTHROW(plan({has_residual, Relu::none}));
            CHECK_NOTHROW(plan({has_residual, Relu::may_drop_nan}));
          }
        }
      }
    }
  }
  CHECK(planned > 400);
}

TEST_CASE("cuDNN plans grouped, dilated and unevenly padded convolutions") {
  std::set<std::string> seen;
  for (const td::ConvOptions& options :
       {td::ConvOptions{.stride = {2, 1}, .padding = {0, 1, 2, 0}},
        td::ConvOptions{.padding = 2, .dilation = 2, .groups = 2},
        td::ConvOptions{.stride = 2, .padding = {0, 1, 0, 1}, .groups = 4},
        td::ConvOptions{.stride = 3, .padding = 4}}) {
    const auto step = [&](const Tensor& x, const Tensor& w) {
      td::Tape tape;
      tape.watch(x);
      tape.watch(w);
      return tape.gradient(td::sum(td::conv2d(x, w, {}, options)), {x, w});
    };
    const td::Graph graph =
        td::graph_of(step, td::zeros({3, 4, 7, 8}), td::zeros({4, 4 / options.groups, 3, 3}));
    for (const backend::ConvProblem& problem : convolutions_in(graph, seen))
      check_plans(problem, {td::f32, td::f64, td::f16, td::bf16});
  }
}

TEST_CASE("with no driver, --device cuda ends with status 1 and says why") {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaErrorInsufficientDriver) {
    std::cout << "skipped: this machine has a driver\n";
    return;
  }
  const Outcome outcome = bench(ScratchFolder(), "run mlp --device cuda");
  CHECK(outcome.status == 1);
  CHECK(outcome.err.find("no NVIDIA driver") != std::string::npos);
}

#if TANDEM_NCCL
TEST_CASE("ranks with a GPU each train as one does, and --num_gpus starts them") {
  if (*MPIEXEC == 0) {
    std::cout << "skipped: this build has no MPI\n";
    return;
  }
  const ScratchFolder folder;
  const auto row_of = [&](const std::string& launcher, const std::string& arguments) {
    const std::string command = "cd '" + folder / "" + "'; timeout -k 5 300 " + launcher +
                                " '" STAND_IN_BENCH "' " + arguments + " --json >out 2>err";
    REQUIRE_MESSAGE(std::system(command.c_str()) == 0, read_file(folder / "err"));
    return json::parse(read_file(folder / "out")).at("results").back();
  };
  const std::string fit =
      "fit mlp --data synthetic --image-size 4 --samples 11 --batch 4 --epochs 2 ";
  const Values alone = row_of("", fit).at("step_losses");
  for (const char* mode : {"eager", "graph"}) {
    const json together = row_of("'" MPIEXEC "' -n 2", fit + "--device cuda --mode " + mode);
    CHECK(relative_error(together.at("step_losses"), alone) < 1e-4);
  }
  const json suite = row_of("",
                            "suite keras --model resnet18 --image-size 8 --batch_size 4 "
                            "--num_images 4 --train_epochs 1 --num_gpus 3");
  CHECK(suite.at("ranks") == 2);
  CHECK(suite.at("device") == "cuda");
  CHECK(read_file(folder / "err").find("--num_gpus is 3, but this runs on 2") != std::string::npos);
}
#endif
