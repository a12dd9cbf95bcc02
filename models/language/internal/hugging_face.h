// The files of a Hugging Face model folder, but for the tokenizer's.
#pragma once

#include <filesystem>

#include "tandem/models/language/decoder.h"

namespace tandem::detail {

enum class Architecture : uint8_t { llama, gpt2 };

struct ModelConfig {
  Architecture architecture;
  DecoderOptions options;
  std::vector<int64_t> end_tokens;
};

/// From config.json, and generation_config.json if there is one.
ModelConfig read_config(const std::filesystem::path& folder);

/// Converts each tensor as it is read, so that little but the result is ever resident.
Decoder read_decoder(const std::filesystem::path& folder, const ModelConfig& config,
                     nn::WeightFormat format);

}  // namespace tandem::detail
