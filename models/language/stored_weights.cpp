// From a folder's safetensors, under Transformers' names, to a Decoder.
#include <set>

#include "tandem/models/io/internal/tensor_store.h"
#include "tandem/models/language/internal/hugging_face.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/create.h"
#include "tandem/ops/join.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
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

// Each function takes a layer's name, with no `.weight`, and with no prefix such as `model.`.
// What the allocator kept of one matrix's conversion is given back before the next.
class WeightReader {
 public:
  struct Part {
    std::string name;
    int64_t rows;
  };

  WeightReader(const std::filesystem::path& folder, std::string prefix, nn::WeightFormat format)
      : path_(weights_path(folder)), store_(path_), prefix_(std::move(prefix)), format_(format) {}

  void norm(const Decoder::Norm& layer, const std::string& name) {
    layer.weight.assign(cast(read(name + ".weight", layer.weight.shape()), f32));
    if (layer.bias) layer.bias->assign(cast(read(name + ".bias", layer.bias->shape()), f32));
  }

  // From layers whose outputs it gives side by side.
  void linear(nn::Linear& layer, const std::vector<Part>& parts) {
    trim_memory_cache();
    TensorList weights;
    TensorList biases;
    for (const auto& [name, rows] : parts) {
      weights.push_back(read(name + ".weight", {rows, layer.weight_shape()[1]}));
      if (layer.bias) biases.push_back(read(name + ".bias", {rows}));
    }
    layer.set_weight(weights.size() == 1 ? weights[0] : concat(weights), format_);
    if (layer.bias) layer.bias->assign(cast(concat(biases), f32));
  }

  // GPT-2's are stored as [in,out].
  void transposed_linear(nn::Linear& layer, const std::string& name) {
    trim_memory_cache();
    const Shape shape = layer.weight_shape();
    layer.set_weight(contiguous(transpose(read(name + ".weight", {shape[1], shape[0]}))), format_);
    if (layer.bias) layer.bias->assign(cast(read(name + ".bias", {shape[0]}), f32));
  }

  // The token embedding and the head. Four bits would cost them much of the model's accuracy.
  void vocabulary(Decoder& model, const std::string& name) {
    const nn::WeightFormat format = format_ == nn::WeightFormat(q4) ? q8 : format_;
    // Of a tied pair, a file may keep either name.
    const bool is_under_head = !model.head && !has(name + ".weight") && has("lm_head.weight");
    table(model.token_embedding, is_under_head ? "lm_head" : name, format);
    if (model.head) {
      table(*model.head, "lm_head", format);
    } else if (!is_under_head && has("lm_head.weight")) {
      require_tied(name + ".weight", model.token_embedding.weight_shape());
    }
  }

  // It may be the largest part of a model, so it is converted some rows at a time.
  void table(nn::MatrixLayer& layer, const std::string& name, nn::WeightFormat format) {
    const Shape shape = layer.weight_shape();
    const std::string stored = checked(name + ".weight", shape);
    layer.set_weight(broadcast_to(zeros({1, shape[1]}), shape), format);
    for (int64_t row = 0, done = 0; row < shape[0]; row += piece_rows) {
      const Tensor values = piece_at(stored, row).to(default_device());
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

 private:
  static constexpr int64_t piece_rows = 1024;  // Whole panels of a quantised matrix.

  bool has(const std::string& name) const {
    return store_.entries().contains(prefix_ + name) || store_.entries().contains(name);
  }

  // Its name in the file.
  std::string checked(const std::string& name, const Shape& shape) {
    if (!has(name)) {
      fail("{}: lacks '{}', which config.json calls for{}", path_.string(), name,
           name == "lm_head.weight" ? ", as tie_word_embeddings is off" : "");
    }
    std::string stored = store_.entries().contains(name) ? name : prefix_ + name;
    if (const Spec spec = store_.spec(stored); spec.shape() != shape || !is_float(spec.dtype()))
      fail("{}: '{}' is {}, but config.json calls for floats {}", path_.string(), stored, spec,
           shape);
    used_.insert(stored);
    return stored;
  }

  Tensor read(const std::string& name, const Shape& shape) {
    return store_.read(checked(name, shape));
  }

  // In f32, of a matrix that has been checked.
  Tensor piece_at(const std::string& stored, int64_t row) const {
    const TensorStore::Entry& entry = store_.entries().at(stored);
    const DType dtype = store_.spec(stored).dtype();
    entry.file->seek(entry.begin + (row * entry.shape[1] * size_of(dtype)));
    const Spec spec(dtype, {std::min(piece_rows, entry.shape[0] - row), entry.shape[1]}, cpu());
    return cast(entry.file->read_tensor(spec, stored), f32);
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
  std::string prefix_;
  nn::WeightFormat format_;
  std::set<std::string> used_;
};

void read_llama(Decoder& model, WeightReader& reader) {
  const DecoderOptions& size = model.options;
  const int64_t key_width = size.key_heads * size.head_width;
  reader.vocabulary(model, "embed_tokens");
  for (size_t i = 0; i < model.blocks.size(); ++i) {
    Decoder::Block& block = model.blocks[i];
    const std::string layer = fmt::format("layers.{}.", i);
    reader.norm(block.attention_norm, layer + "input_layernorm");
    reader.norm(block.mlp_norm, layer + "post_attention_layernorm");
    reader.linear(block.qkv, {{layer + "self_attn.q_proj", size.heads * size.head_width},
                              {layer + "self_attn.k_proj", key_width},
                              {layer + "self_attn.v_proj", key_width}});
    reader.linear(block.out, {{layer + "self_attn.o_proj", size.width}});
    reader.linear(block.up, {{layer + "mlp.gate_proj", size.mlp_width},
                             {layer + "mlp.up_proj", size.mlp_width}});
    reader.linear(block.down, {{layer + "mlp.down_proj", size.width}});
  }
  reader.norm(model.norm, "norm");
}

void read_gpt2(Decoder& model, WeightReader& reader) {
  reader.vocabulary(model, "wte");
  if (model.position_embedding) reader.table(*model.position_embedding, "wpe", f32);
  for (size_t i = 0; i < model.blocks.size(); ++i) {
    Decoder::Block& block = model.blocks[i];
    const std::string layer = fmt::format("h.{}.", i);
    reader.norm(block.attention_norm, layer + "ln_1");
    reader.norm(block.mlp_norm, layer + "ln_2");
    reader.transposed_linear(block.qkv, layer + "attn.c_attn");
    reader.transposed_linear(block.out, layer + "attn.c_proj");
    reader.transposed_linear(block.up, layer + "mlp.c_fc");
    reader.transposed_linear(block.down, layer + "mlp.c_proj");
  }
  reader.norm(model.norm, "ln_f");
}

Decoder without_values(const DecoderOptions& options) {
  const nn::ShapesOnly shapes_only;
  return Decoder(options);
}

}  // namespace

Decoder read_decoder(const std::filesystem::path& folder, const ModelConfig& config,
                     nn::WeightFormat format) {
  const NoGrad no_grad;
  const bool is_llama = config.architecture == Architecture::llama;
  WeightReader reader(folder, is_llama ? "model." : "transformer.", format);
  Decoder model = without_values(config.options);
  (is_llama ? read_llama : read_gpt2)(model, reader);
  reader.require_all_used();
  model.eval();
  return model;
}

}  // namespace tandem::detail
