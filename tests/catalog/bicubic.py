import math

import torch
from reference import bicubic as reference

import regionops

from .sample import CHANNELS, Sample, bad


def sample(name, shape, to=None, factors=None, size="medium", align_corners=False, antialias=False):
    output_size = to or [math.floor(n * factor) for n, factor in zip(shape[2:], factors, strict=True)]
    return Sample(
        f"bicubic-{name}{'-corners' * align_corners}{'-antialias' * antialias}",
        [shape],
        (),
        lambda x: regionops.upsample_bicubic2d(x, to, factors, align_corners, antialias),
        lambda x, coord_dtype: reference.upsample_bicubic2d(
            x, output_size, align_corners, *(factors or ()), antialias=antialias
        ),
        size,
    )


def samples():
    yield sample("small", (2, 2, 4, 5), (7, 3), size="small")
    for channels in CHANNELS:
        to = [(20, 37), (5, 8), (19, 9), (4, 50)][channels % 4]
        yield sample(f"c{channels}", (2, channels, 9, 21), to, antialias=channels % 3 == 0)
    for antialias in (False, True):
        for align_corners in (False, True):
            options = {"align_corners": align_corners, "antialias": antialias}
            yield sample("up", (1, 3, 37, 18), (70, 47), **options)
            yield sample("down", (1, 3, 70, 47), (31, 11), **options)
            yield sample("factors", (1, 2, 13, 17), factors=(1.7, 0.6), **options)
            yield sample("to-one", (1, 2, 8, 9), (4, 1), **options)
            yield sample("from-one", (1, 2, 1, 1), (5, 6), **options)
        yield sample("same-size-scaled", (1, 1, 8, 8), factors=(1.1, 1.1), antialias=antialias)
        yield sample("same-size", (1, 2, 6, 7), (6, 7), antialias=antialias)
        yield sample("steep", (1, 2, 300, 1300), (5, 8), antialias=antialias)
        yield sample("steep-deep", (1, 17, 40, 130), (3, 8), antialias=antialias)
        yield sample("wide", (1, 3, 3, 700), (5, 1301), antialias=antialias)
        yield sample("busy", (1, 3, 150, 140), (260, 250), size="large", antialias=antialias)
        yield sample("many-planes", (3, 47, 7, 6), (12, 13), antialias=antialias)
    yield sample("narrow-up", (1, 19, 230, 3), (1100, 7))
    yield sample("narrow-down", (1, 19, 1100, 7), (130, 2))
    yield sample("narrow-down", (1, 19, 1100, 7), (130, 2), antialias=True)
    yield sample("same-size", (1, 2, 1, 7), (1, 7), align_corners=True)
    yield sample("many-long-planes", (3, 3, 2, 500), (14, 9))
    yield sample("lopsided", (1, 2, 2, 200), (300, 4))
    yield sample("no-images", (0, 3, 4, 4), (5, 5))


def bad_calls():
    x, call = torch.zeros(1, 2, 4, 4), regionops.upsample_bicubic2d
    yield bad("upsample_bicubic2d: give exactly one of size and scale_factor", call, x)
    yield bad("upsample_bicubic2d: give exactly one", call, x, 2, 2.0)
    yield bad("upsample_bicubic2d: scale_factor must be one or two positive numbers", call, x, scale_factor=-1.0)
    yield bad("upsample_bicubic2d: output_size must be at least 1", call, x, (0, 2))
    yield bad(r"upsample_bicubic2d: input must have shape \[N, C, H, W\]", call, x[0], 2)
    yield bad("upsample_bicubic2d: input must be float16, .* but got uint8", call, x.byte(), 2)
    call = regionops.upsample_bicubic2d_backward
    yield bad(r"grad_output must have shape \[1, 2, 5, 5\], but got \[1, 2, 4, 4\]", call, x, 5, x.shape, False)
    yield bad("upsample_bicubic2d_backward: input_size must have a height", call, x, 4, (1, 2, 0, 4), False)
    yield bad("upsample_bicubic2d_backward: scales_h must be finite", call, x, 4, x.shape, False, math.inf)
