"""`mmcv.ops`, above the Python wrappers that allocate its dense tables, and also without its compiled part."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor

from .._ops import border_align, point_cloud, roi_align
from .._ops.forms import Ints, as_list, choice
from .patches import Patches, either, is_supplied

REPLACES = "RoIAlign, RoIAlignRotated, BorderAlign, RoIAwarePool3d, RoIPointPool3d and points_in_boxes_*"


def _roi_align(
    input: Tensor,
    rois: Tensor,
    size: Ints,
    scale: float = 1.0,
    ratio: int = 0,
    mode: str = "avg",
    aligned: bool = True,
    /,
) -> Tensor:
    args = (input, rois, as_list(size), scale, ratio, aligned, False)
    return (
        roi_align.max_op(*args)
        if choice("roi_align", "pool_mode", mode, ("avg", "max"))
        else roi_align.mean_op(*args, None)
    )


def _roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    size: Ints,
    scale: float,
    ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
    /,
) -> Tensor:
    return roi_align.rotated_op(input, rois, as_list(size), scale, ratio, aligned, clockwise, False)


def contiguous_border_align(input: Tensor, boxes: Tensor, pool_size: int, /) -> Tensor:
    return border_align.max_op(input, boxes, pool_size, False)


def mode_named(number: int) -> point_cloud.Mode:
    if number not in (0, 1):
        raise RuntimeError(f"roiaware_pool3d: mode must be 0 (max) or 1 (avg), but got {number!r}")
    return "avg" if number else "max"


def numbered_roiaware_pool3d(rois: Tensor, pts: Tensor, features: Tensor, size: Ints, cap: int, mode: int, /) -> Tensor:
    return point_cloud.roiaware_pool3d(rois, pts, features, size, cap, mode_named(mode))


def _points_in_boxes_cpu(points: Tensor, boxes: Tensor) -> Tensor:
    return point_cloud.points_in_boxes_all(points, boxes).mT.contiguous().mT


_AUTOGRAD_FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "roi_align": ("RoIAlignFunction", _roi_align),
    "roi_align_rotated": ("RoIAlignRotatedFunction", _roi_align_rotated),
    "border_align": ("BorderAlignFunction", contiguous_border_align),
    "roiaware_pool3d": ("RoIAwarePool3dFunction", numbered_roiaware_pool3d),
    "roipoint_pool3d": ("RoIPointPool3dFunction", point_cloud.roipoint_pool3d),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "points_in_boxes_part": point_cloud.points_in_boxes_part,
    "points_in_boxes_all": point_cloud.points_in_boxes_all,
    "points_in_boxes_cpu": _points_in_boxes_cpu,
}


def _fill_extension(module: ModuleType) -> None:
    def missing(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                f"mmcv._ext.{name} needs mmcv's compiled operators, which are not installed. "
                f"While it is enabled, regionops stands in only for {REPLACES}."
            )

        return refuse

    module.__getattr__ = missing  # type: ignore[method-assign]


def install(patches: Patches) -> None:
    def patch(ops: ModuleType) -> None:
        compiled = not is_supplied(sys.modules["mmcv.ops.roi_align"].ext_module)

        def stand_in_for(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
            # Always a new object: undoing finds it by identity, and must not find our public functions.
            return either(ours, original if compiled else ours)

        replacements = [
            (getattr(ops, name), stand_in_for(ours, getattr(ops, name))) for name, ours in _FUNCTIONS.items()
        ]
        for name, (class_name, ours) in _AUTOGRAD_FUNCTIONS.items():
            module = sys.modules[f"mmcv.ops.{name}"]
            function = getattr(module, class_name)
            stand_in = stand_in_for(ours, function.apply)
            patches.set(function, "apply", staticmethod(stand_in))
            if hasattr(module, name):
                replacements.append((getattr(module, name), stand_in))
        patches.replace(replacements)

    patches.supply("mmcv._ext", _fill_extension, even_if_broken=True)
    patches.once_imported("mmcv.ops", patch)
