// Loads the files that release 1.0 wrote for an imported model, whose Variables were others then.
#pragma once

#include "tandem/models/io/internal/tensor_store.h"
#include "tandem/models/nn/module.h"

namespace tandem::detail {

using NameTest = std::function<bool(const std::string&)>;
/// Assigns all from the file, which holds exactly these but for the ignored names, or throws.
using ExactLoad = std::function<void(const std::vector<nn::NamedVariable>&, const NameTest&)>;

/// Has `load` read `store` as the state that is given, or else as the state that the release had,
/// which it then converts. So a file that fits neither is refused.
void load_or_migrate(const std::vector<nn::NamedVariable>& state, const TensorStore& store,
                     const NameTest& is_ignored, const ExactLoad& load);

}  // namespace tandem::detail
