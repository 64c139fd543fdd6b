import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .common import F64


def _cubic(distance: Tensor, a: float) -> Tensor:
    """The cubic convolution kernel with parameter ``a``."""
    d = distance.abs()
    near = (a + 2) * d**3 - (a + 3) * d**2 + 1
    far = a * (d - 1) * (d - 2) ** 2
    return torch.where(d <= 1, near, torch.where(d < 2, far, 0.0))


def _cubic_taps(
    n_in: int, n_out: int, align_corners: bool, scale: float | None, antialias: bool, coord_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Source indices and weights, both [n_out, taps], of one axis."""
    if align_corners:
        ratio = (n_in - 1) / (n_out - 1) if n_out > 1 else 0.0
    else:
        ratio = 1 / scale if scale is not None and scale > 0 else n_in / n_out
    r = torch.tensor(ratio, dtype=coord_dtype)
    o = torch.arange(n_out, dtype=coord_dtype)[:, None]
    if not antialias:
        u = (r * o if align_corners else r * (o + 0.5) - 0.5).to(F64)
        j = u.floor() + torch.arange(-1, 3)
        return j.long().clamp(0, n_in - 1), _cubic(u - j, -0.75)
    centre, stretch = (r * (o + 0.5)).to(F64), max(r.item(), 1.0)
    first = (centre - 2 * stretch + 0.5).floor().clamp(min=0)
    end = (centre + 2 * stretch + 0.5).floor().clamp(max=n_in)
    j = first + torch.arange(math.ceil(4 * stretch) + 1)
    weight = torch.where(j < end, _cubic((j + 0.5 - centre) / stretch, -0.5), 0.0)
    total = weight.sum(1, keepdim=True)
    return torch.minimum(j, end - 1).long(), weight / total.masked_fill(total == 0, 1)


def upsample_bicubic2d(
    input: Tensor,
    output_size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
    *,
    antialias: bool = False,
    coord_dtype: torch.dtype = F64,
) -> Tensor:
    """[N, C, H, W] -> [N, C, OH, OW]; equal sizes get no special treatment."""
    out = input.to(F64)
    for n_out, scale in ((output_size[1], scales_w), (output_size[0], scales_h)):
        index, weight = _cubic_taps(out.shape[-1], n_out, align_corners, scale, antialias, coord_dtype)
        out = (out[..., index] * weight.to(out.device)).sum(-1).mT
    return out.contiguous()


def upsample_bicubic2d_backward(
    grad_output: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
    *,
    antialias: bool = False,
    coord_dtype: torch.dtype = F64,
) -> Tensor:
    """The transpose of upsample_bicubic2d, applied to ``grad_output``."""
    with torch.enable_grad():
        x = grad_output.new_zeros(tuple(input_size), dtype=F64).requires_grad_()
        y = upsample_bicubic2d(
            x, output_size, align_corners, scales_h, scales_w, antialias=antialias, coord_dtype=coord_dtype
        )
        return torch.autograd.grad(y, x, grad_output.to(F64))[0].contiguous()
