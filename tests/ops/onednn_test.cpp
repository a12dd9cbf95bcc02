// oneDNN's products are cut into pieces for our threads, and each must stay inside its memory.
#include <random>

#include "tandem/runtime/internal/prepare.h"
#include "tandem/tests/support/checks.h"

namespace {

// Runs the node's kernel with a fence after its workspace.
bool keeps_to_its_workspace(const td::Graph& graph, const td::Node& node) {
  constexpr int64_t fence = 1 << 20;
  std::vector<td::Spec> specs;
  Tensors memory;
  std::vector<void*> pointers;
  const auto add = [&](int64_t bytes) {
    memory.push_back(td::zeros({bytes}, td::u8) + 1);
    pointers.push_back(const_cast<void*>(memory.back().data()));
  };
  specs.reserve(node.inputs.size());
  for (const td::ValueId input : node.inputs) specs.push_back(graph.values[input]);
  const td::Spec output = graph.values[node.outputs[0]];
  const td::KernelPtr kernel =
      td::detail::prepare_kernel({*node.op, specs, node.attrs}, {&output, 1});
  for (const td::Spec& spec : specs)
    add(std::max(spec.bytes(), kernel->packing ? kernel->packing->bytes : 0));
  add(output.bytes());
  add(kernel->workspace_bytes + fence);
  kernel->run({pointers.data(), &pointers[specs.size()], static_cast<std::byte*>(pointers.back())});
  return td::all(td::slice(memory.back(), 0, -fence, INT64_MAX) == 1).item<bool>();
}

void check_convolution(td::DType dtype, const Shape& image, const Shape& filters,
                       const td::ConvOptions& options) {
  INFO(image, " ", filters, " stride ", options.stride.height, " dilation ",
       options.dilation.height, " threads ", td::num_threads());
  const auto results = [&](const Tensor& x, const Tensor& w) {
    td::Tape tape;
    tape.watch(x);
    tape.watch(w);
    const Tensor y = td::conv2d(x, w, {}, options);
    Tensors found = tape.gradient(td::sum(td::square(y)), {x, w});
    return found.push_back(y), found;
  };
  const Tensor x = td::cast(td::randn(image), dtype);
  const Tensor w = td::cast(td::randn(filters), dtype);
  const td::Graph graph = td::graph_of(results, x, w);
  for (const td::Node& node : graph.nodes) {
    if (std::string_view(node.op->name).starts_with("conv2d"))
      REQUIRE_MESSAGE(keeps_to_its_workspace(graph, node), node.op->name);
  }
  const Tensors found = results(x, w);
  const Tensors expected = results(td::cast(x, td::f64), td::cast(w, td::f64));
  // In bf16, a gradient is rounded, and so is the product that it reads.
  const double tolerance = dtype == td::f32 ? 1e-4 : 0x1p-7;
  for (size_t i = 0; i < found.size(); ++i)
    CHECK(relative_error(found[i], expected[i]) < tolerance);
}

void check_random_convolutions(td::DType dtype) {
  td::set_kernel_library(td::KernelLibrary::onednn);
  td::set_num_threads(2);
  check_convolution(dtype, {32, 4, 64, 64}, {16, 4, 1, 1}, {.stride = 2});
  const char* given = std::getenv("TANDEM_RANDOM_CONVOLUTIONS");
  std::minstd_rand random(1);
  const auto one_of = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int trial = 0; trial < (given != nullptr ? std::stoi(given) : 40); ++trial) {
    td::set_num_threads(static_cast<int>(one_of({2, 3, 5})));
    const int64_t groups = one_of({1, 1, 2, 8, 24});
    const int64_t inputs = groups > 2 ? one_of({1, 1, 4}) : one_of({1, 3, 4, 16, 20});
    const int64_t outputs = groups > 2 ? one_of({1, 1, 2, 4}) : one_of({1, 8, 16, 33});
    const int64_t size = one_of({1, 2, 3, 3, 5});
    check_convolution(
        dtype, {one_of({1, 1, 2, 7}), groups * inputs, one_of({14, 23, 32}), one_of({9, 28})},
        {groups * outputs, inputs, size, size},
        {.stride = one_of({1, 1, 2, 3}),
         .padding = one_of({0, size / 2, size / 2, size}),
         .dilation = one_of({1, 1, 1, 2}),
         .groups = groups});
  }
  td::set_kernel_library(td::KernelLibrary::automatic);
  td::set_num_threads(0);
}

}  // namespace

TEST_CASE("oneDNN gives f64's convolutions and gradients, however they are cut") {
  if (td::has_onednn()) check_random_convolutions(td::f32);
}

TEST_CASE("where the CPU multiplies bf16, oneDNN gives those convolutions too") {
  if (!td::has_onednn()) return;
  td::set_kernel_library(td::KernelLibrary::onednn);
  if (!td::is_emulated(td::bf16)) check_random_convolutions(td::bf16);
  td::set_kernel_library(td::KernelLibrary::automatic);
}
