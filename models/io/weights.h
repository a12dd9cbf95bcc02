// A module's state as a safetensors file, under PyTorch's names.
#pragma once

#include <filesystem>

#include "tandem/models/nn/module.h"

namespace tandem {

struct LoadOptions {
  /// Parts that keep their values, such as a new head "fc". The file may have them in any shape.
  std::vector<std::string> except = {};
};

/// The file must hold exactly the state's names and shapes, apart from a checkpoint's training
/// state, PyTorch's `num_batches_tracked`, and what its wrappers add to names, such as `module.`.
/// A tied weight needs one of its names, and the same values under all. Floats are cast. If it
/// throws, nothing has changed.
void load_weights(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path,
                  const LoadOptions& options = {});
void save_weights(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path);

template <class Derived>
void load_weights(const nn::Module<Derived>& module, const std::filesystem::path& path,
                  const LoadOptions& options = {}) {
  load_weights(module.state(), path, options);
}

template <class Derived>
void save_weights(const nn::Module<Derived>& module, const std::filesystem::path& path) {
  save_weights(module.state(), path);
}

}  // namespace tandem
