#include "tandem/models/language/language_model.h"

#include <numbers>

#include "tandem/tests/support/checks.h"
#include "tandem/tests/support/tiny_language_model.h"

namespace {

using Ids = std::vector<int64_t>;
using nlohmann::json;

// Both architectures in plain doubles, a token at a time, from the tensors as they are stored.
class Reference {
 public:
  explicit Reference(const TinyModel& model) : is_llama_(model.config["model_type"] == "llama") {
    for (const auto& [name, tensor] : model.weights.tensors) tensors_[name] = values(tensor);
  }

  Values frequencies{1, std::pow(500, -1. / 3), std::pow(500, -2. / 3)};

  Values logits_after(int64_t token) {
    Values x = row(is_llama_ ? "model.embed_tokens" : "wte", token);
    if (!is_llama_) add(x, row("wpe", position()));
    const auto place = static_cast<double>(position());
    for (int i = 0; i < TinyModel::layers; ++i) {
      const std::string layer = (is_llama_ ? "model.layers." : "h.") + std::to_string(i) + ".";
      is_llama_ ? llama_block(layer, x, seen_[i], place) : gpt2_block(layer, x, seen_[i]);
    }
    return is_llama_ ? linear("lm_head", norm("model.norm", x)) : linear("wte", norm("ln_f", x));
  }

 private:
  using Seen = std::vector<std::pair<Values, Values>>;  // Keys and values.

  int64_t position() const { return std::ssize(seen_[0]); }

  static void add(Values& x, const Values& y) {
    for (size_t i = 0; i < y.size(); ++i) x[i] += y[i];
  }
  static Values part(const Values& x, int64_t index) {
    return {x.begin() + (index * TinyModel::width), x.begin() + ((index + 1) * TinyModel::width)};
  }
  Values row(const std::string& name, int64_t index) {
    return part(tensors_[name + ".weight"], index);
  }

  Values linear(const std::string& name, const Values& x) {
    const Values& weight = tensors_[name + ".weight"];
    const bool is_transposed = name.starts_with("h.");
    Values y(weight.size() / x.size());
    for (size_t out = 0; out < y.size(); ++out) {
      for (size_t in = 0; in < x.size(); ++in)
        y[out] += x[in] * weight[is_transposed ? (in * y.size()) + out : (out * x.size()) + in];
    }
    add(y, tensors_[name + ".bias"]);
    return y;
  }

  Values norm(const std::string& name, Values x) {
    double mean = 0;
    double square = 0;
    for (const double value : x) mean += is_llama_ ? 0 : value / TinyModel::width;
    for (const double value : x) square += (value - mean) * (value - mean) / TinyModel::width;
    for (size_t i = 0; i < x.size(); ++i)
      x[i] = (x[i] - mean) / std::sqrt(square + 0.01) * tensors_[name + ".weight"][i];
    add(x, tensors_[name + ".bias"]);
    return x;
  }

  Values turned(const Values& x, double place) const {
    Values y = x;
    for (size_t i = 0; i < x.size(); ++i) {
      const double angle = place * frequencies[i % 3];
      y[i] = (x[i] * std::cos(angle)) + ((i % 6 < 3 ? -x[i + 3] : x[i - 3]) * std::sin(angle));
    }
    return y;
  }

  static Values attended(const Values& query, const Seen& seen) {
    const size_t width = query.size() / TinyModel::heads;
    const size_t group = query.size() / seen[0].first.size();
    Values y(query.size());
    for (size_t head = 0; head < TinyModel::heads; ++head) {
      const size_t own = head * width;
      const size_t shared = head / group * width;
      double total = 0;
      for (const auto& [key, value] : seen) {
        double score = 0;
        for (size_t i = 0; i < width; ++i) score += query[own + i] * key[shared + i];
        const double weight = std::exp(score / std::sqrt(width));
        total += weight;
        for (size_t i = 0; i < width; ++i) y[own + i] += weight * value[shared + i];
      }
      for (size_t i = 0; i < width; ++i) y[own + i] /= total;
    }
    return y;
  }

  void llama_block(const std::string& layer, Values& x, Seen& seen, double place) {
    Values y = norm(layer + "input_layernorm", x);
    const auto project = [&](const char* name) { return linear(layer + "self_attn." + name, y); };
    seen.emplace_back(turned(project("k_proj"), place), project("v_proj"));
    y = attended(turned(project("q_proj"), place), seen);
    add(x, project("o_proj"));
    y = norm(layer + "post_attention_layernorm", x);
    const Values gate = linear(layer + "mlp.gate_proj", y);
    y = linear(layer + "mlp.up_proj", y);
    for (size_t i = 0; i < y.size(); ++i) y[i] *= gate[i] / (1 + std::exp(-gate[i]));
    add(x, linear(layer + "mlp.down_proj", y));
  }

