"""Which points lie in which boxes. With the points in order of x, a box tests one run of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.forms import per_axis
from .kernel import chunks, kernel, sum_dtype

_NUMBERS_EACH = 12  # That testing a candidate takes.


class _Scene:
    def __init__(
        self, pts: Tensor, rois: Tensor, z_is_center: bool, margin: float, samples: tuple[Tensor, Tensor] | None
    ) -> None:
        dtype = sum_dtype(pts, rois)
        self._xyz, self._samples = pts.to(dtype).T.contiguous().unbind(), samples
        rois = rois.to(dtype)
        rois = rois.masked_fill(~rois.isfinite().all(1, keepdim=True), math.nan)
        self._cx, self._cy, self._z, dx, dy, dz, yaw = rois.T.contiguous().unbind()
        self._cos, self._sin, self._halves, self._margin = yaw.cos(), yaw.sin(), (dx / 2, dy / 2, dz / 2), margin
        self._middle = self._z if z_is_center else self._z + dz / 2
        self._lift = dz / 2 if z_is_center else torch.zeros_like(dz)
        self._extents = dx, dy, dz

    def _local(self, box: Tensor, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, y, z = (_take(values, point) for values in self._xyz)
        x, y, cos, sin = (
            x - _take(self._cx, box),
            y - _take(self._cy, box),
            _take(self._cos, box),
            _take(self._sin, box),
        )
        return x * cos + y * sin, y * cos - x * sin, z

    def _holds(self, box: Tensor, point: Tensor) -> Tensor:
        u, v, z = self._local(box, point)
        half_u, half_v, half_z = (_take(half, box) for half in self._halves)
        # Subtracting first keeps a small margin from being rounded away.
        inside = (
            (u.abs() - half_u < self._margin)
            & (v.abs() - half_v < self._margin)
            & ((z - _take(self._middle, box)).abs() <= half_z)
        )
        return (
            inside
            if self._samples is None
            else inside & (_take(self._samples[0], point) == _take(self._samples[1], box))
        )

    def hits(self) -> tuple[Tensor, Tensor]:
        """Boxes and points, in order of both. Waits for the device twice."""
        xs, order = self._xyz[0].nan_to_num(math.inf).sort()
        half_u, half_v = (half.abs() + abs(self._margin) for half in self._halves[:2])
        reach = half_u * self._cos.abs() + half_v * self._sin.abs() + 1e-5 * (half_u + half_v + self._cx.abs())
        begin = torch.searchsorted(xs, (self._cx - reach).nan_to_num(math.inf))
        sizes = (torch.searchsorted(xs, (self._cx + reach).nan_to_num(-math.inf), right=True) - begin).clamp(min=0)
        ends = sizes.cumsum(0)
        shift = begin + sizes - ends

        def pairs(candidates: Tensor) -> tuple[Tensor, Tensor]:
            box = torch.searchsorted(ends, candidates, right=True)
            return box, _take(order, candidates + _take(shift, box))

        inside = xs.new_empty(int(sizes.sum()), dtype=torch.bool)
        for part in chunks(len(inside), _NUMBERS_EACH):
            inside[part] = self._holds(*pairs(torch.arange(part.start, part.stop, device=xs.device)))
        box, point = pairs(inside.nonzero()[:, 0])
        return box, (box * len(xs) + point).sort().values - box * len(xs)

    def voxels(self, box: Tensor, point: Tensor, grid: Sequence[int]) -> list[Tensor]:
        u, v, z = self._local(box, point)
        offsets = (
            u + _take(self._halves[0], box),
            v + _take(self._halves[1], box),
            z - _take(self._z, box) + _take(self._lift, box),
        )
        return [
            (offset / _take(extent / cells, box)).nan_to_num(0).clamp(0, cells).long().clamp(max=cells - 1)
            for offset, extent, cells in zip(offsets, self._extents, grid, strict=True)
        ]


def _take(values: Tensor, at: Tensor) -> Tensor:
    return values.index_select(0, at)


@kernel("roi_voxelize")
def _voxelize(
    _: Any,
    rois: Tensor,
    pts: Tensor,
    size: Sequence[int],
    cap: int | None,
    center: bool,
    margin: float,
    roi_batch: Tensor | None,
    pts_batch: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    samples = None if roi_batch is None or pts_batch is None else (pts_batch.long(), roi_batch.long())
    scene, grid = _Scene(pts, rois[:0] if cap == 1 else rois, center, margin, samples), per_axis(size, 3)
    box, point = scene.hits()
    x, y, z = scene.voxels(box, point, grid)
    number, order = (((box * grid[0] + x) * grid[1] + y) * grid[2] + z).sort(stable=True)
    if cap is not None and 0 < cap - 1 < len(number):
        kept = F.pad(number[cap - 1 :] != number[: 1 - cap], (cap - 1, 0), value=True).nonzero()[:, 0]
        number, order = _take(number, kept), _take(order, kept)
    starts = (number != F.pad(number, (1, 0), value=-1)[:-1]).nonzero()[:, 0]
    coords = _take(torch.stack([box, x, y, z], 1).int(), _take(order, starts))
    return coords, F.pad(starts, (0, 1), value=len(number)), _take(point, order)


def _batch_hits(points: Tensor, boxes: Tensor, center: bool, margin: float) -> tuple[Tensor, Tensor]:
    def samples(batch: Tensor) -> Tensor:
        return torch.arange(len(batch), device=batch.device)[:, None].expand(batch.shape[:2]).flatten()

    return _Scene(points.flatten(0, 1), boxes.flatten(0, 1), center, margin, (samples(points), samples(boxes))).hits()


@kernel("points_in_boxes_all")
def _all(result: Tensor, points: Tensor, boxes: Tensor, *convention: Any) -> None:
    box, point = _batch_hits(points, boxes, *convention)
    result.zero_().view(-1).index_fill_(0, point * boxes.shape[1] + box % max(1, boxes.shape[1]), 1)


@kernel("points_in_boxes_part")
def _part(result: Tensor, points: Tensor, boxes: Tensor, *convention: Any) -> None:
    box, point = _batch_hits(points, boxes, *convention)
    result.fill_(-1).view(-1).scatter_reduce_(
        0, point, (box % max(1, boxes.shape[1])).int(), "amin", include_self=False
    )


@kernel("roipoint_indices")
def _sample(result: Tensor, points: Tensor, boxes: Tensor, count: int, *convention: Any) -> None:
    box, point = _batch_hits(points, boxes, *convention)
    starts = torch.searchsorted(box, torch.arange(boxes.shape[0] * boxes.shape[1] + 1, device=box.device))[:, None]
    sizes = starts[1:] - starts[:-1]
    places = (starts[:-1] + torch.arange(count, device=box.device) % sizes.clamp(min=1)).masked_fill(
        sizes == 0, len(point)
    )
    result.copy_(_take(F.pad(point, (0, 1), value=-1), places.flatten()).view(result.shape))
