"""RoI Align: on one map or a pyramid, upright or rotated."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .forms import Form, Ints, argmax_dtype, as_list, choice, empty, is_channels_last, per_axis
from .operator import Linear, Maximum, Operator, WithWinners

Boxes = Tensor | Sequence[Tensor]


def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    mode: Literal["avg", "max"] = "avg",
) -> Tensor:
    """out[k, c, p, q] is the mean, or the maximum, of bilinear samples of channel c over bin (p, q) of box k.

    Args:
        input: [N, C, H, W].
        boxes: [K, 5] as (image, x1, y1, x2, y2), or a list with an [L, 4] tensor for each image.
        output_size: the number of bins, (PH, PW).
        spatial_scale: multiplies the boxes to bring them to the map's pixels.
        sampling_ratio: samples per bin along each axis; if not positive, ceil(the bin's length).
        aligned: shift boxes by half a pixel, so that pixel i covers [i, i + 1).

    Returns:
        [K, C, PH, PW], in the dtype and layout of `input`.
    """
    rois = as_rois("roi_align", boxes, input)
    args = (input, rois, as_list(output_size), spatial_scale, sampling_ratio, aligned, is_channels_last(input))
    return max_op(*args) if choice("roi_align", "mode", mode, ("avg", "max")) else mean_op(*args, None)


def multiscale_roi_align(
    features: Sequence[Tensor],
    boxes: Boxes,
    output_size: Ints,
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    levels: Tensor | None = None,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    """out[k] is `roi_align` of box k on features[levels[k]] at scales[levels[k]].

    Unless `levels` is given, a box goes to floor(canonical_level + log2(sqrt(area) / canonical_scale)), where a map
    of scale 2^-l is level l, clamped to the levels that there are. A map that no box uses gets a zero gradient.
    """
    if isinstance(features, Tensor) or len(features) == 0:
        raise RuntimeError("multiscale_roi_align: features must be a list of one or more feature maps")
    rois = as_rois("multiscale_roi_align", boxes, features[0])
    if levels is None:
        levels = levels_op(rois, list(scales), canonical_scale, canonical_level)
    layout = is_channels_last(features[0])
    return pyramid_op(list(features), rois, levels, as_list(output_size), list(scales), sampling_ratio, aligned, layout)


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Tensor:
    """`roi_align` over boxes (image, cx, cy, w, h, angle), turned about their centres.

    The angle is in radians, and anticlockwise on screen unless `clockwise`.
    """
    layout = is_channels_last(input)
    return rotated_op(input, rois, as_list(output_size), spatial_scale, sampling_ratio, aligned, clockwise, layout)


def torchvision_levels(rois: Tensor, scales: Sequence[float], canonical_scale: float, canonical_level: int) -> Tensor:
    """It numbers the maps from the first and last scales alone, which it guesses from sizes that were rounded."""
    count = max(1, min(len(scales), round(math.log2(scales[0] / scales[-1])) + 1))
    return levels_op(rois, [scales[0] / 2**level for level in range(count)], canonical_scale, canonical_level)


def as_rois(operator: str, boxes: Boxes, peer: Tensor) -> Tensor:
    if isinstance(boxes, Tensor):
        return boxes
    rois = []
    for image, corners in enumerate(boxes):
        if not isinstance(corners, Tensor) or corners.dim() != 2 or corners.shape[1] != 4:
            found = list(corners.shape) if isinstance(corners, Tensor) else type(corners).__name__
            raise RuntimeError(f"{operator}: boxes[{image}] must be a tensor of shape [L, 4], but got {found}")
        if not corners.is_floating_point():
            raise RuntimeError(f"{operator}: boxes[{image}] must have a floating dtype, but got {corners.dtype}")
        # A half type cannot count past 256 images.
        rois.append(F.pad(corners if corners.dtype == torch.float64 else corners.float(), (1, 0), value=image))
    return torch.cat(rois) if rois else peer.new_zeros(0, 5, dtype=torch.float32)


def _pooled(input: Tensor, rois: Tensor, size: Sequence[int], layout: bool, dtype: torch.dtype | None = None) -> Tensor:
    return empty(input, (rois.shape[0], input.shape[1], *per_axis(size)), layout, dtype)


def _mean_transpose(
    grad: Tensor, form: Form, rois: Tensor, _: Any, scale: float, ratio: int, aligned: bool, __: bool, argmax: Any
) -> Tensor:
    return backward_op(grad, rois, form.shape, scale, ratio, aligned, form.channels_last, argmax)


def _max_shapes(
    input: Tensor, rois: Tensor, size: Sequence[int], _: float, ratio: int, __: bool, layout: bool
) -> tuple[Tensor, Tensor]:
    numbers = argmax_dtype(ratio * ratio) if ratio > 0 else torch.int32
    return _pooled(input, rois, size, layout), _pooled(input, rois, size, layout, numbers)


mean_op: Linear = Linear(
    "roi_align", lambda input, rois, size, *rest: _pooled(input, rois, size, rest[-2]), _mean_transpose
)
backward_op: Linear = Linear(
    "roi_align_backward",
    lambda grad, rois, size, *rest: empty(grad, size, rest[-2]),
    lambda grad, form, rois, _, scale, ratio, aligned, __, argmax: mean_op(
        grad, rois, form.shape[2:], scale, ratio, aligned, form.channels_last, argmax
    ),
)
argmax_op = WithWinners("roi_align_max_with_argmax", _max_shapes, _mean_transpose, mean_op)
max_op = Maximum("roi_align_max", lambda *args: _max_shapes(*args)[0], argmax_op)

rotated_op: Linear = Linear(
    "roi_align_rotated",
    lambda input, rois, size, *rest: _pooled(input, rois, size, rest[-1]),
    lambda grad, form, rois, _, *rest: rotated_backward_op(grad, rois, form.shape, *rest[:-1], form.channels_last),
)
rotated_backward_op: Linear = Linear(
    "roi_align_rotated_backward",
    lambda grad, rois, size, *rest: empty(grad, size, rest[-1]),
    lambda grad, form, rois, _, *rest: rotated_op(grad, rois, form.shape[2:], *rest[:-1], form.channels_last),
)

levels_op = Operator("roi_levels", lambda rois, *_: empty(rois, rois.shape[:1], dtype=torch.int64))
pyramid_op: Linear = Linear(
    "multiscale_roi_align",
    lambda features, rois, _, size, *rest: _pooled(features[0], rois, size, rest[-1]),
    lambda grad, forms, rois, levels, _, *rest: pyramid_backward_op(
        grad, rois, levels, [n for form in forms for n in form.shape], *rest[:-1], forms[0].channels_last
    ),
)
pyramid_backward_op: Linear = Linear(
    "multiscale_roi_align_backward",
    lambda grad, rois, _, sizes, *rest: [empty(grad, sizes[i : i + 4], rest[-1]) for i in range(0, len(sizes), 4)],
    lambda grads, form, rois, levels, _, *rest: pyramid_op(
        grads, rois, levels, form.shape[2:], *rest[:-1], form.channels_last
    ),
)
