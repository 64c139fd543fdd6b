import math
from functools import partial

import torch
from reference import roi_align as reference

import regionops

from .sample import CHANNELS, Sample, bad, seeded, uniform


def random_rois(name, count, shape, sides=(0.2, 14.0), scale=1.0):
    """Some of them hang over the edge, and some miss the map."""
    batch, _, height, width = shape
    generator = seeded(name)
    centre = uniform(generator, -0.15, 1.15, count, 2) * torch.tensor([width, height])
    half = uniform(generator, *sides, count, 2) / 2
    image = torch.randint(max(batch, 1), (count, 1), generator=generator)
    return torch.cat([image, (centre - half) / scale, (centre + half) / scale], 1)


def rotate(rois):
    angle = uniform(seeded("angle"), -math.pi, math.pi, len(rois), 1)
    return torch.cat([rois[:, :1], (rois[:, 1:3] + rois[:, 3:]) / 2, rois[:, 3:] - rois[:, 1:3], angle], 1)


def upright(name, shape, rois, output_size, size="medium", values=None, **options):
    options["output_size"] = output_size
    values = values or ("distinct" if options.get("mode") == "max" else "noise")
    ours, theirs = partial(regionops.roi_align, **options), partial(reference.roi_align, **options)
    return Sample(f"roi_align-{name}", [shape], (rois,), ours, theirs, size, values)


def rotated(name, shape, rois, output_size, size="medium", **options):
    options["output_size"] = output_size
    ours, theirs = partial(regionops.roi_align_rotated, **options), partial(reference.roi_align_rotated, **options)
    return Sample(f"roi_align_rotated-{name}", [shape], (rotate(rois),), ours, theirs, size)


def pyramid(name, channels, sides, count, size="medium", given=False, **options):
    shapes = [(2, channels, side, side + 3) for side in sides]
    scales = [2.0 ** -(2 + level) for level in range(len(sides))]
    rois = random_rois(name, count, (2, channels, 4 * sides[0], 4 * sides[0]), (2, 6 * sides[0]))
    rule = {"canonical_scale": 4 * sides[0], "canonical_level": 4}
    levels = reference.assign_levels(rois[:, 1:], 2, 1 + len(sides), **rule)
    if given:
        levels = torch.arange(count) % (len(sides) - 1)  # The last map goes unused.

    def ours(*args):
        chosen = {"levels": args[-1]} if given else rule
        return regionops.multiscale_roi_align(args[: len(sides)], args[-2], 3, scales, **options, **chosen)

    def theirs(*args, coord_dtype):
        return reference.multiscale_roi_align(args[:-2], *args[-2:], scales, 3, **options, coord_dtype=coord_dtype)

    return Sample(f"multiscale_roi_align-{name}", shapes, (rois, levels), ours, theirs, size)


DEGENERATE = torch.tensor(
    [
        [0, 3, 3, 3, 3],
        [0, 6, 1, 2, 5],
        [1, 6, 7, 2, 1],
        [0, -1, -1, 13, 11],
        [1, -40, -30, -20, -10],
        [1, -90, -70, 120, 80],
        [0.9, 0, 0, 0.01, 11],
        [-0.5, 12, 10, 14, 12],
    ]
)


