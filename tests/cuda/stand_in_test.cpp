// What only the stand-in can tell: that it refuses what it should, and which calls were made.
#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/internal/fusion.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/tests/cuda/stand_in/machine.h"
#include "tandem/tests/support/checks.h"

namespace {

using stand_in::Counts;

// What `work` adds to each count, once it has run.
Counts counts_of(const std::function<void()>& work) {
  td::sync();
  stand_in::counts() = {};
  work();
  Counts counts = stand_in::counts();
  td::sync();
  counts.wide_accesses = stand_in::counts().wide_accesses;
  return counts;
}

// A profiler makes a graph run kernel by kernel.
int64_t launches_of(const auto& function, const Tensor& x, const td::TraceOptions& options = {}) {
  const auto traced = td::trace(function, options);
  traced(x);
  const td::Profiler one_by_one;
  return counts_of([&] { traced(x); }).launches;
}

}  // namespace

TEST_CASE("the stand-in refuses a misaligned wide access") {
  namespace backend = td::cuda_backend;
  const Tensor memory = td::ones({16});
  const backend::Function move(static_cast<backend::Gpu&>(td::accelerator_of(td::cuda())), "",
                               "RandomParams", "*(uint4*)p.output = *(const uint4*)p.state;");
  const auto from = [&](int64_t first) {
    const backend::RandomParams params{static_cast<const float*>(memory.data()) + first,
                                       memory.impl().data, 1};
    move.launch(&params, 1);
    td::sync();
  };
  CHECK_NOTHROW(from(4));
  check_error([&] { from(6); }, {"misaligned address"});
}

TEST_CASE("the stand-in refuses a host pointer, a stray write, and a wait during capture") {
  auto& gpu = td::accelerator_of(td::cuda());
  std::vector<float> host(4);
  const Tensor there = td::ones({4});
  check_error([&] { values(td::from_buffer(host.data(), there.spec()) + 1); },
              {"host or null pointer"});
  check_error([&] { gpu.copy(host.data(), there.data(), 16); }, {"host or null pointer"});
  check_error([&] { gpu.fill(there.impl().data, 0, 1 << 20); }, {"outside every live block"});
  check_error([&] { gpu.record(0, 1, [&](int) { gpu.synchronize(); }); },
              {"may not allocate, free or wait"});
  check_error([&] { gpu.record(0, 1, [](int) { td::zeros({1 << 22}); }); }, {"captur"});
  CHECK(same(td::sum(there), {4}));
}

TEST_CASE("a steady training step copies nothing, and waits only once all of it is queued") {
  const td::nn::Sequential model = td::zoo::cnn(3, 8);
  const td::nn::Adam optimizer(model.parameters());
  const auto step = td::trace([&](const Tensor& x, const Tensor& labels) {
    td::Tape tape;
    Tensor loss = td::cross_entropy(model(x), labels);
    optimizer.minimize(tape, loss);
    return loss;
  });
  const Tensor images = td::randn({12, 1, 8, 8});
  const Tensor labels = td::randint(0, 3, {12});
  Tensors losses;
  const auto train = [&](int64_t steps) {
    for (int64_t i = 0; i < steps; ++i) {
      losses.push_back(step(td::slice(images, 0, i, i + 4), td::slice(labels, 0, i, i + 4)));
    }
  };
  train(8);
  const Counts counts = counts_of([&] {
    train(5);
    // The wait leaves the device with work.
    CHECK(stand_in::queued_work() >= 1);
    CHECK(stand_in::queued_work() < stand_in::queued_at_last_wait());
  });
  CHECK(counts.copies == 0);
  CHECK(counts.captures == 0);
  CHECK(counts.waits == 0);
  CHECK(counts.event_waits == 5);
  // The first convolution and its weight's gradient read the images, which move.
  CHECK(counts.convolutions == 2 * 5);
  CHECK(counts.replays <= 3 * 5);
}

TEST_CASE("a traced op is one launch, and a longer graph one replay, whatever moves") {
  const Tensor data = td::arange(0, 20) * 1.0;
  const auto single = td::trace([](const Tensor& x) { return x + 1; });
  const auto several =
      td::trace([](const Tensor& x) { return td::cumsum(td::cumsum(x + 1, 0), 0); });
  Tensors kept;
  const auto call = [&](const auto& traced) {
    for (int64_t i = 0; i < 4; ++i) {
      kept.push_back(traced(td::slice(data, 0, i, i + 2)));
    }
  };
  call(single);
  call(several);
  const Counts of_single = counts_of([&] { call(single); });
  CHECK(of_single.launches == 4);
  CHECK(of_single.replays + of_single.copies + of_single.waits == 0);
  const Counts of_several = counts_of([&] { call(several); });
  CHECK(of_several.replays == 4);
  CHECK(of_several.updates == 2 * 4);
  CHECK(of_several.launches + of_several.captures + of_several.copies + of_several.waits == 0);
  CHECK(same(td::concat(Tensors(kept.end() - 4, kept.end())), {1, 4, 2, 7, 3, 10, 4, 13}));

  // Then the launches that would need one are left out.
  const td::detail::Override refusal(stand_in::refuses_updates, true);
  call(several);
  const Counts without_updates = counts_of([&] { call(several); });
  CHECK(without_updates.captures + without_updates.copies == 0);
  CHECK(same(td::concat(Tensors(kept.end() - 8, kept.end())),
             {1, 4, 2, 7, 3, 10, 4, 13, 1, 4, 2, 7, 3, 10, 4, 13}));
}

