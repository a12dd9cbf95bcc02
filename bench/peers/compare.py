"""Times Tandem and each installed framework on the same weights and inputs, in turns."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import (
    BF16_CASES,
    CASES,
    FRAMEWORKS,
    GPU_FRAMEWORKS,
    INFERENCE_CASES,
    LANGUAGE_FRAMEWORKS,
    LOOP_CASES,
    ONNX_FRAMEWORKS,
    TIMED_CASES,
    USUAL_CASES,
    is_file,
)
from comparison import Comparison
from language import TOLERANCES, language_rows
from sweep import NETWORKS, PACKAGES, exported, print_verdict
from table import print_case
from vectors import cpu_has, hold_to_avx2

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # Where Debian installs it.
INPUT_FLAGS = {"--input": "[NAME=]F.npy", "--dim": "NAME=N", "--image-size": "N|HxW"}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def parse_options(scratch: Path) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench compare", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        help=f"some of {', '.join(CASES)}; loops; sweep; ONNX files; or model folders",
    )
    parser.add_argument("--peers", help="such as jax,pytorch-eager; by default, all installed")
    parser.add_argument("--mode", default="eager,graph", help="Tandem's")
    parser.add_argument("--device", type=str.lower, default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--task", choices=["infer", "train"], default="infer")
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32", help="of training")
    parser.add_argument(
        "--weights-dtype", type=str.lower, choices=TOLERANCES, default="f32", help="of a folder"
    )
    parser.add_argument("--vectors", choices=["avx2"], help="the widest that any side may use")
    parser.add_argument("--batch", type=positive)
    for flag, value in INPUT_FLAGS.items():
        parser.add_argument(flag, action="append", default=[], metavar=value, help="of a file")
    parser.add_argument("--tolerance", type=amount, help="of a peer's outputs against Tandem's")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=amount, default=0.3, help="of each side in each round")
    parser.add_argument("--episodes", type=positive, default=5000, help="of dqn-run")
    parser.add_argument("--data", default=FASHION_MNIST, help="the IDX files of cnn-epoch")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the sweep's ONNX files")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--bench", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.frameworks = frameworks = FRAMEWORKS if options.device == "cpu" else GPU_FRAMEWORKS
    cases = CASES if options.device == "cpu" else TIMED_CASES
    if options.task == "train":
        cases = [case for case in cases if case not in INFERENCE_CASES]
    if options.dtype == "bf16":
        if (options.task, options.device) != ("train", "cpu"):
            parser.error("--dtype bf16 needs --task train and --device cpu")
        if options.vectors or not (cpu_has("avx512_bf16") or cpu_has("bf16")):
            parser.error("--dtype bf16 needs bf16 instructions; emulating them would slow PyTorch")
        cases = BF16_CASES
    if options.vectors and not cpu_has("avx2"):
        parser.error("--vectors avx2 needs a CPU that has AVX2")
    named = options.workloads or [case for case in USUAL_CASES if case in cases]
    options.sweep = []
    if "sweep" in named:
        if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
            parser.error(f"the sweep needs {', '.join(missing)}; run ./run peers, or pass --python")
        options.sweep = [str((options.keep or scratch) / f"{name}.onnx") for name in NETWORKS]
    elif options.keep:
        parser.error("--keep is only for the sweep")
    groups = {"loops": LOOP_CASES, "sweep": options.sweep}
    options.workloads = [case for name in named for case in groups.get(name, [name])]
    options.folders = [
        name for name in options.workloads if name not in CASES and Path(name).is_dir()
    ]
    if options.folders:
        if (options.task, options.device) != ("infer", "cpu") or options.batch or options.vectors:
            parser.error("a model folder only decodes, on the CPU, with no --batch or --vectors")
        frameworks = frameworks | LANGUAGE_FRAMEWORKS
        cases = [*cases, *options.folders]
    if options.weights_dtype != "f32" and options.folders != options.workloads:
        parser.error("--weights-dtype is only for model folders")
    files = list(filter(is_file, options.workloads))
    options.input_flags = [
        f"{flag}={value}"
        for flag in INPUT_FLAGS
        for value in getattr(options, flag[2:].replace("-", "_"))
    ]
    if options.input_flags and files != options.workloads:
        parser.error(f"{', '.join(INPUT_FLAGS)} are only for ONNX files")
    if files and (options.task, options.device) != ("infer", "cpu"):
        parser.error("an ONNX file is compared only in inference, on the CPU")
    cases = [*cases, *files]
    installed = [
        name
        for name, (packages, _) in frameworks.items()
        if all(map(importlib.util.find_spec, packages))
    ]
    if not (options.bench.parents[1] / "include/tandem").exists():  # A wheel has no headers.
        installed = [name for name in installed if name not in ("libtorch", "loop")]
    loaders = [name for name in installed if name in ONNX_FRAMEWORKS]
    if files and not (loaders and importlib.util.find_spec("safetensors")):
        sys.exit(
            "no peer can load ONNX; pip install onnxruntime onnx safetensors, or pass --python"
        )
    if set(installed) <= {"loop"} and options.peers != "loop":
        sys.exit("no other framework is installed; run ./run peers, or pass --python")
    usual = loaders if files == options.workloads else installed
    options.peers = options.peers.split(",") if options.peers else usual
    known = installed + [f"{name}-{mode}" for name in installed for mode in frameworks[name][1]]
    for chosen, choices in [(options.workloads, cases), (options.peers, known)]:
        if unknown := set(chosen) - set(choices):
            parser.error(f"{', '.join(unknown)}: choose from {', '.join(choices)}")
    return options


def set_up_children(options: argparse.Namespace) -> None:
    """Every side inherits this process's cores and environment."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    os.environ["TANDEM_PEER_GPU"] = options.device.partition(":")[2] or "0"
    os.environ["TANDEM_PEER_DTYPE"] = options.dtype
    if options.vectors:
        hold_to_avx2()


def main() -> None:
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        options = parse_options(Path(scratch))
        set_up_children(options)
        comparison = Comparison(options, Path(scratch))
        for workload in options.workloads:
            print(f"comparing {ascii(workload)[1:-1]}", file=sys.stderr)
            if workload in options.folders:
                rows = language_rows(comparison, workload)
            elif workload in options.sweep:
                with exported(Path(workload), keep=options.keep is not None):
                    rows = comparison.rows_of(workload)
            else:
                rows = comparison.rows_of(workload)
            results += rows
            if not options.json:
                print_case(rows)
    if options.json:
        print(json.dumps(comparison.report | {"results": results}, indent=2))
    else:
        if options.sweep:
            print_verdict([row for row in results if row["workload"] in options.sweep])
        held = ", held to AVX2" if options.vectors else ""
        print(f"\nOn {options.threads} thread(s){held}. A ratio above 1 is in Tandem's favour.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)  # The program has said why.
