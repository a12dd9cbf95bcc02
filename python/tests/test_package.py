"""The installed wheel."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import tandem


def python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_imports_no_framework_and_pytorch_may_follow():
    python(
        "import sys, tandem, tandem._onnx\n"
        "assert not {'torch', 'tensorflow'} & set(sys.modules)\n"
        "import onnx, torch\n"
        "assert torch.conv2d(torch.ones(2, 8, 64, 64), torch.ones(8, 8, 3, 3)).mean() == 72"
    )


def test_bundled_libraries_take_no_name_that_another_package_may_need():
    for library in Path(tandem.__file__).parent.glob("_native/lib/*"):
        assert re.match(r"libtandem[._]|.*-tandem\.so", library.name)


def test_it_carries_licences():
    names = " ".join(str(f) for f in importlib.metadata.files("tandem") if "licenses" in f.parts)
    assert all(name in names for name in ("nanobind", "eigen", "fmt", "hwy", "xbyak"))


def test_the_bench_command():
    command = [Path(sys.executable).with_name("tandem-bench"), "list"]
    assert "resnet50" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_compare_offers_no_peer_that_needs_headers():
    command = [Path(sys.executable).with_name("tandem-bench"), "compare", "add", "--peers", "loop"]
    done = subprocess.run([*command, "--python", sys.executable], capture_output=True, text=True)
    assert done.returncode != 0
    assert "loop" in done.stderr
    assert "Traceback" not in done.stderr
