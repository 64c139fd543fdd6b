"""`regionops info`: what is installed and in use."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from . import _native


def _processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


def _cuda() -> str:
    if not _native.cuda_built:
        return "kernels not built"
    if not _native.cuda_loaded:
        return "kernels built, but this torch has no CUDA"
    return ", ".join(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())) or "kernels built, no GPU"


def describe() -> dict[str, str]:
    return {
        "regionops": importlib.metadata.version("regionops"),
        "torch": torch.__version__,
        "cpu": _processor(),
        "instruction set": torch.ops.regionops._instruction_set(),
        "threads": str(torch.get_num_threads()),
        "cuda": _cuda(),
    }