TEST_CASE("a library's call stays in the replay until its argument moves, and many get one copy") {
  const Tensor data = td::randn({12, 4});
  const Tensor weight = td::randn({4, 4});
  for (const int products : {1, 6}) {
    const auto traced = td::trace([&](const Tensor& x) {
      Tensor y = td::matmul(x, weight);
      for (int i = 1; i < products; ++i) y = td::matmul(x, y);
      return td::cumsum(td::tanh(td::cumsum(y, 0)), 1);
    });
    const auto call = [&](int64_t step) {
      for (int64_t i = 0; i < 5; ++i) traced(td::slice(data, 0, i * step, (i * step) + 4));
    };
    call(0);
    const Counts still = counts_of([&] { call(0); });
    CHECK(still.replays == 5);
    CHECK(still.launches + still.copies + still.captures == 0);
    call(1);
    const Counts moving = counts_of([&] { call(1); });
    CHECK(moving.replays == 5);
    CHECK(moving.captures == 0);
    CHECK(moving.copies == (products == 1 ? 0 : 5));
  }
}

TEST_CASE("large elementwise ops and reductions move 16 bytes at a time, where they are aligned") {
  const Tensor memory = td::ones({32776}, td::bf16) * 1;
  const Tensor x = td::slice(memory, 0, 8, 32776);
  const auto chunks_of = [](const auto& work) { return counts_of(work).wide_accesses / 2; };
  CHECK(chunks_of([&] { x + x; }) == 3 * 4096);
  CHECK(chunks_of([&] { x + td::slice(memory, 0, 1, 32769); }) == 4096);  // Only the stores.
  CHECK(chunks_of([&] { td::cast(x, td::f32); }) == 3 * 4096);
  for (const int axis : {0, 1})
    CHECK(chunks_of([&] { td::sum(td::reshape(x, {256, 128}), axis); }) == 4096);
}

TEST_CASE("a kernel takes 64-bit indices if an operand spans too much for 32") {
  const ScratchFolder folder;
  setenv("STAND_IN_KEEP_SOURCES", (folder / "").c_str(), 1);
  const Tensor x = td::cast(td::arange(0, 6), td::i8);
  for (const int64_t stride : {int64_t{1} << 30, int64_t{1} << 33}) {
    // The second input is never loaded, but its extent counts.
    const std::array inputs{x.spec(), td::Spec(td::i8, {2}, {stride}, td::cuda())};
    const auto program = td::detail::Program::of(td::ops::abs, {inputs.data(), 1}, x.spec());
    const Tensor y = td::zeros({6}, td::i8) + 0;
    td::convert(
        *td::cuda_backend::prepare_program(
            static_cast<td::cuda_backend::Gpu&>(td::accelerator_of(td::cuda())), program, inputs),
        x.data(), y.impl().data);
    CHECK(same(y, {0, 1, 2, 3, 4, 5}));
  }
  unsetenv("STAND_IN_KEEP_SOURCES");
  int wide = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder / ""))
    wide += read_file(file).find("run_everywhere<1, Int>") != std::string::npos ? 1 : 0;
  CHECK(wide == 1);
}

