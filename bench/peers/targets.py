"""What `bench compare` does not cover: published weights, one bare call, and compile time."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from processes import COMPILER, compile_with_libtorch, libtorch_flags, output_of
from safetensors.torch import load_file

MODELS = {"resnet18": "resnet18", "resnet50-v1.5": "resnet50"}
TOLERANCE = 1e-4

Row = dict[str, Any]


def weights_of(name: str) -> str:
    return str(hf_hub_download(f"timm/{MODELS[name]}.a1_in1k", "model.safetensors"))


def torch_model(name: str) -> Any:
    model = torchvision.models.get_model(MODELS[name])
    model.load_state_dict(load_file(weights_of(name)))
    return model.to(memory_format=torch.channels_last).eval()


def noise(batch: int) -> Any:
    images = torch.randn(batch, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return images.contiguous(memory_format=torch.channels_last)


def report(name: str, ours: float, theirs: float) -> None:
    print(f"{name:48}{ours:12.3g} s{theirs:12.3g} s{theirs / ours:9.2f}x", flush=True)


def median_seconds(call: Callable[[], object], samples: int) -> float:
    times = []
    for _ in range(samples):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Comparison:
    def __init__(self, build: Path, scratch: Path, rounds: int) -> None:
        self.build = build.resolve()
        self.scratch = scratch
        self.rounds = rounds

    def bench(self, name: str, inputs: list[Any], *flags: object) -> list[Row]:
        command: list[object] = [self.build / "bin/bench", "run", name, "--json", *flags]
        command += ["--weights", weights_of(name), "--threads", torch.get_num_threads()]
        command += ["--output", self.scratch / "output.npy"]
        for index, values in enumerate(inputs):
            np.save(self.scratch / f"input{index}.npy", values.contiguous().numpy())
            command += ["--input", self.scratch / f"input{index}.npy"]
        rows: list[Row] = json.loads(output_of(*command))["results"]
        return rows

    def checked_error(self, expected: Any) -> float:
        """The last run's largest difference from `expected`, over its largest magnitude."""
        actual = torch.from_numpy(np.load(self.scratch / "output.npy"))
        error = float((actual - expected).abs().max() / expected.abs().max())
        if not error <= TOLERANCE:
            sys.exit(f"the output differs from PyTorch's by {error:.2g}")
        return error

    def logits(self) -> None:
        images = noise(4)
        for name in MODELS:
            with torch.inference_mode():
                expected = torch_model(name)(images)
            for data_format, x in [("nchw", images), ("nhwc", images.permute(0, 2, 3, 1))]:
                for mode in ["eager", "graph"]:
                    flags = ["--mode", mode, "--data-format", data_format]
                    self.bench(name, [x], *flags, "--warmup", 0, "--iters", 1)
                    error = self.checked_error(expected)
                    print(f"{name} {data_format} {mode}: logits within {error:.1e}", flush=True)

    def add(self) -> None:
        program = compile_with_libtorch("add_cost", self.build, self.scratch)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jitted, one = jax.jit(lambda a, b: a + b), jax.numpy.ones(1)

        def thousand_jitted_calls() -> None:
            for _ in range(1000):
                jitted(one, one)

        times: dict[str, list[tuple[float, float]]] = {}
        for _ in range(self.rounds):
            jax_s = median_seconds(thousand_jitted_calls, 21) / 1000
            for line in output_of(program).splitlines():
                name, ours, *libtorch = json.loads(line)
                peer, theirs = ("libtorch", libtorch[0]) if libtorch else ("jax.jit", jax_s)
                times.setdefault(f"{name}, against {peer}", []).append((ours, theirs))
        for name, pairs in times.items():
            report(name, *map(statistics.median, zip(*pairs, strict=True)))

    def first_call(self) -> None:
        model, images = torch_model("resnet50-v1.5"), noise(1)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.scratch / "cold_cache")
        compiled = torch.compile(model)
        with torch.inference_mode():
            theirs = median_seconds(lambda: compiled(images), 1)
            expected = compiled(images)
        (row,) = self.bench("resnet50-v1.5", [images], "--mode", "graph", "--iters", 1)
        self.checked_error(expected)
        report("resnet50-v1.5 first call, against torch.compile", row["first_call_s"], theirs)

    def header(self) -> None:
        def seconds(header: str, *flags: str) -> float:
            source = self.scratch / "include.cpp"
            source.write_text(f"#include <{header}>\n")
            command = [*COMPILER, "-c", source, "-o", self.scratch / "include.o", *flags]
            return median_seconds(lambda: output_of(*command), 1)

        pairs = [
            (
                seconds("tandem/tandem.h", f"-I{self.build}/include"),
                seconds("torch/torch.h", *libtorch_flags()),
            )
            for _ in range(self.rounds)
        ]
        report("tandem.h, against torch.h", *map(statistics.median, zip(*pairs, strict=True)))


def main() -> None:
    parts = ["logits", "add", "first_call", "header"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print(f"PyTorch {torch.__version__}, JAX {jax.__version__}, {arguments.threads} threads")
    print("Times are Tandem's, then the peer's, then how many times faster Tandem is.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(arguments.build, Path(scratch), arguments.rounds)
        for part in arguments.only:
            getattr(comparison, part)()


if __name__ == "__main__":
    main()
