"""The calls of Ascend's `mx_driving` that are ours, with its argument orders, where it is not installed."""

from types import ModuleType

from torch import Tensor

from .. import nn
from .._ops import point_cloud, roi_align
from .mmcv import contiguous_border_align, numbered_roiaware_pool3d
from .patches import Patches

REPLACES = "supplied: border_align, roiaware_pool3d, roi_align_rotated, roipoint_pool3d and points_in_box*"


def roi_align_rotated(
    feature_map: Tensor,
    rois: Tensor,
    spatial_scale: float,
    sampling_ratio: int,
    pooled_height: int,
    pooled_width: int,
    aligned: bool = True,
    clockwise: bool = False,
    /,
) -> Tensor:
    size = (pooled_height, pooled_width)
    return roi_align.rotated_op(feature_map, rois, size, spatial_scale, sampling_ratio, aligned, clockwise, False)


def roipoint_pool3d(
    num_sampled_points: int, points: Tensor, point_features: Tensor, boxes3d: Tensor, /
) -> tuple[Tensor, Tensor]:
    return point_cloud.roipoint_pool3d(points, point_features, boxes3d, num_sampled_points)


def points_in_box(boxes: Tensor, pts: Tensor, /) -> Tensor:
    return point_cloud.points_in_boxes_part(pts, boxes, z_origin="center")


def points_in_boxes_all(boxes: Tensor, pts: Tensor) -> Tensor:
    return point_cloud.points_in_boxes_all(pts, boxes)


def _fill(module: ModuleType) -> None:
    vars(module).update(
        border_align=contiguous_border_align,
        roiaware_pool3d=numbered_roiaware_pool3d,
        roi_align_rotated=roi_align_rotated,
        roipoint_pool3d=roipoint_pool3d,
        RoIPointPool3d=nn.RoIPointPool3d,
        points_in_box=points_in_box,
        points_in_boxes_all=points_in_boxes_all,
    )


def install(patches: Patches) -> None:
    patches.supply("mx_driving", _fill)
