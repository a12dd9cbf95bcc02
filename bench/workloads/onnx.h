// ONNX files in bench. The library is loaded only when a command needs it.
#pragma once

#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/onnx/internal/entry.h"

namespace tandem::bench {

const detail::OnnxEntry& onnx_library();

/// Whether a workload's name is that of a model file.
bool is_model_file(const std::string& name);

/// With `--weights` and `--weights-dtype`.
OnnxModel load_model_file(const Flags& flags);

/// The shape of each of `model.inputs()`, from the file, `--batch`, `--dim`, `--image-size` and the
/// defined `given`. That has a place for each, and may go on with the inputs that have a default.
std::vector<Shape> input_shapes(const OnnxModel& model, const Flags& flags,
                                const TensorList& given);

Workload onnx_workload(const Flags& flags);

}  // namespace tandem::bench
