"""Pools bilinear samples, for many output pixels ("cells") at a time, from a table with a row for each map pixel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel import CHUNK, sum_dtype


@dataclass
class Batch:
    """Some samples of some cells. `y`, `x` and `live` are [cells, samples], and the rest [cells, 1] or numbers."""

    y: Tensor
    x: Tensor
    live: Tensor | bool
    first_row: Tensor
    height: Tensor | int
    width: Tensor | int


class Cells(Protocol):
    finite: Tensor  # For each cell.

    def groups(self, numbers_each: int) -> Iterator[tuple[Tensor, int]]:
        """The numbers of some cells, and how many samples to take of each."""

    def batch(self, cells: Tensor, samples: Tensor) -> Batch: ...


def table_of(maps: Sequence[Tensor]) -> Tensor:
    """[pixels + 1, C], from maps [..., H, W, C]. The last row is zero, for samples that miss."""
    sizes = [math.prod(x.shape[:-1]) for x in maps]
    table = maps[0].new_empty(sum(sizes) + 1, maps[0].shape[-1], dtype=sum_dtype(maps[0]))
    for rows, x in zip(table[:-1].split(sizes), maps, strict=True):
        rows.view(x.shape).copy_(x)
    table[-1].zero_()
    return table


def empty_table(maps: Sequence[Tensor]) -> Tensor:
    return maps[0].new_zeros(
        sum(math.prod(x.shape[:-1]) for x in maps) + 1, maps[0].shape[-1], dtype=sum_dtype(maps[0])
    )


def copy_table(table: Tensor, maps: Sequence[Tensor]) -> None:
    for rows, x in zip(table[:-1].split([math.prod(x.shape[:-1]) for x in maps]), maps, strict=True):
        x.copy_(rows.view(x.shape))


def _axis(at: Tensor, size: Tensor | int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inside = (at >= -1) & (at <= size)
    at = torch.where(inside, at, 0).clamp(min=0).clamp(max=size - 1)
    low = at.floor()
    return low.long(), (low.long() + 1).clamp(max=size - 1), at - low, inside


def _taps(batch: Batch, table: Tensor) -> tuple[Tensor, Tensor]:
    """Rows and weights, both [cells, samples, 4]."""
    top, bottom, fy, inside_y = _axis(batch.y, batch.height)
    left, right, fx, inside_x = _axis(batch.x, batch.width)
    fy, fx = fy.to(table.dtype), fx.to(table.dtype)
    top, bottom = batch.first_row + top * batch.width, batch.first_row + bottom * batch.width
    rows = torch.stack([top + left, top + right, bottom + left, bottom + right], -1)
    weights = torch.stack([(1 - fy) * (1 - fx), (1 - fy) * fx, fy * (1 - fx), fy * fx], -1)
    return torch.where((inside_y & inside_x & batch.live)[..., None], rows, len(table) - 1), weights


def _batches(cells: Cells, numbers: Tensor, count: int, table: Tensor) -> Iterator[tuple[int, Batch, Tensor, Tensor]]:
    step = max(1, CHUNK // _numbers_each(table))
    for first in range(0, count, step):
        batch = cells.batch(numbers, torch.arange(first, min(first + step, count), device=table.device))
        yield first, batch, *_taps(batch, table)


def _numbers_each(table: Tensor) -> int:
    return table.shape[1] + 32  # A sample's value and geometry.


def _weighted_sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)


def _winning_taps(
    winners: Tensor, first: int, rows: Tensor, weights: Tensor, miss: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each of the four corners, the row and weight of every channel's winner."""
    place = winners - first
    absent = (place < 0) | (place >= rows.shape[1])
    place = place.masked_fill(absent, rows.shape[1])
    rows, weights = F.pad(rows, (0, 0, 0, 1), value=miss), F.pad(weights, (0, 0, 0, 1))
    return ((rows[..., corner].gather(1, place), weights[..., corner].gather(1, place)) for corner in range(4))


def pool(cells: Cells, table: Tensor, out: Tensor, weight: Tensor | None, argmax: Tensor | None) -> None:
    """Fills out [cells, C] with the samples that `argmax` names, or else with `weight` times their sum."""
    for numbers, count in cells.groups(_numbers_each(table)):
        total = table.new_zeros(len(numbers), table.shape[1])
        for first, _, rows, weights in _batches(cells, numbers, count, table):
            if argmax is None:
                total += _weighted_sums(table, rows.flatten(1), weights.flatten(1))
                continue
            for row, share in _winning_taps(argmax[numbers].long(), first, rows, weights, len(table) - 1):
                total += table.gather(0, row) * share
        _store(cells, numbers, total if weight is None else total * weight[numbers, None], out)


