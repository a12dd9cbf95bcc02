// Between named Variables and the tensors of a file.
#pragma once

#include "tandem/models/io/safetensors.h"
#include "tandem/models/nn/module.h"

namespace tandem::detail {

inline constexpr std::string_view training_prefix = "training/";

/// Assigns all or none, and reads no values unless the header fits. `problem` says what it means if
/// it does not. Names that `is_ignored` need be on neither side.
void load_state(const std::vector<nn::NamedVariable>& state, const std::filesystem::path& path,
                std::string_view problem,
                const std::function<bool(const std::string&)>& is_ignored);

/// Of the tensor that a zoo model's Variable `name` would be loaded from, if there is one.
std::optional<Spec> stored_spec(const std::filesystem::path& path, std::string_view name);

TensorFile contents_of(const std::vector<nn::NamedVariable>& state,
                       const std::filesystem::path& path);

}  // namespace tandem::detail
