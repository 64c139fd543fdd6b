import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .kernel import CHUNK, kernel, sum_dtype
from .samples import Batch, pool_into, spread_into, table_of


class _Axis:
    """One axis of every box, as in csrc/geometry/roi.h. Samples outside [low, low + span] miss the map."""

    def __init__(
        self, start: Tensor, extent: Tensor, bins: int, ratio: int, low: Tensor, span: Tensor, finite: Tensor
    ) -> None:
        self.start, self.bin, self.low = start, extent / max(bins, 1), low
        self.grid = (torch.full_like(start, ratio) if ratio > 0 else self.bin.ceil().clamp(min=0)).masked_fill(
            ~finite, 0
        )
        enough = (span / (self.bin / self.grid)).ceil() + 4
        self.shortened = self.grid > enough if ratio <= 0 else torch.zeros_like(finite)
        self.visited = torch.where(self.shortened, enough, self.grid).long()

    def at(self, k: Tensor, p: Tensor, i: Tensor) -> Tensor:
        start, size, grid, low = self.start[k], self.bin[k], self.grid[k], self.low[k]
        begin, step, middle = start + p * size, size / grid, i.to(start.dtype) + 0.5
        near = torch.minimum(low - step - (low - begin).fmod(step), start + (p + 1) * size - self.visited[k] * step)
        origin = torch.where(low - begin < step, begin, near)
        return torch.where(self.shortened[k], origin + middle * step, begin + middle * size / grid)


