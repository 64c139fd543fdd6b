import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops.max_pool import window_axes
from .kernel import chunks, kernel, kernel_into, sum_dtype


def _starts(outputs: int, axis: Sequence[int], device: torch.device) -> Tensor:
    return torch.arange(outputs, device=device) * axis[1] - axis[2]


def _max_down(
    values: Tensor, labels: Tensor | None, outputs: int, axis: Sequence[int], step: int, compact: bool
) -> tuple[Tensor, Tensor]:
    """The maximum over windows along dimension 1. A winner adds `step` times its tap or position to its label."""
    kernel_size, dilation, size = axis[0], axis[3], values.shape[1]
    starts = _starts(outputs, axis, values.device)
    first_tap = (dilation - 1 - starts).clamp(min=0) // dilation
    best = values.new_full((len(values), outputs, values.shape[2]), -math.inf)
    winner = torch.full_like(best, -1, dtype=torch.int32)
    for offset in range(min(kernel_size, -(-size // dilation))):
        tap = first_tap + offset
        at = starts + tap * dilation
        real, at = ((tap < kernel_size) & (at < size))[:, None], at.clamp(max=size - 1)
        value, label = values.index_select(1, at), ((tap if compact else at) * step).int()[:, None]
        if labels is not None:
            inner = labels.index_select(1, at)
            label = torch.where(inner < 0, inner, inner + label)
        better = real if offset == 0 else real & ((value > best) | (value != value))
        best, winner = torch.where(better, value, best), torch.where(better, label, winner)
    return best, winner


def _planes(image: Tensor) -> Tensor:
    return image.flatten(0, -3)


@kernel("max_pool2d", "max_pool2d_with_indices")
def _forward(results: Any, input: Tensor, *windows: Any) -> None:
    images = [results] if isinstance(results, Tensor) else results
    (down, across), (height, width) = window_axes(windows), images[0].shape[-2:]
    compact = images[-1].dtype != torch.int64
    planes = _planes(input)
    flat = [image.new_empty(len(planes), height, width) for image in images]
    for part in chunks(len(planes), 4 * input.shape[-2] * input.shape[-1]):
        values, labels = _max_down(planes[part].mT, None, width, across, 1, compact)
        flat[0][part], labels = _max_down(
            values.mT, labels.mT, height, down, across[0] if compact else input.shape[-1], compact
        )
        if len(flat) > 1:
            flat[1][part] = labels.masked_fill(labels < 0, 255) if flat[1].dtype == torch.uint8 else labels
    for image, values in zip(images, flat, strict=True):
        image.copy_(values.view(image.shape))


def _pixels(indices: Tensor, size: Sequence[int], windows: Sequence[Any]) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For some planes at a time, the pixel that each index names, or 0, and whether it names one."""
    (down, across), (height, width), planes = window_axes(windows), size[-2:], _planes(indices)
    for part in chunks(len(planes), 4 * max(height * width, indices.shape[-2] * indices.shape[-1])):
        pixel = planes[part].long()
        real = (pixel >= 0) & (pixel < (height * width if indices.dtype == torch.int64 else down[0] * across[0]))
        if indices.dtype != torch.int64:
            y = _starts(indices.shape[-2], down, pixel.device)[:, None] + pixel // across[0] * down[3]
            x = _starts(indices.shape[-1], across, pixel.device) + pixel % across[0] * across[3]
            pixel, real = y * width + x, real & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        yield part, pixel.masked_fill(~real, 0).flatten(1), real.flatten(1)


def _flat(image: Tensor) -> Tensor:
    return image.new_empty(math.prod(image.shape[:-2]), image.shape[-2] * image.shape[-1])


@kernel("max_pool2d_select")
def _select(result: Tensor, input: Tensor, *args: Any) -> None:
    planes, flat = _planes(input).flatten(1), _flat(result)
    for part, pixel, real in _pixels(args[-1], input.shape, args):
        flat[part] = planes[part].gather(1, pixel).masked_fill(~real, 0)
    result.copy_(flat.view(result.shape))


@kernel("max_pool2d_expand_indices")
def _expand(result: Tensor, indices: Tensor, size: Sequence[int], *windows: Any) -> None:
    flat = _flat(result)
    for part, pixel, real in _pixels(indices, size, windows):
        flat[part] = pixel.masked_fill(~real, -1)
    result.copy_(flat.view(result.shape))


@kernel("max_pool2d_with_indices_backward")
def _backward(result: Tensor, grad: Tensor, size: Sequence[int], *args: Any) -> None:
    planes, flat = _planes(grad).flatten(1), _flat(result)
    for part, pixel, real in _pixels(args[-1], size, args):
        own = planes[part].to(sum_dtype(grad)).masked_fill(~real, 0)
        flat[part] = own.new_zeros(len(own), flat.shape[1]).scatter_add_(1, pixel, own)
    result.copy_(flat.view(result.shape))


kernel_into("max_pool2d_with_indices", outputs=2)
kernel_into("max_pool2d_with_indices_backward")
