"""Usage: gguf_file.py FOLDER TYPE FILE. Writes a Hugging Face model for llama.cpp.

The file has no tokenizer, because the peer is given ids. llama.cpp itself does the quantising.
"""

import ctypes
import sys
from pathlib import Path

import gguf
import torch
from llama_cpp_peer import quiet_library
from peer import Array
from transformers_peer import load_model

FILE_TYPES = {"f16": "F16", "bf16": "BF16", "q8": "Q8_0", "q4": "Q4_0"}


def paired_rows(values: Array, heads: int) -> Array:
    """llama.cpp turns neighbouring elements of a head, and Transformers its two halves."""
    return values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def add_llama_settings(writer: gguf.GGUFWriter, model: Array) -> None:
    config, base = model.config, 10000.0
    frequencies = model.model.rotary_emb.inv_freq
    width = 2 * len(frequencies)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(base)
    # Divisors of the base's frequencies, which express any theta and scaling.
    divisors = base ** -(torch.arange(0, width, 2) / width) / frequencies
    writer.add_tensor("rope_freqs.weight", divisors.numpy())


def write_f32(folder: str, path: Path) -> None:
    model = load_model(folder, "f32")
    config = model.config
    is_llama = config.model_type == "llama"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if is_llama:
        add_llama_settings(writer, model)
    else:
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    architecture = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GPT2
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # A tied one comes once.
        values = parameter.detach()
        if ".q_proj." in name:
            values = paired_rows(values, config.num_attention_heads)
        elif ".k_proj." in name:
            values = paired_rows(values, config.num_key_value_heads)
        elif ".c_" in name and values.ndim == 2:  # GPT-2's are [in,out].
            values = values.T.contiguous()
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    folder, kind, path = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    exact = path if kind == "f32" else path.with_suffix(".f32")
    write_f32(folder, exact)
    if kind != "f32":
        llama = quiet_library()
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(gguf.LlamaFileType, f"MOSTLY_{FILE_TYPES[kind]}")
        if llama.llama_model_quantize(bytes(exact), bytes(path), ctypes.byref(settings)):
            sys.exit(f"llama.cpp cannot store {folder} as {kind}")
        exact.unlink()


if __name__ == "__main__":
    main()
