"""Shapes, layouts and argument forms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Ints = int | Sequence[int]


def as_list(value: Ints) -> Sequence[int]:
    return value if isinstance(value, (tuple, list)) else (value,)


def per_axis(values: Sequence[int], axes: int = 2) -> list[int]:
    return list(values) * axes if len(values) == 1 else list(values)


def is_channels_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return len(strides) == 4 and bool(strides[1] > 0) and bool(strides[1] < strides[3])


def layout_for(out: Tensor, source: Tensor) -> bool:
    """Whether to compute channels-last into `out`, which follows `source` if it has no layout of its own yet."""
    return is_channels_last(out if out.dim() == 4 and out.numel() > 0 else source)


class Form(NamedTuple):
    """What a gradient needs to know of the tensor that it belongs to."""

    shape: Sequence[int]
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), is_channels_last(tensor))  # The dispatcher is slower to read a torch.Size.


def memory_format(shape: Sequence[int], channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last and len(shape) == 4 else torch.contiguous_format


def empty(peer: Tensor, shape: Sequence[int], channels_last: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    layout = memory_format(shape, channels_last)
    return torch.empty(shape, dtype=dtype or peer.dtype, device=peer.device, memory_format=layout)


def argmax_dtype(candidates: int) -> torch.dtype:
    return torch.uint8 if candidates < 2**8 else torch.int16 if candidates < 2**15 else torch.int32


def choice(operator: str, name: str, value: str, options: tuple[str, str]) -> bool:
    """Whether `value` is the second of the two options."""
    if value not in options:
        raise RuntimeError(f"{operator}: {name} must be {options[0]!r} or {options[1]!r}, but got {value!r}")
    return value == options[1]
