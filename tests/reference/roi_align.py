import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .common import F64, IntArg, ints, pixel_rows, sample, skip_nan

RoiMode = Literal["avg", "max"]


def _bin_samples(start: Tensor, extent: Tensor, bins: int, count: int) -> Tensor:
    """Positions [K, bins, count] of ``count`` evenly spaced samples in each bin."""
    size = (extent / bins)[:, None, None]
    p = torch.arange(bins, dtype=start.dtype, device=start.device)[:, None]
    i = torch.arange(count, dtype=start.dtype, device=start.device)
    return start[:, None, None] + p * size + (i + 0.5) * size / count


def _pool_bins(
    image: Tensor,
    batch: Tensor,
    start: Tensor,
    extent: Tensor,
    output_size: IntArg,
    sampling_ratio: int,
    mode: RoiMode,
    pose: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Pool boxes given by ``start`` and ``extent`` ([K, 2], x then y).

    ``pose`` is (centre [K, 2], angle [K]); with it, ``start`` is relative to the centre.
    """
    ph, pw = ints(output_size, 2)
    if ((batch < 0) | (batch >= image.shape[0])).any():
        raise ValueError("batch index out of range")
    rows = pixel_rows(image)
    if sampling_ratio > 0:
        grid = torch.full_like(extent, sampling_ratio).long()
    else:
        grid = (extent / extent.new_tensor([pw, ph])).ceil().clamp(min=0).long()
    # The empty sum keeps the result attached to the graph when no box has samples.
    out = rows.new_zeros(len(batch), ph, pw, rows.shape[-1]) + rows[:0].sum()
    for gw, gh in sorted({tuple(g) for g in grid.tolist() if min(g) > 0}):
        k = ((grid[:, 0] == gw) & (grid[:, 1] == gh)).nonzero()[:, 0]
        y = _bin_samples(start[k, 1], extent[k, 1], ph, gh)[:, :, None, :, None]
        x = _bin_samples(start[k, 0], extent[k, 0], pw, gw)[:, None, :, None, :]
        if pose is not None:
            cx, cy, angle = (t[k].view(-1, 1, 1, 1, 1) for t in (*pose[0].T, pose[1]))
            cos, sin = angle.cos(), angle.sin()
            y, x = y * cos - x * sin + cy, y * sin + x * cos + cx
        values = sample(rows, batch[k].view(-1, 1, 1, 1, 1), y, x)
        values = values.flatten(3, 4)  # [k, ph, pw, gh * gw, C]
        if mode == "avg":
            pooled = values.mean(3)
        else:
            best, where = skip_nan(values).max(3, keepdim=True)  # first of equal maxima
            pooled = torch.where(best > -math.inf, values.gather(3, where), 0.0)[:, :, :, 0]
        out = out.index_copy(0, k, pooled)
    return out.permute(0, 3, 1, 2).contiguous()


def boxes_to_rois(boxes: Sequence[Tensor]) -> Tensor:
    """Per-image [L, 4] boxes -> [K, 5] with the image number in column 0."""
    return torch.cat([torch.cat([b.new_full((len(b), 1), i), b], 1) for i, b in enumerate(boxes)])


def roi_align(
    input: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: IntArg,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    mode: RoiMode = "avg",
    *,
    coord_dtype: torch.dtype = F64,
) -> Tensor:
    """[N, C, H, W] and rois (n, x1, y1, x2, y2) -> [K, C, PH, PW]."""
    rois = (rois if isinstance(rois, Tensor) else boxes_to_rois(rois)).detach()
    corners = rois[:, 1:].to(coord_dtype) * spatial_scale - (0.5 if aligned else 0.0)
    extent = corners[:, 2:] - corners[:, :2]
    if not aligned:
        extent = extent.clamp(min=1)
    return _pool_bins(input, rois[:, 0].long(), corners[:, :2], extent, output_size, sampling_ratio, mode)


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: IntArg,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    *,
    coord_dtype: torch.dtype = F64,
) -> Tensor:
    """[N, C, H, W] and rois (n, cx, cy, w, h, angle) -> [K, C, PH, PW]."""
    box = rois.detach()[:, 1:].to(coord_dtype)
    centre = box[:, :2] * spatial_scale - (0.5 if aligned else 0.0)
    extent = box[:, 2:4] * spatial_scale
    if not aligned:
        extent = extent.clamp(min=1)
    angle = box[:, 4]
    pose = (centre, -angle if clockwise else angle)
    return _pool_bins(input, rois[:, 0].long(), -extent / 2, extent, output_size, sampling_ratio, "avg", pose)


def assign_levels(
    boxes: Tensor,
    k_min: int,
    k_max: int,
    canonical_scale: float = 224,
    canonical_level: int = 4,
    rule: Literal["torchvision", "detectron2", "mmdet"] = "torchvision",
    *,
    finest_scale: float = 56,
    coord_dtype: torch.dtype = F64,
) -> Tensor:
    """Zero-based pyramid level of each (x1, y1, x2, y2) box; level 0 for area <= 0."""
    b = boxes.detach().to(coord_dtype)
    side = ((b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])).clamp(min=0).sqrt()
    if rule == "torchvision":
        level = canonical_level + torch.log2(side / canonical_scale) + 1e-6
    elif rule == "detectron2":
        level = canonical_level + torch.log2(side / canonical_scale + 1e-8)
    else:
        level = k_min + torch.log2(side / finest_scale + 1e-6).floor()
    return level.floor().clamp(k_min, k_max).long() - k_min


def multiscale_roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: Sequence[float],
    output_size: IntArg,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    coord_dtype: torch.dtype = F64,
) -> Tensor:
    """Pool row k of ``rois`` from ``features[levels[k]]``; rows keep their order."""
    out = features[0].new_zeros(len(rois), features[0].shape[1], *ints(output_size, 2), dtype=F64)
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        k = (levels == level).nonzero()[:, 0]
        part = roi_align(feature, rois[k], output_size, scale, sampling_ratio, aligned, coord_dtype=coord_dtype)
        out = out.index_copy(0, k, part)
    return out
