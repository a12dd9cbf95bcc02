#include "tandem/models/recipes/internal/onnx_files.h"

#include <fmt/ranges.h>

#include <set>

#include "tandem/models/io/weights.h"
#include "tandem/models/recipes/recipe.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/internal/plugin.h"

// Null unless the program has linked tandem::onnx.
#pragma weak tandem_onnx_entry

namespace tandem::detail {
namespace {

// The sizes of symbolic axes. One with no name goes by its input's, as in "image.0".
class Sizes {
 public:
  Sizes(const OnnxModel& model, std::string file, const OnnxSizes& asked)
      : file_(std::move(file)), example_name_(asked.example_name) {
    for (const OnnxValue& input : model.all_inputs()) {
      const std::vector<OnnxDim> dims = input.shape.value_or(std::vector<OnnxDim>());
      for (size_t axis = 0; axis < dims.size(); ++axis) {
        if (!dims[axis].size) open_.insert(name_of(input, axis));
      }
    }
    for (const auto& [name, size] : asked.dims) {
      if (!open_.contains(name))
        fail("{}: has no symbolic size '{}'; it has [{}]", file_, name,
             fmt::format("{}", fmt::join(open_, ", ")));
      sizes_[name] = {size, "Recipe::dims"};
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
      fail("{}: does not give the shape of '{}'; pass an {}", file_, input.name, example_name_);
    Shape shape;
    for (const OnnxDim& dim : *input.shape) {
      const std::string name = name_of(input, shape.size());
      if (!dim.size && shape.empty()) sizes_.try_emplace(name, usual_batch, "the default");
      if (!dim.size && !sizes_.contains(name))
        fail("{}: the input '{}' has a symbolic size; pass Recipe::dims {}=N", file_, input.name,
             name);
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

  std::string file_, example_name_;
  std::set<std::string> open_;
  std::map<std::string, Setting> sizes_;
};

}  // namespace

const OnnxEntry& onnx_library() {
  return *plugin_entry(&tandem_onnx_entry, "onnx", "tandem_onnx_entry",
                       "build Tandem where ONNX and protobuf are installed")();
}

bool is_model_file(const std::string& name) {
  return zoo::find_model(name) == nullptr && name.find_first_of("./") != std::string::npos;
}

OnnxModel load_model_file(const std::string& path, const FirstWeights& weights,
                          bool channels_last) {
  if (channels_last)
    throw RecipeError("an ONNX file keeps its own format; leave out Recipe::channels_last");
  manual_seed(weights.seed);
  const OnnxModel model = onnx_library().load(path);
  if (!weights.path.empty()) load_weights(model, weights.path);
  return weights.dtype == f32 ? model : model.with_weights_dtype(weights.dtype);
}

std::vector<OnnxValue> inputs_by_need(const OnnxModel& model) {
  std::vector<OnnxValue> inputs = model.inputs();
  std::ranges::copy_if(model.all_inputs(), std::back_inserter(inputs), &OnnxValue::has_default);
  return inputs;
}

bool has_open_batch(const OnnxValue& input) {
  return input.shape && !input.shape->empty() && !input.shape->front().size;
}

std::vector<Shape> input_shapes(const OnnxModel& model, const std::string& path,
                                const OnnxSizes& asked) {
  const TensorList& given = asked.examples;
  const std::vector<OnnxValue> inputs = inputs_by_need(model);
  Sizes sizes(model, path, asked);
  for (size_t i = 0; i < given.size(); ++i) {
    const OnnxValue& input = inputs[i];
    if (asked.batch && !input.has_default && (i == 0 || has_open_batch(input)))
      sizes.settle(input, 0, *asked.batch, "Recipe::batch");
    if (asked.image_size && i == 0) {
      sizes.settle(input, 2, asked.image_size->height, "Recipe::image_size");
      sizes.settle(input, 3, asked.image_size->width, "Recipe::image_size");
    }
    // The model itself refuses another rank.
    if (!given[i].defined() || !input.shape || std::ssize(*input.shape) != given[i].rank())
      continue;
    for (int axis = 0; axis < given[i].rank(); ++axis)
      sizes.settle(input, axis, given[i].size(axis),
                   fmt::format("the {} for {}", asked.example_name, input.name));
  }
  std::vector<Shape> shapes;
  shapes.reserve(model.inputs().size());
  for (size_t i = 0; i < model.inputs().size(); ++i)
    shapes.push_back(given[i].defined() ? given[i].shape()
                                        : sizes.shape_of(inputs[i], asked.usual_batch));
  return shapes;
}

}  // namespace tandem::detail
