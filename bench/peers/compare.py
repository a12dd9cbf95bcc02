"""Times Tandem and each installed framework on the same weights and inputs, in turns."""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
TOLERANCE = 1e-4
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # Where Debian installs it.
# Each framework's Python package, and its modes.
FRAMEWORKS = {
    "libtorch": ("torch", ["eager"]),
    "pytorch": ("torch", ["eager", "compile"]),
    "tensorflow": ("tensorflow", ["eager", "function"]),
    "jax": ("jax", ["jit"]),
    "onnxruntime": ("onnxruntime", ["graph"]),
}
GPU_FRAMEWORKS = {"pytorch": ("torch", ["eager", "compile", "cudagraph"])}
USUAL_CASES = ["add", "chain", "mlp", "lstm", "dqn", "dqn-sliced", "gpt-tiny", "resnet18"]
TIMED_CASES = [*USUAL_CASES, "cnn", "resnet50-v1.5"]
CASES = [*TIMED_CASES, "dqn-run", "cnn-epoch"]

Row = dict[str, Any]


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def compile_with_libtorch(name: str, prefix: Path, folder: Path) -> Path:
    """`prefix` is Tandem's build folder, or where it is installed."""
    program = folder / name
    if not program.exists():
        spec = importlib.util.find_spec("torch")
        torch = Path(str(spec and spec.origin)).parent
        paths = [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
        paths.append(f"-I{prefix}/include")
        dependencies = (prefix / "share/tandem/dependency_dir").read_text()
        for libraries in filter(None, (prefix / "lib", dependencies, torch / "lib")):
            paths += [f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", HERE / f"{name}.cpp"]
        output_of(*compiler, "-o", program, *paths, "-ltandem", "-ltorch_cpu", "-lc10")
    return program


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.case = scratch / "case.safetensors"
        self.report: Row = {}

    def bench(self, *words: object) -> list[Row]:
        flags = ["--json", "--threads", self.options.threads, "--mode", self.options.mode]
        # PyTorch does not repeat its bits on a GPU either.
        flags += ["--device", self.options.device, "--deterministic", "off"]
        self.report = json.loads(output_of(self.options.bench, *words, *flags))
        ours = {"framework": "tandem", "version": self.report["machine"]["tandem"]}
        return [row | ours for row in self.report["results"]]

    def peers(self, workload: str, task: str) -> list[tuple[Row, list[str]]]:
        """A row to fill and a command, for each framework and mode that can run the case."""
        unable = {"infer": [], "train": ["onnxruntime"], "whole": ["onnxruntime", "libtorch"]}
        found = []
        for name, (_, modes) in self.options.frameworks.items():
            for mode in modes:
                if name in unable[task] or not {name, f"{name}-{mode}"} & set(self.options.peers):
                    continue
                if (mode, workload) == ("cudagraph", "dqn-sliced"):
                    continue  # Its indexing waits for the device, which a capture forbids.
                program: list[object] = [sys.executable, HERE / "worker.py"]
                if name == "libtorch":
                    prefix = self.options.bench.parents[1]
                    program = [compile_with_libtorch("libtorch_worker", prefix, self.scratch)]
                peer = name if self.options.device == "cpu" else f"{name}_cuda"
                command = [*program, peer, mode, workload, task, self.case, self.options.threads]
                found.append(({"framework": name, "mode": mode}, [str(word) for word in command]))
        return found

    def timed(self, workload: str) -> list[Row]:
        run = ["run", workload, "--data-format", "nhwc"]
        run += [] if workload in ("add", "chain") else ["--task", self.options.task]
        run += ["--batch", self.options.batch] if self.options.batch else []
        ours = self.bench(*run, "--save-case", self.case, "--warmup", 0, "--iters", 1)
        slowest = max(max(row["median_s"] for row in ours), 200e-6)
        run += ["--iters", max(1, round(self.options.seconds / slowest))]
        run += ["--warmup", min(100, 1 + round(0.1 / slowest))]
        shared = {
            key: ours[0][key] for key in ("workload", "task", "batch", "dtype", "device", "threads")
        }
        samples: dict[tuple[str, str], list[float]] = {}
        with ExitStack() as stack:
            workers = []
            for row, command in self.peers(workload, shared["task"]):
                worker = stack.enter_context(start(command))
                row = shared | row | read_reply(worker, row)
                if not row["max_rel_error"] <= TOLERANCE:
                    sys.exit(f"{name_of(row)} differs from Tandem by {row['max_rel_error']:.2g}")
                workers.append((row, worker))
            for _ in range(self.options.rounds):
                for row in self.bench(*run):
                    samples.setdefault(("tandem", row["mode"]), []).extend(row["samples_s"])
                for row, worker in workers:
                    print(self.options.seconds, file=worker.stdin, flush=True)
                    key = (row["framework"], row["mode"])
                    samples.setdefault(key, []).extend(read_reply(worker, row))
        kept = ("framework", "mode", "version", "max_rel_error")
        rows = [shared | {key: row[key] for key in kept if key in row} for row in ours]
        rows += [row for row, _ in workers]
        for row in rows:
            row["samples_s"] = samples[row["framework"], row["mode"]]
            row["median_s"] = statistics.median(row["samples_s"])
        return rows

    def whole_runs(self) -> list[Row]:
        self.bench("run", "dqn", "--save-case", self.case, "--warmup", 0, "--iters", 1)
        rows = self.bench("dqn", "--episodes", self.options.episodes)
        shared = {key: rows[0][key] for key in ("workload", "env", "task", "batch", "threads")}
        for row, command in self.peers("dqn", "whole"):
            with start([*command, str(self.options.episodes)]) as worker:
                rows.append(shared | row | read_reply(worker, row))
        return rows

    def whole_epochs(self) -> list[Row]:
        self.bench("run", "cnn", "--save-case", self.case, "--warmup", 0, "--iters", 1)
        fit = ["fit", "cnn", "--data", self.options.data, "--epochs", 1, "--schedule", "constant"]
        times: dict[str, list[float]] = {}
        for _ in range(self.options.rounds):
            rows = [row | {"wall_s": row["epoch_s"][0]} for row in self.bench(*fit)]
            shared = {key: rows[0][key] for key in ("workload", "data", "task", "batch", "threads")}
            for row, command in self.peers("cnn", "whole"):
                with start([*command, self.options.data]) as worker:
                    rows.append(shared | row | read_reply(worker, row))
            for row in rows:
                row["samples_s"] = times.setdefault(name_of(row), [])
                row["samples_s"].append(row["wall_s"])
                row["wall_s"] = statistics.median(row["samples_s"])
                row["late_loss"] = statistics.mean(row.pop("step_losses")[-100:])
                # The sides shuffle differently, so their losses agree only on average.
                if not abs(row["late_loss"] / rows[0]["late_loss"] - 1) < 0.25:
                    sys.exit(
                        f"{name_of(row)} ends at a loss of {row['late_loss']:.3g}, unlike Tandem"
                    )
        return rows

    def rows_of(self, case: str) -> list[Row]:
        whole = {"dqn-run": self.whole_runs, "cnn-epoch": self.whole_epochs}
        return whole[case]() if case in whole else self.timed(case)


def start(command: list[str]) -> subprocess.Popen[str]:
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=quiet)


def name_of(row: Row) -> str:
    return f"{row['framework']} {row['mode']}"


def read_reply(worker: subprocess.Popen[str], row: Row) -> Any:
    line = worker.stdout.readline() if worker.stdout else ""
    if not line:
        sys.exit(f"{name_of(row)} failed, with the error above; leave it out with --peers")
    return json.loads(line)


def print_case(rows: list[Row]) -> None:
    field = "wall_s" if "wall_s" in rows[0] else "median_s"
    ours = [row for row in rows if row["framework"] == "tandem"]
    title = f"{rows[0]['workload']}, {rows[0]['task']}, batch {rows[0]['batch']}"
    print(f"\n{title:44}{'seconds':>10}" + "".join(f"{'/ ' + row['mode']:>10}" for row in ours))
    for row in rows:
        line = f"  {name_of(row):22}{row['version']:20}{row[field]:10.3g}"
        line += "".join(f"{row[field] / own[field]:9.2f}x" for own in ours)
        if "late_loss" in row:
            line += f"  mean loss of the last 100 steps {row['late_loss']:.3f}"
        if "win_rate" in row:
            growth = (row["resident_bytes"][-1] - row["resident_bytes"][0]) / 1e6
            line += f"  wins {row['win_rate']:.1%}, {row['cpu_utilization']:.1f} cores"
            line += f", memory {growth:+.1f} MB"
        print(line, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="bench compare", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--peers", help="such as jax,pytorch-eager; by default, all installed")
    parser.add_argument("--mode", default="eager,graph", help="Tandem's")
    parser.add_argument("--device", type=str.lower, default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--task", choices=["infer", "train"], default="infer")
    parser.add_argument("--batch", type=positive)
    parser.add_argument("--threads", type=positive, default=len(cores))
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each side in each round")
    parser.add_argument("--episodes", type=positive, default=5000, help="of dqn-run")
    parser.add_argument("--data", default=FASHION_MNIST, help="the IDX files of cnn-epoch")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--bench", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.frameworks = frameworks = FRAMEWORKS if options.device == "cpu" else GPU_FRAMEWORKS
    cases = CASES if options.device == "cpu" else TIMED_CASES
    os.environ["TANDEM_PEER_GPU"] = options.device.partition(":")[2] or "0"
    installed = [
        name for name, (package, _) in frameworks.items() if importlib.util.find_spec(package)
    ]
    if not installed:
        sys.exit("no other framework is installed; run ./run peers, or pass --python")
    options.peers = options.peers.split(",") if options.peers else installed
    known = installed + [f"{name}-{mode}" for name in installed for mode in frameworks[name][1]]
    for chosen, choices in [(options.workloads, cases), (options.peers, known)]:
        if unknown := set(chosen) - set(choices):
            parser.error(f"{', '.join(unknown)}: choose from {', '.join(choices)}")
    os.sched_setaffinity(0, cores[: options.threads])
    return options


def main() -> None:
    options = parse_options()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(options, Path(scratch))
        for workload in options.workloads or USUAL_CASES:
            print(f"comparing {workload}", file=sys.stderr)
            rows = comparison.rows_of(workload)
            results += rows
            if not options.json:
                print_case(rows)
    if options.json:
        print(json.dumps(comparison.report | {"results": results}, indent=2))
    else:
        print(f"\nOn {options.threads} thread(s). A ratio above 1 means that Tandem is faster.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)  # The program has said why.
