import math
from collections.abc import Sequence

import torch
from torch import Tensor

F64 = torch.float64
IntArg = int | Sequence[int]


def ints(value: IntArg, n: int) -> tuple[int, ...]:
    """Expand an int or a one-element list to ``n`` ints."""
    items = (value,) if isinstance(value, int) else tuple(value)
    if len(items) not in (1, n):
        raise ValueError(f"expected 1 or {n} ints, got {len(items)}")
    return items * n if len(items) == 1 else items


def skip_nan(values: Tensor) -> Tensor:
    """Detached copy in which NaN can never win a maximum."""
    return values.detach().masked_fill(values.isnan(), -math.inf)


def pixel_rows(image: Tensor) -> Tensor:
    """[N, C, H, W] -> float64 [N, H, W, C]."""
    return image.to(F64).permute(0, 2, 3, 1).contiguous()


def _axis_taps(u: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The two (index, weight) pairs of coordinate ``u`` on one axis."""
    u = u.to(F64).nan_to_num(0.0).clamp(0, size - 1)
    low = u.floor()
    frac = u - low
    return [(low.long(), 1 - frac), ((low.long() + 1).clamp(max=size - 1), frac)]


def sample(rows: Tensor, batch: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear samples [..., C] of ``rows`` [N, H, W, C]; zero outside [-1, H] x [-1, W]."""
    n, h, w, c = rows.shape
    batch, y, x = torch.broadcast_tensors(batch, y, x)
    table = rows.view(n * h * w, c)
    total = None
    for iy, wy in _axis_taps(y, h):
        for ix, wx in _axis_taps(x, w):
            pixels = table.index_select(0, ((batch * h + iy) * w + ix).flatten())
            term = pixels.view(*y.shape, c) * (wy * wx)[..., None]
            total = term if total is None else total + term
    assert total is not None
    live = (y >= -1) & (y <= h) & (x >= -1) & (x <= w)
    return torch.where(live[..., None], total, 0.0)
