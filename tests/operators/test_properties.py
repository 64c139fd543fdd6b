"""Random shapes, strides, arguments and special values give the reference's answer or a clear error."""

import math
import os

import pytest
import torch
from helpers import assert_matches, assert_same, channels_last, noise, on_device, threads
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import bicubic, border_align, max_pool, point_cloud, roi_align

import regionops

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("REGIONOPS_TEST_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
F32 = {"coord_dtype": torch.float32}
ARRANGEMENTS = [
    torch.clone,
    channels_last,
    lambda x: x.mT.contiguous().mT,
    lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
]
channels = st.sampled_from([1, 2, 3, 5, 8, 16, 19, 40])
sides = st.integers(1, 12) | st.integers(1, 80)
coordinates = (
    st.sampled_from([-1.0, 0.0, 0.5]) | st.integers(-40, 400).map(lambda n: n / 4) | st.floats(-20, 60, width=32)
)


def pairs(strategy):
    return st.tuples(strategy, strategy)


@st.composite
def images(draw, groups=1, specials=()):
    """Values that are exact in every dtype."""
    shape = (draw(st.integers(1, 2)), groups * draw(channels), draw(sides), draw(sides))
    x = (noise(*shape, seed=draw(st.integers(0, 99))).cpu() * 4).round() / 4
    for value in draw(st.lists(st.sampled_from(specials), max_size=3)) if specials else ():
        x[x == draw(st.integers(-4, 4)) / 4] = value
    return draw(st.sampled_from(ARRANGEMENTS))(on_device(x.to(draw(st.sampled_from([torch.float32, torch.bfloat16])))))


def check(ours, reference, x, *geometry):
    before = [t.clone() for t in (x, *geometry)]
    x = x.detach().requires_grad_()
    output = ours(x, *geometry)
    assert_matches(output, reference(*(t.detach().cpu() for t in (x, *geometry))))
    grad = noise(*output.shape, dtype=x.dtype)
    (back,) = torch.autograd.grad(output, x, grad)
    with threads(3):
        again = ours(x, *geometry)
        assert_same((again, *torch.autograd.grad(again, x, grad)), (output, back))
    assert_same([x, *geometry], before)
    if x.dtype == torch.float32:
        probe = noise(*x.shape, seed=1)
        tangent = torch.func.jvp(lambda x: ours(x, *geometry), (x.detach().contiguous(),), (probe,))[1]
        left, right = (tangent.cpu().double() * grad.cpu()), (back.cpu().double() * probe.cpu())
        assert abs(left.sum() - right.sum()) <= 1e-5 * (1 + left.abs().sum())


@seeded
@given(
    images(),
    st.lists(st.tuples(*[coordinates] * 5), max_size=6),
    pairs(st.integers(1, 19)),
    st.integers(0, 3),
    st.booleans(),
    st.sampled_from(["avg", "max", "rotated"]),
)
def test_roi_align(x, boxes, size, ratio, aligned, mode):
    rois = torch.tensor([[k % len(x), *box] for k, box in enumerate(boxes)]).view(-1, 6)
    if mode == "rotated":
        rois[:, 1:3] += 0.0123  # A cosine that is one bit off must not carry a sample over the edge.
        check(
            lambda *t: regionops.roi_align_rotated(*t, size, 0.5, ratio, aligned),
            lambda *t: roi_align.roi_align_rotated(*t, size, 0.5, ratio, aligned, **F32),
            x,
            on_device(rois),
        )
    else:
        check(
            lambda *t: regionops.roi_align(*t, size, 0.5, ratio, aligned, mode=mode),
            lambda *t: roi_align.roi_align(*t, size, 0.5, ratio, aligned, mode, **F32),
            x,
            on_device(rois[:, :5]),
        )


@seeded
@given(images(groups=4), st.lists(st.tuples(*[coordinates] * 4), max_size=20), st.integers(1, 40))
def test_border_align(x, boxes, pool_size):
    boxes = on_device(torch.tensor(boxes).view(1, -1, 4) if boxes else torch.zeros(1, 0, 4)).expand(len(x), -1, -1)
    check(
        lambda *t: regionops.border_align(*t, pool_size),
        lambda *t: border_align.border_align(*t, pool_size, **F32)[0],
        x,
        boxes,
    )


@seeded
@given(images(), pairs(sides), st.booleans(), st.booleans())
def test_bicubic(x, size, align_corners, antialias):
    check(
        lambda x: regionops.upsample_bicubic2d(x, size, None, align_corners, antialias),
        lambda x: bicubic.upsample_bicubic2d(x, size, align_corners, antialias=antialias),
        x,
    )


@seeded
@given(
    images(specials=(math.nan, math.inf, -math.inf)),
    pairs(st.integers(1, 6)),
    pairs(st.integers(1, 4)),
    pairs(st.integers(0, 2)),
    pairs(st.integers(1, 3)),
    st.booleans(),
)
def test_max_pool(x, kernel, stride, padding, dilation, ceil_mode):
    windows = kernel, stride, padding, dilation, ceil_mode
    try:
        indices = max_pool.max_pool2d_with_indices(x.cpu(), *windows)[1]
    except ValueError:
        with pytest.raises(RuntimeError, match=r"max_pool2d: (padding must|the output would be empty)"):
            regionops.max_pool2d(x, *windows)
        return
    assert_same(regionops.max_pool2d_with_indices(x, *windows)[1], indices)
    assert_same(regionops.max_pool2d(x, *windows), regionops.max_pool2d_with_indices(x, *windows)[0])
    check(lambda x: regionops.max_pool2d(x, *windows), lambda x: max_pool.max_pool2d_with_indices(x, *windows)[0], x)


@seeded
@given(images(), st.integers(2, 3), st.integers(1, 2), pairs(st.integers(0, 1)), st.booleans())
def test_max_pool_with_the_common_windows(x, kernel, stride, padding, ceil_mode):
    windows = kernel, stride, padding, 1, ceil_mode
    x = x.repeat(1, 1, 3, 3) if min(x.shape[2:]) < 3 else x
    check(lambda x: regionops.max_pool2d(x, *windows), lambda x: max_pool.max_pool2d_with_indices(x, *windows)[0], x)
    found = []
    for compact in (True, False):
        values, indices = regionops.max_pool2d_with_indices(x, *windows, compact=compact)
        grad = noise(*values.shape, dtype=x.dtype)
        found.append(regionops.max_pool2d_with_indices_backward(grad, x, *windows, indices))
    assert_matches(*found)


@seeded
@given(images(specials=(math.nan, -math.inf)), st.sampled_from([3, 5, 7]), st.booleans())
def test_max_pool_gradient_at_stride_one(x, kernel, any_taps):
    """A caller's taps need not agree with one another as those of a forward do."""
    windows = kernel, 1, kernel // 2, 1, False
    values, taps = regionops.max_pool2d_with_indices(x, *windows, compact=True)
    indices = max_pool.max_pool2d_with_indices(x.cpu(), *windows)[1]
    if any_taps:
        taps[:, -1, 0, 0], indices[:, -1, 0, 0] = kernel**2 // 2, 0
    grad = noise(*values.shape, dtype=x.dtype)
    grad[0, 0, -1, -1] = math.inf
    found = regionops.max_pool2d_with_indices_backward(grad, x, *windows, taps)
    assert_matches(found, max_pool.max_pool2d_with_indices_backward(grad.cpu(), x.shape, indices))


@settings(seeded, max_examples=3 * seeded.max_examples)
@given(
    images(specials=(math.nan, -math.inf, -math.inf)),
    st.sampled_from([(3, 1, 1), (5, 1, 2), ((4, 7), 1, (1, 3))])
    | st.tuples(st.just(3), st.integers(2, 3), pairs(st.integers(0, 1)))
    | st.tuples(st.just(2), st.just(2), pairs(st.integers(0, 1)))
    | st.tuples(st.just(4), st.just(4), pairs(st.integers(0, 2))),
    st.booleans(),
    st.booleans(),
)
def test_max_pool_of_planes_gives_the_taps_that_other_layouts_do(x, window, ceil_mode, mostly_lowest):
    x = x.repeat(1, 2, 4, 4).contiguous()
    if mostly_lowest:
        x = x.masked_fill(x < x.nan_to_num(0, 0, 0).max(), -math.inf)
    values, taps = regionops.max_pool2d_with_indices(x, *window, 1, ceil_mode, compact=True)
    assert_same(values, max_pool.max_pool2d_with_indices(x.cpu(), *window, 1, ceil_mode)[0].to(x.dtype))
    assert_same(taps, regionops.max_pool2d_with_indices(channels_last(x), *window, 1, ceil_mode, compact=True)[1])
    assert_same(regionops.max_pool2d(x, *window, 1, ceil_mode), values)


places = st.integers(-12, 12).map(lambda n: n / 4)
extents = st.integers(-1, 24).map(lambda n: n / 4) | st.just(1e6)


@seeded
@given(
    st.lists(st.tuples(places, places, places, extents, extents, extents, st.just(0.0)), max_size=8),
    st.integers(0, 300),
    channels,
    st.tuples(*[st.integers(1, 5)] * 3),
    st.integers(1, 6),
    st.sampled_from(["max", "avg"]),
    st.sampled_from(["bottom", "center"]),
)
def test_roiaware_with_points_on_faces_and_walls(boxes, count, width, size, cap, mode, z_origin):
    pts = (noise(count, 3) * 4).round() / 4
    check(
        lambda x, rois, pts: regionops.roiaware_pool3d(rois, pts, x, size, cap, mode, z_origin=z_origin),
        lambda x, rois, pts: (
            point_cloud.roiaware_pool3d(rois, pts, x, size, cap, mode, z_origin=z_origin, **F32).pooled
        ),
        noise(count, width).round(),
        on_device(torch.tensor(boxes).view(-1, 7)),
        pts,
    )
