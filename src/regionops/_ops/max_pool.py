"""Max pooling."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._native import checked_on_meta
from .forms import Form, Ints, argmax_dtype, as_list, empty, is_channels_last, layout_for, per_axis
from .operator import Into, Linear, Maximum, Operator, WithWinners, warn_if_resized
from .vendor import has_own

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
    windows = windows_of(kernel_size, stride, padding, dilation, ceil_mode)
    if not input.is_cpu and _left_to_vendor(input, windows):
        return _vendor_forward(input, windows)[0]
    return max_op(input, *windows, is_channels_last(input))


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
    if not (input.is_cpu or compact) and _left_to_vendor(input, windows):
        values, indices = _vendor_forward(input, windows)
        return (values, indices) if out is None else (_copy_into(out[0], values), _copy_into(out[1], indices))
    if out is not None:
        values, indices = out
        indices_into_op(input, *windows, layout_for(values, input), compact, values, indices)
        return values, indices
    layout = is_channels_last(input)
    if compact or not (input.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_exporting():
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
    windows = windows_of(kernel_size, stride, padding, dilation, ceil_mode)
    if not input.is_cpu and indices.dtype != _compact_dtype(windows[0]) and _left_to_vendor(input, windows):
        result = _vendor_backward(grad_output, input, windows, indices)
        return result if out is None else _copy_into(out, result)
    args = (grad_output, input.shape, *windows)
    if out is None:
        return backward_op(*args, is_channels_last(input), indices)
    backward_into_op(*args, layout_for(out, input), indices, out)
    return out


def windows_of(kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool) -> Windows:
    return (
        as_list(kernel_size),
        () if stride is None else as_list(stride),
        as_list(padding),
        as_list(dilation),
        ceil_mode,
    )


def window_axes(windows: Sequence[Any]) -> list[tuple[int, ...]]:
    """(kernel, stride, padding, dilation) down the rows, then along them."""
    kernel, stride, padding, dilation = windows[:4]
    return list(zip(*(per_axis(values) for values in (kernel, stride or kernel, padding, dilation)), strict=True))


def in_full(windows: Sequence[Any]) -> list[Any]:
    """The five arguments, each list with both its entries."""
    return [*(list(pair) for pair in zip(*window_axes(windows), strict=True)), windows[4]]


def _left_to_vendor(input: Tensor, windows: Windows) -> bool:
    """Dilation can leave a window without a pixel, which ATen's kernels get wrong."""
    if input.numel() == 0 or any(step != 1 for step in windows[3]) or not has_own("max_pool2d_with_indices", input):
        return False
    if not torch.compiler.is_compiling():
        checked_on_meta("max_pool2d", input, *windows)
    return True


def _vendor_forward(input: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """The indices may be an opaque mask, which only the vendor's backward can read."""
    if input.dim() == 4:
        return torch.ops.aten.max_pool2d_with_indices(input, *in_full(windows))
    values, indices = _vendor_forward(input[None], windows)
    return values[0], indices[0] if indices.dtype == torch.int64 else indices


def _vendor_backward(grad: Tensor, input: Tensor, windows: Windows, indices: Tensor) -> Tensor:
    expected = _pooled(input.to("meta"), *windows, False).shape
    if grad.shape != expected:
        raise RuntimeError(
            "max_pool2d_with_indices_backward: "
            f"grad_output must have shape {list(expected)}, but got {list(grad.shape)}"
        )
    if input.dim() == 3:
        return _vendor_backward(grad[None], input[None], windows, indices[None] if indices.dim() == 3 else indices)[0]
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, input, *in_full(windows), indices)


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    if out.dtype != result.dtype:
        raise RuntimeError(f"max_pool2d_with_indices: out must be {result.dtype} on this device, but got {out.dtype}")
    before = out.shape
    (out if before == result.shape else out.resize_(result.shape)).copy_(result)
    warn_if_resized(out, before)
    return out


def _compact_dtype(kernel_size: Sequence[int]) -> torch.dtype:
    return argmax_dtype(kernel_size[0] * kernel_size[-1])


def _pooled(input: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    ceil_mode, layout = args[4:6]
    sides: list[Any] = []
    for n, (kernel, stride, padding, dilation) in zip(input.shape[-2:], window_axes(args), strict=True):
        last = (n + 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1 if ceil_mode else 0)) // stride
        sides.append((torch.sym_min(last, (n + padding - 1) // stride) if ceil_mode else last) + 1)
    return empty(input, (*input.shape[:-2], *sides), layout, dtype)


def _pooled_with_indices(input: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return _pooled(input, *args), _pooled(input, *args, dtype=_compact_dtype(args[0]) if args[6] else torch.int64)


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
