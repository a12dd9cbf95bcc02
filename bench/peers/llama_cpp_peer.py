"""llama.cpp through its C interface, because the Python class keeps copies of all logits."""

import ctypes
import sys
from typing import Any

import llama_cpp
import numpy as np
from peer import Array, LanguagePeer

ERROR_LEVEL = 4


def print_errors(level: int, text: bytes, _: object) -> None:
    if level == ERROR_LEVEL:
        print(text.decode(errors="replace"), end="", file=sys.stderr)


LOGGER = llama_cpp.llama_log_callback(print_errors)


def quiet_library() -> Any:
    llama_cpp.llama_log_set(LOGGER, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return llama_cpp


class LlamaCpp(LanguagePeer):
    def __init__(self, path: str, kind: str, threads: int, capacity: int) -> None:
        self.version = llama_cpp.__version__
        loading = quiet_library().llama_model_default_params()
        # Were the file mapped, the weights that it repacks would be resident twice.
        loading.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        model = llama_cpp.llama_model_load_from_file(path.encode(), loading)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = capacity
        settings.n_threads = settings.n_threads_batch = threads
        self.context = model and llama_cpp.llama_init_from_model(model, settings)
        if not self.context:
            sys.exit("llama.cpp cannot load the model")
        self.classes = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)

    def read(self, ids: list[int], kept: int = 1) -> Array:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        wanted = (ctypes.c_int8 * len(ids))(*[0] * (len(ids) - kept), *[1] * kept)
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        batch.logits = wanted
        if llama_cpp.llama_decode(self.context, batch):
            sys.exit("llama.cpp failed to decode")
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (kept, self.classes))
