"""Huge boxes, long sums in short types, and values that are not finite."""

import math

import pytest
import torch
from backend import NAME
from catalog.point_cloud import scene
from catalog.roi_align import random_rois
from helpers import (
    assert_matches,
    assert_same,
    assert_values,
    channels_last,
    full,
    gradient,
    noise,
    on_device,
    ramp,
    tensor,
)
from reference import bicubic, point_cloud, roi_align

import regionops

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("side", [1e4, 1e6, 1e9, 1e30])
@pytest.mark.parametrize("centred", [False, True])
def test_huge_box(side, centred):
    x, low = full((1, 1, 8, 8), 1.0), -side if centred else 0
    rois = tensor([[0, low, low, side, side]])
    # Samples are one pixel apart, and 8 or 9 of them fall within [-1, 8] along each axis.
    total = regionops.roi_align(x, rois, 1).item() * (side - low) ** 2
    assert (64 * 0.999 <= total <= 100 * 1.001) if side < 1e20 else total == 0
    assert gradient(lambda x: regionops.roi_align(x, rois, 1), x).sum().item() == pytest.approx(
        total / (side - low) ** 2, rel=1e-4, abs=0
    )
    assert regionops.roi_align(x, rois, 3, mode="max").max().item() == pytest.approx(1)
    turned = regionops.roi_align_rotated(x, tensor([[0, 4, 4, side, side, 0.5]]), 1).item() * side**2
    assert turned == pytest.approx(81 if side < 1e20 else 0, rel=0.15)


def test_largest_sampling_ratio():
    output = regionops.roi_align(ramp(1, 1, 8, 8), tensor([[0, 1, 1, 5, 5]]), 1, 1.0, 1024, True)
    assert_values(output, 23.5, atol=1e-3)


def test_huge_dilation_and_kernel():
    x = noise(1, 2, 5, 5)
    assert_same(regionops.max_pool2d(x, 1, 1, 0, 2**31 - 1), x)
    values, indices = regionops.max_pool2d_with_indices(x, 2**30, 2**29, 2**29)
    assert_same(values, x.amax((2, 3), keepdim=True))
    assert_same(indices.flatten(), x.flatten(2).argmax(2).flatten())


def test_more_boxes_and_a_longer_grid_than_mmcv_takes():
    rois = tensor([[0, 0, 0, 300, 1, 1, 0]])
    voxels = regionops.roi_voxelize(rois, tensor([[149.5, 0, 0.5], [-149.5, 0, 0.5]]), (300, 1, 1))
    assert voxels.coords.tolist() == [[0, 0, 0, 0], [0, 299, 0, 0]]
    many = torch.zeros(1, 66000, 7)
    many[0, :, 0], many[0, :, 3:6] = torch.arange(66000) * 2, 1
    assert regionops.points_in_boxes_part(tensor([[[2 * 65999, 0, 0.5]]]), on_device(many)).item() == 65999


def test_grid_whose_voxel_and_point_need_over_64_bits():
    side = 2**19
    cells = [[side - 1, 5, 7], [3, side - 2, 1], [3, 0, side - 1], [side - 1, 5, 7]]
    pts = torch.full((1000, 3), -1e9)
    pts[-4:] = torch.tensor(cells) + 0.5 - torch.tensor([side / 2, side / 2, 0])
    voxels = regionops.roi_voxelize(tensor([[0, 0, 0, side, side, side, 0]]), on_device(pts), side)
    assert voxels.coords.tolist() == [[0, *cells[i]] for i in (2, 1, 0)]
    assert (voxels.offsets.tolist(), voxels.points.tolist()) == ([0, 1, 2, 4], [998, 997, 996, 999])


def test_more_points_than_mmcv_takes():
    pts = torch.full((1, 2**21 + 5, 3), 9.0)
    pts[0, -1] = 0.25
    found = regionops.points_in_boxes_part(on_device(pts), tensor([[[0, 0, 0, 1, 1, 1, 0]]])).cpu()
    assert (found >= 0).nonzero().tolist() == [[0, 2**21 + 4]]


