from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .kernel import chunks, kernel, sum_dtype
from .samples import Batch, pool_into, spread_into, table_of


class _Borders:
    def __init__(self, image: Tensor, boxes: Tensor, pool_size: int) -> None:
        x1, y1, x2, y2 = boxes.to(sum_dtype(image, boxes)).flatten(0, 1).unbind(1)
        self._ends = [
            torch.stack(sides, 1).view(-1, 1)
            for sides in ((y1, y1, y2, y2), (y1, y2, y2, y1), (x1, x1, x2, x2), (x2, x1, x1, x2))
        ]
        self.finite = boxes.isfinite().all(2).view(-1, 1).expand(-1, 4).flatten()
        self._pool_size, self._cells_each = pool_size, 4 * boxes.shape[1]
        self._height, self._width = image.shape[2:]

    def groups(self, numbers_each: int) -> Iterator[tuple[Tensor, int]]:
        for part in chunks(len(self.finite), numbers_each * (self._pool_size + 1)):
            yield torch.arange(part.start, part.stop, device=self.finite.device), self._pool_size + 1

    def batch(self, cells: Tensor, samples: Tensor) -> Batch:
        def walk(start: Tensor, end: Tensor) -> Tensor:
            at = torch.where(samples == self._pool_size, end, start + samples * ((end - start) / self._pool_size))
            return at.masked_fill(~self.finite[cells, None], torch.nan)

        from_y, to_y, from_x, to_x = (ends[cells] for ends in self._ends)
        part = (cells // self._cells_each * 4 + cells % 4)[:, None]
        return Batch(
            walk(from_y, to_y), walk(from_x, to_x), True, part * (self._height * self._width), self._height, self._width
        )


def _parts(image: Tensor) -> Tensor:
    return image.unflatten(1, (4, image.shape[1] // 4)).permute(0, 1, 3, 4, 2)


@kernel("border_align", "border_align_with_argmax", "border_align_select")
def _forward(results: Any, input: Tensor, boxes: Tensor, pool_size: int, _: bool, argmax: Tensor | None = None) -> None:
    pool_into(
        _Borders(input, boxes, pool_size), table_of([_parts(input)]), results, None, argmax, first_sample_leads=True
    )


@kernel("border_align_backward")
def _backward(
    result: Tensor, grad: Tensor, boxes: Tensor, _: Sequence[int], pool_size: int, __: bool, argmax: Tensor
) -> None:
    spread_into(_Borders(result, boxes, pool_size), [_parts(result)], grad, None, argmax)
