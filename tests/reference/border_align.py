import torch
from torch import Tensor

from .common import F64, pixel_rows, sample, skip_nan


def border_align(
    input: Tensor,
    boxes: Tensor,
    pool_size: int,
    *,
    coord_dtype: torch.dtype = F64,
) -> tuple[Tensor, Tensor]:
    """[N, 4C, H, W] and boxes [N, K, 4] -> values and int32 argmax, both [N, C, K, 4]."""
    if input.shape[1] % 4 or pool_size < 1:
        raise ValueError("channels must be a multiple of 4 and pool_size at least 1")
    x1, y1, x2, y2 = boxes.detach().to(coord_dtype).unbind(-1)

    def walk(origin: Tensor, end: Tensor) -> Tensor:
        step = (end - origin) / pool_size
        # Rounding must not carry the last sample past its corner.
        return torch.stack([origin, *(origin + t * step for t in range(1, pool_size)), end], -1)

    sides = [(x1, y1, x2, y1), (x1, y1, x1, y2), (x2, y2, x1, y2), (x2, y2, x2, y1)]  # from, to
    batch = torch.arange(len(input), device=input.device).view(-1, 1, 1)
    c = input.shape[1] // 4
    values, winners = [], []
    for e, (xa, ya, xb, yb) in enumerate(sides):
        v = sample(pixel_rows(input[:, e * c : (e + 1) * c]), batch, walk(ya, yb), walk(xa, xb))
        where = skip_nan(v).max(2, keepdim=True).indices  # [N, K, 1, C]
        where = where.masked_fill(v[:, :, :1].isnan(), 0)  # nothing beats a leading NaN
        values.append(v.gather(2, where))
        winners.append(where)
    out, argmax = (torch.cat(t, 2).permute(0, 3, 1, 2).contiguous() for t in (values, winners))
    return out, argmax.int()
