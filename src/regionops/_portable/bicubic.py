from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.vendor import has_own
from .kernel import chunks, kernel, kernel_into, sum_dtype

aten = torch.ops.aten


def _cubic(distance: Tensor, a: float) -> Tensor:
    d = distance.abs().clamp(max=2)
    return torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2))


def _band(
    inputs: int, outputs: int, scale: float | None, align_corners: bool, antialias: bool, peer: Tensor
) -> tuple[Tensor, Tensor]:
    """Sources and weights, [outputs, taps]. The host works them out, as positions need float64."""
    ratio = 1 / scale if scale is not None and scale > 0 else inputs / outputs
    if align_corners:
        ratio = (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0
    output = torch.arange(outputs, dtype=torch.float64, device="cpu")[:, None]
    if antialias:
        centre, stretch = ratio * (output + 0.5), max(ratio, 1.0)
        begin, end = ((centre + side * 2 * stretch + 0.5).floor().clamp(0, inputs) for side in (-1, 1))
        sources = begin + torch.arange(max(1, int((end - begin).max())), device="cpu")
        weights = _cubic((sources + 0.5 - centre) / stretch, -0.5) * (sources < end)
        total = weights.sum(1, keepdim=True)
        weights = weights / total.masked_fill(total == 0, 1)
    else:
        centre = ratio * output if align_corners else ratio * (output + 0.5) - 0.5
        offsets = torch.arange(-1, 3, device="cpu")
        sources, weights = centre.floor() + offsets, _cubic(centre - centre.floor() - offsets, -0.75)
    # Taps of no weight go to a spare input, so that they carry no infinity.
    sources = sources.clamp(0, inputs - 1).long().masked_fill(weights == 0, inputs)
    return sources.to(peer.device), weights.to(sum_dtype(peer)).to(peer.device)


def _resize_rows(x: Tensor, band: tuple[Tensor, Tensor], length: int, transposed: bool) -> Tensor:
    """[planes, rows, columns] to [planes, length, columns]."""
    sources, weights = band
    if not transposed:
        padded = torch.cat([x, x.new_zeros(len(x), 1, x.shape[2])], 1)
        return (padded.index_select(1, sources.flatten()).unflatten(1, sources.shape) * weights[..., None]).sum(2)
    shares = (x[:, :, None] * weights[..., None]).flatten(1, 2)
    return x.new_zeros(len(x), length + 1, x.shape[2]).index_add_(1, sources.flatten(), shares)[:, :-1]


def _vendor_op(
    source: Tensor, inputs: Sequence[int], outputs: Sequence[int], scales: Any, antialias: bool, suffix: str
) -> Any:
    """The device's own operator, unless it has none or ATen's are known to go wrong on this call."""
    name = "_upsample_bicubic2d_aa" if antialias else "upsample_bicubic2d"
    doubtful = any(n == m and scale not in (None, 1) for n, m, scale in zip(inputs, outputs, scales, strict=True))
    # Theirs take positions in float32.
    if doubtful or (antialias and outputs[1] == 1) or max(*inputs, *outputs) > 2**12:
        return None
    return getattr(aten, name + suffix) if has_own(name, source) and has_own(f"{name}_backward", source) else None


def _resize(result: Tensor, source: Tensor, transposed: bool, align_corners: bool, *rest: Any) -> None:
    scales, antialias = rest[:2], rest[2]
    input, output = (result, source) if transposed else (source, result)
    inputs, outputs = input.shape[2:], output.shape[2:]
    if result.numel() == 0:
        return
    if vendor := _vendor_op(source, inputs, outputs, scales, antialias, "_backward" * transposed):
        sizes = (outputs, input.shape) if transposed else (outputs,)
        result.copy_(vendor(source.to(sum_dtype(source)), *sizes, align_corners, *scales))
        return
    down, across = (
        _band(*axis, align_corners, antialias, source) for axis in zip(inputs, outputs, scales, strict=True)
    )
    # The pass that leaves less goes first.
    if result.shape[2] * source.shape[3] > source.shape[2] * result.shape[3]:
        source, result, down, across = source.mT, result.mT, across, down
    planes, resized = source.flatten(0, 1), result.new_empty(result.shape[0] * result.shape[1], *result.shape[2:])
    for part in chunks(len(planes), down[0].numel() * source.shape[3] + across[0].numel() * result.shape[2]):
        halfway = _resize_rows(planes[part].to(sum_dtype(source)), down, result.shape[2], transposed)
        resized[part] = _resize_rows(halfway.mT, across, result.shape[3], transposed).mT
    result.copy_(resized.view(result.shape))


kernel("upsample_bicubic2d")(lambda result, input, _, *rest: _resize(result, input, False, *rest))
kernel("upsample_bicubic2d_backward")(lambda result, grad, _, __, *rest: _resize(result, grad, True, *rest))
kernel_into("upsample_bicubic2d")
kernel_into("upsample_bicubic2d_backward")
