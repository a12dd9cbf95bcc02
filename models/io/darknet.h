// Darknet's .weights files: a header, then each convolution's numbers, with no names or shapes. So
// `state` must list convolutions in the file's order, each followed by its batch norm if it has
// one.
#pragma once

#include <filesystem>

#include "tandem/models/nn/module.h"

namespace tandem {

/// By its name, which ends in .weights, .backup, or .conv. and a number.
bool is_darknet_file(const std::filesystem::path& path);

/// The numbers after the header, which has 16 or 20 bytes.
int64_t count_darknet_values(const std::filesystem::path& path);

/// The file must hold exactly the state's numbers. With `may_be_partial` it may end after any
/// convolution, as a backbone's does. Returns how many it held. If it throws, nothing has changed.
int64_t load_darknet_weights(const std::vector<nn::NamedVariable>& state,
                             const std::filesystem::path& path, bool may_be_partial = false);

void save_darknet_weights(const std::vector<nn::NamedVariable>& state,
                          const std::filesystem::path& path);

}  // namespace tandem
