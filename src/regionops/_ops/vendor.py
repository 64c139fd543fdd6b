"""The kernels that another device brings of its own."""

import torch
from torch import Tensor

from .._native import cuda_loaded


def has_ours(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_meta or (cuda_loaded and tensor.is_cuda)


@torch.compiler.assume_constant_result
def _registered(name: str, device: str) -> bool:
    key = torch._C._dispatch_key_for_device(device)
    overloads = getattr(torch.ops.aten, name).overloads()
    names = [f"aten::{name}" if each == "default" else f"aten::{name}.{each}" for each in overloads]
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(each, key) for each in names)


def has_own(name: str, tensor: Tensor) -> bool:
    """Whether the tensor's device has no kernels of ours, but one for this ATen operator."""
    return not has_ours(tensor) and _registered(name, tensor.device.type)
