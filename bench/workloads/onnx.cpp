// An ONNX file as a workload.
#include "tandem/bench/workloads/steps.h"
#include "tandem/models/recipes/internal/onnx_files.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/tandem.h"

namespace tandem::bench {
namespace {

std::vector<std::string> names_of(const std::vector<OnnxValue>& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const OnnxValue& value : values) names.push_back(value.name);
  return names;
}

Tensor load_input(const std::string& path, const OnnxValue& wanted) {
  const Tensor input = load_npy(path);
  if (input.dtype() == wanted.dtype) return input;
  const Tensor converted = cast(input, wanted.dtype);
  if (is_float(input.dtype()) != is_float(wanted.dtype) ||
      (!is_float(wanted.dtype) && any(converted != input).item<bool>())) {
    fail("{}: holds {}, but the input '{}' is {}; save it as that", path, input.spec(), wanted.name,
         wanted.dtype);
  }
  warn(fmt::format("{}: {} is cast to {}", path, input.spec(), wanted.dtype));
  return converted;
}

// An integer or a bool is often an index or a mask, for which 1 is nearly always valid.
Tensor noise(const Shape& shape, DType dtype, const Generator& generator) {
  return is_float(dtype) ? randn(shape, dtype, generator) : full(shape, true, dtype);
}

bool shares_open_batch(const std::vector<OnnxValue>& inputs) {
  std::set<std::string> names;
  for (const OnnxValue& input : inputs) {
    if (!input.shape || !detail::has_open_batch(input)) return false;
    names.insert(input.shape->front().name);
  }
  return names.size() == 1;
}

void warn_of_fixed_sizes(const std::vector<OnnxValue>& inputs, const std::vector<Shape>& shapes,
                         bool keeps_batch) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::vector<OnnxDim> dims = inputs[i].shape.value_or(std::vector<OnnxDim>());
    for (int axis = keeps_batch ? 1 : 0; axis < std::ssize(dims); ++axis) {
      if (!dims[axis].size)
        warn(fmt::format("axis {} of '{}' is symbolic, but is exported as {}", axis, inputs[i].name,
                         shapes[i][axis]));
    }
  }
}

}  // namespace

Workload onnx_workload(const WorkloadOptions& options, const Execution& execution) {
  const OnnxModel model = detail::load_model_file(
      options.model.name, first_weights(options.model.weights, execution), execution.is_nhwc());
  const std::vector<OnnxValue> declared = detail::inputs_by_need(model);
  TensorList given(declared.size());
  for (const auto& [index, path] : match_files("--input", options.inputs, names_of(declared)))
    given[index] = load_input(path, declared[index]);
  const std::vector<Shape> shapes = detail::input_shapes(
      model, options.model.name,
      {options.batch, options.model.image_size, options.dims, given, "--input", batch_of(options)});
  const Generator generator(~execution.seed);
  TensorList inputs;
  std::vector<std::string> names;
  for (size_t i = 0; i < declared.size(); ++i) {
    if (!given[i].defined() && declared[i].has_default) continue;
    const Tensor input =
        given[i].defined() ? given[i] : noise(shapes[i], declared[i].dtype, generator);
    inputs.push_back(input.to(default_device()));
    names.push_back(declared[i].name);
  }
  std::vector<size_t> places;  // Of each of `inputs`, among all that the file has.
  const std::vector<std::string> all_names = names_of(model.all_inputs());
  places.reserve(names.size());
  for (const std::string& name : names)
    places.push_back(std::ranges::find(all_names, name) - all_names.begin());
  if (options.trains() || options.is_for_export) model.train(options.trains());
  const Step forward = [model, places](const TensorList& own) {
    std::vector<Tensor> all(model.all_inputs().size());
    for (size_t i = 0; i < places.size(); ++i) all[places[i]] = own[i];
    const std::vector<Tensor> outputs = model(all);
    return TensorList(outputs.begin(), outputs.end());
  };
  Workload workload = network_workload(model.state(), forward, inputs, options);
  std::string shapes_text;
  for (const Tensor& input : inputs) shapes_text += to_string(input.shape());
  workload.options.settings["input_shapes"] = shapes_text;
  workload.input_names = names;
  if (!options.trains()) workload.output_names = names_of(model.outputs());
  workload.has_open_batch = shares_open_batch(model.inputs());
  if (options.is_for_export) warn_of_fixed_sizes(model.inputs(), shapes, workload.has_open_batch);
  return workload;
}

}  // namespace tandem::bench
