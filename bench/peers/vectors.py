"""Holds the programs that this one starts to AVX2."""

import os
from pathlib import Path

AVX2_SWITCHES = {
    "TANDEM_MAX_VECTORS": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # Inside Tandem, PyTorch, TensorFlow and OpenVINO.
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
}


def cpu_has(feature: str) -> bool:
    return feature in Path("/proc/cpuinfo").read_text().split()


def hold_to_avx2() -> None:
    os.environ.update(AVX2_SWITCHES)
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip()
