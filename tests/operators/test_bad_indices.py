"""Numbers inside tensors that would be used as addresses."""

import math

import pytest
import torch
from backend import DEVICE, RAISES_ON_BAD_INDEX
from catalog.point_cloud import scene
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
from reference import max_pool

import regionops

ops = torch.ops.regionops
POOLERS = {
    "mean": lambda x, rois, ratio=2: regionops.roi_align(x, rois, 2, 1.0, ratio, True),
    "max": lambda x, rois, ratio=2: regionops.roi_align(x, rois, 2, 1.0, ratio, True, mode="max"),
    "pyramid": lambda x, rois, ratio=2: regionops.multiscale_roi_align([x, x], rois, 2, [1.0, 0.5], ratio, True),
    "rotated": lambda x, rois, ratio=2: regionops.roi_align_rotated(
        x, torch.cat([rois, rois[:, 1:2]], 1), 2, 1.0, ratio
    ),
}
each_pooler = pytest.mark.parametrize("pool", POOLERS.values(), ids=POOLERS)
GOOD = [1, 1, 1, 5, 5]


def assert_only_first_box_is_void(pool, x, rois):
    output = pool(x, rois)
    assert output[0].isnan().all()
    assert_same(output[1:], pool(x, rois[1:]))
    assert_matches(gradient(lambda x: pool(x, rois), x), gradient(lambda x: pool(x, rois[1:]), x))


@each_pooler
@pytest.mark.parametrize("image", [2, -1, 1e6, 1e30, math.nan, math.inf])
def test_image_out_of_range(pool, image):
    x, rois = noise(2, 3, 8, 8), tensor([[image, 1, 1, 5, 5], GOOD])
    if not RAISES_ON_BAD_INDEX:
        return assert_only_first_box_is_void(pool, x, rois)
    with pytest.raises(RuntimeError, match=r"the image index of rois\[0\] must be in \[0, 2\)"):
        pool(x, rois)
    with pytest.raises(RuntimeError, match=r"roi_align_backward: the image index of rois\[0\]"):
        ops.roi_align_backward(noise(2, 3, 2, 2), rois, x.shape, 1.0, 2, True)


@each_pooler
def test_boxes_on_no_images(pool):
    if RAISES_ON_BAD_INDEX:
        with pytest.raises(RuntimeError, match=r"must be in \[0, 0\)"):
            pool(noise(0, 3, 8, 8), tensor([[0, 1, 1, 5, 5]]))
    else:
        assert pool(noise(0, 3, 8, 8), tensor([[0, 1, 1, 5, 5]])).isnan().all()


@pytest.mark.parametrize("level", [2, -1, 2**40])
def test_level_out_of_range(level):
    def pool(x, rois):
        levels = tensor([level, 1], torch.int64)[-len(rois) :]
        return regionops.multiscale_roi_align([x, x], rois, 2, [1.0, 0.5], levels=levels)

    x, rois = noise(2, 3, 8, 8), tensor([GOOD, GOOD])
    if not RAISES_ON_BAD_INDEX:
        return assert_only_first_box_is_void(pool, x, rois)
    with pytest.raises(RuntimeError, match=r"levels\[0\] must be in \[0, 2\)"):
        pool(x, rois)


@each_pooler
def test_image_index_is_truncated(pool):
    x = noise(2, 3, 8, 8)
    assert_same(*(pool(x, tensor([[n, 1, 1, 5, 5] for n in images])) for images in ((0.9, -0.5, 1.7), (0, 0, 1))))


@each_pooler
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize(
    "box", [[math.nan, 1, 5, 5], [1, 1, math.inf, 5], [1, -math.inf, 5, 5], [1, 1, 5, math.nan]], ids=str
)
def test_box_that_is_not_finite(pool, ratio, box):
    assert_only_first_box_is_void(lambda x, rois: pool(x, rois, ratio), noise(2, 20, 8, 8), tensor([[0, *box], GOOD]))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("column", range(4))
def test_border_box_that_is_not_finite(value, column):
    boxes = tensor([[value if i == column else n for i, n in enumerate(GOOD[1:])], GOOD[1:]])
    assert_only_first_box_is_void(
        lambda x, boxes: regionops.border_align(x, boxes[None], 3)[0].transpose(0, 1), noise(1, 80, 8, 8), boxes
    )


def test_border_winner_outside_the_map_sends_no_gradient():
    def pool(x):
        return regionops.border_align(x, tensor([[[-9, -9, -3, -3]]]), 4)

    assert_values(pool(full((1, 4, 4, 4), -1.0)), 0)
    assert_values(gradient(pool, full((1, 4, 4, 4), -1.0)), 0)


def test_forged_argmax_names_no_sample():
    x, boxes, rois = noise(1, 8, 6, 6), tensor([[[1, 1, 4, 4]]]), tensor([[0, 1, 1, 4, 4]])
    argmax = full((1, 2, 1, 4), 200, torch.uint8)
    assert_values(ops.border_align_backward(full((1, 2, 1, 4), 1.0), boxes, x.shape, 3, False, argmax), 0)
    assert_values(ops.border_align_select(x, boxes, 3, False, argmax), 0)
    for argmax, ratio in ((full((1, 8, 2, 2), 200, torch.uint8), 2), (full((1, 8, 2, 2), -(2**31), torch.int32), 0)):
        assert_values(
            ops.roi_align_backward(full((1, 8, 2, 2), 1.0), rois, x.shape, 1.0, ratio, True, False, argmax), 0
        )
        assert_values(ops.roi_align(x, rois, [2], 1.0, ratio, True, False, argmax), 0)


