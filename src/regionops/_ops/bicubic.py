"""Bicubic resizing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .forms import Ints, as_list, empty, is_channels_last, layout_for, per_axis
from .operator import Into, Linear


def upsample_bicubic2d(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    align_corners: bool = False,
    antialias: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Resizes [N, C, H, W] with a cubic filter along each axis, as `F.interpolate(mode="bicubic")` does.

    Give either `size` or `scale_factor`. A factor sets the size, floor(H * factor), and also the spacing of the
    samples. `antialias` widens the filter when shrinking, as Pillow does.
    """
    if (size is None) == (scale_factor is None):
        raise RuntimeError("upsample_bicubic2d: give exactly one of size and scale_factor")
    scales: Sequence[float | None] = (None, None)
    if scale_factor is not None:
        scales = factors = _factors(scale_factor)
        size = [torch.sym_int(n * factor) for n, factor in zip(input.shape[-2:], factors, strict=False)]
    args = (input, as_list(size), align_corners, *scales, antialias)  # type: ignore[arg-type]
    if out is None:
        return forward_op(*args, is_channels_last(input))
    forward_into_op(*args, layout_for(out, input), out)
    return out


def upsample_bicubic2d_backward(
    grad_output: Tensor,
    output_size: Ints,
    input_size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
    *,
    antialias: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The transpose of the resize from `input_size`, which is [N, C, H, W], to `output_size`."""
    args = (grad_output, as_list(output_size), input_size, align_corners, scales_h, scales_w, antialias)
    if out is None:
        return backward_op(*args, is_channels_last(grad_output))
    backward_into_op(*args, layout_for(out, grad_output), out)
    return out


def _factors(scale_factor: float | Sequence[float]) -> list[float]:
    factors: list[Any] = list(scale_factor) if isinstance(scale_factor, (tuple, list)) else [scale_factor]
    if len(factors) not in (1, 2) or not all(0 < factor < math.inf for factor in factors):
        raise RuntimeError(f"upsample_bicubic2d: scale_factor must be one or two positive numbers, but got {factors}")
    return [factors[0], factors[-1]]


forward_op: Linear = Linear(
    "upsample_bicubic2d",
    lambda input, size, *rest: empty(input, (*input.shape[:2], *per_axis(size)), rest[-1]),
    lambda grad, form, size, *rest: backward_op(grad, size, form.shape, *rest[:-1], form.channels_last),
)
backward_op: Linear = Linear(
    "upsample_bicubic2d_backward",
    lambda grad, _, size, *rest: empty(grad, size, rest[-1]),
    lambda grad, form, size, _, *rest: forward_op(grad, size, *rest[:-1], form.channels_last),
)
forward_into_op = Into("upsample_bicubic2d_into")
backward_into_op = Into("upsample_bicubic2d_backward_into")
