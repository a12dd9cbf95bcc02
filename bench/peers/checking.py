"""What the checks against other frameworks share."""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

Array = Any
TOLERANCE = 1e-4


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


def error_of(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The worst output's largest difference, over its largest magnitude."""
    pairs = list(zip(actual, expected, strict=True))
    if any(ours.shape != theirs.shape for ours, theirs in pairs):
        return float("inf")
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def main(checks: Mapping[str, Callable[[Bench], float]]) -> None:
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
        failures += not error <= TOLERANCE
        print(f"{'ok' if error <= TOLERANCE else 'FAILED'} {name}: {verdict}", flush=True)
    sys.exit(1 if failures else 0)
