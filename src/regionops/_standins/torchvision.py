"""torchvision's RoI Align: its kernels, its Python function, and the loop of MultiScaleRoIAlign."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._ops import roi_align as ours
from .._ops.forms import Ints, as_list
from .._ops.vendor import has_ours
from .patches import DEVICE_KEYS, Patches

REPLACES = "roi_align and MultiScaleRoIAlign on CPU, CUDA and PrivateUse1 devices"


def _wanted(x: Any) -> bool:
    """Exported graphs keep torchvision's operators, for which the exporters have translations."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return False
    if torch.compiler.is_exporting() if torch.compiler.is_compiling() else torch._C._is_tracing():
        return False
    return (has_ours(x) and not x.is_meta) or x.device.type == _private_device()


@torch.compiler.assume_constant_result
def _private_device() -> str:
    return torch._C._get_privateuse1_backend_name()


def _scriptable_as(original: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def decorate(function: Any) -> Any:
        function.__prepare_scriptable__ = lambda: original
        return functools.update_wrapper(function, original)

    return decorate


def _roi_align(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @_scriptable_as(original)
    def roi_align(
        input: Tensor,
        boxes: ours.Boxes,
        output_size: Ints,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
    ) -> Tensor:
        if not _wanted(input):
            return original(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)
        rois = ours.as_rois("roi_align", boxes, input)
        return ours.mean_op(
            input, rois, as_list(output_size), spatial_scale, sampling_ratio, bool(aligned), False, None
        )

    return roi_align


def _multiscale(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @_scriptable_as(original)
    def pool(
        x_filtered: Sequence[Tensor],
        boxes: ours.Boxes,
        output_size: Ints,
        sampling_ratio: int,
        scales: Any,
        mapper: Any,
    ) -> Tensor:
        first = x_filtered[0]
        if not _wanted(first) or scales is None or any(x.dtype != first.dtype for x in x_filtered):
            return original(x_filtered, boxes, output_size, sampling_ratio, scales, mapper)
        rois = ours.as_rois("roi_align", boxes, first)
        levels = ours.torchvision_levels(rois, scales, mapper.s0, mapper.lvl0)
        return ours.pyramid_op(
            list(x_filtered), rois, levels, as_list(output_size), scales, sampling_ratio, False, False
        )

    return pool


def _forward(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    return ours.mean_op.compute(x, rois, (height, width), scale, ratio, aligned)


def _backward(grad: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Tensor:
    if grad.shape[2:] != (height, width):
        raise RuntimeError(
            f"_roi_align_backward: grad must have shape [K, C, {height}, {width}], but got {list(grad.shape)}"
        )
    return ours.backward_op.compute(grad, rois, rest[:4], scale, *rest[4:])


def install(patches: Patches) -> None:
    def patch(ops: ModuleType) -> None:
        loop = sys.modules["torchvision.ops.poolers"]._multiscale_roi_align
        patches.replace([(ops.roi_align, _roi_align(ops.roi_align)), (loop, _multiscale(loop))])
        with patches.kernels("torchvision") as library:
            for name, kernel in (("roi_align", _forward), ("_roi_align_backward", _backward)):
                if not hasattr(torch.ops.torchvision, name):
                    continue  # Its own library did not load.
                for key in (*DEVICE_KEYS, "PrivateUse1"):
                    library.impl(name, kernel, key, allow_override=True)

    patches.once_imported("torchvision.ops", patch)
