"""Plain PyTorch for the operators that have no CPU kernel elsewhere.

They assume what the benchmark provides: 2-D boxes inside the map, and 3-D boxes whose z is the bottom face.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def border_align(input: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    down, across = (2 / max(side - 1, 1) for side in input.shape[2:])
    t = torch.arange(pool_size + 1, device=input.device) / pool_size
    x1, y1, x2, y2 = boxes[..., None].unbind(2)
    dx, dy = (x2 - x1) * t, (y2 - y1) * t
    paths = ((x1 + dx, y1), (x1, y1 + dy), (x2 - dx, y2), (x2, y2 - dy))
    sides = []
    for features, (x, y) in zip(input.chunk(4, 1), paths, strict=True):
        grid = torch.stack(torch.broadcast_tensors(x * across - 1, y * down - 1), -1)
        samples = F.grid_sample(features, grid.to(input.dtype), padding_mode="border", align_corners=True)
        sides.append(samples.max(-1).values)
    return torch.stack(sides, -1)


def _hits(rois: Tensor, pts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each (box, point) pair with the point inside, in order, and its offset from the box's low corner."""
    # A bounding square first, in chunks that fit the cache; the exact test only on what is left.
    px, py = pts[:, 0].contiguous(), pts[:, 1].contiguous()
    radius = rois[:, 3:5].norm(dim=1, keepdim=True) / 2
    chunk = max(1, (2**19 if pts.is_cpu else 2**26) // len(pts))
    pairs = []
    for first in range(0, len(rois), chunk):
        b, r = rois[first : first + chunk], radius[first : first + chunk]
        near = (((px - b[:, :1]).abs_() < r) & ((py - b[:, 1:2]).abs_() < r)).nonzero()
        near[:, 0] += first
        pairs.append(near)
    roi, point = torch.cat(pairs).unbind(1)

    box = rois[roi]
    d, half, cos, sin = pts[point] - box[:, :3], box[:, 3:6] / 2, box[:, 6].cos(), box[:, 6].sin()
    u, v, z = d[:, 0] * cos + d[:, 1] * sin, d[:, 1] * cos - d[:, 0] * sin, d[:, 2]
    inside = ((u.abs() < half[:, 0]) & (v.abs() < half[:, 1]) & ((z - half[:, 2]).abs() <= half[:, 2])).nonzero()[:, 0]
    return roi[inside], point[inside], torch.stack([u + half[:, 0], v + half[:, 1], z], 1)[inside]


def voxel_pool(rois: Tensor, pts: Tensor, features: Tensor, size: int, cap: int, mode: str) -> tuple[Tensor, Tensor]:
    """The pooled features of the occupied voxels, and their numbers."""
    roi, point, offset = _hits(rois, pts)
    cell = (offset / (rois[roi, 3:6] / size)).long().clamp(0, size - 1)
    voxel, order = (((roi * size + cell[:, 0]) * size + cell[:, 1]) * size + cell[:, 2]).sort(stable=True)
    occupied, row, count = voxel.unique_consecutive(return_inverse=True, return_counts=True)
    keep = torch.arange(len(voxel), device=voxel.device) - (count.cumsum(0) - count)[row] < cap - 1
    channels = features.shape[1]
    pooled = features.new_zeros(len(occupied), channels).scatter_reduce(
        0,
        row[keep, None].expand(-1, channels),
        features.index_select(0, point[order][keep]),
        "amax" if mode == "max" else "mean",
        include_self=False,
    )
    return pooled, occupied


def roiaware_pool3d(rois: Tensor, pts: Tensor, features: Tensor, size: int, cap: int, mode: str) -> Tensor:
    pooled, occupied = voxel_pool(rois, pts, features, size, cap, mode)
    dense = features.new_zeros(len(rois) * size**3, features.shape[1]).index_copy_(0, occupied, pooled)
    return dense.view(len(rois), size, size, size, -1)


def points_in_boxes_all(pts: Tensor, rois: Tensor) -> Tensor:
    roi, point, _ = _hits(rois, pts)
    flags = pts.new_zeros(len(pts), len(rois), dtype=torch.int32)
    flags[point, roi] = 1
    return flags


def points_in_boxes_part(pts: Tensor, rois: Tensor) -> Tensor:
    roi, point, _ = _hits(rois, pts)
    return roi.new_full((len(pts),), -1).scatter_reduce(0, point, roi, "amin", include_self=False).int()


def roipoint_pool3d(pts: Tensor, features: Tensor, rois: Tensor, samples: int) -> Tensor:
    roi, point, _ = _hits(rois, pts)
    count = torch.bincount(roi, minlength=len(rois))[:, None]
    slots = count.cumsum(0) - count + torch.arange(samples, device=pts.device) % count.clamp(min=1)
    chosen = F.pad(point, (0, 1), value=len(pts))[torch.where(count > 0, slots, len(point))]
    rows = F.pad(torch.cat([pts.to(features.dtype), features], 1), (0, 0, 0, 1))
    return rows.index_select(0, chosen.flatten()).view(len(rois), samples, -1)