@pytest.mark.parametrize(("compact", "none"), [(False, -1), (True, 255)])
def test_window_of_padding_has_no_index(compact, none):
    def pool(x):
        return regionops.max_pool2d_with_indices(x, 2, 1, 1, 2, compact=compact)

    values, indices = pool(noise(1, 3, 1, 1))
    assert_values(values, -math.inf)
    assert_values(indices, none)
    assert_values(gradient(lambda x: pool(x)[0], noise(1, 3, 1, 1)), 0)


@pytest.mark.parametrize(
    ("index", "dtype"),
    [(5, torch.int64), (10**9, torch.int64), (2**32, torch.int64), (-2, torch.int64), (4, torch.uint8)],
)
def test_pool_index_outside_the_plane(index, dtype):
    x, out = ramp(1, 2, 2, 2), full((1, 2, 2, 2), 7.0)
    args = (full((1, 2, 1, 1), 1.0), x, 2, 2, 0, 1, False, tensor([index, 0], dtype).view(1, 2, 1, 1))
    if not RAISES_ON_BAD_INDEX:
        return assert_values(regionops.max_pool2d_with_indices_backward(*args), [0, 0, 0, 0, 1, 0, 0, 0])
    for target in (None, out):
        with pytest.raises(RuntimeError, match=f"indices must name pixels of the 2 x 2 input, but .* has {index}"):
            regionops.max_pool2d_with_indices_backward(*args, out=target)
    assert_values(out, 7)


def test_pool_tap_in_the_padding():
    args = (full((1, 2, 2), 1.0), ramp(1, 3, 3), 3, 2, 1, 1, False, tensor([[[4, 4], [3, 4]]], torch.uint8))
    if not RAISES_ON_BAD_INDEX:
        return assert_values(regionops.max_pool2d_with_indices_backward(*args), [1, 0, 1, 0, 0, 0, 0, 0, 1])
    with pytest.raises(RuntimeError, match=r"output \(1, 0\) has 3"):
        regionops.max_pool2d_with_indices_backward(*args)


@pytest.mark.parametrize("shape", [(1, 2, 7, 33), (1, 2, 7, 63), (1, 19, 7, 5)], ids=str)
@pytest.mark.parametrize(("y", "x", "tap"), [(0, 1, 1), (1, 0, 3), (1, -1, 5), (-1, 1, 7), (1, 1, 9), (1, 1, 255)])
@pytest.mark.parametrize("stride", [1, 2])
def test_one_pool_tap_that_names_no_pixel(shape, y, x, tap, stride):
    image = noise(*shape) if shape[1] == 2 else channels_last(noise(*shape))
    grad, taps = regionops.max_pool2d_with_indices(image, 3, stride, 1, compact=True)
    forged, dropped = taps.clone(), grad.clone()
    forged[0, -1, y, x], dropped[0, -1, y, x] = tap, 0

    def backward(grad, taps):
        return regionops.max_pool2d_with_indices_backward(grad, image, 3, stride, 1, 1, False, taps)

    if RAISES_ON_BAD_INDEX and tap != 255:
        with pytest.raises(RuntimeError, match=f"indices must name pixels .* has {tap}"):
            backward(grad, forged)
    else:
        assert_matches(backward(grad, forged), backward(dropped, taps))


@pytest.mark.skipif(not RAISES_ON_BAD_INDEX, reason="accelerators may skip an index outside its own window")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("side", [4, 300])
@pytest.mark.parametrize("reach", [1, 3, 1000])
def test_pool_index_outside_its_window_is_honoured(side, dtype, reach):
    x = noise(1, 2, side, side, dtype=dtype)
    grad, indices = regionops.max_pool2d_with_indices(x, 2)
    indices = (indices + (noise(*indices.shape) * reach * side).long()).clamp(0, side * side - 1)
    found = regionops.max_pool2d_with_indices_backward(grad, x, 2, 2, 0, 1, False, indices)
    assert_matches(found, max_pool.max_pool2d_with_indices_backward(grad, x.shape, indices))


@pytest.mark.parametrize("value", [-7, 10**6, 2**31 - 1])
@pytest.mark.parametrize("forged", ["coords", "offsets", "points"])
def test_forged_voxels(forged, value):
    rois, pts = on_device(scene("forged", 3, 200, 1.0))
    voxels = regionops.roi_voxelize(rois, pts, 2)
    getattr(voxels, forged).view(-1)[1] = value
    lists = (voxels.offsets, voxels.points, voxels.coords, [3, 2, 2, 2])
    calls = [
        lambda: ops.voxel_pool(noise(200, 4), *lists),
        lambda: ops.voxel_max_pool_with_winners(noise(200, 4), *lists)[0],
        lambda: ops.voxel_pool_backward(noise(3, 2, 2, 2, 4), 200, *lists),
    ]
    for call in calls:
        if RAISES_ON_BAD_INDEX:
            with pytest.raises(RuntimeError, match=r"must rise and stay in range|the voxels hold point"):
                call()
        else:
            assert call().isfinite().all()


@pytest.mark.skipif(not RAISES_ON_BAD_INDEX, reason="accelerators do not check the order")
@pytest.mark.parametrize("last", [[1, 1, 0, 1], [1, 1, 0, 0], [1, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 2], [1, 1, 1, -1]])
def test_voxel_out_of_order_or_range(last):
    coords = tensor([[0, 1, 1, 1], [1, 1, 0, 1], last], torch.int32)
    with pytest.raises(RuntimeError, match="must rise and stay in range, but do not at voxel 2"):
        ops.voxel_pool(noise(3, 4), tensor([0, 1, 2, 3], torch.int64), tensor([0, 1, 2], torch.int64), coords, [2] * 4)


@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a second device")
def test_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match=r"roi_align: .* same device"):
        regionops.roi_align(noise(1, 1, 4, 4), torch.zeros(1, 5), 2)
