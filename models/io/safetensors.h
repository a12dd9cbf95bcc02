#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "tandem/runtime/tensor.h"

namespace tandem {

struct TensorFile {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata = {};
};

/// `path` may also be the JSON index of several shards, here and wherever safetensors are read.
TensorFile load_safetensors(const std::filesystem::path& path);

/// The file without its values, which are not read: each tensor has only its spec.
TensorFile peek_safetensors(const std::filesystem::path& path);

/// Writes whole or not at all.
void save_safetensors(const std::filesystem::path& path, const TensorFile& contents);

}  // namespace tandem
