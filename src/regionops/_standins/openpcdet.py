"""OpenPCDet's compiled module `roiaware_pool3d_cuda`, whose callers allocate the results, filled with zeros."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._ops import point_cloud
from .mmcv import mode_named
from .patches import Patches, either, is_supplied

REPLACES = "roiaware_pool3d_cuda"

_MODULE = "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda"
_BOX: dict[str, Any] = {"z_origin": "center", "margin": 1e-5}


def _check(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"roiaware_pool3d_cuda: {name} must have shape {list(shape)}, but got {list(tensor.shape)}")


def forward(
    rois: Tensor, pts: Tensor, features: Tensor, argmax: Tensor, members: Tensor, pooled: Tensor, method: int
) -> int:
    size = (len(rois), *pooled.shape[1:4])
    _check("pts_feature", features, (len(pts), features.shape[-1]))
    _check("pooled_features", pooled, (*size, features.shape[1]))
    _check("argmax", argmax, pooled.shape)
    _check("pts_idx_of_voxels", members, (*size, members.shape[-1]))
    coords, offsets, points, _ = point_cloud.roi_voxelize(rois, pts, size[1:], members.shape[-1], **_BOX)
    lists = (features.detach(), offsets, points, None, ())
    where, counts = tuple(coords.long().unbind(1)), offsets.diff()
    voxel = torch.repeat_interleave(counts, output_size=len(points))
    if mode_named(method) == "avg":
        values = point_cloud.mean_op(*lists, None)
    else:
        values, winners = point_cloud.winners_op(*lists)
        chosen = argmax.new_full(values.shape, -1).index_add_(0, voxel, winners * (points.int()[:, None] + 1))
        argmax.fill_(-1).index_put_(where, chosen)
    pooled.index_put_(where, values)
    members[..., 0].index_put_(where, counts.int())
    slots = torch.arange(1, len(points) + 1, device=points.device) - offsets[voxel]
    members.index_put_((*(axis[voxel] for axis in where), slots), points.int())
    return 1


def backward(members: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, method: int) -> int:
    _check("argmax", argmax, grad_out.shape)
    _check("pts_idx_of_voxels", members, (*grad_out.shape[:4], members.shape[-1]))
    _check("grad_in", grad_in, (len(grad_in), grad_out.shape[-1]))
    coords = members[..., 0].nonzero()
    where = tuple(coords.unbind(1))
    counts = members[..., 0][where].long().clamp(0, members.shape[-1] - 1)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    voxel = torch.repeat_interleave(counts)
    of_hits = tuple(axis[voxel] for axis in where)
    points = members[(*of_hits, torch.arange(1, len(voxel) + 1, device=voxel.device) - offsets[voxel])]
    winners = (argmax[of_hits] == points[:, None]).byte() if mode_named(method) == "max" else None
    grad_in += point_cloud.backward_op(
        grad_out, len(grad_in), offsets, points.long(), coords.int(), grad_out.shape[:4], winners
    )
    return 1


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, result: Tensor) -> int:
    _check("box_idx_of_pts", result, points.shape[:2])
    result.copy_(point_cloud.points_in_boxes_part(points, boxes, **_BOX))
    return 1


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, result: Tensor) -> int:
    _check("point_indices", result, (len(boxes), len(points)))
    result.copy_(point_cloud.points_in_boxes_all(points[None], boxes[None], z_origin="center", margin=1e-2)[0].T)
    return 1


_FUNCTIONS: tuple[Callable[..., int], ...] = (forward, backward, points_in_boxes_gpu, points_in_boxes_cpu)


def install(patches: Patches) -> None:
    def patch(module: ModuleType) -> None:
        for ours in _FUNCTIONS:
            name = ours.__name__
            patches.set(module, name, ours if is_supplied(module) else either(ours, getattr(module, name)))

    patches.once_imported(_MODULE, patch)
    patches.supply(_MODULE, lambda module: None, even_if_broken=True)
