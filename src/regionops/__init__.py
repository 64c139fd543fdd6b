"""Region pooling and resampling for PyTorch: fast, reproducible, on every device."""

from . import _onnx, _portable, nn  # noqa: F401
from ._ops.bicubic import upsample_bicubic2d, upsample_bicubic2d_backward
from ._ops.border_align import border_align
from ._ops.max_pool import max_pool2d, max_pool2d_with_indices, max_pool2d_with_indices_backward
from ._ops.point_cloud import (
    RoiVoxels,
    points_in_boxes_all,
    points_in_boxes_part,
    roi_voxelize,
    roiaware_pool3d,
    roipoint_pool3d,
    voxel_pool,
)
from ._ops.roi_align import multiscale_roi_align, roi_align, roi_align_rotated
from ._standins import disable, enable

__all__ = [
    "RoiVoxels",
    "border_align",
    "disable",
    "enable",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool2d_with_indices_backward",
    "multiscale_roi_align",
    "nn",
    "points_in_boxes_all",
    "points_in_boxes_part",
    "roi_align",
    "roi_align_rotated",
    "roi_voxelize",
    "roiaware_pool3d",
    "roipoint_pool3d",
    "upsample_bicubic2d",
    "upsample_bicubic2d_backward",
    "voxel_pool",
]
