"""Builds, starts and watches the programs that are compared."""

import importlib.util
import os
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).parent
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2"]
WORKER_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "JAX_PLATFORMS": "cpu",
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # Otherwise even its import is reported to a server.
    "ORT_DISABLE_TELEMETRY": "1",
}

Worker = subprocess.Popen[str]


def output_and_peak_of(*command: object) -> tuple[str, int]:
    """What the command prints, and the most bytes that it had resident."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return output, usage.ru_maxrss * 1024


def output_of(*command: object) -> str:
    return output_and_peak_of(*command)[0]


def compile_with_tandem(name: str | Path, prefix: Path, folder: Path, *flags: str) -> Path:
    """`prefix` is Tandem's build folder, or where it is installed."""
    program = folder / Path(name).name
    if not program.exists():
        paths = [f"-I{prefix}/include"]
        dependencies = (prefix / "share/tandem/dependency_dir").read_text()
        for libraries in filter(None, (prefix / "lib", dependencies)):
            paths += [f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        output_of(*COMPILER, HERE / f"{name}.cpp", "-o", program, *paths, "-ltandem", *flags)
    return program


def libtorch_flags() -> list[str]:
    spec = importlib.util.find_spec("torch")
    torch = Path(str(spec and spec.origin)).parent
    flags = [f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
    return [*flags, f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]


def compile_with_libtorch(name: str, prefix: Path, folder: Path) -> Path:
    return compile_with_tandem(name, prefix, folder, *libtorch_flags())


def compile_loop(prefix: Path, folder: Path) -> Path:
    flags = ["-O3", "-march=native", "-fno-trapping-math", "-fno-math-errno", "-fopenmp"]
    return compile_with_tandem("by_hand/loop_worker", prefix, folder, *flags)


def start(command: list[str]) -> Worker:
    pipe, environment = subprocess.PIPE, os.environ | WORKER_ENVIRONMENT
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)


def peak_of(worker: Worker) -> int:
    """The most bytes that it has had resident so far."""
    status = Path(f"/proc/{worker.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def cpu_ticks_of(worker: Worker) -> int:
    after_name = Path(f"/proc/{worker.pid}/stat").read_text().rpartition(")")[2].split()
    return int(after_name[11]) + int(after_name[12])  # User and system, over all threads.


def falls_idle(worker: Worker) -> bool:
    """Waits up to ten seconds for five clock ticks in which the worker uses no CPU.

    Thread pools spin for a while after their last task. Forbidding that would slow the peer
    between its own calls, so it is waited out.
    """
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        before = cpu_ticks_of(worker)
        time.sleep(5 / os.sysconf("SC_CLK_TCK"))
        if cpu_ticks_of(worker) == before:
            return True
    return False
