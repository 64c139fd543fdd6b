"""The standard cases."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from . import image_workloads as images
from . import lidar_workloads as lidar
from .workload import Workload


class Case(NamedTuple):
    name: str
    make: Callable[..., Workload]
    options: dict[str, Any]
    targets: tuple[float | None, float | None] = (None, None)  # Over the fastest peer: forward, backward.

    def settings(self) -> dict[str, Any]:
        """Every option, the defaults too."""
        _, *parameters = inspect.signature(self.make).parameters.values()
        return {parameter.name: parameter.default for parameter in parameters} | self.options


_WAYMO = {"shape": (180000, 16), "boxes": 512, "extent": 150}

CASES = [
    Case("roi-box-head", images.roi_align, {}, (28, 90)),
    Case("roi-adaptive", images.roi_align, {"ratio": 0}, (28, 120)),
    Case("roi-mask-head", images.roi_align, {"boxes": 256, "bins": 14}, (20, 100)),
    Case(
        "roi-c4",
        images.roi_align,
        {"shape": (1, 1024, 50, 84), "boxes": 300, "sides": (32, 600), "stride": 16, "bins": 14, "ratio": 0},
        (20, 130),
    ),
    Case("roi-tiny", images.roi_align, {"shape": (1, 64, 32, 32), "boxes": 8, "sides": (4, 16), "stride": 1}, (4, 20)),
    Case("roi-pyramid", images.multiscale_roi_align, {}),
    Case("roi-max", images.roi_align, {"mode": "max"}, (15, 15)),
    Case("roi-rotated", images.roi_align_rotated, {}, (15, 15)),
    Case("bicubic-image", images.bicubic, {}, (18, 40)),
    Case("bicubic-feature", images.bicubic, {"shape": (2, 256, 32, 32), "size": (64, 64)}, (7, 7)),
    Case("bicubic-feature-large", images.bicubic, {"shape": (2, 256, 64, 64), "size": (128, 128)}, (5, 7)),
    Case("bicubic-embedding", images.bicubic, {"shape": (1, 768, 37, 37), "size": (16, 16)}, (2, 4)),
    Case(
        "bicubic-antialias", images.bicubic, {"shape": (8, 3, 512, 512), "size": (224, 224), "antialias": True}, (8, 20)
    ),
    Case("pool-resnet", images.max_pool, {}, (2, 2.7)),
    Case("pool-vgg", images.max_pool, {"shape": (8, 128, 112, 112), "kernel": 2, "padding": 0}, (1.3, 2.3)),
    Case("pool-sppf", images.max_pool, {"shape": (8, 256, 20, 20), "kernel": 5, "stride": 1, "padding": 2}, (2, 4)),
    Case("border", images.border_align, {}, (35, 45)),
    Case("roiaware-kitti", lidar.roiaware, {}, (14, 15)),
    Case("roiaware-waymo", lidar.roiaware, _WAYMO, (32, 12)),
    Case("voxels-waymo", lidar.roiaware, _WAYMO | {"sparse": True}),
    Case("roipoint", lidar.roipoint, {}, (10, 10)),
    Case("points-in-boxes-part", lidar.points_in_boxes, {}, (10, None)),
    Case(
        "points-in-boxes-all",
        lidar.points_in_boxes,
        {"shape": (16384,), "boxes": 128, "extent": 70, "every": True},
        (10, None),
    ),
]

# These keep a GPU busy for longer than it takes to launch them. They run by default only there.
LARGE_CASES = [
    Case("large-bicubic-up", images.bicubic, {"shape": (16, 64, 128, 128), "size": (256, 256)}),
    Case("large-bicubic-down", images.bicubic, {"shape": (16, 3, 1080, 1920), "size": (360, 640)}),
    Case(
        "large-bicubic-antialias", images.bicubic, {"shape": (16, 3, 1080, 1920), "size": (360, 640), "antialias": True}
    ),
    Case("large-pool", images.max_pool, {"shape": (128, 64, 112, 112)}),
]
