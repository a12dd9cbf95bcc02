"""What the checks against other frameworks share."""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.numpy import save_file

CHECKS = Path(__file__).resolve().parent
# Some checks run the peers that the benchmarks do.
sys.path.append(str(CHECKS.parent / "peers"))

Array = Any
TOLERANCE = 1e-4
RANDOM = np.random.default_rng(0)


class Bench:
    """The bench program, with a folder for its files."""

    def __init__(self, program: str, folder: Path) -> None:
        self.program = program
        self.folder = folder

    def rows(self, *arguments: object) -> Any:
        return json.loads(self.call(*arguments, "--json"))["results"]

    def call(self, *arguments: object) -> str:
        done = subprocess.run(
            [self.program, *map(str, arguments)], capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            raise RuntimeError(done.stderr.strip())
        return done.stdout

    def outputs(
        self, model: object, inputs: Sequence[Array], count: int, *flags: object
    ) -> list[Array]:
        """Of graph mode, which bench has checked against eager."""
        files: list[object] = []
        for index, values in enumerate(inputs):
            np.save(self.folder / f"in{index}.npy", values)
            files += ["--input", self.folder / f"in{index}.npy"]
        outputs = [self.folder / f"out{index}.npy" for index in range(count)]
        for output in outputs:
            files += ["--output", output]
        self.call("run", model, *files, *flags, "--warmup", 0, "--iters", 1)
        return [np.load(output) for output in outputs]


def lively_weights(bench: Bench, model: str) -> dict[str, Array]:
    """In the model's order. They keep a signal's scale, and no two layers are alike."""
    weights = {}
    for row in bench.rows("list", model):
        name, shape = row["variable"], row["shape"]
        if len(shape) > 1:
            has_no_relu = shape[1] == 1 and model != "mobilenet"
            gain = 1 if has_no_relu or "yolo" in model else 2
            values = RANDOM.normal(0, (gain / np.prod(shape[1:])) ** 0.5, shape)
        elif name.endswith(("weight", "running_var")):
            values = RANDOM.uniform(0.8, 1.2, shape) * (0.3 if "bn3.weight" in name else 1)
        else:
            values = RANDOM.normal(0, 0.05, shape)
        weights[name] = values.astype(np.float32)
    save_file(weights, bench.folder / "weights")
    return weights


def error_of(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The worst output's largest difference, over its largest magnitude."""
    pairs = list(zip(actual, expected, strict=True))
    if any(ours.shape != theirs.shape for ours, theirs in pairs):
        return float("inf")
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def error_in_both_modes(
    bench: Bench, model: object, inputs: Sequence[Array], expected: Sequence[Array]
) -> float:
    return max(
        error_of(bench.outputs(model, inputs, len(expected), "--mode", mode), expected)
        for mode in ["eager", "graph"]
    )


def main(
    checks: Mapping[str, Callable[[Bench], float]], tolerances: Mapping[str, float] | None = None
) -> None:
    """Usage: SCRIPT BENCH [WORD...]. Runs the checks whose names have one of the words."""
    failures = 0
    for name, check in checks.items():
        if sys.argv[2:] and not any(word in name for word in sys.argv[2:]):
            continue
        with TemporaryDirectory() as folder:
            try:
                error = check(Bench(sys.argv[1], Path(folder)))
                verdict = f"{error:.1e}"
            except RuntimeError as refusal:
                error, verdict = float("inf"), str(refusal)[:400]
        passes = error <= (tolerances or {}).get(name, TOLERANCE)
        failures += not passes
        print(f"{'ok' if passes else 'FAILED'} {name}: {verdict}", flush=True)
    sys.exit(1 if failures else 0)
