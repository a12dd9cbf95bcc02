// A module's state as a safetensors file, under PyTorch's names.
#pragma once

#include <filesystem>
#include <vector>

#include "tandem/models/nn/module.h"

namespace tandem {

/// The file must hold exactly the state's names and shapes, apart from PyTorch's
/// `num_batches_tracked`, which is passed over. Floats are cast. If it throws, nothing has changed.
void load_weights(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path);
void save_weights(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path);

template <class Derived>
void load_weights(const nn::Module<Derived>& module, const std::filesystem::path& path) {
  load_weights(module.state(), path);
}

template <class Derived>
void save_weights(const nn::Module<Derived>& module, const std::filesystem::path& path) {
  save_weights(module.state(), path);
}

}  // namespace tandem
