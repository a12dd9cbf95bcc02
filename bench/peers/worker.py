"""One framework in one mode, on one case that `bench run --save-case` wrote.

It prints a JSON line with its version and the error of its first result. Then, for each number of
seconds on standard input, it prints the times of a round that long. So does libtorch_worker.cpp.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from epoch import whole_epoch
from gridworld import whole_run
from networks import step_of
from peer import Array, Peer, Weights
from safetensors import safe_open

CLASSES = {
    "pytorch": "PyTorch",
    "pytorch_cuda": "PyTorchCuda",
    "tensorflow": "TensorFlow",
    "jax": "Jax",
    "onnxruntime": "OnnxRuntime",
    "openvino": "OpenVino",
    "ncnn": "Ncnn",
}


def samples_of(call: Callable[[], object], wait: Callable[[], None], seconds: float) -> list[float]:
    """Timed as `bench` does: a sample repeats the call in doubling batches for 200 microseconds."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < 2 or time.perf_counter() < deadline:
        start, done = time.perf_counter(), 0
        while done == 0 or time.perf_counter() - start < 200e-6:
            for _ in range(max(done, 1)):
                call()
            wait()
            done += max(done, 1)
        samples.append((time.perf_counter() - start) / done)
    return samples[1:]  # The first refills the caches.


def stored(path: str, prefix: str) -> Iterator[tuple[str, Array]]:
    """One tensor at a time, by name, so that the file is never resident beside a peer's copy."""
    with safe_open(path, "numpy") as file:
        names = sorted(file.keys())
    for name in names:
        if name.startswith(prefix):
            with safe_open(path, "numpy") as file:
                values = file.get_tensor(name)
            yield name.removeprefix(prefix), values


def weights_of(peer: Peer, path: str) -> Weights:
    return {
        name: (peer.plain if name in ("wte.weight", "wpe.weight") else peer.weight)(values)
        for name, values in stored(path, "state.")
        if not name.startswith("cache.")
    }


def call_of(peer: Peer, workload: str, task: str, path: str) -> Callable[[], Array]:
    inputs = [peer.array(values) for _, values in stored(path, "input.")]
    inputs += [peer.cache(values) for _, values in stored(path, "state.cache.")]
    if workload.startswith("dqn"):
        inputs += weights_of(peer, path).values()
    return partial(step_of(peer, workload, task, weights_of(peer, path)), *inputs)


def error_of(peer: Peer, result: Array, path: str) -> float:
    """The case holds only the first of several outputs."""
    first = np.asarray(peer.on_host(result[0] if isinstance(result, tuple | list) else result))
    [(_, expected)] = stored(path, "output")
    if first.shape != expected.shape:
        sys.exit(f"the output's shape is {first.shape}, but Tandem's is {expected.shape}")
    return float(np.abs(first - expected).max() / np.abs(expected).max())


def main() -> None:
    framework, mode, workload, task, path, threads = sys.argv[1:7]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a framework prints goes to stderr.
    reply = partial(print, file=replies, flush=True)
    module = importlib.import_module(f"{framework}_peer")
    peer = getattr(module, CLASSES[framework])(mode, int(threads))
    if task == "whole":
        weights = weights_of(peer, path)
        if workload == "dqn":
            figures = whole_run(peer, weights, int(sys.argv[7]))
        else:
            figures = whole_epoch(peer, weights, Path(sys.argv[7]))
        reply(json.dumps({"version": peer.version, **figures}))
        return
    call = call_of(peer, workload, task, path)
    reply(json.dumps({"version": peer.version, "max_rel_error": error_of(peer, call(), path)}))
    for line in sys.stdin:
        reply(json.dumps(samples_of(call, peer.wait, float(line))))


if __name__ == "__main__":
    main()
