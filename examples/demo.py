"""All five operators on a photograph: their agreement with stock PyTorch, their speed, and a picture."""

import argparse
from typing import Any

import matplotlib.pyplot as plt
import skimage.data
import torch
import torch.nn.functional as F
import torchvision
from lidar_head import draw_from_above
from matplotlib.patches import Rectangle
from torch import Tensor

import regionops
from regionops.bench import baselines, report
from regionops.bench.image_workloads import random_rois
from regionops.bench.lidar_workloads import street_scene
from regionops.bench.timing import medians
from regionops.bench.workload import Function

REGIONS = torch.tensor(
    [[0, 150, 50, 300, 200], [0, 350, 10, 470, 290], [0, 270, 340, 510, 510], [0, 125, 335, 215, 435.0]]
)


def compare(name: str, x: Tensor, ours: Function, stock: Function) -> list[str]:
    x = x.detach().requires_grad_()
    grad = torch.randn_like(ours(x))

    def step(function: Function) -> tuple[Tensor, Tensor]:
        output = function(x)
        return output.detach(), torch.autograd.grad(output, x, grad)[0]

    errors = [f"{(a - b).norm() / b.norm():.0e}" for a, b in zip(step(ours), step(stock), strict=True)]
    times = medians({"ours": lambda: step(ours), "stock": lambda: step(stock)}, "cpu", 0.3)
    figures = (
        report.figure(times["ours"]),
        report.figure(times["stock"]),
        report.figure(times["stock"] / times["ours"], "x"),
    )
    return [name, *errors, *figures]


def measure(photo: Tensor, cars: Tensor, points: Tensor) -> None:
    features = F.conv2d(photo, torch.randn(64, 3, 7, 7), stride=4, padding=3)
    rois = random_rois(tuple(features.shape), 256, (32, 200), 4)
    boxes = random_rois(tuple(features.shape), 4096, (2, 16), 1)[None, :, 1:].clamp(max=127)
    rows = [
        compare(
            "roi_align",
            features,
            lambda x: regionops.roi_align(x, rois, 7, 0.25, 2),
            lambda x: torchvision.ops.roi_align(x, rois, 7, 0.25, 2),
        ),
        compare(
            "border_align",
            features,
            lambda x: regionops.border_align(x, boxes, 10),
            lambda x: baselines.border_align(x, boxes, 10),
        ),
        compare(
            "roiaware_pool3d",
            torch.randn(len(points), 16),
            lambda x: regionops.roiaware_pool3d(cars, points, x, 14, 128),
            lambda x: baselines.roiaware_pool3d(cars, points, x, 14, 128, "max"),
        ),
        compare(
            "upsample_bicubic2d",
            photo,
            lambda x: regionops.upsample_bicubic2d(x, 900),
            lambda x: F.interpolate(x, 900, mode="bicubic"),
        ),
        compare("max_pool2d", features, lambda x: regionops.max_pool2d(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    ]
    print("Forward and backward, beside stock PyTorch. Differences are relative, by norm.\n")
    print(report.table(["operator", "output differs", "gradient differs", "ours ms", "stock ms", "speed-up"], rows))


def show(axes: Any, title: str, image: Tensor, boxes: Tensor | None = None) -> None:
    axes.imshow(image.detach().clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0), interpolation="nearest")
    for x1, y1, x2, y2 in [] if boxes is None else boxes.tolist():
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="cyan"))
    axes.set(title=title, xticks=[], yticks=[])


def draw(photo: Tensor, cars: Tensor, points: Tensor, path: str) -> None:
    figure, grid = plt.subplots(2, 3, figsize=(10, 7), layout="constrained")
    show(grid[0, 0], "four boxes", photo[0], REGIONS[:, 1:])
    crops = regionops.roi_align(photo, REGIONS, 56, aligned=True)
    show(grid[0, 1], "roi_align, 56 x 56", torchvision.utils.make_grid(crops, 2, 1, pad_value=1))

    # The gradient lands on the brightest sample of each side.
    brightness = photo.mean(1, keepdim=True).requires_grad_()
    regionops.border_align(brightness.expand(-1, 4, -1, -1), REGIONS[None, :, 1:], 30).sum().backward()
    assert brightness.grad is not None
    show(grid[0, 2], "border_align: each side's maximum", brightness[0] * 0.7, REGIONS[:, 1:])
    grid[0, 2].scatter(*brightness.grad[0, 0].nonzero().T.flip(0), s=30, color="orangered", zorder=3)

    face = regionops.upsample_bicubic2d(photo[..., 50:200, 150:300], 30, antialias=True)
    enlarged = torch.cat([F.interpolate(face, 300)[..., :150], regionops.upsample_bicubic2d(face, 300)[..., 150:]], 3)
    show(grid[1, 0], "pixels | upsample_bicubic2d", enlarged[0])
    show(grid[1, 1], "max_pool2d, 9 x 9", regionops.max_pool2d(photo, 9, 6)[0])
    draw_from_above(grid[1, 2], cars[::8], points, 6)
    grid[1, 2].set(title="roiaware_pool3d: occupied voxels", xticks=[], yticks=[])
    figure.savefig(path, dpi=80)
    print(f"\nWrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="demo.png")
    torch.manual_seed(0)
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None].contiguous() / 255
    path = parser.parse_args().picture
    measure(photo, *street_scene(16384, 128, 70))
    draw(photo, *street_scene(1500, 40, 18), path)


if __name__ == "__main__":
    main()