  void gpt2_block(const std::string& layer, Values& x, Seen& seen) {
    Values y = linear(layer + "attn.c_attn", norm(layer + "ln_1", x));
    seen.emplace_back(part(y, 1), part(y, 2));
    add(x, linear(layer + "attn.c_proj", attended(part(y, 0), seen)));
    y = linear(layer + "mlp.c_fc", norm(layer + "ln_2", x));
    for (double& v : y)
      v *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + (0.044715 * v * v * v)))) / 2;
    add(x, linear(layer + "mlp.c_proj", y));
  }

  bool is_llama_;
  std::map<std::string, Values> tensors_;
  std::array<Seen, TinyModel::layers> seen_;
};

td::LanguageModel loaded(const TinyModel& model, td::nn::WeightFormat format = td::f32) {
  return td::load_language_model(model.write(ScratchFolder() / "model"), format);
}

TinyModel with(TinyModel model, const char* changes) {
  model.config.merge_patch(json::parse(changes));
  return model;
}

Ids some_ids(int64_t count, int64_t below = 256) {
  return td::randint(0, below, {count}, td::Generator(2)).to_vector<int64_t>();
}

Values last_logits(const td::LanguageModel& model, const Ids& ids) {
  const td::Decoder& network = model.network;
  return values(network.logits(network(td::tensor(ids, {1, std::ssize(ids)}),
                                       network.make_cache(1, std::ssize(ids)), td::tensor(0))));
}

double error_after(const Ids& ids, const td::LanguageModel& model, Reference reference) {
  Values expected;
  for (const int64_t id : ids) expected = reference.logits_after(id);
  return relative_error(last_logits(model, ids), expected);
}

Ids continuation(const td::LanguageModel& model, const Ids& prompt,
                 const td::GenerateOptions& options) {
  td::TextStream stream(model, prompt, options);
  std::string text;
  while (const std::optional<std::string> piece = stream.next()) text += *piece;
  CHECK(text == model.tokenizer.decode(stream.token_ids()));
  return stream.token_ids();
}

}  // namespace

TEST_CASE("a language model's loss and greedy tokens are those of plain loops, in every mode") {
  // Llama's prompt is read in two pieces, and both are scored in several.
  for (const auto& [tiny, length] : {std::pair{TinyModel::llama(), 260}, {TinyModel::gpt2(), 40}}) {
    const Ids prompt = some_ids(length);
    Reference reference(tiny);
    Values logits = reference.logits_after(prompt[0]);
    double loss = 0;
    for (const int64_t id : std::span(prompt).subspan(1)) {
      double total = 0;
      for (const double logit : logits) total += std::exp(logit);
      loss += (std::log(total) - logits[id]) / (length - 1);
      logits = reference.logits_after(id);
    }
    Ids greedy;
    while (greedy.size() < 6) {
      greedy.push_back(std::ranges::max_element(logits) - logits.begin());
      logits = reference.logits_after(greedy.back());
    }
    const td::LanguageModel model = loaded(tiny);
    for (const td::Mode mode : modes) {
      CHECK(td::next_token_loss(model, prompt, mode) == doctest::Approx(loss).epsilon(1e-5));
      CHECK(continuation(model, prompt, {.max_tokens = 6, .mode = mode}) == greedy);
    }
  }
}

TEST_CASE("a folder's weights are stored in the format that is asked for") {
  // Its tables come in two pieces, and end within a panel.
  const TinyModel tiny = TinyModel::llama(1100);
  const Ids ids{1099, 3, 1024, 1023, 500};
  // A few times a weight's own rounding, of 2^-11, 2^-8, about 1/150 and about 1/10.
  const std::vector<std::tuple<td::nn::WeightFormat, td::DType, td::DType, double>> formats{
      {td::f32, td::f32, td::f32, 1e-5},
      {td::f16, td::f16, td::f16, 3e-3},
      {td::bf16, td::bf16, td::bf16, 2e-2},
      {td::q8, td::i8, td::i8, 5e-2},
      {td::q4, td::u8, td::i8, 0.4}};
  for (const auto& [format, of_blocks, of_tables, tolerance] : formats) {
    const td::LanguageModel model = loaded(tiny, format);
    CHECK(model.network.blocks[1].down.weight.dtype() == of_blocks);
    CHECK(model.network.token_embedding.weight.dtype() == of_tables);
    CHECK(error_after(ids, model, Reference(tiny)) < tolerance);
  }
  CHECK(same(loaded(tiny, td::q8).network.token_embedding.weight_values(),
             values(td::dequantize(
                 td::quantize(tiny.weights.tensors.at("model.embed_tokens.weight"), td::q8)))));
}

