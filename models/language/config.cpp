// config.json. What it leaves out has the default that Transformers gives it.
#include <cmath>
#include <numbers>

#include "tandem/models/language/internal/hugging_face.h"
#include "tandem/models/language/internal/json_settings.h"
#include "tandem/runtime/internal/format.h"

namespace tandem::detail {
namespace {

constexpr int64_t max_size = int64_t{1} << 24U;
constexpr int64_t max_heads = 1024;
constexpr int64_t max_head_width = 4096;
constexpr int64_t max_layers = 1024;

auto activation_of(const Setting& setting, const std::string& usual) -> Tensor (*)(const Tensor&) {
  const std::string name = setting.text(usual);
  if (name == "silu" || name == "swish") return silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return gelu_tanh;
  if (name == "gelu") return gelu;
  if (name == "relu") return relu;
  setting.refuse("silu, swish, gelu, gelu_new, gelu_pytorch_tanh or relu");
}

// Llama 3 slows the long waves, keeps the short ones, and blends those between.
void stretch_long_waves(std::vector<double>& frequencies, const Setting& rope,
                        const Setting& config, int64_t positions) {
  const double factor = rope["factor"].positive();
  const double low = rope["low_freq_factor"].positive();
  const double high = rope["high_freq_factor"].positive();
  if (high <= low) rope["high_freq_factor"].expect("above low_freq_factor");
  const char* original = "original_max_position_embeddings";
  const auto trained_on = static_cast<double>(
      config[original].integer(1, max_size, rope[original].integer(1, max_size, positions)));
  for (double& frequency : frequencies) {
    const double turns = trained_on * frequency / (2 * std::numbers::pi);
    frequency *= std::lerp(1 / factor, 1., std::clamp((turns - low) / (high - low), 0., 1.));
  }
}

// Before version 5, Transformers wrote `rope_theta` and `rope_scaling`. It still prefers the
// second to all of `rope_parameters`.
std::vector<double> rotary_frequencies(const Setting& config, const DecoderOptions& options) {
  const Setting rope =
      config[config["rope_scaling"].is_empty() ? "rope_parameters" : "rope_scaling"];
  config["rope_interleaved"].allow_only("false");
  config["partial_rotary_factor"].allow_only("1");
  rope["partial_rotary_factor"].allow_only("1");
  const double theta = rope["rope_theta"].positive(config["rope_theta"].positive(10000));
  std::vector<double> frequencies(options.head_width / 2);
  for (size_t i = 0; i < frequencies.size(); ++i)
    frequencies[i] =
        std::pow(theta, -static_cast<double>(i) / static_cast<double>(frequencies.size()));

  const Setting type = rope[rope["rope_type"].is_null() ? "type" : "rope_type"];
  if (type.is_null() && !rope["factor"].is_null()) rope["rope_type"].expect("given with a factor");
  if (type.text("default") == "linear") {
    for (double& frequency : frequencies) frequency /= rope["factor"].positive();
  } else if (type.text("default") == "llama3") {
    stretch_long_waves(frequencies, rope, config, options.max_positions);
  } else if (type.text("default") != "default") {
    type.refuse("default, linear or llama3");
  }
  return frequencies;
}

DecoderOptions llama_options(const Setting& config) {
  config["sliding_window"].allow_only();
  DecoderOptions options{
      .vocab_size = config["vocab_size"].integer(1, max_size, 32000),
      .max_positions = config["max_position_embeddings"].integer(1, max_size, 2048),
      .width = config["hidden_size"].integer(1, max_size, 4096),
      .layers = config["num_hidden_layers"].integer(1, max_layers, 32),
      .heads = config["num_attention_heads"].integer(1, max_heads, 32),
      .mlp_width = config["intermediate_size"].integer(1, max_size, 11008),
      .activation = activation_of(config["hidden_act"], "silu"),
      .eps = config["rms_norm_eps"].positive(1e-6),
      .has_attention_bias = config["attention_bias"].flag(false),
      .has_mlp_bias = config["mlp_bias"].flag(false),
      .ties_head = config["tie_word_embeddings"].flag(false)};
  options.key_heads = config["num_key_value_heads"].integer(1, max_heads, options.heads);
  if (options.heads % options.key_heads != 0)
    config["num_key_value_heads"].expect("a divisor of num_attention_heads");
  options.head_width = config["head_dim"].integer(2, max_head_width, options.width / options.heads);
  if (options.head_width % 2 != 0 || options.head_width < 2 || options.head_width > max_head_width)
    config["head_dim"].fail(fmt::format(
        "(by default hidden_size / num_attention_heads) is {}, but must be even, from 2 to {}",
        options.head_width, max_head_width));
  options.frequencies = rotary_frequencies(config, options);
  return options;
}

DecoderOptions gpt2_options(const Setting& config) {
  config["scale_attn_weights"].allow_only("true");
  config["scale_attn_by_inverse_layer_idx"].allow_only("false");
  // Transformers takes Llama's names here too, and prefers them.
  const auto size = [&](const char* name, const char* alias, int64_t most, int64_t usual) {
    return config[alias].integer(1, most, config[name].integer(1, most, usual));
  };
  const int64_t width = size("n_embd", "hidden_size", max_size, 768);
  const int64_t heads = size("n_head", "num_attention_heads", max_heads, 12);
  if (width % heads != 0) config["n_head"].expect("a divisor of n_embd");
  return {.vocab_size = config["vocab_size"].integer(1, max_size, 50257),
          .max_positions = size("n_positions", "max_position_embeddings", max_size, 1024),
          .width = width,
          .layers = size("n_layer", "num_hidden_layers", max_layers, 12),
          .heads = heads,
          .key_heads = heads,
          .head_width = width / heads,
          .mlp_width = config["n_inner"].integer(1, max_size, 4 * width),
          .activation = activation_of(config["activation_function"], "gelu_new"),
          .is_gated = false,
          .has_rms_norms = false,
          .eps = config["layer_norm_epsilon"].positive(1e-5),
          .has_attention_bias = true,
          .has_mlp_bias = true,
          .ties_head = config["tie_word_embeddings"].flag(true)};
}

void add_end_tokens(const Setting& config, std::vector<int64_t>& tokens) {
  const Setting ids = config["eos_token_id"];
  for (const Setting& id : ids.is_list() || ids.is_null() ? ids.items() : std::vector{ids})
    tokens.push_back(id.integer(-1, INT32_MAX));
}

}  // namespace

ModelConfig read_config(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(folder, ignored)) {
    fail("{}: is no folder; give one that has config.json, tokenizer.json and model.safetensors",
         folder.string());
  }
  const Setting config(folder / "config.json");
  const std::string type = config["model_type"].text();
  if (type != "llama" && type != "gpt2") config["model_type"].refuse("llama or gpt2");
  const bool is_llama = type == "llama";
  for (const Setting& name : config["architectures"].items())
    name.allow_only(is_llama ? R"("LlamaForCausalLM")" : R"("GPT2LMHeadModel")");
  config["quantization_config"].allow_only();
  config["add_cross_attention"].allow_only("false");
  config["is_causal"].allow_only("true");
  config["pruned_heads"].allow_only("{}");

  ModelConfig result{is_llama ? Architecture::llama : Architecture::gpt2,
                     is_llama ? llama_options(config) : gpt2_options(config),
                     {}};
  add_end_tokens(config, result.end_tokens);
  if (const auto path = folder / "generation_config.json"; std::filesystem::exists(path, ignored))
    add_end_tokens(Setting(path), result.end_tokens);
  return result;
}

}  // namespace tandem::detail