def test_far_and_huge_boxes_in_a_scene():
    rois, pts = scene("far", 6, 500)
    rois[0, :2], rois[1, 3:6], rois[2, 3:6], pts[0, :2] = 1e30, 1e30, 1e-30, 1e30
    expected = point_cloud.points_in_boxes_all(pts[None], rois[None], coord_dtype=torch.float32)
    assert_same(regionops.points_in_boxes_all(*on_device((pts[None], rois[None]))), expected)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(("width", "to"), [(4000, 8), (100003, 150001)])
def test_long_bicubic_axis(width, to, antialias):
    x = noise(1, 1, 1, width)
    expected = bicubic.upsample_bicubic2d(x.cpu(), (1, to), False, antialias=antialias)
    assert_matches(regionops.upsample_bicubic2d(x, (1, to), antialias=antialias), expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_types_are_summed_in_float32(dtype):
    one = full((1, 1, 1, 1), 1.0, dtype)
    assert_values(
        regionops.roi_align(full((1, 1, 128, 128), 1.0, dtype), tensor([[0, 0, 0, 128, 128]]), 1, aligned=True), 1
    )
    rois = tensor([[0, 0, 0, 1, 1]] * 4096)
    for mode in ("avg", "max"):
        assert_values(
            gradient(lambda x, mode=mode: regionops.roi_align(x, rois, 1, 1.0, 1, True, mode=mode), one), 4096
        )
    assert_values(gradient(lambda x: regionops.border_align(x, rois[None, :, 1:] * 0, 1), one.repeat(1, 4, 1, 1)), 4096)
    assert_values(gradient(lambda x: regionops.upsample_bicubic2d(x, 128), one), 16384)
    peak = torch.zeros(1, 16, 33, 33, dtype=dtype)
    peak[..., 16, 16] = 1
    grad = gradient(lambda x: regionops.max_pool2d(x, 17, 1), on_device(peak))
    assert_values(grad[..., 16, 16], torch.tensor(289.0).to(dtype).item())
    boxes = tensor([[0, 0, 0, 1, 1, 1, 0]] * 4096)
    assert_values(gradient(lambda x: regionops.roiaware_pool3d(boxes, tensor([[0, 0, 0.5]]), x, 1), one[0, 0]), 4096)


@pytest.mark.parametrize("dtype", HALVES)
def test_boxes_are_not_rounded_to_the_features(dtype):
    x, rois = noise(1, 2, 200, 304, dtype=dtype), tensor([[0, 1001.3, 601.7, 1100.9, 777.1]])
    assert_matches(
        regionops.roi_align(x, rois, 7, 0.25),
        roi_align.roi_align(x.cpu(), rois.cpu(), 7, 0.25, coord_dtype=torch.float32),
    )


def test_list_of_half_boxes_counts_past_256_images():
    x = ramp(300, 1, 1, 1)
    assert_same(regionops.roi_align(x, [tensor([[0, 0, 1, 1]], torch.bfloat16)] * 300, 1, aligned=True), x)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("channels", [1, 20])
def test_samples_off_the_map_read_nothing(mode, channels):
    x = full((1, channels, 8, 8), 1.0)
    x[..., 0, 0] = math.inf
    assert_values(regionops.roi_align(x, tensor([[0, 20, 20, 24, 24]]), 2, 1.0, 2, True, mode=mode), 0)


WHOLE = [[0, 0, 0, 40, 40]]
SAME_SIZE = {
    "roi_align": lambda x: regionops.roi_align(x, tensor(WHOLE), 40, 1.0, 1, True),
    "rotated": lambda x: regionops.roi_align_rotated(x, tensor([[0, 20, 20, 40, 40, 0]]), 40, 1.0, 1),
    "bicubic": lambda x: regionops.upsample_bicubic2d(x, 40),
    "bicubic-scaled": lambda x: regionops.upsample_bicubic2d(x, scale_factor=1.01),
    "antialias": lambda x: regionops.upsample_bicubic2d(x, scale_factor=1.01, antialias=True),
}


@pytest.mark.parametrize("function", SAME_SIZE.values(), ids=SAME_SIZE)
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("channels", [3, 19])
def test_infinity_stays_within_its_stencil(function, arrange, channels):
    x = torch.ones(1, channels, 40, 40)
    x[0, 1, 17, 15] = math.inf
    x = arrange(on_device(x))
    for found in (function(x).cpu(), gradient(function, torch.ones_like(x), x).cpu()):
        assert found[0, 1, 17, 15] == math.inf
        found[0, 1, 15:20, 13:18] = 1
        assert found.isfinite().all()


def test_voxel_maximum_ignores_nan_and_minus_infinity():
    rois, pts = tensor([[0, 0, 0, 1, 1, 1, 0]]), tensor([[0, 0, 0.5]] * 3)
    features = tensor(
        [[math.nan, -math.inf, math.nan, 2], [-3, -math.inf, math.nan, 2], [math.nan, math.nan, math.inf, 1]]
    )
    assert_values(regionops.roiaware_pool3d(rois, pts, features, 1), [-3, 0, math.inf, 2])
    assert_values(
        gradient(lambda x: regionops.roiaware_pool3d(rois, pts, x, 1), features), [0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0]
    )
    assert_values(regionops.roiaware_pool3d(rois, pts, features, 1, mode="avg"), [math.nan] * 3 + [5 / 3])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_points_and_boxes_that_are_not_finite_hold_nothing(value):
    box, point = torch.tensor([0, 0, 0, 1, 1, 1, 0.0]), torch.tensor([0, 0, 0.5])
    boxes, points = box.repeat(8, 1), point.repeat(4, 1)
    boxes[range(7), range(7)], points[range(3), range(3)] = value, value
    assert regionops.points_in_boxes_all(*on_device((points[None], boxes[None]))).nonzero().tolist() == [[0, 3, 7]]


def test_maxima_have_no_floor():
    low = -1e30
    assert_values(
        regionops.roi_align(full((1, 1, 4, 4), low), tensor([[0, 0, 0, 4, 4]]), 1, 1.0, 2, True, mode="max") / low, 1
    )
    assert_values(
        regionops.roiaware_pool3d(tensor([[0, 0, 0, 1, 1, 1, 0]]), tensor([[0, 0, 0.5]]), tensor([[low]]), 1) / low, 1
    )
    assert_values(regionops.roi_align(full((1, 1, 4, 4), math.nan), tensor([[0, 0, 0, 4, 4]]), 1, mode="max"), 0)


def test_border_nan_stays_only_as_the_first_sample():
    x = tensor([math.nan, 9, 1, 9, 2]).view(1, 1, 1, 5).repeat(1, 4, 1, 1)
    top = regionops.border_align(x, tensor([[[0, 0, 4, 0]]]), 2)[0, 0, 0]
    assert_values(top, [math.nan, math.nan, 2, 2])


@pytest.mark.parametrize(
    ("grads", "total"),
    [
        ([3e38, -3e38, 0], 0),
        ([1e-30, 2e-30, -4e-30], -1e-30),
        ([2.0**-130] * 3, 3 * 2.0**-130),
        ([math.inf, 5, math.inf], math.inf),
        ([-7, -math.inf, 1e30], -math.inf),
        ([math.inf, 1, -math.inf], math.nan),
        ([math.inf, math.nan, 1], math.nan),
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_gradient_of_a_pixel_is_as_exact_whatever_its_neighbours_get(grads, total, mode):
    """Three boxes sample the middle of the left 2 x 2 pixels, and a fourth that of the right ones."""
    x, rois = full((1, 1, 2, 4), 1.0).requires_grad_(), tensor([[0, 0, 0, 1, 1]] * 3 + [[0, 2, 0, 3, 1]])
    pooled = regionops.roi_align(x, rois, 1, 1.0, 1, mode=mode)
    (found,) = torch.autograd.grad(pooled, x, tensor([*grads, 1e-3]).view(4, 1, 1, 1))
    expected = torch.tensor([total, total, 1e-3, 1e-3]).expand(1, 1, 2, 4) / 4
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.skipif(NAME != "cpu", reason="the rows that a CPU thread keeps are limited")
@pytest.mark.parametrize("side", [300, 790])
def test_one_tall_box_among_small_ones_on_a_large_map(side):
    x, rois = noise(1, 20, 800, 800), random_rois("tall", 1500, (1, 20, 60, 60), (3, 20))
    rois[7, 1:] = torch.tensor([2, 3, side, side])
    found, in_place = (regionops.roi_align(each, rois, 14, 1.0, 2, mode="max") for each in (x, channels_last(x)))
    assert_same(found, in_place)
