"""Our operators as standard ONNX ones, for `torch.onnx.export`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._ops import bicubic, max_pool, roi_align
from ._ops.forms import per_axis
from ._portable.roi_align import assign_levels


def _node(op: str, inputs: Sequence[Tensor | None], attributes: dict[str, Any], shape: Sequence[int]) -> Tensor:
    assert inputs[0] is not None
    return torch.onnx.ops.symbolic(op, inputs, attributes, dtype=inputs[0].dtype, shape=shape)


def _roi_align(
    input: Tensor, rois: Tensor, size: Sequence[int], scale: float, ratio: int, aligned: bool, *_: Any
) -> Tensor:
    height, width = per_axis(size)
    attributes = {
        "coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel",
        "output_height": height,
        "output_width": width,
        "sampling_ratio": max(ratio, 0),
        "spatial_scale": float(scale),
    }
    wide = torch.promote_types(input.dtype, torch.float32)  # ONNX wants the boxes in the features' type.
    inputs = input.to(wide), rois[:, 1:].to(wide), rois[:, 0].long()
    return _node("RoiAlign", inputs, attributes, (rois.shape[0], input.shape[1], height, width)).to(input.dtype)


def _pyramid(
    features: Sequence[Tensor], rois: Tensor, levels: Tensor, size: Sequence[int], scales: Sequence[float], *rest: Any
) -> Tensor:
    pooled = features[0].new_zeros(rois.shape[0], features[0].shape[1], *per_axis(size))
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        rows = (levels == level).nonzero()[:, 0]
        pooled = pooled.index_put((rows,), _roi_align(feature, rois[rows], size, scale, *rest))
    return pooled


def _bicubic(
    input: Tensor,
    size: Sequence[int],
    align_corners: bool,
    scale_h: float | None,
    scale_w: float | None,
    antialias: bool,
    _: bool,
) -> Tensor:
    if align_corners and antialias:
        raise NotImplementedError("upsample_bicubic2d with both align_corners and antialias has no standard ONNX form")
    attributes: dict[str, Any] = {
        "mode": "cubic",
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
    }
    if antialias:
        attributes |= {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
    shape = (*input.shape[:2], *per_axis(size))
    if scale_h is None or align_corners:
        return _node(
            "Resize",
            (input, None, None, torch.stack([torch.full((), n, dtype=torch.int64) for n in shape])),
            attributes,
            shape,
        )
    # Rounded up to float32, so that floor(n * scale) does not fall short.
    exact = torch.tensor([1, 1, scale_h, scale_w], dtype=torch.float64)
    scales = torch.where(exact.float() < exact, exact * (1 + 2.0**-23), exact).float()
    return _node("Resize", (input, None, scales), attributes, shape)


def _max_pool_with_indices(input: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    if args[6]:
        raise NotImplementedError("max_pool2d_with_indices with compact=True has no standard ONNX form")
    return torch.ops.aten.max_pool2d_with_indices(input, *max_pool.in_full(args))


roi_align.mean_op.as_onnx = _roi_align
roi_align.pyramid_op.as_onnx = _pyramid
roi_align.levels_op.as_onnx = assign_levels
bicubic.forward_op.as_onnx = _bicubic
max_pool.max_op.as_onnx = lambda input, *args: torch.ops.aten.max_pool2d(input, *max_pool.in_full(args))
max_pool.indices_op.as_onnx = _max_pool_with_indices
