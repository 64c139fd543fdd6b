import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .common import F64, IntArg, ints


def pooled_length(n: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> int:
    """Output length of one pooled axis; raises ValueError on invalid arguments."""
    if min(n, kernel, stride, dilation) < 1 or not 0 <= padding <= kernel // 2:
        raise ValueError("invalid pooling arguments")
    slack = n + 2 * padding - dilation * (kernel - 1) - 1
    length = (-(-slack // stride) if ceil_mode else slack // stride) + 1
    if ceil_mode and (length - 1) * stride >= n + padding:
        length -= 1
    if length < 1:
        raise ValueError("output would be empty")
    return length


def max_pool2d_with_indices(
    input: Tensor,
    kernel_size: IntArg,
    stride: IntArg = (),
    padding: IntArg = 0,
    dilation: IntArg = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """[(N,) C, H, W] -> values and int64 h * W + w; (-inf, -1) for a window with no pixel."""
    k, p, d = (ints(v, 2) for v in (kernel_size, padding, dilation))
    s = ints(stride, 2) if isinstance(stride, int) or len(stride) else k
    h, w = input.shape[-2:]
    top, left = (
        torch.arange(pooled_length(n, k[a], s[a], p[a], d[a], ceil_mode), device=input.device) * s[a] - p[a]
        for a, n in enumerate((h, w))
    )
    flat = input.to(F64).flatten(-2)
    best = flat.new_full((*flat.shape[:-1], len(top), len(left)), -math.inf)
    index = torch.full_like(best, -1, dtype=torch.long)
    for i in range(k[0]):
        for j in range(k[1]):
            y, x = top[:, None] + i * d[0], left + j * d[1]
            real = (y >= 0) & (y < h) & (x >= 0) & (x < w)
            at = torch.where(real, y * w + x, 0)
            value = flat.detach()[..., at]
            take = real & ((index < 0) | (value > best) | value.isnan())
            best, index = torch.where(take, value, best), torch.where(take, at, index)
    out = flat.gather(-1, index.clamp(min=0).flatten(-2)).view(index.shape)
    return out.masked_fill(index < 0, -math.inf), index


def max_pool2d_with_indices_backward(grad_output: Tensor, input_size: Sequence[int], indices: Tensor) -> Tensor:
    """Add each output gradient to the pixel its index names; -1 names none."""
    grad = grad_output.to(F64).masked_fill(indices < 0, 0).flatten(-2)
    flat = grad.new_zeros(*input_size[:-2], input_size[-2] * input_size[-1])
    return flat.scatter_add(-1, indices.clamp(min=0).flatten(-2), grad).view(*input_size)
