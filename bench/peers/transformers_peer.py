"""Transformers in eager PyTorch, with its own cache and its default attention."""

import inspect

import torch
import transformers
from peer import Array, LanguagePeer

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def load_model(folder: str, kind: str) -> Array:
    transformers.logging.disable_progress_bar()
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=DTYPES[kind], local_files_only=True).eval()


class Transformers(LanguagePeer):
    def __init__(self, path: str, kind: str, threads: int, capacity: int) -> None:
        torch.set_num_threads(threads)
        self.version = transformers.__version__
        self.model = load_model(path, kind)
        # Newer releases have renamed it.
        has_new_name = "cache" in inspect.signature(self.model.forward).parameters
        self.cache_name = "cache" if has_new_name else "past_key_values"
        self.clear()

    def clear(self) -> None:
        self.cache = {self.cache_name: transformers.DynamicCache()}

    def read(self, ids: list[int], kept: int = 1) -> Array:
        with torch.inference_mode():
            output = self.model(torch.tensor([ids]), logits_to_keep=kept, **self.cache)
        return output.logits[0].float().numpy()
