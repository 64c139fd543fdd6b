"""The operators as modules. They hold no parameters, so they can replace a peer's in a trained model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ._ops import bicubic, border_align, max_pool, point_cloud, roi_align
from ._ops.forms import Ints
from ._ops.point_cloud import Mode, ZOrigin

__all__ = [
    "BorderAlign",
    "MaxPool2d",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIAwarePool3d",
    "RoIPointPool3d",
    "UpsampleBicubic2d",
]


class _Configured(torch.nn.Module):
    """Keeps a function's keyword arguments as attributes."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)  # Tells type checkers that an attribute need not be a tensor or a module.

    def _call(self, function: Callable[..., Any], *tensors: Any) -> Any:
        return function(*tensors, **{name: getattr(self, name) for name in self._names})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._names)


class RoIAlign(_Configured):
    """See `regionops.roi_align`."""

    def __init__(
        self,
        output_size: Ints,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        mode: Literal["avg", "max"] = "avg",
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            mode=mode,
        )

    def forward(self, input: Tensor, rois: roi_align.Boxes) -> Tensor:
        return self._call(roi_align.roi_align, input, rois)


class RoIAlignRotated(_Configured):
    """See `regionops.roi_align_rotated`."""

    def __init__(
        self,
        output_size: Ints,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            clockwise=clockwise,
        )

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return self._call(roi_align.roi_align_rotated, input, rois)


class MultiScaleRoIAlign(_Configured):
    """torchvision's module of this name, as one call of `regionops.multiscale_roi_align`."""

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: Ints,
        sampling_ratio: int,
        *,
        canonical_scale: float = 224,
        canonical_level: int = 4,
    ) -> None:
        super().__init__(
            featmap_names=featmap_names,
            output_size=(output_size, output_size) if isinstance(output_size, int) else tuple(output_size),
            sampling_ratio=sampling_ratio,
            canonical_scale=canonical_scale,
            canonical_level=canonical_level,
        )

    def forward(
        self, x: Mapping[str, Tensor], boxes: roi_align.Boxes, image_shapes: Sequence[tuple[int, int]]
    ) -> Tensor:
        """Each map's scale is the power of two nearest to its height over that of the tallest image."""
        features = [feature for name, feature in x.items() if name in self.featmap_names]
        if not features or not image_shapes:
            raise RuntimeError(
                f"MultiScaleRoIAlign: needs some image_shapes and a map named in {self.featmap_names}, "
                f"but got {len(image_shapes)} shapes and the maps {list(x)}"
            )
        tallest = max(height for height, _ in image_shapes)
        scales = [_nearest_power_of_two(feature.shape[-2], tallest) for feature in features]
        rois = roi_align.as_rois("MultiScaleRoIAlign", boxes, features[0])
        levels = roi_align.torchvision_levels(rois, scales, self.canonical_scale, self.canonical_level)
        return roi_align.multiscale_roi_align(
            features, rois, self.output_size, scales, self.sampling_ratio, levels=levels
        )


def _nearest_power_of_two(numerator: int, denominator: int) -> float:
    # Comparisons rather than a logarithm, so that symbolic sizes stay symbolic.
    for exponent in range(8, -32, -1):
        if numerator > denominator * math.sqrt(0.5) * 2.0**exponent:
            break
    return 2.0**exponent


class BorderAlign(_Configured):
    """See `regionops.border_align`."""

    def __init__(self, pool_size: int) -> None:
        super().__init__(pool_size=pool_size)

    def forward(self, input: Tensor, boxes: Tensor) -> Tensor:
        return self._call(border_align.border_align, input, boxes)


class RoIAwarePool3d(_Configured):
    """See `regionops.roiaware_pool3d`."""

    def __init__(
        self,
        out_size: Ints,
        max_pts_per_voxel: int | None = None,
        mode: Mode = "max",
        *,
        z_origin: ZOrigin = "bottom",
        margin: float = 0.0,
    ) -> None:
        super().__init__(
            out_size=out_size, max_pts_per_voxel=max_pts_per_voxel, mode=mode, z_origin=z_origin, margin=margin
        )

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Tensor:
        return self._call(point_cloud.roiaware_pool3d, rois, pts, pts_feature)


class RoIPointPool3d(_Configured):
    """See `regionops.roipoint_pool3d`."""

    def __init__(self, num_sampled_points: int = 512, *, z_origin: ZOrigin = "bottom", margin: float = 0.0) -> None:
        super().__init__(num_sampled_points=num_sampled_points, z_origin=z_origin, margin=margin)

    def forward(self, points: Tensor, point_features: Tensor, boxes3d: Tensor) -> tuple[Tensor, Tensor]:
        return self._call(point_cloud.roipoint_pool3d, points, point_features, boxes3d)


class UpsampleBicubic2d(_Configured):
    """See `regionops.upsample_bicubic2d`."""

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        align_corners: bool = False,
        antialias: bool = False,
    ) -> None:
        super().__init__(size=size, scale_factor=scale_factor, align_corners=align_corners, antialias=antialias)

    def forward(self, input: Tensor) -> Tensor:
        return self._call(bicubic.upsample_bicubic2d, input)


class MaxPool2d(_Configured):
    """See `regionops.max_pool2d`. The arguments are in the order of `torch.nn.MaxPool2d`."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            return_indices=return_indices,
            ceil_mode=ceil_mode,
        )

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return self._call(max_pool.max_pool2d, input)
