"""`regionops.enable()` for mmcv, with its compiled operators or as mmcv-lite."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from catalog.point_cloud import scene
from catalog.roi_align import random_rois, rotate
from helpers import assert_matches, assert_same, channels_last, gradient, noise

import regionops

COMPILED = importlib.util.find_spec("mmcv._ext") is not None
X, ROIS = noise(2, 8, 12, 12), random_rois("mmcv", 6, (2, 8, 12, 12))
BOXES, POINTS = scene("mmcv", 4, 300, 1.0)


@pytest.fixture
def ops():
    with regionops.enable():
        yield importlib.import_module("mmcv.ops")


def test_signatures_and_defaults(ops):
    x, borders, batch = channels_last(X), ROIS[:, 1:].view(2, 3, 4), (POINTS[None], BOXES[None])
    pairs = [
        (ops.RoIAlign(3)(x, ROIS), regionops.roi_align(X, ROIS, 3, aligned=True)),
        (ops.roi_align(x, ROIS, 3, 0.5, 2, "max", False), regionops.roi_align(X, ROIS, 3, 0.5, 2, mode="max")),
        (ops.RoIAlign(3, use_torchvision=True)(x, ROIS), regionops.roi_align(X, ROIS, 3, aligned=True)),
        (
            ops.RoIAlignRotated(3, 0.5, clockwise=True)(x, rotate(ROIS)),
            regionops.roi_align_rotated(X, rotate(ROIS), 3, 0.5, clockwise=True),
        ),
        (ops.roi_align_rotated(x, rotate(ROIS), 3, 0.5), regionops.roi_align_rotated(X, rotate(ROIS), 3, 0.5)),
        (ops.BorderAlign(4)(x, borders), regionops.border_align(X, borders, 4)),
        (ops.border_align(x, borders, 4), regionops.border_align(X, borders, 4)),
        (ops.RoIAwarePool3d(1)(BOXES, POINTS, POINTS), regionops.roiaware_pool3d(BOXES, POINTS, POINTS, 1, 128)),
        (
            ops.RoIAwarePool3d(2, 4, "avg")(BOXES, POINTS, POINTS),
            regionops.roiaware_pool3d(BOXES, POINTS, POINTS, 2, 4, "avg"),
        ),
        (ops.RoIPointPool3d(9)(POINTS[None], *batch)[0], regionops.roipoint_pool3d(POINTS[None], *batch, 9)[0]),
        (ops.points_in_boxes_part(*batch), regionops.points_in_boxes_part(*batch)),
        (ops.points_in_boxes_all(points=batch[0], boxes=batch[1]), regionops.points_in_boxes_all(*batch)),
    ]
    for found, expected in pairs:
        assert_same(found, expected)
        assert found.is_contiguous()
    assert_same(ops.points_in_boxes_cpu(*batch), regionops.points_in_boxes_all(*batch))


@pytest.mark.skipif(COMPILED, reason="about mmcv-lite")
def test_other_operators_say_what_they_need(ops):
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.nms needs mmcv's compiled operators"):
        ops.nms(ROIS[:, 1:], ROIS[:, 0], 0.5)


@pytest.mark.skipif(not COMPILED, reason="needs mmcv's compiled operators")
def test_agrees_with_the_compiled_operators():
    from mmcv import ops

    built_before = [ops.RoIAlign(3, 0.5), ops.RoIAlign(3, 1, 2, "max"), ops.RoIAlignRotated(3, 0.5, 2, clockwise=True)]
    for module, rois in zip(built_before, (ROIS, ROIS, rotate(ROIS)), strict=True):

        def run(module=module, rois=rois):
            return module(X, rois), gradient(lambda x: module(x, rois), X)

        expected = run()
        with regionops.enable():
            for found, wanted in zip(run(), expected, strict=True):
                assert_matches(found, wanted)
            assert module(X.bfloat16(), rois).dtype == torch.bfloat16
        with pytest.raises(RuntimeError):
            module(X.bfloat16(), rois)
    expected = ops.points_in_boxes_cpu(POINTS[None], BOXES[None])
    with regionops.enable():
        torch.testing.assert_close(ops.points_in_boxes_cpu(POINTS[None], BOXES[None]), expected, check_stride=True)


def test_names_imported_while_enabled_follow_disable_and_enable():
    program = """
import torch, regionops
regionops.enable()
from mmcv.ops import border_align
args = torch.ones(1, 4, 2, 2), torch.ones(1, 1, 4), 2
assert border_align(*args).sum() == 4
regionops.disable()
assert border_align.__self__.__name__ == "BorderAlignFunction"
regionops.enable()
assert border_align(*args).sum() == 4
"""
    subprocess.run([sys.executable, "-c", program], check=True)
