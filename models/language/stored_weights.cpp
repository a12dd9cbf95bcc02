// From a folder's safetensors, under Transformers' names, to a Decoder.
#include <set>

#include "tandem/models/io/internal/tensor_store.h"
#include "tandem/models/language/internal/balancer.h"
#include "tandem/models/language/internal/hugging_face.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/join.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/autocast.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::detail {
namespace {

std::filesystem::path weights_path(const std::filesystem::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    // A link that leads nowhere is then reported as that.
    if (std::error_code ignored; exists(symlink_status(folder / name, ignored)))
      return folder / name;
  }
  fail(
      "{}: has neither model.safetensors nor model.safetensors.index.json; download them, or "
      "convert other weights with Transformers' save_pretrained",
      folder.string());
}

// One of the stored layers whose outputs a Linear gives side by side.
struct Part {
  std::string name;
  int64_t rows;
};

// Layers' names, with no `.weight`. Those of a block follow `blocks` and its number.
struct StoredNames {
  std::string prefix;  // Which a file may leave out.
  std::string tokens, blocks, attention_norm, mlp_norm, norm;
  std::vector<Part> qkv, out, up, down;
  bool is_transposed;  // Whether a block's matrices are [in,out].
};

StoredNames stored_names(const ModelConfig& config) {
  const DecoderOptions& size = config.options;
  if (config.architecture == Architecture::gpt2) {
    return {.prefix = "transformer.",
            .tokens = "wte",
            .blocks = "h",
            .attention_norm = "ln_1",
            .mlp_norm = "ln_2",
            .norm = "ln_f",
            .qkv = {{"attn.c_attn", 3 * size.width}},
            .out = {{"attn.c_proj", size.width}},
            .up = {{"mlp.c_fc", size.mlp_width}},
            .down = {{"mlp.c_proj", size.width}},
            .is_transposed = true};
  }
  return {.prefix = "model.",
          .tokens = "embed_tokens",
          .blocks = "layers",
          .attention_norm = "input_layernorm",
          .mlp_norm = "post_attention_layernorm",
          .norm = "norm",
          .qkv = {{"self_attn.q_proj", size.heads * size.head_width},
                  {"self_attn.k_proj", size.key_heads * size.head_width},
                  {"self_attn.v_proj", size.key_heads * size.head_width}},
          .out = {{"self_attn.o_proj", size.width}},
          .up = {{"mlp.gate_proj", size.mlp_width}, {"mlp.up_proj", size.mlp_width}},
          .down = {{"mlp.down_proj", size.width}},
          .is_transposed = false};
}

class WeightReader {
 public:
  WeightReader(const std::filesystem::path& folder, StoredNames names, nn::WeightFormat format)
      : path_(weights_path(folder)), store_(path_), names_(std::move(names)), format_(format) {}

  void read_into(Decoder& model) {
    const Shape vocabulary = model.token_embedding.weight_shape();
    const std::string tokens = token_table(model);
    if (model.position_embedding) {
      read_table(*model.position_embedding,
                 checked("wpe.weight", model.position_embedding->weight_shape()), f32);
    }
    if (std::holds_alternative<Quantization>(format_))
      balancer_.emplace(model, piece_at(tokens, 0));
    // Four bits would cost the embedding and the head much of the model's accuracy.
    const nn::WeightFormat format = format_ == nn::WeightFormat(q4) ? q8 : format_;
    for (size_t i = 0; i < model.blocks.size(); ++i)
      read_block(model.blocks[i], fmt::format("{}.{}.", names_.blocks, i));
    read_norm(model.norm, names_.norm);

    const std::string head = model.head ? checked("lm_head.weight", vocabulary) : tokens;
    const Tensor scales =
        balancer_ ? balancer_->column_scales(model.norm, piece_at(head, 0)) : Tensor();
    read_table(model.token_embedding, tokens, format, model.head ? Tensor() : scales);
    if (model.head) read_table(*model.head, head, format, scales);
    if (!model.head && scales.defined()) model.column_scales.emplace(scales, false);
    require_all_used();
  }

 private:
  static constexpr int64_t piece_rows = 1024;  // Whole panels of a quantised matrix.

  // Its name in the file, which may keep either of a tied pair, or both.
  std::string token_table(const Decoder& model) {
    const Shape& shape = model.token_embedding.weight_shape();
    const std::string name = names_.tokens + ".weight";
    if (model.head || !has("lm_head.weight")) return checked(name, shape);
    if (has(name)) require_tied(name, shape);
    return checked("lm_head.weight", shape);
  }

  void read_block(Decoder::Block& block, const std::string& layer) {
    read_norm(block.attention_norm, layer + names_.attention_norm);
    read_linear(block.qkv, layer, names_.qkv, &block.attention_norm);
    read_linear(block.out, layer, names_.out);
    if (balancer_) balancer_->pass_attention(block);
    read_norm(block.mlp_norm, layer + names_.mlp_norm);
    read_linear(block.up, layer, names_.up, &block.mlp_norm);
    read_linear(block.down, layer, names_.down);
    if (balancer_) balancer_->pass_mlp(block);
  }

