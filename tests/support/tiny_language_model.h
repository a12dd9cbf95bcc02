// Hugging Face folders of a few kilobytes, with random weights.
#pragma once

#include <nlohmann/json.hpp>

#include <cmath>
#include <filesystem>
#include <fstream>

#include "tandem/tandem.h"

/// A byte's id is its value. Merges make 256 to 263, "xyz" is 264, and "<s>" and "</s>" follow.
inline nlohmann::json tiny_tokenizer() {
  nlohmann::json file = nlohmann::json::parse(R"({
    "added_tokens": [{"id": 265, "content": "<s>", "special": true},
                     {"id": 266, "content": "</s>", "special": true}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "model": {"type": "BPE",
              "merges": ["h e", "Ġ t", "Ġt he", "a a", "aa aa", "Ġ Ġ", "1 2", "' s"],
              "vocab": {"he": 256, "Ġt": 257, "Ġthe": 258, "aa": 259, "aaaa": 260, "ĠĠ": 261,
                        "12": 262, "'s": 263, "xyz": 264}}})");
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    const int code = byte <= 32 || (byte >= 127 && byte <= 160) || byte == 173 ? spare++ : byte;
    std::array<char, 16> quoted{};
    std::snprintf(quoted.data(), quoted.size(), R"("\u%04x")", code);
    file["model"]["vocab"][nlohmann::json::parse(quoted.data()).get<std::string>()] = byte;
  }
  return file;
}

struct TinyModel {
  static constexpr int64_t width = 32, heads = 4, mlp_width = 40, layers = 2;

  nlohmann::json config;
  tandem::TensorFile weights = {};
  tandem::Generator generator{1};

  /// With two key heads of width 6, biases, and a head of its own.
  static TinyModel llama(int64_t vocab_size = 270) {
    TinyModel model{nlohmann::json::parse(R"({
      "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 32,
      "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4,
      "num_key_value_heads": 2, "head_dim": 6, "max_position_embeddings": 300, "rms_norm_eps": 0.01,
      "rope_theta": 500, "rope_scaling": null, "attention_bias": true, "eos_token_id": 266})")};
    model.config["vocab_size"] = vocab_size;
    model.add("model.embed_tokens", {vocab_size, width});
    model.add("lm_head", {vocab_size, width});
    model.add("model.norm", {width});
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      model.add(layer + "input_layernorm", {width});
      model.add(layer + "post_attention_layernorm", {width});
      model.add(layer + "self_attn.q_proj", {24, width}, 24);
      model.add(layer + "self_attn.k_proj", {12, width}, 12);
      model.add(layer + "self_attn.v_proj", {12, width}, 12);
      model.add(layer + "self_attn.o_proj", {width, 24}, width);
      model.add(layer + "mlp.gate_proj", {mlp_width, width});
      model.add(layer + "mlp.up_proj", {mlp_width, width});
      model.add(layer + "mlp.down_proj", {width, mlp_width});
    }
    return model;
  }

  static TinyModel gpt2() {
    TinyModel model{nlohmann::json::parse(R"({
      "model_type": "gpt2", "vocab_size": 270, "n_embd": 32, "n_inner": 40, "n_layer": 2,
      "n_head": 4, "n_positions": 48, "layer_norm_epsilon": 0.01})")};
    model.add("wte", {270, width});
    model.add("wpe", {48, width});
    model.add("ln_f", {width}, width);
    for (const std::string layer : {"h.0.", "h.1."}) {
      model.add(layer + "ln_1", {width}, width);
      model.add(layer + "ln_2", {width}, width);
      model.add(layer + "attn.c_attn", {width, 3 * width}, 3 * width);
      model.add(layer + "attn.c_proj", {width, width}, width);
      model.add(layer + "mlp.c_fc", {width, mlp_width}, mlp_width);
      model.add(layer + "mlp.c_proj", {mlp_width, width}, width);
      model.weights.tensors[layer + "attn.bias"] = tandem::ones({1, 1, 2, 2}, tandem::boolean);
    }
    return model;
  }

  void add(const std::string& layer, const tandem::Shape& shape, int64_t biases = 0) {
    const tandem::Tensor noise = tandem::randn(shape, tandem::f32, generator) * 0.25;
    weights.tensors[layer + ".weight"] = shape.size() == 1 ? noise + 1 : noise;
    if (biases != 0)
      weights.tensors[layer + ".bias"] = tandem::randn({biases}, tandem::f32, generator) * 0.25;
  }

  /// Returns the folder.
  std::string write(const std::filesystem::path& folder) const {
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "config.json") << config;
    std::ofstream(folder / "tokenizer.json") << tiny_tokenizer();
    tandem::save_safetensors(folder / "model.safetensors", weights);
    return folder;
  }
};
