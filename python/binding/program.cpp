// A graph is traced from Python, op by op, and then called with PyTorch's tensors in one crossing.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "host.h"
#include "ownership.h"
#include "tandem/graph/internal/executable.h"
#include "tandem/graph/internal/tracer.h"
#include "tandem/runtime/internal/float_mode.h"
#include "weights.h"

namespace tandem::python {
namespace {

using detail::context;

struct Input {
  Spec spec;
  Weight* weight;  ///< Null for an argument.
  bool is_derived_from = false;
};

// Axes from outermost to innermost.
Dims order_of(const Strides& strides) {
  Dims order = all_axes(strides.size());
  std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return strides[axis]; });
  return order;
}

// PyTorch's way to write them: an axis of size 1 has a stride too.
Strides full_strides(const Spec& spec) {
  Strides strides = spec.strides();
  const Dims order = spec.memory_order();
  for (int64_t place = spec.rank() - 1, step = 1; place >= 0; --place) {
    strides[order[place]] = step;
    step *= std::max<int64_t>(spec.shape()[order[place]], 1);
  }
  return strides;
}

/// Records this thread's ops until `end`.
struct Trace {
  explicit Trace(std::shared_ptr<Weights> shared) : weights(std::move(shared)) {}

  Tensor add_input(DType dtype, const Shape& shape, const Strides& strides,
                   std::optional<int64_t> weight_name) {
    const Spec spec(dtype, shape, strides);
    if (weight_name && spec.is_dense()) {
      inputs.push_back({spec, &weights->find(*weight_name, spec)});
      return Variable(*inputs.back().weight->state).value();
    }
    inputs.push_back({spec, nullptr});
    graph.arguments.push_back(graph.add_value(spec));
    return tracer->tensor_of(graph.arguments.back());
  }

  // The strides are dense. With none, the result stays in its own memory order.
  void add_result(const Tensor& value, const std::optional<Strides>& strides) {
    const Tensor result =
        with_memory_order(value, strides ? order_of(*strides) : value.spec().memory_order());
    graph.results.push_back(tracer->value_of(result));
    result_strides.push_back(strides.value_or(full_strides(result.spec())));
  }

  void end() { tracer.reset(); }

  std::shared_ptr<Weights> weights;
  Graph graph;
  std::vector<Input> inputs;
  std::vector<Strides> result_strides;
  std::unique_ptr<detail::GraphTracer> tracer = std::make_unique<detail::GraphTracer>(graph);
};

class Program {
 public:
  Program(Trace& trace, const Host& host, int threads)
      : host_(host),
        weights_(trace.weights),
        inputs_(trace.inputs),
        result_strides_(trace.result_strides),
        threads_(threads) {
    const nb::gil_scoped_release unlocked;
    const detail::Override on_threads(context.settings.threads, std::min(threads, max_threads));
    executable_ =
        std::make_shared<const detail::Executable>(std::move(trace.graph), TraceOptions());
    const std::span sources = executable_->prelude().sources();
    for (Input& input : inputs_) {
      input.is_derived_from =
          input.weight != nullptr && std::ranges::count(sources, input.weight->state.get()) != 0;
    }
  }

  /// The results, or None if the program was compiled for other strides or settings.
  nb::object call(const nb::list& tensors, int threads) {
    if (threads != threads_ || detail::float_mode() != float_mode_) return nb::none();
    TensorList arguments;
    PoolVector<GivenWeight> weights;
    for (size_t i = 0; const auto& [spec, weight, is_derived_from] : inputs_) {
      const std::byte* data = host_.data_of(tensors[i++], spec);
      if (data == nullptr) return nb::none();
      if (weight != nullptr) {
        weights.push_back({weight, data, is_derived_from});
      } else {
        arguments.push_back(detail::make_borrowed(data, spec, nullptr));
      }
    }
    TensorList results = run(arguments, weights);
    nb::list wrapped;
    for (size_t i = 0; i < results.size(); ++i)
      wrapped.append(host_.wrap(std::move(results[i]), result_strides_[i]));
    return wrapped;
  }

  int64_t kernels() const { return executable_->stats().kernels; }

 private:
  TensorList run(const TensorList& arguments, std::span<const GivenWeight> weights) {
    const nb::gil_scoped_release unlocked;
    const detail::Override on_threads(context.settings.threads, std::min(threads_, max_threads));
    TensorList results;
    const auto compute = [&] {
      weights_->with_current(weights, [&] { executable_->run(arguments, results); });
      for (Tensor& result : results) make_writable(result);
    };
    if (host_.fork_join() != nullptr && threads_ > 1 && needs_threads_) {
      needs_threads_ = detail::run_on_lent_threads(host_.fork_join(), compute);
    } else {
      compute();
    }
    return results;
  }

  Host host_;
  std::shared_ptr<Weights> weights_;
  std::vector<Input> inputs_;
  std::vector<Strides> result_strides_;
  int threads_;
  detail::FloatMode float_mode_ = detail::float_mode();
  std::shared_ptr<const detail::Executable> executable_;
  std::atomic<bool> needs_threads_ = true;  // A small graph finds that it does not.
};

}  // namespace

void bind_programs(nb::module_& module) {
  const nb::arg given;
  nb::class_<Host>(module, "Host").def(nb::init<const nb::capsule&, uintptr_t>());
  nb::class_<Weights>(module, "Weights").def(nb::init<>());
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<std::shared_ptr<Weights>>())
      .def("add_input", &Trace::add_input, given, given, given, nb::arg().none())
      .def("add_result", &Trace::add_result, given, nb::arg().none())
      .def("end", &Trace::end);
  nb::class_<Program>(module, "Program")
      .def(nb::init<Trace&, const Host&, int>())
      .def("__call__", &Program::call)
      .def_prop_ro("kernels", &Program::kernels);
}

}  // namespace tandem::python