  void read_norm(const Decoder::Norm& norm, const std::string& name) {
    norm.weight.assign(cast(read(name + ".weight", norm.weight.shape()), f32));
    if (norm.bias) norm.bias->assign(cast(read(name + ".bias", norm.bias->shape()), f32));
  }

  void read_linear(nn::Linear& linear, const std::string& layer, const std::vector<Part>& parts,
                   const Decoder::Norm* norm_before = nullptr) {
    trim_memory_cache();  // Of what the last conversion used.
    const int64_t columns = linear.weight_shape()[1];
    TensorList weights;
    TensorList biases;
    for (const auto& [part, rows] : parts) {
      const std::string name = layer + part;
      weights.push_back(names_.is_transposed ? transpose(read(name + ".weight", {columns, rows}))
                                             : read(name + ".weight", {rows, columns}));
      if (linear.bias) biases.push_back(read(name + ".bias", {rows}));
    }
    Tensor weight = weights.size() == 1 ? contiguous(weights[0]) : concat(weights);
    weights.clear();
    if (balancer_ && norm_before != nullptr)
      weight = weight * balancer_->column_scales(*norm_before, weight);
    linear.set_weight(weight, format_);
    if (linear.bias) linear.bias->assign(cast(concat(biases), f32));
  }

  // It may be the largest part of a model, so it is converted some rows at a time.
  void read_table(nn::MatrixLayer& layer, const std::string& stored, nn::WeightFormat format,
                  const Tensor& column_scales = {}) {
    trim_memory_cache();
    const Shape shape = layer.weight_shape();
    layer.set_weight(broadcast_to(zeros({1, shape[1]}), shape), format);
    for (int64_t row = 0, done = 0; row < shape[0]; row += piece_rows) {
      Tensor values = piece_at(stored, row);
      if (column_scales.defined()) values = values * column_scales;
      nn::MatrixLayer piece(values);
      piece.set_weight(values, format);
      layer.weight.assign_slice(0, done, piece.weight);
      if (layer.weight_scales && piece.weight_scales)
        layer.weight_scales->assign_slice(0, done, *piece.weight_scales);
      done += piece.weight.shape()[0];
    }
  }

  // What is left would be part of another network, unless it is a buffer that older files keep.
  void require_all_used() const {
    constexpr auto spare =
        std::to_array<std::string_view>({".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"});
    for (const auto& entry : store_.entries()) {
      const std::string& name = entry.first;
      if (!used_.contains(name) &&
          std::ranges::none_of(spare, [&](std::string_view end) { return name.ends_with(end); })) {
        fail("{}: has '{}', which the model of config.json lacks; check that they belong together",
             path_.string(), name);
      }
    }
  }

  bool has(const std::string& name) const {
    return store_.entries().contains(names_.prefix + name) || store_.entries().contains(name);
  }

  // Its name in the file.
  std::string checked(const std::string& name, const Shape& shape) {
    if (!has(name)) {
      fail("{}: lacks '{}', which config.json calls for{}", path_.string(), name,
           name == "lm_head.weight" ? ", as tie_word_embeddings is off" : "");
    }
    std::string stored = store_.entries().contains(name) ? name : names_.prefix + name;
    if (const Spec spec = store_.spec(stored); spec.shape() != shape || !is_float(spec.dtype()))
      fail("{}: '{}' is {}, but config.json calls for floats {}", path_.string(), stored, spec,
           shape);
    used_.insert(stored);
    return stored;
  }

  Tensor read(const std::string& name, const Shape& shape) {
    return store_.read(checked(name, shape)).to(default_device());
  }

  // In f32, of a matrix that has been checked.
  Tensor piece_at(const std::string& stored, int64_t row) const {
    const TensorStore::Entry& entry = store_.entries().at(stored);
    const DType dtype = store_.spec(stored).dtype();
    entry.file->seek(entry.begin + (row * entry.shape[1] * size_of(dtype)));
    const Spec spec(dtype, {std::min(piece_rows, entry.shape[0] - row), entry.shape[1]}, cpu());
    return cast(entry.file->read_tensor(spec, stored), f32).to(default_device());
  }

  void require_tied(const std::string& name, const Shape& shape) {
    const std::string table = checked(name, shape);
    const std::string head = checked("lm_head.weight", shape);
    for (int64_t row = 0; row < shape[0]; row += piece_rows) {
      if (any(piece_at(table, row) != piece_at(head, row)).item<bool>()) {
        fail("{}: '{}' differs from '{}'; set tie_word_embeddings to false in config.json",
             path_.string(), head, table);
      }
    }
  }

  std::filesystem::path path_;
  TensorStore store_;
  StoredNames names_;
  nn::WeightFormat format_;
  std::set<std::string> used_;
  std::optional<Balancer> balancer_;
};

Decoder without_values(const DecoderOptions& options) {
  const nn::ShapesOnly shapes_only;
  return Decoder(options);
}

}  // namespace

Decoder read_decoder(const std::filesystem::path& folder, const ModelConfig& config,
                     nn::WeightFormat format) {
  const NoGrad no_grad;
  const Autocast suspended(std::nullopt);
  Decoder model = without_values(config.options);
  WeightReader(folder, stored_names(config), format).read_into(model);
  model.eval();
  return model;
}

}  // namespace tandem::detail