TEST_CASE("fused reductions take fewer launches, and batch norm fewer passes") {
  const auto loss = [](const Tensor& x) { return td::sqrt(td::mean(td::square(x - 1))) * 2; };
  CHECK(launches_of(loss, td::ones({9})) == 1);
  CHECK(launches_of(loss, td::ones({9}), {.fuse_loops = false}) == 3);

  const td::nn::BatchNorm norm(8);
  const Tensor filters = td::randn({8, 8, 1, 1}, td::bf16);
  const auto step = [&](const Tensor& x) {
    td::Tape tape;
    tape.watch(x);
    return tape.gradient(td::sum(td::square(td::conv2d(td::relu(norm(x)), filters))), x);
  };
  const Tensor x = td::with_memory_order(td::randn({8, 8, 16, 16}, td::bf16), {0, 2, 3, 1});
  // Reads and writes of a whole image. An epilogue is a launch that makes one of each.
  const auto passes = [&](const td::TraceOptions& options) {
    td::Graph graph;
    td::TraceOptions own = options;
    own.on_pass = keeping(graph, true).on_pass;
    td::trace(step, own)(x);
    int64_t count = 0;
    for (const td::Node& node : graph.nodes) {
      if (node.op->view != nullptr || node.in_prelude) continue;
      const auto is_image = [&](td::ValueId value) { return graph.values[value] == x.spec(); };
      const auto* fusion = node.attrs.find<td::detail::Fusion>();
      count += std::ranges::count_if(node.inputs, is_image) +
               std::ranges::count_if(node.outputs, is_image) +
               (fusion != nullptr && fusion->epilogue ? 2 : 0);
    }
    return count;
  };
  CHECK(passes({}) == passes({.fuse_loops = false}) - 1);
  CHECK(launches_of(step, x) + 4 <= launches_of(step, x, {.fuse_loops = false}));
}

TEST_CASE("cuDNN runs a whole epilogue if it can, but no ReLU that would lose NaN") {
  for (const int64_t channels : {3, 4}) {
    const Tensor x = td::randn({2, channels, 3, 3});
    const Tensor filters = td::randn({4, channels, 1, 1});
    const Tensor bias = td::randn({4});
    const Tensor skip = td::randn({2, 4, 3, 3});
    const auto layer = [&](const Tensor& image) { return td::conv2d(image, filters, bias) + skip; };
    const auto rectified = [&](const Tensor& image) { return td::relu(layer(image)); };
    CHECK(launches_of(layer, x) == 0);
    CHECK(launches_of([&](const Tensor& image) { return layer(image) * skip; }, x) == 1);
    CHECK(launches_of(rectified, x) == (channels == 3 ? 0 : 1));
  }
}

TEST_CASE("relaxed, a residual block is only its convolutions") {
  const td::nn::BatchNorm norm(4);
  for (const auto& [name, variable] : norm.state()) variable.assign(td::rand({4}) + 0.5);
  norm.eval();
  const td::nn::Conv2d conv(4, 4, 1);
  const Tensor filters = td::randn({4, 4, 3, 3});
  const auto block = [&](const Tensor& x) {
    const Tensor inner = td::relu(norm(td::conv2d(td::relu(conv(x)), filters, {}, {.padding = 1})));
    return td::relu(norm(conv(inner)) + x);
  };
  const Tensor x = td::randn({2, 4, 3, 3});
  const auto relaxed = td::trace(block, {.relax_convolutions = true});
  const Tensor unaligned = td::reshape(td::slice(td::randn({73}), 0, 1, 73), x.shape());
  const Counts first = counts_of([&] { relaxed(x); });
  CHECK(first.convolutions == 3);
  const td::Profiler one_by_one;
  CHECK(counts_of([&] { relaxed(x); }).launches == 0);
  for (const Tensor& given : {x, unaligned}) {
    CHECK(relative_error(relaxed(given), block(given)) <= 2e-6);
    for (const auto& [name, variable] : norm.state()) variable.assign(variable * 2);
  }
  CHECK(same(relaxed(x * not_a_number), Values(72, 0)));
  CHECK(same(td::trace(block)(x * not_a_number), Values(72, not_a_number)));
}

TEST_CASE("an eager op is one launch, with no wait, and the profiler takes the device's time") {
  const Tensor x = td::ones({3});
  values(x * 2);
  const stand_in::Counts before = stand_in::counts();
  const Tensor y = x * 2;
  CHECK(stand_in::counts().launches == before.launches + 1);
  CHECK(stand_in::counts().waits == before.waits);
  const td::Profiler profiler;
  x + y;
  CHECK(profiler.events().at(0).kernel_s == doctest::Approx(1e-6).scale(0));
  CHECK(profiler.events().at(0).launch_s > 0);
}

TEST_CASE("a second GPU has its own memory and stream, and the host's current one is kept") {
  const Tensor first = td::tensor({1.F, 2.F}, {1, 1, 1, 2});
  const Tensor second = first.to(td::cuda(1));
  const auto traced = td::trace([](const Tensor& x) {
    return td::linear(td::conv2d(x, td::sum(x, -1, true)), td::reshape(x, {1, 2})) + 1;
  });
  for (int call = 0; call < 3; ++call) {
    CHECK(same(traced(second), {16}));
    CHECK(traced(first).device() == td::cuda(0));
  }
  check_error([&] { first + second; }, {"cuda:1", "cuda:0"});
  int current = -1;
  cudaGetDevice(&current);
  CHECK(current == 0);
}