def samples():
    tiny = (2, 2, 5, 6)
    few = random_rois("few", 4, tiny, (1, 5))
    yield upright("small", tiny, few, (2, 3), "small", aligned=True)
    yield upright("max-small", tiny, few, (2, 3), "small", sampling_ratio=2, mode="max")
    yield rotated("small", tiny, few, (2, 3), "small")
    yield pyramid("small", 2, (6, 3), 5, "small")
    for channels in CHANNELS:
        shape = (2, channels, 11, 19)
        rois = random_rois(str(channels), 13, shape)
        options = {"sampling_ratio": channels % 3, "aligned": channels % 2 == 0}
        yield upright(f"c{channels}", shape, rois, (4, 5), **options)
        yield upright(f"max-c{channels}", shape, rois, (4, 5), mode="max", **options)
        yield rotated(f"c{channels}", shape, rois, (4, 5), clockwise=channels % 4 == 1, **options)
    for ratio in (0, 2):
        for aligned in (False, True):
            name, options = f"degenerate-{ratio}-{aligned}", {"sampling_ratio": ratio, "aligned": aligned}
            yield upright(name, (2, 5, 11, 13), DEGENERATE, (2, 3), **options)
            yield rotated(name, (2, 5, 11, 13), DEGENERATE, (2, 3), **options)
        on_grid = (random_rois("grid", 12, (1, 9, 8, 8), (1, 4)) * 2).round() / 2
        yield upright(f"max-ties-{ratio}", (1, 9, 8, 8), on_grid, 4, values="grid", sampling_ratio=ratio, mode="max")
    yield upright("max-long-bins", (2, 5, 11, 13), DEGENERATE[5:6], 2, mode="max")
    yield upright(
        "max-wide-argmax", (1, 3, 9, 9), torch.tensor([[0, 1.1, 1.2, 7.3, 7.4]]), 2, sampling_ratio=17, mode="max"
    )
    deep = (2, 70, 11, 19)
    yield upright("max-many-samples", deep, random_rois("deep", 3, deep), (3, 6), sampling_ratio=8, mode="max")
    sparse = (1, 20, 90, 130)
    for name, make in {"": upright, "max-": partial(upright, mode="max"), "rotated": rotated}.items():
        yield make(f"{name}sparse", sparse, random_rois("sparse", 2, sparse, (70, 120)), 3, sampling_ratio=2)
        yield make(f"{name}one-pixel", (1, 4, 1, 1), torch.tensor([[0, -0.3, 0.1, 0.6, 0.9]]), 1, sampling_ratio=1)
        yield make(f"{name}no-boxes", tiny, torch.zeros(0, 5), 3)
        yield make(f"{name}no-bins", tiny, few, (0, 2))
        yield make(f"{name}no-channels", (2, 0, 5, 6), few, 2)
        busy = (2, 40, 50, 60)
        yield make(
            f"{name}busy",
            busy,
            random_rois("busy", 90, busy, (3, 30), 0.25),
            7,
            "large",
            spatial_scale=0.25,
            sampling_ratio=2,
        )
    yield upright("long-bins", sparse, torch.tensor([[0, 3.3, 5.1, 120.7, 80.2], [0, 1, 2, 9, 9]]), (2, 3))
    for channels in (3, 136):
        shape = (1, channels, 30, 21)
        yield upright(f"crowd-c{channels}", shape, random_rois("crowd", 60 + 4100 * (channels == 3), shape, (1, 9)), 2)
    mask = (1, 1, 150, 170)
    yield upright("mask", mask, random_rois("mask", 24, mask, (20, 160)), 28, "large", aligned=True)
    photo = (2, 3, 60, 170)
    yield upright("crops", photo, random_rois("crops", 3, photo, (40, 160)), (3, 5))
    yield upright("many-bins", (1, 18, 40, 50), random_rois("bins", 2, (1, 18, 40, 50), (30, 50)), (70, 90))
    yield pyramid("computed", 19, (24, 12, 6, 3), 60, "large", sampling_ratio=2)
    yield pyramid("given", 5, (9, 7, 4), 11, given=True, aligned=True)


def bad_calls():
    x, rois, call = torch.zeros(1, 2, 4, 4), torch.zeros(1, 5), regionops.roi_align
    yield bad(r"roi_align: input must have shape \[N, C, H, W\], but got \[1, 1, 2, 4, 4\]", call, x[None], rois, 2)
    yield bad("roi_align: input must have a height and width of at least 1, but got 0 x 4", call, x[:, :, :0], rois, 2)
    yield bad("roi_align: input must be float16, bfloat16, float32 or float64, but got int32", call, x.int(), rois, 2)
    yield bad(r"roi_align: rois must have shape \[K, 5\] .* but got \[1, 4\]", call, x, rois[:, :4], 2)
    yield bad("roi_align: rois must be float16, .* but got int64", call, x, rois.long(), 2)
    yield bad(r"roi_align: boxes\[1\] must be a tensor of shape \[L, 4\]", call, x, [rois[:, 1:], rois], 2)
    yield bad(r"roi_align: output_size must be at least 0 .* but got \[-1\]", call, x, rois, -1)
    yield bad("roi_align: output_size must be one int or 2 ints", call, x, rois, (1, 2, 3))
    yield bad("roi_align: output_size must have at most", call, x, rois, 2**20)
    yield bad("roi_align: sampling_ratio must be at most 1024, but got 65536", call, x, rois, 2, 1.0, 65536)
    yield bad("roi_align: spatial_scale must be finite", call, x, rois, 2, math.nan)
    yield bad("roi_align: mode must be 'avg' or 'max', but got 'sum'", call, x, rois, 2, mode="sum")
    yield bad(r"roi_align_rotated: rois must have shape \[K, 6\]", regionops.roi_align_rotated, x, rois, 2)
    call = regionops.multiscale_roi_align
    yield bad("multiscale_roi_align: features must be a list", call, [], rois, 2, [])
    yield bad("scales must have one entry for each of the 2 feature maps", call, [x, x], rois, 2, [1.0])
    yield bad("scales must halve from each map to the next", call, [x, x], rois, 2, [0.25, 0.5])
    yield bad("every feature map must have shape", call, [x, x[:, :1]], rois, 2, [0.5, 0.25])
    yield bad("every feature map must be float32, but got float16", call, [x, x.half()], rois, 2, [0.5, 0.25])
    yield bad(r"levels must have shape \[K\]", call, [x], rois, 2, [1.0], levels=torch.zeros(2).long())
    yield bad("levels must be uint8, int16, int32 or int64", call, [x], rois, 2, [1.0], levels=torch.zeros(1))
    call = torch.ops.regionops.roi_align_backward
    yield bad("roi_align_backward: grad_output must have shape", call, x, rois, [1, 3, 4, 4], 1.0, 2, True)
    yield bad(r"roi_align_backward: input_size must be \[N, C, H, W\]", call, x, rois, [2, 4, 4], 1.0, 2, True)
    yield bad("roi_align_backward: argmax must be uint8", call, x, rois, [1, 2, 4, 4], 1.0, 2, True, False, x.long())
