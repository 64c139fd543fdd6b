"""The RoI pooling of a Part-A2 style head: one index for a whole batch, shared by two poolings, and a sparse result."""

import argparse
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import regionops
from regionops.bench.lidar_workloads import street_scene

GRID = 14


class LidarHead(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.score = torch.nn.Linear(16 + 4, 1)

    def forward(
        self, rois: Tensor, roi_batch: Tensor, pts: Tensor, pts_batch: Tensor, features: Tensor, parts: Tensor
    ) -> Tensor:
        voxels = regionops.roi_voxelize(rois, pts, GRID, roi_batch=roi_batch, pts_batch=pts_batch)
        values = torch.cat(
            [regionops.voxel_pool(voxels, features, "max"), regionops.voxel_pool(voxels, parts, "avg")], 1
        )
        print(f"{len(values)} of {len(rois) * GRID**3} voxels are occupied")
        # A sparse convolution would take (values, voxels.coords) as they are.
        return values.new_zeros(len(rois)).index_add(0, voxels.coords[:, 0], self.score(values)[:, 0])


def read_scan(path: Path) -> Tensor:
    """KITTI's format: float32 x, y, z and reflectance."""
    data = bytearray(path.read_bytes())
    if not data or len(data) % 16:
        raise SystemExit(f"{path} is not a KITTI scan: its {len(data)} bytes are not rows of four float32")
    return torch.frombuffer(data, dtype=torch.float32).view(-1, 4)[:, :3]


def propose(pts: Tensor, count: int = 24) -> Tensor:
    """In place of a first stage: a car-sized box on each of the fullest 4 m cells at the height of a car."""
    raised = pts[(pts[:, 2] > -1.3) & (pts[:, 2] < 0) & pts.isfinite().all(1)]
    cells, members, counts = (raised[:, :2] / 4).floor().unique(dim=0, return_inverse=True, return_counts=True)
    centres = (torch.zeros_like(cells).index_add(0, members, raised[:, :2]) / counts[:, None])[
        counts.argsort()[-count:]
    ]
    return torch.cat([centres, torch.tensor([-1.7, 3.9, 1.6, 1.56, 0]).expand(len(centres), 5)], 1)


def draw_from_above(axes: Any, rois: Tensor, pts: Tensor, grid: int) -> None:
    def on_ground(boxes: Tensor, fractions: Tensor) -> Tensor:
        u, v = (fractions * boxes[..., 3:5]).unbind(-1)
        cos, sin = boxes[..., 6].cos(), boxes[..., 6].sin()
        return boxes[..., :2] + torch.stack([u * cos - v * sin, u * sin + v * cos], -1)

    coords = regionops.roi_voxelize(rois, pts, grid).coords
    axes.scatter(*pts[:, :2].T, s=1, color="silver", linewidths=0)
    axes.scatter(
        *on_ground(rois[coords[:, 0]], (coords[:, 1:3] + 0.5) / grid - 0.5).T, s=40 / grid, c=coords[:, 3], linewidths=0
    )
    for outline in on_ground(rois[:, None], torch.tensor([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]]) / 2):
        axes.plot(*outline.T, color="orangered", linewidth=0.7)
    axes.set_aspect("equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="a KITTI .bin file (default: a made-up street)")
    parser.add_argument("--picture", default="lidar_head.png")
    options = parser.parse_args()
    torch.manual_seed(0)
    rois, pts = street_scene(16384, 128, 40)
    if options.scan:
        pts = read_scan(options.scan)
        rois = propose(pts)

    # A batch of two: the scene and its mirror image.
    all_rois = torch.cat([rois, rois * torch.tensor([1, -1, 1, 1, 1, 1, -1])])
    all_pts = torch.cat([pts, pts * torch.tensor([1, -1, 1])])
    roi_batch, pts_batch = (torch.arange(2).repeat_interleave(len(part)) for part in (rois, pts))
    features = torch.randn(len(all_pts), 16, requires_grad=True)
    LidarHead()(all_rois, roi_batch, all_pts, pts_batch, features, torch.rand(len(all_pts), 4)).sum().backward()
    assert features.grad is not None
    print(f"{int(features.grad.any(1).sum())} of {len(all_pts)} points got a gradient")

    figure, axes = plt.subplots(figsize=(9, 9), layout="constrained")
    draw_from_above(axes, rois, pts, GRID)
    axes.set(title="Boxes and occupied voxels, coloured by height", xlabel="x (m)", ylabel="y (m)")
    figure.savefig(options.picture, dpi=120)
    print(f"Wrote {options.picture}")


if __name__ == "__main__":
    main()