TEST_CASE("a channel that is far larger than the rest does not spoil a quantised model") {
  // The first channel of each norm grows, and the weights that read it shrink to match.
  const Tensor gain = td::where(td::arange(TinyModel::width) == 0, 300.F, td::tensor(1.F));
  for (TinyModel tiny : {TinyModel::llama(), TinyModel::gpt2()}) {
    for (auto& [name, tensor] : tiny.weights.tensors) {
      const auto has = [&own = name](const char* part) { return own.find(part) != own.npos; };
      if (has("norm") || has("ln_")) tensor = tensor * gain;
      if (has("c_attn.weight") || has("c_fc.weight")) tensor = tensor / td::expand_dims(gain, 1);
      if (has("wte") || has("lm_head") ||
          (has("_proj.weight") && !has("o_proj") && !has("down") && !has("c_proj")))
        tensor = tensor / gain;
    }
    CHECK(error_after(some_ids(9), loaded(tiny, td::q8), Reference(tiny)) < 0.1);
  }
}

TEST_CASE("a folder may have shards, 16-bit tensors, a prefix, and a tied head under either name") {
  TinyModel tiny = with(TinyModel::llama(), R"({"tie_word_embeddings": true})");
  auto& tensors = tiny.weights.tensors;
  for (auto& entry : tensors) entry.second = td::cast(entry.second, td::bf16);
  tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"];
  const Reference reference(tiny);
  for (const char* left_out : {"lm_head.weight", "model.embed_tokens.weight", "neither"}) {
    const ScratchFolder folder;
    std::filesystem::remove(tiny.write(folder / "") + "model.safetensors");
    std::map<std::string, td::TensorFile> shards;
    json index;
    for (const auto& [name, tensor] : tensors) {
      if (name == left_out) continue;
      const std::string shard = name.ends_with("bias") ? "a.safetensors" : "b.safetensors";
      shards[shard].tensors[name] = tensor;
      index["weight_map"][name] = shard;
    }
    for (const auto& [name, shard] : shards) td::save_safetensors(folder / name, shard);
    folder.write("model.safetensors.index.json", index.dump());
    folder.write("config.json", "\xef\xbb\xbf" + tiny.config.dump() + "\r\n");
    CHECK(error_after(some_ids(5), td::load_language_model(folder / ""), reference) < 1e-5);
  }
  const TinyModel gpt2 = TinyModel::gpt2();
  TinyModel prefixed{gpt2.config};
  for (const auto& [name, tensor] : gpt2.weights.tensors)
    prefixed.weights.tensors["transformer." + name] = tensor;
  CHECK(error_after(some_ids(5), loaded(prefixed), Reference(gpt2)) < 1e-5);
}

TEST_CASE("rotary settings are read in the old spelling and the new") {
  const auto check = [](const char* changes, const Values& frequencies) {
    const TinyModel tiny = with(TinyModel::llama(), changes);
    Reference reference(tiny);
    reference.frequencies = frequencies;
    CHECK(error_after(some_ids(20), loaded(tiny), reference) < 1e-5);
  };
  check(R"({"rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 8}})",
        {1, 0.5, 0.25});
  check(R"({"rope_theta": 8, "rope_scaling": {"type": "linear", "factor": 4}})",
        {0.25, 0.125, 0.0625});
  // In 40 positions they turn 6.4, 3.2 and 1.6 times.
  const double smooth = ((10 / std::numbers::pi) - 2) / (4 - 2);
  check(R"({"rope_theta": 8, "rope_scaling": {"rope_type": "llama3", "factor": 8,
            "low_freq_factor": 2, "high_freq_factor": 4, "original_max_position_embeddings": 40}})",
        {1, ((1 - smooth) * 0.5 / 8) + (smooth * 0.5), 0.25 / 8});
  check(R"({"rope_theta": 8, "original_max_position_embeddings": 4000,
            "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 2,
                             "high_freq_factor": 4, "original_max_position_embeddings": 40}})",
        {1, 0.5, 0.25});
  check(R"({"rope_scaling": {},
            "rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 8}})",
        {0.25, 0.125, 0.0625});
  check(R"({"rope_theta": null, "rope_scaling": {"type": "linear", "factor": 1},
            "rope_parameters": {"rope_theta": 8}})",
        {1, std::cbrt(1e-4), std::cbrt(1e-8)});
}

