"""A PrivateUse1 device named "npu", built on first use."""

import types
from pathlib import Path

import torch
from torch.utils import cpp_extension


def load():
    source = Path(__file__).with_name("device.cpp")
    folder = source.parents[2] / "build" / f"private-device-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    cpp_extension.load(
        "private_device", [str(source)], build_directory=str(folder), is_python_module=False, with_cuda=False
    )
    torch.utils.rename_privateuse1_backend("npu")
    module = types.ModuleType("npu")
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
    )
    torch._register_device_module("npu", module)
    return torch.device("npu:0")


def take_requests():
    return [name.removeprefix("aten::") for name in torch.ops.private_device.take_requests()]


def take_peak_bytes():
    return torch.ops.private_device.take_peak_bytes()
