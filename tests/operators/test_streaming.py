"""The CPU writes results of 32 MiB or more around the caches, and fetches ahead in such inputs.

Either must equal the same work done in parts.
"""

import backend
import pytest
import torch
from catalog.point_cloud import scene
from helpers import channels_last, gradient

import regionops

pytestmark = pytest.mark.skipif(backend.NAME != "cpu", reason="only the CPU kernels stream")
EACH_KIND = pytest.mark.parametrize(
    ("dtype", "arrange"),
    [(torch.float32, torch.clone), (torch.bfloat16, channels_last), (torch.float64, torch.clone)],
)


def random(*shape, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def enough(numbers_each, dtype):
    return 2**25 // (numbers_each * dtype.itemsize) + 1


def boxes(count, side):
    start = random(count, 2) * side
    return torch.cat([start, start + 1 + 9 * start.flip(0) / side], 1)


def assert_same_in_halves(call, *batches):
    whole = call(*batches)
    assert whole.nbytes >= 2**25
    halves = [call(*parts) for parts in zip(*(batch.chunk(2) for batch in batches), strict=True)]
    assert torch.equal(whole, torch.cat(halves))


@EACH_KIND
@pytest.mark.parametrize("size", [(50, 128), (51, 131), (41, 1031)])
def test_bicubic(size, dtype, arrange):
    x = arrange(random(enough(3 * size[0] * size[1], dtype), 3, 20, 45, dtype=dtype))
    assert_same_in_halves(lambda x: regionops.upsample_bicubic2d(x, size), x)


@EACH_KIND
@pytest.mark.parametrize(
    ("sides", "call"),
    [
        ((90, 231), lambda x: regionops.upsample_bicubic2d(x, (40, 100), antialias=True)),
        ((90, 231), lambda x: regionops.upsample_bicubic2d(x, (13, 30), antialias=True)),
        ((15, 16), lambda x: regionops.upsample_bicubic2d(x, (9, 11))),
        ((15, 16), lambda x: regionops.max_pool2d(x, 3, 2, 1)),
    ],
)
def test_large_input(sides, call, dtype, arrange):
    x = arrange(random(enough(3 * sides[0] * sides[1], dtype), 3, *sides, dtype=dtype))
    assert torch.equal(call(x), torch.cat([call(part) for part in x.chunk(8)]))


@EACH_KIND
@pytest.mark.parametrize(("channels", "bins"), [(35, 7), (64, (3, 21))])
def test_roi_align(channels, bins, dtype, arrange):
    x = arrange(random(1, channels, 30, 33, dtype=dtype))
    corners = boxes(enough(channels * 49, dtype), 30)
    assert_same_in_halves(lambda some: regionops.roi_align(x, [some], bins, 1.0, 2), corners)


@EACH_KIND
@pytest.mark.parametrize("width", [144, 149])
def test_roi_align_gradient(width, dtype, arrange):
    x = arrange(torch.zeros(enough(21 * 40 * width, dtype), 21, 40, width, dtype=dtype))
    corners = boxes(len(x) * 6, 45).view(len(x), 6, 4)

    def call(x, corners):
        x = x.detach().requires_grad_()
        pooled = regionops.roi_align(x, list(corners), 7, 1.0, 2)
        return torch.autograd.grad(pooled, x, random(21, 7, 7, dtype=dtype).expand_as(pooled))[0]

    assert_same_in_halves(call, x, corners)


@pytest.mark.parametrize(("channels", "arrange"), [(3, torch.clone), (16, torch.clone), (16, channels_last)])
def test_sparse_roi_align_gradient(channels, arrange):
    x = arrange(torch.zeros(enough(channels * 200 * 333, torch.float32), channels, 200, 333))
    corners = boxes(len(x) * 2, 190).view(len(x), 2, 4)

    def call(x, corners):
        return gradient(lambda x: regionops.roi_align(x, list(corners), 3, 1.0, 2), x)

    assert_same_in_halves(call, x, corners)


@pytest.mark.parametrize(
    ("sides", "call", "dtype", "arrange"),
    [
        ((45, 67), lambda x: regionops.max_pool2d(x, 3, 2, 1), torch.float32, torch.clone),
        ((45, 67), lambda x: regionops.max_pool2d(x, 2), torch.float64, channels_last),
        ((45, 67), lambda x: regionops.max_pool2d(x, 5, 3, 2), torch.float32, channels_last),
        ((13, 11), lambda x: regionops.max_pool2d(x, 3, 2), torch.float32, torch.clone),
        ((450, 17), lambda x: regionops.max_pool2d(x, (1, 17), (3, 17)), torch.bfloat16, torch.clone),
        ((90, 67), lambda x: regionops.upsample_bicubic2d(x, (7, 9)), torch.float32, torch.clone),
    ],
)
def test_large_gradient(sides, call, dtype, arrange):
    x = arrange(random(enough(17 * sides[0] * sides[1], dtype), 17, *sides, dtype=dtype))
    assert_same_in_halves(lambda x: gradient(call, x, call(x)), x)


@EACH_KIND
def test_border_align(dtype, arrange):
    x = arrange(random(2, 4 * 64, 12, 13, dtype=dtype))
    count = 16 * enough(16 * 2 * 64 * 4, dtype)
    assert_same_in_halves(lambda *args: regionops.border_align(*args, 2), x, boxes(2 * count, 12).view(2, count, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("mode", ["max", "avg"])
def test_roiaware_pool3d(mode, dtype):
    rois, pts = scene("streamed", enough(9**3 * 19, dtype), 3000)
    features = random(len(pts), 19, dtype=dtype)
    assert_same_in_halves(lambda some: regionops.roiaware_pool3d(some, pts, features, 9, mode=mode), rois)


def test_roipoint_pool3d():
    rois, pts = scene("streamed", enough(500 * 67, torch.float32), 3000)
    features = random(1, len(pts), 64)
    assert_same_in_halves(lambda some: regionops.roipoint_pool3d(pts[None], features, some[None], 500)[0][0], rois)