class _Bins:
    def __init__(
        self,
        maps: Sequence[Tensor],
        pooled: Tensor,
        rois: Tensor,
        levels: Tensor | None,
        scales: Sequence[float],
        ratio: int,
        aligned: bool,
        clockwise: bool = False,
    ) -> None:
        rois = rois.to(sum_dtype(pooled, rois))
        level = rois.new_zeros(len(rois), dtype=torch.int64) if levels is None else levels.long()
        finite = (
            (rois[:, 0] > -1) & (rois[:, 0] < len(maps[0])) & (level >= 0) & (level < len(maps)) & (len(maps[0]) > 0)
        )
        level = level.masked_fill(~finite, 0)
        starts = itertools.accumulate((len(x) * x.shape[2] * x.shape[3] for x in maps), initial=0)
        sizes = [[start, *x.shape[2:]] for start, x in zip(starts, maps, strict=False)]
        first_row, self._height, self._width = torch.tensor(sizes).to(rois.device)[level].unbind(1)
        self._first_row = first_row + rois[:, 0].masked_fill(~finite, 0).long() * self._height * self._width

        scale, shift = torch.tensor(scales, dtype=rois.dtype).to(rois.device)[level, None], 0.5 if aligned else 0.0
        start, extent = rois[:, 1:3] * scale - shift, rois[:, 3:5] * scale
        span = torch.stack([self._width, self._height], 1).to(rois.dtype) + 1
        low = torch.full_like(span, -1)
        self._pose = None
        if rois.shape[1] == 5:
            extent = extent - shift - start
        finite = finite & start.isfinite().all(1) & extent.isfinite().all(1) & rois[:, -1].isfinite()
        extent = extent if aligned else extent.clamp(min=1)
        if rois.shape[1] == 6:
            angle = -rois[:, 5] if clockwise else rois[:, 5]
            cos, sin = angle.cos(), angle.sin()
            self._pose = start[:, 0], start[:, 1], cos, sin
            x, y = (span / 2 - 1 - start).unbind(1)
            span = (span * span).sum(1, keepdim=True).sqrt().expand(-1, 2)
            start, low = -extent / 2, torch.stack([x * cos - y * sin, y * cos + x * sin], 1) - span / 2

        self._down, self._across = pooled.shape[2:]
        self._x, self._y = (
            _Axis(start[:, i], extent[:, i], bins, ratio, low[:, i], span[:, i], finite)
            for i, bins in enumerate((self._across, self._down))
        )
        self._ratio, self._bins = ratio, self._down * self._across
        self.finite = finite[:, None].expand(-1, self._bins).flatten()
        self.weight = (
            (1 / (self._y.grid * self._x.grid).clamp(min=1))
            .to(sum_dtype(pooled))[:, None]
            .expand(-1, self._bins)
            .flatten()
        )

    def groups(self, numbers_each: int) -> Iterator[tuple[Tensor, int]]:
        # Boxes with like numbers of samples go together. Only adaptive sampling has to ask the device for them.
        order, counts = None, [self._ratio**2] * len(self._first_row)
        if self._ratio <= 0:
            samples, order = (self._y.visited * self._x.visited).sort(descending=True)
            counts = samples.tolist()
        first = 0
        while first < len(self.finite):
            count = counts[first // self._bins]
            end = min(first + max(1, CHUNK // (numbers_each * max(count, 1))), len(self.finite))
            cells = torch.arange(first, end, device=self.finite.device)
            yield cells if order is None else order[cells // self._bins] * self._bins + cells % self._bins, count
            first = end

    def batch(self, cells: Tensor, samples: Tensor) -> Batch:
        k, cell = (cells // self._bins)[:, None], (cells % self._bins)[:, None]
        across = self._x.visited[k]
        i, j = samples // across.clamp(min=1), samples % across.clamp(min=1)
        y, x = self._y.at(k, cell // self._across, i), self._x.at(k, cell % self._across, j)
        if self._pose is not None:
            cx, cy, cos, sin = (values[k] for values in self._pose)
            y, x = y * cos - x * sin + cy, y * sin + x * cos + cx
        return Batch(y, x, samples < self._y.visited[k] * across, self._first_row[k], self._height[k], self._width[k])


def _pixels(maps: Sequence[Tensor]) -> list[Tensor]:
    return [x.permute(0, 2, 3, 1) for x in maps]


def _pool(result: Tensor, maps: Sequence[Tensor], *boxes: Any, argmax: Tensor | None = None) -> None:
    bins = _Bins(maps, result, *boxes)
    pool_into(bins, table_of(_pixels(maps)), result, bins.weight if argmax is None else None, argmax)


def _spread(maps: Sequence[Tensor], grad: Tensor, *boxes: Any, argmax: Tensor | None = None) -> None:
    bins = _Bins(maps, grad, *boxes)
    spread_into(bins, _pixels(maps), grad, bins.weight if argmax is None else None, argmax)


@kernel("roi_align")
def _mean(result: Tensor, input: Tensor, rois: Tensor, _: Any, scale: float, *rest: Any) -> None:
    _pool(result, [input], rois, None, [scale], *rest[:2], argmax=rest[-1])


@kernel("roi_align_backward")
def _mean_backward(result: Tensor, grad: Tensor, rois: Tensor, _: Any, scale: float, *rest: Any) -> None:
    _spread([result], grad, rois, None, [scale], *rest[:2], argmax=rest[-1])


@kernel("roi_align_max", "roi_align_max_with_argmax")
def _maximum(results: Any, input: Tensor, rois: Tensor, _: Any, scale: float, *rest: Any) -> None:
    pooled = results if isinstance(results, Tensor) else results[0]
    pool_into(_Bins([input], pooled, rois, None, [scale], *rest[:2]), table_of(_pixels([input])), results)


@kernel("roi_align_rotated")
def _rotated(result: Tensor, input: Tensor, rois: Tensor, _: Any, scale: float, *rest: Any) -> None:
    _pool(result, [input], rois, None, [scale], *rest[:3])


@kernel("roi_align_rotated_backward")
def _rotated_backward(result: Tensor, grad: Tensor, rois: Tensor, _: Any, scale: float, *rest: Any) -> None:
    _spread([result], grad, rois, None, [scale], *rest[:3])


@kernel("multiscale_roi_align")
def _pyramid(result: Tensor, features: Sequence[Tensor], rois: Tensor, levels: Tensor, _: Any, *rest: Any) -> None:
    _pool(result, features, rois, levels, *rest[:3])


@kernel("multiscale_roi_align_backward")
def _pyramid_backward(
    results: Sequence[Tensor], grad: Tensor, rois: Tensor, levels: Tensor, _: Any, *rest: Any
) -> None:
    _spread(results, grad, rois, levels, *rest[:3])


def assign_levels(rois: Tensor, scales: Sequence[float], canonical_scale: float, canonical_level: int) -> Tensor:
    _, x1, y1, x2, y2 = rois.to(sum_dtype(rois)).unbind(1)
    side = ((x2 - x1) * (y2 - y1)).nan_to_num(0).clamp(min=0).sqrt()
    level = (canonical_level + (side / canonical_scale).log2() + 1e-6).floor() - round(-math.log2(scales[0]))
    return level.clamp(0, len(scales) - 1).long()


kernel("roi_levels")(lambda _, *args: assign_levels(*args))
