#include "tandem/bench/micro/stages.h"

#include <benchmark/benchmark.h>

#include "tandem/graph/internal/schedule.h"
#include "tandem/graph/passes/passes.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/runtime/internal/kernel_cache.h"
#include "tandem/runtime/internal/prepare.h"
#include "tandem/runtime/internal/storage.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

template <class Body>
std::function<void(int64_t)> repeating(const Body& body) {
  return [body](int64_t count) {
    for (int64_t i = 0; i < count; ++i) body();
  };
}

template <class T>
void keep(T value) {
  benchmark::DoNotOptimize(value);
}

MicroTime minus(MicroTime total, std::initializer_list<MicroTime> parts) {
  for (const MicroTime& part : parts) {
    total.median_s -= part.median_s;
    if (total.instructions) *total.instructions -= part.instructions.value_or(0);
  }
  return total;
}

// A kernel with its memory.
struct BoundKernel {
  std::shared_ptr<const Kernel> kernel;
  std::vector<void*> pointers;
  size_t inputs;
  std::byte* workspace;

  void run() const { kernel->run({pointers.data(), pointers.data() + inputs, workspace}); }
};

}  // namespace

std::vector<StageTime> time_stages() {
  const DeviceScope on_host(cpu());
  const Tensor a = ones({1});
  const Tensor b = ones({1});
  const std::array<TensorRef, 2> inputs{a, b};
  const std::array specs{a.spec(), b.spec()};
  const KernelPtr kernel = detail::prepare_kernel({ops::add, specs, no_attrs}, {specs.data(), 1});
  float sum = 0;
  const std::array<const void*, 2> sources{a.data(), b.data()};
  void* const target = &sum;
  std::vector<Tensor> held;
  std::optional<Tape> tape;
  const auto fill = [&](int64_t count) {
    for (int64_t i = 0; i < count; ++i) held.push_back(detail::allocate_tensor(specs[0]));
  };
  const auto call = repeating([&] { keep(a + b); });

  const std::vector<MicroTime> times = time_cases(
      {{call},
       {repeating([&] { keep(detail::output_specs({ops::add, specs, no_attrs})); })},
       {repeating([&] { keep(&detail::KernelCache::find(ops::add, inputs, no_attrs)); })},
       {fill, [&](int64_t count) { held.reserve(count); }, [&] { held.clear(); }},
       {repeating([&] { kernel->run({sources.data(), &target, nullptr}); })},
       {[&](int64_t) { held.clear(); }, fill},
       {call, [&](int64_t) { tape.emplace().watch(a); }, [&] { tape.reset(); }},
       {repeating([&] {
         sum = *static_cast<const float*>(sources[0]) + *static_cast<const float*>(sources[1]);
         benchmark::DoNotOptimize(sum);
       })}},
      15, 0.003);
  const MicroTime& whole = times[0];
  return {{"entry", minus(whole, {times[2], times[3], times[4], times[5]}),
           "the whole call less the next four"},
          {"kernel lookup", times[2], ""},
          {"allocation", times[3], ""},
          {"kernel", times[4], ""},
          {"release", times[5], ""},
          {"whole call", whole, ""},
          {"shape rule", times[1], "only the first time that these shapes are seen"},
          {"tape record", minus(times[6], {whole}), "only under a tape"},
          {"bare loop", times[7], "the floor"}};
}

MicroCase kernels_of(const OpSample& sample) {
  Graph graph = graph_of(sample.call, sample.inputs);
  passes::place_on_one_device(graph);
  const detail::Schedule schedule = detail::lower(graph, {});
  TensorList memory;
  for (const detail::Schedule::Buffer& buffer : schedule.buffers) {
    using enum detail::Home;
    if (buffer.home == argument) {
      memory.push_back(sample.inputs[buffer.argument]);
    } else {
      memory.push_back(buffer.home == constant ? buffer.constant
                                               : detail::allocate_tensor(buffer.spec));
    }
  }
  std::vector<BoundKernel> kernels;
  for (const detail::Schedule::Step& step : schedule.steps) {
    BoundKernel bound{
        step.kernel,
        {},
        step.inputs.size(),
        step.workspace == detail::no_buffer ? nullptr : memory[step.workspace].impl().data};
    for (const auto [buffer, offset] : step.inputs)
      bound.pointers.push_back(memory[buffer].impl().data + offset);
    for (const detail::BufferId output : step.outputs)
      bound.pointers.push_back(memory[output].impl().data);
    bound.run();
    // Eager packs an unchanged operand only once.
    if (std::string_view(step.name) != "pack") kernels.push_back(std::move(bound));
  }
  return {[kernels, memory](int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      for (const BoundKernel& kernel : kernels) kernel.run();
      benchmark::ClobberMemory();
    }
    sync();
  }};
}

}  // namespace tandem::bench