def pool_maximum(cells: Cells, table: Tensor, out: Tensor, argmax: Tensor | None, first_sample_leads: bool) -> None:
    for numbers, count in cells.groups(_numbers_each(table)):
        best = table.new_full((len(numbers), table.shape[1]), -math.inf)
        winner = torch.full_like(best, -1, dtype=torch.int64)
        for first, batch, rows, weights in _batches(cells, numbers, count, table):
            values = _weighted_sums(table, rows.view(-1, 4), weights.view(-1, 4)).view(*rows.shape[:2], -1)
            if first == 0 and first_sample_leads:
                best, winner = values[:, 0].clone(), torch.zeros_like(winner)
            values.nan_to_num_(-math.inf, math.inf, -math.inf)
            if isinstance(batch.live, Tensor):
                values.masked_fill_(~batch.live[..., None], -math.inf)
            largest = values.amax(1)
            # Devices differ in which of equal maxima they report.
            countdown = torch.arange(values.shape[1], 0, -1, device=table.device, dtype=table.dtype)[:, None]
            place = first + values.shape[1] - (values.eq_(largest[:, None]).mul_(countdown)).amax(1).long()
            better = largest > best
            best, winner = torch.where(better, largest, best), torch.where(better, place, winner)
        _store(cells, numbers, best.masked_fill(winner < 0, 0), out)
        if argmax is not None:
            none = 255 if argmax.dtype == torch.uint8 else -1
            argmax[numbers] = winner.masked_fill((winner < 0) | ~cells.finite[numbers, None], none).to(argmax.dtype)


def spread(cells: Cells, table: Tensor, grad: Tensor, weight: Tensor | None, argmax: Tensor | None) -> None:
    """Adds the transpose of `pool` to the table."""
    for numbers, count in cells.groups(_numbers_each(table)):
        own = grad[numbers].to(table.dtype)
        own = own if weight is None else own * weight[numbers, None]
        for first, _, rows, weights in _batches(cells, numbers, count, table):
            if argmax is not None:
                for row, share in _winning_taps(argmax[numbers].long(), first, rows, weights, len(table) - 1):
                    table.scatter_add_(0, row, own * share)
                continue
            for corner in range(4):
                table.index_add_(
                    0, rows[..., corner].flatten(), (own[:, None] * weights[..., corner, None]).flatten(0, 1)
                )


def _store(cells: Cells, numbers: Tensor, values: Tensor, out: Tensor) -> None:
    out[numbers] = values.masked_fill(~cells.finite[numbers, None], math.nan).to(out.dtype)


def by_cell(image: Tensor) -> Tensor:
    """[N, C, H, W] as [N * H * W, C]."""
    return image.permute(0, 2, 3, 1).flatten(0, 2)


def copy_cells(cells: Tensor, image: Tensor) -> None:
    target = image.permute(0, 2, 3, 1)
    target.copy_(cells.view(target.shape))


def pool_into(
    cells: Cells,
    table: Tensor,
    results: Tensor | Sequence[Tensor],
    weight: Tensor | None = None,
    argmax: Tensor | None = None,
    first_sample_leads: bool = False,
) -> None:
    """Fills images. With neither `weight` nor `argmax` it takes the maximum, and a second result gets its argmax."""
    images = [results] if isinstance(results, Tensor) else results
    if images[0].numel() == 0:
        return
    flat = [image.new_empty(len(cells.finite), image.shape[1]) for image in images]
    if weight is None and argmax is None:
        pool_maximum(cells, table, flat[0], flat[1] if len(flat) > 1 else None, first_sample_leads)
    else:
        pool(cells, table, flat[0], weight, None if argmax is None else by_cell(argmax))
    for values, image in zip(flat, images, strict=True):
        copy_cells(values, image)


def spread_into(
    cells: Cells, maps: Sequence[Tensor], grad: Tensor, weight: Tensor | None, argmax: Tensor | None
) -> None:
    table = empty_table(maps)
    if grad.numel() > 0:
        spread(cells, table, by_cell(grad), weight, None if argmax is None else by_cell(argmax))
    copy_table(table, maps)
