// Between named Variables and the tensors of a file.
#pragma once

#include "tandem/models/io/safetensors.h"
#include "tandem/models/nn/module.h"

namespace tandem::detail {

/// Assigns all or none. `problem` says what it means if the names or shapes differ.
void assign_state(const std::vector<nn::NamedVariable>& state, std::map<std::string, Tensor> stored,
                  const std::filesystem::path& path, std::string_view problem);

TensorFile contents_of(const std::vector<nn::NamedVariable>& state,
                       const std::filesystem::path& path);

}  // namespace tandem::detail