TEST_CASE("a folder's unsupported settings and mismatched tensors are refused by name") {
  const TinyModel llama = TinyModel::llama();
  const TinyModel gpt2 = TinyModel::gpt2();
  const std::vector<std::pair<TinyModel, std::string>> cases{
      {with(llama, R"({"model_type": "mistral"})"), "mistral"},
      {with(llama, R"({"architectures": ["LlamaForTokenClassification"]})"), "architectures"},
      {with(llama, R"({"hidden_act": "mish"})"), "hidden_act"},
      {with(llama, R"({"rope_scaling": {"rope_type": "yarn", "factor": 2}})"), "yarn"},
      {with(llama, R"({"partial_rotary_factor": 0.5})"), "partial_rotary_factor"},
      {with(llama, R"({"sliding_window": 16})"), "sliding_window"},
      {with(llama, R"({"quantization_config": {"bits": 4}})"), "quantization_config"},
      {with(llama, R"({"num_key_value_heads": 3})"), "num_key_value_heads"},
      {with(llama, R"({"hidden_size": "32"})"), "hidden_size"},
      {with(llama, R"({"num_hidden_layers": 1})"), "has 'model.layers.1."},
      {with(llama, R"({"num_hidden_layers": 3})"), "lacks 'layers.2."},
      {with(llama, R"({"attention_bias": false})"), "k_proj.bias"},
      {with(llama, R"({"vocab_size": 16000000})"), "embed_tokens"},
      {with(llama, R"({"tie_word_embeddings": true})"), "'lm_head.weight' differs"},
      {with(gpt2, R"({"num_attention_heads": 5})"), "n_head"},
      {with(gpt2, R"({"scale_attn_by_inverse_layer_idx": true})"), "inverse_layer_idx"},
      {with(gpt2, R"({"tie_word_embeddings": false})"), "lm_head"}};
  for (const auto& entry : cases) check_error([&] { loaded(entry.first); }, {entry.second});
}

TEST_CASE("a stream ends at an end token, or when the context is full") {
  TinyModel tiny = TinyModel::gpt2();
  const td::LanguageModel model = loaded(tiny);
  const td::GenerateOptions drawn{.max_tokens = 9, .sampling = {.temperature = 2}};
  const Ids unended = continuation(model, some_ids(3), drawn);
  REQUIRE(unended.size() == 9);
  tiny.config["eos_token_id"] = {9999, unended[2]};
  CHECK(continuation(loaded(tiny), some_ids(3), drawn) ==
        Ids(unended.begin(), unended.begin() + 3));

  CHECK(continuation(model, some_ids(45), {}).size() == 4);
  CHECK(continuation(model, some_ids(48), {.max_tokens = 0}).empty());
  check_error([&] { continuation(model, some_ids(49), {}); },
              {"49 tokens", "context length is 48"});
  check_error([&] { continuation(model, {}, {}); }, {"no tokens"});
  check_error([&] { continuation(model, {270}, {}); }, {"270", "vocab_size"});
  check_error([&] { td::next_token_loss(model, Ids{1}); }, {"two or more"});
}

TEST_CASE("a sampler draws with the chances that its options leave") {
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), -inf, std::log(0.2F),
                                  std::log(0.3F)};
  const auto check = [&](const td::SamplingOptions& options, const Values& chances) {
    constexpr int draws = 20000;
    td::Sampler sampler(options);
    Values counts(logits.size());
    for (int i = 0; i < draws; ++i) ++counts[sampler(logits)];
    for (size_t i = 0; i < counts.size(); ++i) {
      const double deviation = std::sqrt(draws * chances[i] * (1 - chances[i]));
      CHECK(std::abs(counts[i] - (draws * chances[i])) <= 4 * deviation);
    }
  };
  check({}, {0, 1, 0, 0, 0});
  check({.temperature = 1}, {0.1, 0.4, 0, 0.2, 0.3});
  check({.temperature = 0.5}, {1. / 30, 16. / 30, 0, 4. / 30, 9. / 30});
  check({.temperature = 1, .top_k = 2}, {0, 4. / 7, 0, 0, 3. / 7});
  check({.temperature = 1, .top_p = 0.75}, {0, 4. / 9, 0, 2. / 9, 3. / 9});
  check({.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 4. / 7, 0, 0, 3. / 7});
  check({.temperature = 1, .top_p = 0}, {0, 1, 0, 0, 0});
  for (const float bad : {not_a_number, inf})
    check_error([&] { td::Sampler()(std::vector{0.F, bad, 1.F}); }, {"not finite"});
  check_error([] { td::Sampler({.top_p = 1.5}); }, {"top_p"});
}
