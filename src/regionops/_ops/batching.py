"""The vmap rule of every operator: channels are independent, so a batch of features is just more channels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

_PER_CHANNEL = {"argmax", "indices", "winners"}
_IMAGE_SIZES = {"input_size", "input_sizes"}


def batching_rule(op: Any, channel_axis: int | None) -> Callable[..., Any]:
    schema = op._schema.arguments
    per_channel = [slot == 0 or argument.name in _PER_CHANNEL for slot, argument in enumerate(schema)]

    def rule(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        size = info.batch_size
        geometry_dims = [dims for dims, folds in zip(in_dims, per_channel, strict=False) if not folds]
        if channel_axis is None or any(dim is not None for dim in tree_leaves(geometry_dims)):
            results = [
                op(*_map(lambda x, dim, i=i: x if dim is None else x.select(dim, i), args, in_dims))
                for i in range(size)
            ]
            stacked = tree_map(lambda *parts: torch.stack(parts), *results)
            return stacked, tree_map(lambda _: 0, stacked)

        # The batch goes inside the channels, which keeps border_align's four groups apart.
        def fold(x: Tensor, dim: int | None) -> Tensor:
            x = x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
            return x.movedim(0, channel_axis).flatten(channel_axis - 1, channel_axis)

        folded = []
        for arg, dims, argument, folds in zip(args, in_dims, schema, per_channel, strict=False):
            if folds and arg is not None:
                arg = fold(arg, dims) if isinstance(arg, Tensor) else _map(fold, arg, dims)
            elif argument.name in _IMAGE_SIZES:
                arg = [n * size if (len(arg) - i) % 4 == 3 else n for i, n in enumerate(arg)]
            folded.append(arg)
        result = tree_map(lambda y: y.unflatten(channel_axis, (y.shape[channel_axis] // size, size)), op(*folded))
        return result, tree_map(lambda y: y.dim() + channel_axis, result)

    return rule


def _map(function: Callable[..., Any], values: Any, dims: Any) -> list[Any]:
    return [
        _map(function, value, dim) if isinstance(dim, (list, tuple)) else function(value, dim)
        for value, dim in zip(values, dims, strict=True)
    ]
