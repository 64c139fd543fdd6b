import torch
from reference import border_align as reference

import regionops

from .roi_align import random_rois
from .sample import CHANNELS, Sample, bad


def sample(name, shape, count, pool_size, size="medium", on_grid=True, sides=(0.2, 14.0)):
    boxes = random_rois(name, shape[0] * count, shape, sides)[:, 1:].view(shape[0], count, 4)
    boxes[:, ::5] = boxes[:, ::5].roll(2, -1)  # Inverted.
    if on_grid:
        start, step = (
            (boxes[..., :2] * 4).round() / 4,
            ((boxes[..., 2:] - boxes[..., :2]) / pool_size * 16).round() / 16,
        )
        boxes = torch.cat([start, start + step * pool_size], -1)
    return Sample(
        f"border_align-{name}",
        [shape],
        (boxes,),
        lambda x, boxes: regionops.border_align(x, boxes, pool_size),
        lambda x, boxes, coord_dtype: reference.border_align(x, boxes, pool_size, coord_dtype=coord_dtype)[0],
        size,
        "grid" if on_grid else "distinct",
    )


def samples():
    yield sample("small", (2, 8, 4, 5), 3, 3, "small", on_grid=False, sides=(1, 3))
    for channels in CHANNELS:
        yield sample(f"c{channels}", (2, 4 * channels, 9, 19), 23, 1 + channels % 11)
    yield sample("off-grid", (2, 24, 17, 21), 50, 10, on_grid=False)
    yield sample("wide-argmax", (1, 12, 40, 40), 5, 300, sides=(20, 40))
    yield sample("sparse", (1, 80, 70, 90), 2, 4, sides=(40, 70))
    yield sample("crowd", (1, 8, 40, 37), 1100, 2, sides=(1, 9))
    yield sample("no-boxes", (2, 8, 4, 5), 0, 3)
    yield sample("no-images", (0, 8, 4, 5), 3, 3)
    yield sample("busy", (1, 160, 30, 38), 30 * 38, 10, "large")
    yield sample("busy-long", (1, 48, 60, 45), 500, 10, "large", sides=(10, 55))


def bad_calls():
    x, boxes, call = torch.zeros(1, 8, 4, 4), torch.zeros(1, 3, 4), regionops.border_align
    yield bad("border_align: input must have a multiple of 4 channels, .* but got 6", call, x[:, :6], boxes, 2)
    yield bad(r"border_align: boxes must have shape \[N, K, 4\] .* but got \[3, 4\]", call, x, boxes[0], 2)
    yield bad(r"border_align: boxes must have shape .* but got \[2, 3, 4\]", call, x, boxes.expand(2, 3, 4), 2)
    yield bad("border_align: pool_size must be from 1 to 1024, but got 0", call, x, boxes, 0)
    yield bad("border_align: pool_size must be from 1 to 1024, but got 1025", call, x, boxes, 1025)
    call, grad = torch.ops.regionops.border_align_backward, torch.zeros(1, 2, 3, 4)
    yield bad("border_align_backward: grad_output must have shape", call, x, boxes, x.shape, 2, False, grad.byte())
    yield bad("border_align_backward: argmax must have shape", call, grad, boxes, x.shape, 2, False, x.byte())
