"""Edge cases with known answers, and the results that are not differentiable."""

import math

import pytest
import torch
from backend import DTYPES
from catalog.max_pool import WINDOWS
from catalog.point_cloud import OPENPCDET, scene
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
from reference import bicubic, max_pool, point_cloud, roi_align

import regionops


def test_list_of_boxes():
    x, boxes = (
        noise(3, 2, 8, 8),
        [tensor([[1, 1, 5, 6], [0, 2, 3, 4]]), tensor([[2, 2, 7, 7]])[:0], tensor([[3, 1, 6, 2]])],
    )
    assert_same(regionops.roi_align(x, boxes, 2), regionops.roi_align(x, roi_align.boxes_to_rois(boxes), 2))
    assert regionops.roi_align(x, [], (2, 3)).shape == (0, 2, 2, 3)


@pytest.mark.parametrize("ratio", [0, 2])
def test_a_box_does_not_depend_on_other_boxes_or_channels(ratio):
    x, rois = noise(1, 40, 30, 30), tensor([[0, 1.3, 2.1, 8.2, 9.9], [0, 0, 0, 29, 29]])
    together = regionops.roi_align(x, rois, 3, 1.0, ratio)
    assert_same(regionops.roi_align(x[:, :2], rois[:1], 3, 1.0, ratio), together[:1, :2])


def test_degenerate_boxes():
    def pool(box, ratio):
        return regionops.roi_align(ramp(1, 1, 8, 8), tensor([[0, *box]]), 2, 1.0, ratio, True)

    assert_matches(pool([6, 1, 2, 5], 2), pool([2, 1, 6, 5], 2).flip(3))
    assert_values(pool([6, 1, 2, 5], 0), 0)
    assert_values(pool([3, 3, 3, 3], 0), 0)
    assert_values(pool([3, 3, 3, 3], 2), 23.5)


def test_maximum_is_of_interpolated_values():
    assert_values(
        regionops.roi_align(full((1, 1, 4, 4), 1.0), tensor([[0, 0, 0, 4, 4]]), 1, 1.0, 2, True, mode="max"), 1
    )


def test_maximum_at_minus_one_has_a_gradient():
    grad = gradient(
        lambda x: regionops.roi_align(x, tensor([[0, 0, -1.5, 1, -0.5]]), 1, 1.0, 1, mode="max"), ramp(1, 1, 2, 2)
    )
    assert_values(grad, [0.5, 0.5, 0, 0])


def test_forward_mode_is_the_operator_on_the_tangent():
    x = ramp(1, 1, 6, 6)
    _, tangent = torch.func.jvp(lambda x: regionops.roi_align(x, tensor([[0, 1, 1, 5, 5]]), 2), (x,), (x,))
    assert_values(tangent, [15, 17, 27, 29])


def test_channels_last_is_read_by_its_strides():
    assert_values(
        regionops.roi_align(channels_last(ramp(1, 2, 4, 4)), tensor([[0, 0, 0, 4, 4]]), 1, 1.0, 2, True), [8.5, 24.5]
    )


def test_levels():
    sides = [0, 111.9, 112, 223.9, 224, 447.9, 448, 5000]
    rois = tensor([[0, 0, 0, side, side] for side in sides] + [[0, 300, 0, 0, 300]])
    levels = torch.ops.regionops.roi_levels(rois, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 224, 4)
    assert levels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 0]


def test_border_takes_the_edge_value_and_ends_on_its_corner():
    assert_values(regionops.border_align(ramp(1, 1, 2, 2).repeat(1, 4, 1, 1), tensor([[[-1, -0.5, -0.5, -1]]]), 2), 1)
    x = full((1, 4, 1, 100), -1.0, torch.float16)
    starts = torch.linspace(0.1, 90, 200)[:, None]
    boxes = on_device(torch.cat([starts, starts * 0, starts * 0 + 100, starts * 0], 1)[None])
    assert_values(regionops.border_align(x, boxes, 10), -1)
    assert gradient(lambda x: regionops.border_align(x, boxes, 10), x).float().sum().item() == pytest.approx(
        800, rel=1e-3
    )


def test_antialias_answers():
    assert_values(
        regionops.upsample_bicubic2d(ramp(1, 1, 8, 1), (4, 1), antialias=True), [1.544, 3.460, 5.541, 7.456], atol=1e-3
    )
    corners = regionops.upsample_bicubic2d(ramp(1, 1, 1, 9) - 1, (1, 5), align_corners=True, antialias=True)
    assert_values(corners, [0.54, 2.46, 4.5, 6.62, 7.98], atol=1e-2)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("scales", [(1.1, 1.1), (1.1, 2), (None, 0.3), (0.01, 50), (-1, 0)], ids=str)
