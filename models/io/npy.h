#pragma once

#include <filesystem>

#include "tandem/runtime/tensor.h"

namespace tandem {

/// Reads NumPy's .npy, versions 1 to 3, in either byte order and either memory order.
Tensor load_npy(const std::filesystem::path& path);

/// Writes whole or not at all. NumPy has no bf16, so that is widened to f32.
void save_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace tandem
