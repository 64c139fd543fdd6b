"""Pools features over lists of points. What the lists name wrongly is skipped."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .kernel import kernel, sum_dtype


class _Lists:
    def __init__(
        self, point_count: int, offsets: Tensor | None, points: Tensor, coords: Tensor | None, size: Sequence[int]
    ) -> None:
        hits = torch.arange(len(points), device=points.device)
        self.voxel_count = len(points) if offsets is None else len(offsets) - 1
        self.voxels, self.counts = hits, torch.ones_like(hits)
        self.skipped = (points < 0) | (points >= point_count)
        if offsets is not None:
            self.voxels = torch.searchsorted(offsets[1:].contiguous(), hits, right=True)
            self.skipped = self.skipped | (self.voxels >= self.voxel_count)
            self.counts = (offsets[1:] - offsets[:-1]).clamp(min=1)
        self.rows, self.misplaced = None, None
        if coords is not None:
            self.rows = torch.zeros_like(self.counts)
            self.misplaced = torch.zeros_like(self.counts, dtype=torch.bool)
            for at, cells in zip(coords.long().unbind(1), size, strict=True):
                self.rows, self.misplaced = self.rows * cells + at, self.misplaced | (at < 0) | (at >= cells)
            self.rows = self.rows.masked_fill(self.misplaced, 0)
        self.voxels, self.points = self.voxels.masked_fill(self.skipped, 0), points.masked_fill(self.skipped, 0)
        self.empty = point_count == 0 or self.voxel_count == 0 or 0 in size

    def values(self, features: Tensor, blank: float) -> Tensor:
        return features.index_select(0, self.points).to(sum_dtype(features)).masked_fill_(self.skipped[:, None], blank)

    def write(self, pooled: Tensor, result: Tensor) -> None:
        if self.rows is None or self.misplaced is None:
            result.copy_(pooled)
        else:
            result.zero_().flatten(0, -2).index_add_(
                0, self.rows, pooled.masked_fill_(self.misplaced[:, None], 0).to(result.dtype)
            )

    def read(self, grad: Tensor) -> Tensor:
        if self.rows is None or self.misplaced is None:
            return grad.to(sum_dtype(grad))
        return (
            grad.flatten(0, -2).index_select(0, self.rows).to(sum_dtype(grad)).masked_fill_(self.misplaced[:, None], 0)
        )


@kernel("voxel_pool")
def _mean(result: Tensor, features: Tensor, *args: Any) -> None:
    lists, winners = _Lists(len(features), *args[:4]), args[4]
    if lists.empty:
        result.zero_()
        return
    values = lists.values(features, 0)
    if winners is not None:
        values.masked_fill_(winners == 0, 0)
    sums = values.new_zeros(lists.voxel_count, values.shape[1]).index_add_(0, lists.voxels, values)
    lists.write(sums if winners is not None else sums.div_(lists.counts[:, None]), result)


@kernel("voxel_max_pool", "voxel_max_pool_with_winners")
def _maximum(results: Any, features: Tensor, *args: Any) -> None:
    lists, results = _Lists(len(features), *args), [results] if isinstance(results, Tensor) else results
    if lists.empty:
        for result in results:
            result.zero_()
        return
    values = lists.values(features, -math.inf).nan_to_num_(-math.inf, math.inf, -math.inf)
    voxels = lists.voxels[:, None].expand(values.shape)
    best = values.new_full((lists.voxel_count, values.shape[1]), -math.inf).scatter_reduce_(0, voxels, values, "amax")
    if len(results) > 1:
        # Of the hits that equal the maximum, the first wins.
        leads = (values == best.index_select(0, lists.voxels)) & (values > -math.inf)
        hits = torch.arange(
            len(values), device=values.device, dtype=torch.int32 if len(values) < 2**31 else torch.int64
        )[:, None]
        claims = torch.where(leads, hits, len(values))
        first = claims.new_full(best.shape, len(values)).scatter_reduce_(0, voxels, claims, "amin")
        results[1].copy_(first.index_select(0, lists.voxels) == hits)
    lists.write(best.masked_fill_(best == -math.inf, 0), results[0])


@kernel("voxel_pool_backward")
def _backward(result: Tensor, grad: Tensor, point_count: int, *args: Any) -> None:
    lists, winners = _Lists(point_count, *args[:4]), args[4]
    if lists.empty:
        result.zero_()
        return
    pooled = lists.read(grad)
    shares = (pooled if winners is not None else pooled / lists.counts[:, None]).index_select(0, lists.voxels)
    shares.masked_fill_(lists.skipped[:, None] if winners is None else lists.skipped[:, None] | (winners == 0), 0)
    result.copy_(shares.new_zeros(result.shape).index_add_(0, lists.points, shares))
