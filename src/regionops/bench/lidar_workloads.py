"""Workloads on point clouds. The shape is (points, channels)."""

import math
from typing import Any

import torch
from torch import Tensor

import regionops

from . import baselines
from .workload import Setting, Workload, stock

Shape = tuple[int, ...]
CAP = 128


def street_scene(points: int, boxes: int, extent: float) -> tuple[Tensor, Tensor]:
    """Cars with 8 jittered boxes each and a quarter of the points; the other points are spread over a square."""
    count = -(-boxes // 8)
    size = torch.tensor([3.9, 1.6, 1.56])
    ground = (torch.rand(count, 2) - 0.5) * (extent - 4)
    cars = torch.cat(
        [ground, torch.full((count, 1), -1.7), size.expand(count, 3), torch.rand(count, 1) * 2 * math.pi], 1
    )
    rois = cars.repeat_interleave(8, 0)[:boxes] + torch.randn(boxes, 7) * torch.tensor(
        [0.2, 0.2, 0.05, 0.15, 0.08, 0.08, 0.05]
    )

    car = cars[torch.randint(count, (points // 4,))]
    u, v, z = ((torch.rand(len(car), 3) - torch.tensor([0.5, 0.5, 0])) * size).unbind(1)
    cos, sin = car[:, 6].cos(), car[:, 6].sin()
    on_cars = car[:, :3] + torch.stack([u * cos - v * sin, u * sin + v * cos, z], 1)
    elsewhere = (torch.rand(points - len(car), 3) - 0.5) * torch.tensor([extent, extent, 4])
    return rois, torch.cat([on_cars, elsewhere])[torch.randperm(points)]


def _scene(setting: Setting, shape: Shape, boxes: int, extent: float) -> tuple[Tensor, Tensor]:
    rois, pts = street_scene(shape[0], boxes, extent)
    return rois.to(setting.device), pts.to(setting.device)


def roiaware(
    setting: Setting,
    shape: Shape = (16384, 16),
    boxes: int = 128,
    extent: float = 70,
    grid: int = 14,
    mode: Any = "max",
    sparse: bool = False,
) -> Workload:
    rois, pts = _scene(setting, shape, boxes, extent)

    def ours(x: Tensor) -> Tensor:
        if sparse:
            return regionops.voxel_pool(regionops.roi_voxelize(rois, pts, grid, CAP), x, mode)
        return regionops.roiaware_pool3d(rois, pts, x, grid, CAP, mode)

    def baseline(x: Tensor) -> Tensor:
        args = (rois, pts, x, grid, CAP, mode)
        return baselines.voxel_pool(*args)[0] if sparse else baselines.roiaware_pool3d(*args)

    return Workload([setting.noise(shape)], ours, [stock("baseline", baseline)], mode == "max", True, True, pts.nbytes)


def roipoint(
    setting: Setting, shape: Shape = (16384, 128), boxes: int = 128, extent: float = 70, samples: int = 512
) -> Workload:
    rois, pts = _scene(setting, shape, boxes, extent)
    return Workload(
        [setting.noise(shape)],
        lambda x: regionops.roipoint_pool3d(pts[None], x.unsqueeze(0), rois[None], samples)[0].squeeze(0),
        [stock("baseline", lambda x: baselines.roipoint_pool3d(pts, x, rois, samples))],
        sparse_features=True,
        geometry_bytes=pts.nbytes,
    )


def points_in_boxes(
    setting: Setting, shape: Shape = (180000,), boxes: int = 512, extent: float = 150, every: bool = False
) -> Workload:
    rois, pts = _scene(setting, shape, boxes, extent)
    ours = regionops.points_in_boxes_all if every else regionops.points_in_boxes_part
    baseline = baselines.points_in_boxes_all if every else baselines.points_in_boxes_part
    peers = [stock("baseline", lambda: baseline(pts, rois))]
    return Workload([], lambda: ours(pts[None], rois[None])[0], peers, geometry_bytes=pts.nbytes)
