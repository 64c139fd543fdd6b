import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .common import F64, IntArg, ints, skip_nan

ZOrigin = Literal["bottom", "center"]


def _box_frame(
    points: Tensor, boxes: Tensor, z_origin: ZOrigin, margin: float, coord_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Inside mask [..., R, P] and offsets from each box's low corner [..., R, P, 3]."""
    px, py, pz = points.detach().to(coord_dtype)[..., None, :, :].unbind(-1)
    cx, cy, z, dx, dy, dz, yaw = boxes.detach().to(coord_dtype)[..., :, None, :].unbind(-1)
    u = (px - cx) * yaw.cos() + (py - cy) * yaw.sin()
    v = (py - cy) * yaw.cos() - (px - cx) * yaw.sin()
    if z_origin == "bottom":
        from_middle, height = pz - (z + dz / 2), pz - z
    else:
        from_middle, height = pz - z, (pz - z) + dz / 2
    inside = (
        (from_middle.abs() <= dz / 2)
        & (u.abs().to(F64) < dx.to(F64) / 2 + margin)
        & (v.abs().to(F64) < dy.to(F64) / 2 + margin)
    )
    return inside, torch.stack([u + dx / 2, v + dy / 2, height], -1)


def points_in_boxes_all(
    points: Tensor,
    boxes: Tensor,
    *,
    z_origin: ZOrigin = "bottom",
    margin: float = 0.0,
    coord_dtype: torch.dtype = F64,
) -> Tensor:
    """points [B, P, 3], boxes [B, R, 7] -> int32 0/1 [B, P, R]."""
    return _box_frame(points, boxes, z_origin, margin, coord_dtype)[0].mT.int().contiguous()


def points_in_boxes_part(
    points: Tensor,
    boxes: Tensor,
    *,
    z_origin: ZOrigin = "bottom",
    margin: float = 0.0,
    coord_dtype: torch.dtype = F64,
) -> Tensor:
    """Lowest index of a box holding each point, else -1: int32 [B, P]."""
    inside = _box_frame(points, boxes, z_origin, margin, coord_dtype)[0]
    misses_before_first_hit = (inside.cumsum(1) == 0).sum(1)
    return torch.where(inside.any(1), misses_before_first_hit, -1).int()


def roipoint_pool3d(
    points: Tensor,
    point_features: Tensor,
    boxes: Tensor,
    num_sampled_points: int = 512,
    *,
    z_origin: ZOrigin = "bottom",
    margin: float = 0.0,
    coord_dtype: torch.dtype = F64,
) -> tuple[Tensor, Tensor]:
    """-> pooled [B, R, S, 3 + C] and int32 empty flag [B, R]."""
    inside = _box_frame(points, boxes, z_origin, margin, coord_dtype)[0]
    count = inside.sum(-1, keepdim=True)
    rows = torch.cat([points.detach().to(F64), point_features.to(F64)], -1)
    rows = torch.cat([rows, rows.new_zeros(len(rows), 1, rows.shape[-1])], 1)  # row P: zeros
    rank = torch.arange(num_sampled_points, device=points.device) % count.clamp(min=1)
    # The point with running count rank + 1; an empty box falls through to row P.
    chosen = torch.searchsorted(inside.cumsum(-1), rank + 1)
    batch = torch.arange(len(rows), device=points.device).view(-1, 1, 1)
    return rows[batch, chosen], (count[..., 0] == 0).int()


class RoiAwareResult(NamedTuple):
    """Outputs of roiaware_pool3d."""

    pooled: Tensor  # [R, X, Y, Z, C]
    argmax: Tensor  # int32 [R, X, Y, Z, C]; -1 without a winner; all zero in avg mode
    pts_idx_of_voxels: Tensor  # int32 [R, X, Y, Z, M]; the count, then point indices


def roiaware_pool3d(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    out_size: IntArg,
    max_pts_per_voxel: int = 128,
    mode: Literal["max", "avg"] = "max",
    *,
    z_origin: ZOrigin = "bottom",
    margin: float = 0.0,
    coord_dtype: torch.dtype = F64,
) -> RoiAwareResult:
    """rois [R, 7], pts [P, 3], pts_feature [P, C]. OpenPCDet is ("center", 1e-5)."""
    if mode not in ("max", "avg") or max_pts_per_voxel < 1:
        raise ValueError("mode must be 'max' or 'avg' and max_pts_per_voxel at least 1")
    nx, ny, nz = ints(out_size, 3)
    feats = pts_feature.to(F64)
    (n_pts, c), n_vox = feats.shape, len(rois) * nx * ny * nz

    inside, offset = _box_frame(pts, rois, z_origin, margin, coord_dtype)
    box, point = inside.nonzero().unbind(1)  # by box, then by point index
    cells = offset.new_tensor([nx, ny, nz])
    cell = offset[box, point] / (rois.detach().to(coord_dtype)[box, 3:6] / cells)
    ix, iy, iz = torch.minimum(cell.nan_to_num(0.0).floor().clamp(min=0), cells - 1).long().unbind(1)
    voxel, order = (((box * nx + ix) * ny + iy) * nz + iz).sort(stable=True)
    rank = torch.arange(len(voxel), device=voxel.device) - torch.searchsorted(voxel, voxel)
    keep = rank < max_pts_per_voxel - 1
    voxel, point, rank = voxel[keep], point[order][keep], rank[keep]

    count = torch.bincount(voxel, minlength=n_vox)
    members = count.new_zeros(n_vox, max_pts_per_voxel, dtype=torch.int32)
    members[:, 0] = count
    members[voxel, rank + 1] = point.int()

    if mode == "avg":
        pooled = feats.new_zeros(n_vox, c).index_add(0, voxel, feats[point]) / count.clamp(min=1)[:, None]
        argmax = count.new_zeros(n_vox, c)
    else:
        values, slot = skip_nan(feats[point]), voxel[:, None].expand(-1, c)
        best = values.new_full((n_vox, c), -math.inf).scatter_reduce(0, slot, values, "amax")
        claim = torch.where((values == best[voxel]) & (values > -math.inf), point[:, None], n_pts)
        argmax = count.new_full((n_vox, c), n_pts).scatter_reduce(0, slot, claim, "amin")
        pooled = torch.cat([feats, feats.new_zeros(1, c)]).gather(0, argmax)  # row P: zeros
        argmax = argmax.masked_fill(argmax == n_pts, -1)
    shape = (len(rois), nx, ny, nz)
    return RoiAwareResult(pooled.view(*shape, c), argmax.int().view(*shape, c), members.view(*shape, max_pts_per_voxel))
