"""Max pooling."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .forms import Form, Ints, argmax_dtype, as_list, empty, is_channels_last, layout_for, per_axis
from .operator import Into, Linear, Maximum, Operator, WithWinners

Windows = tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int], bool]


@overload
def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = ...,
    padding: Ints = ...,
    dilation: Ints = ...,
    ceil_mode: bool = ...,
    return_indices: Literal[False] = ...,
) -> Tensor: ...
@overload
def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = ...,
    padding: Ints = ...,
    dilation: Ints = ...,
    ceil_mode: bool = ...,
    return_indices: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum over each window of [C, H, W] or [N, C, H, W], as `F.max_pool2d` takes it.

    Inference computes no indices, and training keeps one byte for each output.
    """
    if return_indices:
        return max_pool2d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)
    return max_op(input, *windows_of(kernel_size, stride, padding, dilation, ceil_mode), is_channels_last(input))


def max_pool2d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    compact: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`max_pool2d`, and where each maximum is: the first of equal values, or the last NaN.

    Indices are int64 h * W + w. With `compact` they are the tap i * kW + j within the window, as uint8 for up to
    255 taps. A window that holds only padding gives -inf, and an index with all bits set.
    """
    windows = windows_of(kernel_size, stride, padding, dilation, ceil_mode)
    if out is not None:
        values, indices = out
        indices_into_op(input, *windows, layout_for(values, input), compact, values, indices)
        return values, indices
    layout = is_channels_last(input)
    if compact or not (input.requires_grad and torch.is_grad_enabled()):
        return indices_op(input, *windows, layout, compact)
    values, taps = indices_op(input, *windows, layout, True)
    return values, expand_op(taps, input.shape, *windows, layout)


def max_pool2d_with_indices_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Adds each gradient to the pixel that its index, of either form, names. `input` gives only shape and layout."""
    if grad_output.dtype != input.dtype:
        raise RuntimeError(
            f"max_pool2d_with_indices_backward: grad_output must have the input's dtype, {input.dtype}, "
            f"but got {grad_output.dtype}"
        )
    args = (grad_output, input.shape, *windows_of(kernel_size, stride, padding, dilation, ceil_mode))
    if out is None:
        return backward_op(*args, is_channels_last(input), indices)
    backward_into_op(*args, layout_for(out, input), indices, out)
    return out


def windows_of(kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool) -> Windows:
    return as_list(kernel_size), () if stride is None else as_list(stride), as_list(padding), as_list(dilation), ceil_mode


def window_axes(windows: Sequence[Any]) -> list[tuple[int, ...]]:
    """(kernel, stride, padding, dilation) down the rows, then along them."""
    kernel, stride, padding, dilation = windows[:4]
    return list(zip(*(per_axis(values) for values in (kernel, stride or kernel, padding, dilation)), strict=True))


def _pooled(input: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    ceil_mode, layout = args[4:6]
    sides = []
    for n, (kernel, stride, padding, dilation) in zip(input.shape[-2:], window_axes(args), strict=True):
        last = (n + 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1 if ceil_mode else 0)) // stride
        sides.append((torch.sym_min(last, (n + padding - 1) // stride) if ceil_mode else last) + 1)
    return empty(input, (*input.shape[:-2], *sides), layout, dtype)


def _pooled_with_indices(input: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    rows, columns = per_axis(args[0])
    return _pooled(input, *args), _pooled(input, *args, dtype=argmax_dtype(rows * columns) if args[6] else torch.int64)


def _transpose(grad: Tensor, form: Form, *args: Any) -> Tensor:
    return backward_op(grad, form.shape, *args[:5], form.channels_last, args[-1])


select_op = Linear("max_pool2d_select", _pooled, _transpose)
backward_op: Linear = Linear(
    "max_pool2d_with_indices_backward",
    lambda grad, size, *rest: empty(grad, size, rest[-2]),
    lambda grad, form, _, *args: select_op(grad, *args[:5], form.channels_last, args[-1]),
)
indices_op = WithWinners(
    "max_pool2d_with_indices",
    _pooled_with_indices,
    _transpose,
    lambda tangent, *args: select_op(tangent, *args[:6], args[-1]),
)
max_op = Maximum("max_pool2d", _pooled, lambda *args: indices_op(*args, True))
expand_op = Operator(
    "max_pool2d_expand_indices", lambda taps, *rest: empty(taps, taps.shape, rest[-1], torch.int64), channel_axis=-3
)
indices_into_op = Into("max_pool2d_with_indices_into", outputs=2)
backward_into_op = Into("max_pool2d_with_indices_backward_into")
