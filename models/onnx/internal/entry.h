// For a program that loads tandem::onnx only when it is needed.
#pragma once

#include "tandem/models/onnx/export.h"
#include "tandem/models/onnx/model.h"

namespace tandem::detail {

struct OnnxEntry {
  decltype(&load_onnx) load;
  decltype(&export_flat) save;
};

}  // namespace tandem::detail

extern "C" const tandem::detail::OnnxEntry* tandem_onnx_entry();
