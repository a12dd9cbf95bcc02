// An ONNX file as a model to run or train. tandem::onnx is loaded only when one is opened.
#pragma once

#include "tandem/models/onnx/internal/entry.h"
#include "tandem/models/recipes/internal/loading.h"

namespace tandem::detail {

const OnnxEntry& onnx_library();

/// Whether a model's name is that of a file.
bool is_model_file(const std::string& name);

/// It keeps its own weights if `weights` has no path. Throws if `channels_last`.
OnnxModel load_model_file(const std::string& path, const FirstWeights& weights, bool channels_last);

/// Those with a default come last, so that files with no name go to the others first.
std::vector<OnnxValue> inputs_by_need(const OnnxModel& model);

bool has_open_batch(const OnnxValue& input);

/// What settles the sizes that a file leaves open.
struct OnnxSizes {
  std::optional<int64_t> batch;
  std::optional<Size2d> image_size;
  std::map<std::string, int64_t> dims;
  /// A place for each of `model.inputs()`, which may go on with the rest of `inputs_by_need`.
  TensorList examples;
  std::string example_name = "example";  ///< What messages call one.
  int64_t usual_batch = 1;
};

/// The shape of each of `model.inputs()`. The model is from the file `path`.
std::vector<Shape> input_shapes(const OnnxModel& model, const std::string& path,
                                const OnnxSizes& asked);

}  // namespace tandem::detail
