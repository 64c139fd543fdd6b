"""Border Align, from BorderDet."""

import torch
from torch import Tensor

from .forms import Form, argmax_dtype, empty, is_channels_last
from .operator import Linear, Maximum, WithWinners


def border_align(input: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    """out[n, c, k, e] is the largest of pool_size + 1 bilinear samples of channel e * C + c along side e of box k.

    Args:
        input: [N, 4C, H, W], with a group of channels for each of the top, left, bottom and right sides.
        boxes: [N, K, 4] as (x1, y1, x2, y2), in the map's pixels.

    Returns:
        [N, C, K, 4], in the dtype and layout of `input`.
    """
    return max_op(input, boxes, pool_size, is_channels_last(input))


def _pooled(input: Tensor, boxes: Tensor, layout: bool, dtype: torch.dtype | None = None) -> Tensor:
    return empty(input, (input.shape[0], input.shape[1] // 4, boxes.shape[1], 4), layout, dtype)


def _transpose(grad: Tensor, form: Form, boxes: Tensor, pool_size: int, _: bool, argmax: Tensor) -> Tensor:
    return backward_op(grad, boxes, form.shape, pool_size, form.channels_last, argmax)


select_op = Linear("border_align_select", lambda input, boxes, _, layout, __: _pooled(input, boxes, layout), _transpose)
backward_op: Linear = Linear(
    "border_align_backward",
    lambda grad, boxes, size, _, layout, __: empty(grad, size, layout),
    lambda grad, form, boxes, _, pool_size, __, argmax: select_op(grad, boxes, pool_size, form.channels_last, argmax),
)
argmax_op = WithWinners(
    "border_align_with_argmax",
    lambda input, boxes, pool_size, layout: (
        _pooled(input, boxes, layout),
        _pooled(input, boxes, layout, argmax_dtype(pool_size + 1)),
    ),
    _transpose,
    select_op,
)
max_op = Maximum("border_align", lambda input, boxes, _, layout: _pooled(input, boxes, layout), argmax_op)
