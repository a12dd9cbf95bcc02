"""One framework in one mode, on one case that `bench run --save-case` wrote.

It prints a JSON line with its version and the error of its first result. Then, for each number of
seconds on standard input, it prints the times of a round that long. So does libtorch_worker.cpp.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from epoch import whole_epoch
from gridworld import whole_run
from networks import step_of
from safetensors.numpy import load_file

CLASSES = {
    "pytorch": "PyTorch",
    "pytorch_cuda": "PyTorchCuda",
    "tensorflow": "TensorFlow",
    "jax": "Jax",
    "onnxruntime": "OnnxRuntime",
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


def main() -> None:
    framework, mode, workload, task, path, threads = sys.argv[1:7]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a framework prints goes to stderr.
    reply = partial(print, file=replies, flush=True)
    module = importlib.import_module(f"{framework}_peer")
    peer = getattr(module, CLASSES[framework])(mode, int(threads))
    case = dict(sorted(load_file(path).items()))
    state = {name[6:]: values for name, values in case.items() if name.startswith("state.")}
    cache = [peer.cache(state.pop(name)) for name in list(state) if name.startswith("cache.")]
    weights = {
        name: (peer.plain if name in ("wte.weight", "wpe.weight") else peer.weight)(values)
        for name, values in state.items()
    }
    if task == "whole":
        if workload == "dqn":
            figures = whole_run(peer, weights, int(sys.argv[7]))
        else:
            figures = whole_epoch(peer, weights, Path(sys.argv[7]))
        reply(json.dumps({"version": peer.version, **figures}))
        return
    inputs = [peer.array(values) for name, values in case.items() if name.startswith("input.")]
    if workload.startswith("dqn"):
        inputs += [peer.weight(values) for values in state.values()]
    call = partial(step_of(peer, workload, task, weights), *inputs, *cache)
    first = np.asarray(peer.on_host(call()))
    error = np.abs(first - case["output"]).max() / np.abs(case["output"]).max()
    reply(json.dumps({"version": peer.version, "max_rel_error": float(error)}))
    for line in sys.stdin:
        reply(json.dumps(samples_of(call, peer.wait, float(line))))


if __name__ == "__main__":
    main()