def test_bicubic_backward_applies_any_scale(scales, antialias):
    grad, args = noise(1, 2, 8, 16), ((8, 16), (1, 2, 8, 8), False, *scales)
    if antialias and scales in ((None, 0.3), (0.01, 50)):
        grad[..., 3:, :] = grad[..., 3:] = 0  # These outputs lie past the input, where the reference has no taps.
    expected = bicubic.upsample_bicubic2d_backward(grad.cpu(), *args, antialias=antialias)
    assert_matches(regionops.upsample_bicubic2d_backward(grad, *args, antialias=antialias), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("shape", [(2, 3, 21, 70), (1, 20, 9, 10)], ids=str)
@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_pool_indices(windows, shape, arrange, dtype):
    x = noise(*shape).cpu().round()
    x[x == -1], x[x == 2] = -math.inf, math.nan
    values, indices = max_pool.max_pool2d_with_indices(x, *windows)
    x = arrange(on_device(x.to(dtype)))
    for input in (x, x.clone().requires_grad_()):
        assert_same(regionops.max_pool2d_with_indices(input, *windows), (values.to(dtype), indices))
    assert_same(regionops.max_pool2d(x, *windows), values.to(dtype))
    taps = regionops.max_pool2d_with_indices(x, *windows, compact=True)[1]
    assert taps.dtype == (torch.int16 if windows[0] == 17 else torch.uint8)
    grad = noise(*values.shape, dtype=dtype)
    expected = max_pool.max_pool2d_with_indices_backward(grad.cpu(), shape, indices)
    for given in (taps, on_device(indices)):
        assert_matches(regionops.max_pool2d_with_indices_backward(grad, x, *windows, given), expected)


def test_pool_takes_the_first_maximum_and_the_last_nan():
    x = tensor([[1] * 4, [-math.inf] * 4, [math.nan, 1, math.nan, 2], [0, 1, 5, 2]]).view(4, 2, 2)
    for compact in (False, True):
        assert_values(regionops.max_pool2d_with_indices(x, 2, compact=compact)[1], [0, 0, 2, 2])


def saved_bytes(function, *features):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        function(*(x.requires_grad_() for x in features))
    return sum(sizes)


def test_autograd_keeps_one_byte_for_each_maximum():
    assert saved_bytes(lambda x: regionops.max_pool2d(x, 2), noise(1, 3, 8, 8)) == 48
    assert saved_bytes(lambda x: regionops.max_pool2d_with_indices(x, 2), noise(1, 3, 8, 8)) == 48
    assert saved_bytes(lambda x: regionops.border_align(x, tensor([[[0, 0, 3, 3]]]), 10), noise(1, 8, 4, 4)) == 8 + 16


def test_a_kitti_sample_keeps_little_for_backward():
    from regionops.bench.lidar_workloads import street_scene

    torch.manual_seed(0)
    rois, pts = on_device(street_scene(16384, 128, 70))

    def head(x, part):
        voxels = regionops.roi_voxelize(rois, pts, 14)
        return regionops.voxel_pool(voxels, x), regionops.voxel_pool(voxels, part, "avg")

    assert saved_bytes(head, noise(16384, 16), noise(16384, 4)) < 2 * 2**20


def test_box_faces():
    box = tensor([[[0, 0, 0, 2, 2, 2, 0]]])
    points = tensor([[[1, 0, 1], [0, 0, 0], [0, 0, 2], [0, 0, -0.5], [1.000005, 0, 0]]])
    assert regionops.points_in_boxes_part(points, box).tolist() == [[-1, 0, 0, -1, -1]]
    assert regionops.points_in_boxes_part(points, box, **OPENPCDET).tolist() == [[0, 0, -1, 0, 0]]


def test_a_capped_voxel_keeps_its_first_points():
    args = tensor([[0, 0, 0, 1, 1, 1, 0]]), tensor([[0, 0, 0.5]] * 200), ramp(200, 1), 1
    assert_values(regionops.roiaware_pool3d(*args), 200)
    assert_values(regionops.roiaware_pool3d(*args, 128), 127)


@pytest.mark.parametrize("box", [{}, OPENPCDET], ids=str)
@pytest.mark.parametrize("sizes", [(3, 40, 900), (1, 0, 5), (2, 4, 0), (0, 3, 5)], ids=str)
def test_points_in_boxes(sizes, box):
    batch, boxes, points = sizes
    rois, pts = scene("inside", batch * boxes, batch * points, 8.0)
    args = pts.view(batch, points, 3), rois.view(batch, boxes, 7)
    for name in ("points_in_boxes_part", "points_in_boxes_all"):
        expected = getattr(point_cloud, name)(*args, **box, coord_dtype=torch.float32)
        assert_same(getattr(regionops, name)(*on_device(args), **box), expected)
    flags = regionops.roipoint_pool3d(*on_device((args[0], args[0], args[1])), 3, **box)[1]
    assert_same(flags, (expected.sum(1) == 0).int())


def test_samples_may_have_any_numbers():
    numbers = tensor([2**63 - 1, -(2**63)], torch.int64)
    rois, pts = tensor([[0, 0, 0, 1, 1, 1, 0]] * 2), tensor([[0, 0, 0.5]] * 2)
    assert regionops.roi_voxelize(rois, pts, 1, roi_batch=numbers, pts_batch=numbers.flip(0)).points.tolist() == [1, 0]


@pytest.mark.parametrize("cap", [None, 3])
def test_voxels_of_a_batch(cap):
    rois, pts = scene("batch", 12, 1500, 2.0)
    roi_batch, pts_batch = torch.arange(12, dtype=torch.int32) % 3 * 1000 - 5, torch.arange(1500) % 3 * 1000 - 5
    members = torch.zeros(12, 3, 4, 2, cap or 100, dtype=torch.int32)
    for sample in range(3):
        own = point_cloud.roiaware_pool3d(
            rois[sample::3], pts[sample::3], pts[sample::3], (3, 4, 2), cap or 100, coord_dtype=torch.float32
        )
        members[sample::3] = own.pts_idx_of_voxels
        members[sample::3, ..., 1:] = members[sample::3, ..., 1:] * 3 + sample
    voxels = regionops.roi_voxelize(
        *on_device((rois, pts)), (3, 4, 2), cap, roi_batch=on_device(roi_batch), pts_batch=on_device(pts_batch)
    )
    occupied = members[members[..., 0] > 0]
    assert_same(voxels.coords, members[..., 0].nonzero().int())
    assert_same(voxels.offsets.diff(), occupied[:, 0].long())
    assert voxels.points.tolist() == [point for count, *points in occupied.tolist() for point in points[:count]]
