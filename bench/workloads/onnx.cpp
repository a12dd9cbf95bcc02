#include "tandem/bench/workloads/onnx.h"

#include <fmt/ranges.h>

#include "tandem/bench/workloads/steps.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/plugin.h"
#include "tandem/tandem.h"

// Null unless the build is static.
#pragma weak tandem_onnx_entry

namespace tandem::bench {
namespace {

std::vector<std::string> names_of(const std::vector<OnnxValue>& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const OnnxValue& value : values) names.push_back(value.name);
  return names;
}

// Those with a default come last, so that files with no name go to the others first.
std::vector<OnnxValue> inputs_by_need(const OnnxModel& model) {
  std::vector<OnnxValue> inputs = model.inputs();
  std::ranges::copy_if(model.all_inputs(), std::back_inserter(inputs), &OnnxValue::has_default);
  return inputs;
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

// The sizes of symbolic axes. One with no name goes by its input's, as in "image.0".
class Sizes {
 public:
  Sizes(const OnnxModel& model, const Flags& flags) : file_(flags.workload) {
    for (const OnnxValue& input : model.all_inputs()) {
      const std::vector<OnnxDim> dims = input.shape.value_or(std::vector<OnnxDim>());
      for (size_t axis = 0; axis < dims.size(); ++axis) {
        if (!dims[axis].size) open_.insert(name_of(input, axis));
      }
    }
    for (const auto& [name, size] : flags.dims) {
      if (!open_.contains(name))
        fail("{}: has no symbolic size '{}'; it has [{}]", file_, name,
             fmt::format("{}", fmt::join(open_, ", ")));
      sizes_[name] = {size, "--dim"};
    }
  }

  void settle(const OnnxValue& input, size_t axis, int64_t size, const std::string& source) {
    if (!input.shape || axis >= input.shape->size())
      fail("{}: its input '{}' has no axis {} for {}", file_, input.name, axis, source);
    const std::optional<int64_t> fixed = (*input.shape)[axis].size;
    const auto [known, origin] =
        fixed ? Setting(*fixed, "the model")
              : sizes_.try_emplace(name_of(input, axis), size, source).first->second;
    if (known != size) {
      fail("{}: axis {} of the input '{}' is {} in {}, but {} in {}", file_, axis, input.name,
           known, origin, size, source);
    }
  }

  // A first axis that nothing has settled is a batch of `usual_batch`.
  Shape shape_of(const OnnxValue& input, int64_t usual_batch) {
    if (!input.shape)
      fail("{}: does not give the shape of '{}'; pass an --input", file_, input.name);
    Shape shape;
    for (const OnnxDim& dim : *input.shape) {
      const std::string name = name_of(input, shape.size());
      if (!dim.size && shape.empty()) sizes_.try_emplace(name, usual_batch, "the default");
      if (!dim.size && !sizes_.contains(name))
        fail("{}: the input '{}' has a symbolic size; pass --dim {}=N", file_, input.name, name);
      shape.push_back(dim.size ? *dim.size : sizes_[name].first);
    }
    return shape;
  }

 private:
  using Setting = std::pair<int64_t, std::string>;  // With where it comes from.

  static std::string name_of(const OnnxValue& input, size_t axis) {
    const std::string& own = input.shape ? (*input.shape)[axis].name : input.name;
    return own.empty() ? fmt::format("{}.{}", input.name, axis) : own;
  }

  std::string file_;
  std::set<std::string> open_;
  std::map<std::string, Setting> sizes_;
};

bool has_open_batch(const OnnxValue& input) {
  return input.shape && !input.shape->empty() && !input.shape->front().size;
}

bool shares_open_batch(const std::vector<OnnxValue>& inputs) {
  std::set<std::string> names;
  for (const OnnxValue& input : inputs) {
    if (!input.shape || !has_open_batch(input)) return false;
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

const detail::OnnxEntry& onnx_library() {
  return *detail::plugin_entry(&tandem_onnx_entry, "onnx", "tandem_onnx_entry",
                               "build Tandem where ONNX and protobuf are installed")();
}

bool is_model_file(const std::string& name) {
  return zoo::find_model(name) == nullptr && name.find_first_of("./") != std::string::npos;
}

OnnxModel load_model_file(const Flags& flags) {
  if (flags.is_nhwc())
    throw UsageError("an ONNX file keeps its own format; leave out --data-format");
  manual_seed(flags.seed);
  const OnnxModel model = onnx_library().load(flags.workload);
  if (!flags.weights.empty()) load_weights(model, flags.weights);
  return flags.weights_dtype == "f32" ? model
                                      : model.with_weights_dtype(float_dtype(flags.weights_dtype));
}

std::vector<Shape> input_shapes(const OnnxModel& model, const Flags& flags,
                                const TensorList& given) {
  const std::vector<OnnxValue> inputs = inputs_by_need(model);
  Sizes sizes(model, flags);
  for (size_t i = 0; i < given.size(); ++i) {
    const OnnxValue& input = inputs[i];
    if (flags.batch && !input.has_default && (i == 0 || has_open_batch(input)))
      sizes.settle(input, 0, *flags.batch, "--batch");
    if (flags.image_size && i == 0) {
      sizes.settle(input, 2, flags.image_size->height, "--image-size");
      sizes.settle(input, 3, flags.image_size->width, "--image-size");
    }
    // The model itself refuses another rank.
    if (!given[i].defined() || !input.shape || std::ssize(*input.shape) != given[i].rank())
      continue;
    for (int axis = 0; axis < given[i].rank(); ++axis)
      sizes.settle(input, axis, given[i].size(axis), "the --input for " + input.name);
  }
  std::vector<Shape> shapes;
  shapes.reserve(model.inputs().size());
  for (size_t i = 0; i < model.inputs().size(); ++i)
    shapes.push_back(given[i].defined() ? given[i].shape()
                                        : sizes.shape_of(inputs[i], batch_of(flags)));
  return shapes;
}

Workload onnx_workload(const Flags& flags) {
  const OnnxModel model = load_model_file(flags);
  const std::vector<OnnxValue> declared = inputs_by_need(model);
  TensorList given(declared.size());
  for (const auto& [index, path] : match_files("--input", flags.inputs, names_of(declared)))
    given[index] = load_input(path, declared[index]);
  const std::vector<Shape> shapes = input_shapes(model, flags, given);
  const Generator generator(~flags.seed);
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
  if (flags.trains() || flags.is_exporting) model.train(flags.trains());
  const Step forward = [model, places](const TensorList& own) {
    std::vector<Tensor> all(model.all_inputs().size());
    for (size_t i = 0; i < places.size(); ++i) all[places[i]] = own[i];
    const std::vector<Tensor> outputs = model(all);
    return TensorList(outputs.begin(), outputs.end());
  };
  Workload workload = network_workload(model.state(), forward, inputs, flags);
  std::string shapes_text;
  for (const Tensor& input : inputs) shapes_text += to_string(input.shape());
  workload.options.settings["input_shapes"] = shapes_text;
  workload.input_names = names;
  if (!flags.trains()) workload.output_names = names_of(model.outputs());
  workload.has_open_batch = shares_open_batch(model.inputs());
  if (flags.is_exporting) warn_of_fixed_sizes(model.inputs(), shapes, workload.has_open_batch);
  return workload;
}

}  // namespace tandem::bench
