"""Checks attention against PyTorch's, and times the two by turns on the same threads.

Usage: check_attention.py BUILD THREADS [WORD...]. Runs the cases whose names have all the words.
"""

import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from checking import CHECKS
from processes import Worker, compile_with_tandem, start
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-6}
TURNS = 5


@dataclass(frozen=True)
class Case:
    heads: int = 8
    key_heads: int = 8
    queries: int = 4096
    keys: int = 4096
    width: int = 64
    is_causal: bool = False
    has_mask: bool = False
    has_gradient: bool = False
    dtype: torch.dtype = torch.float32

    def inputs(self) -> Tensors:
        def draw(heads: int, rows: int) -> torch.Tensor:
            return torch.randn(1, heads, rows, self.width).to(self.dtype)

        given = {"query": draw(self.heads, self.queries)}
        given |= {name: draw(self.key_heads, self.keys) for name in ("key", "value")}
        if self.is_causal:
            given["is_causal"] = torch.ones(1)
        if self.has_mask:
            given["mask"] = torch.rand(self.queries, self.keys) > 0.5
        if self.has_gradient:
            given["upstream"] = draw(self.heads, self.queries)
        return given


CASES = {
    "long plain": Case(),
    "long causal": Case(is_causal=True),
    "long masked": Case(has_mask=True),
    "long wide grouped": Case(key_heads=2, width=128, is_causal=True),
    "long bf16": Case(is_causal=True, dtype=torch.bfloat16),
    "gradient plain": Case(has_gradient=True),
    "gradient causal": Case(is_causal=True, has_gradient=True),
    "gradient bf16": Case(is_causal=True, has_gradient=True, dtype=torch.bfloat16),
    "short prompt": Case(9, 3, 128, 128, is_causal=True),
    "short training": Case(32, 32, 128, 128, 32, is_causal=True, has_gradient=True),
    "short decoding": Case(9, 3, 1, 512),
    "short decoding bf16": Case(9, 3, 1, 512, dtype=torch.bfloat16),
}


def in_pytorch(given: Tensors) -> list[torch.Tensor]:
    has_gradient = "upstream" in given
    sources = [given[name].requires_grad_(has_gradient) for name in ("query", "key", "value")]
    output = F.scaled_dot_product_attention(
        *sources,
        attn_mask=given.get("mask"),
        is_causal="is_causal" in given,
        enable_gqa=sources[0].shape[1] != sources[1].shape[1],
    )
    gradients = torch.autograd.grad(output, sources, given["upstream"]) if has_gradient else ()
    return [output.detach(), *gradients]


def answer_of(worker: Worker, request: int | None = None) -> float:
    assert worker.stdin and worker.stdout
    if request is not None:
        print(request, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def seconds_in_pytorch(given: Tensors, calls: int) -> float:
    begin = time.perf_counter()
    for _ in range(calls):
        in_pytorch(given)
    return (time.perf_counter() - begin) / calls


def passes(name: str, case: Case, program: Path, folder: Path) -> bool:
    given = case.inputs()
    save_file(given, folder / "given")
    expected = in_pytorch({k: x.float() if x.is_floating_point() else x for k, x in given.items()})
    threads = str(torch.get_num_threads())
    with start([str(program), str(folder / "given"), str(folder / "found"), threads]) as worker:
        extra_bytes = answer_of(worker)
        found = load_file(folder / "found")
        error = max(
            float(((found[str(i)] - x).abs().max() / x.abs().max()).nan_to_num(float("inf")))
            for i, x in enumerate(expected)
        )
        calls = max(int(0.1 / seconds_in_pytorch(given, 1)), 1)
        ours, theirs = [], []
        for _ in range(TURNS):
            time.sleep(0.05)  # Until the other's threads have stopped spinning.
            ours.append(answer_of(worker, calls))
            time.sleep(0.05)
            theirs.append(seconds_in_pytorch(given, calls))
    is_right = error <= TOLERANCES[case.dtype]
    print(
        f"{'ok' if is_right else 'FAILED'} {name}: error {error:.1e}, "
        f"{extra_bytes / 2**20:.1f} MiB extra, {statistics.median(ours) * 1e3:.3f} ms, "
        f"PyTorch {statistics.median(theirs) * 1e3:.3f} ms",
        flush=True,
    )
    return is_right


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(int(sys.argv[2]))
    with TemporaryDirectory() as name:
        folder = Path(name)
        build = Path(sys.argv[1]).resolve()
        program = compile_with_tandem(CHECKS / "attention_worker", build, folder)
        chosen = [name for name in CASES if all(word in name for word in sys.argv[3:])]
        verdicts = [passes(name, CASES[name], program, folder) for name in chosen]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
