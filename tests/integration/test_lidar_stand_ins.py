"""`regionops.enable()` for OpenPCDet and mx_driving."""

import importlib
import importlib.machinery
import sys

import pytest
import torch
from catalog.point_cloud import OPENPCDET, scene
from catalog.roi_align import random_rois, rotate
from helpers import assert_matches, assert_same, noise
from reference import point_cloud

import regionops

BOXES, POINTS = scene("pcdet", 4, 300, 1.0)
EXTENSION = "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda"


@pytest.fixture
def packages(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith(("pcdet", "mx_driving"))]:
        del sys.modules[name]


@pytest.fixture(params=["missing", "broken"])
def extension(request, packages):
    folder = packages / "pcdet/ops/roiaware_pool3d"
    folder.mkdir(parents=True)
    (folder / "utils.py").write_text("from . import roiaware_pool3d_cuda")
    if request.param == "broken":
        (folder / f"roiaware_pool3d_cuda{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_text(
            "built for another torch"
        )
    with regionops.enable():
        yield importlib.import_module("pcdet.ops.roiaware_pool3d.utils").roiaware_pool3d_cuda
    with pytest.raises(ImportError):
        importlib.import_module(EXTENSION)


@pytest.mark.parametrize(("method", "mode"), [(0, "max"), (1, "avg")])
def test_openpcdet_pooling(extension, method, mode):
    features = noise(300, 5).requires_grad_()
    expected = point_cloud.roiaware_pool3d(
        BOXES, POINTS, features, (2, 3, 2), 4, mode, **OPENPCDET, coord_dtype=torch.float32
    )
    pooled, argmax, members = torch.zeros(expected.pooled.shape), *map(torch.zeros_like, expected[1:])
    extension.forward(BOXES, POINTS, features, argmax, members, pooled, method)
    assert_matches(pooled, expected.pooled)
    assert_same((argmax, members), expected[1:])
    grad, grad_in = noise(*pooled.shape), torch.zeros(300, 5)
    extension.backward(members, argmax, grad, grad_in, method)
    assert_matches(grad_in, torch.autograd.grad(expected.pooled, features, grad.double())[0])


def test_openpcdet_points_in_boxes(extension):
    lowest, flags = torch.full((1, 300), -1, dtype=torch.int32), torch.zeros(4, 300, dtype=torch.int32)
    extension.points_in_boxes_gpu(BOXES[None], POINTS[None], lowest)
    assert_same(lowest, point_cloud.points_in_boxes_part(POINTS[None], BOXES[None], **OPENPCDET))
    extension.points_in_boxes_cpu(BOXES, POINTS, flags)
    assert_same(flags, point_cloud.points_in_boxes_all(POINTS[None], BOXES[None], z_origin="center", margin=1e-2)[0].T)


def test_mx_driving_is_supplied():
    x, rois = noise(2, 8, 9, 9), random_rois("mx", 6, (2, 8, 9, 9))
    borders, boxes, points = rois[:, 1:].view(2, 3, 4), BOXES.view(2, 2, 7).clone(), POINTS.view(2, 150, 3)
    with regionops.enable():
        import mx_driving as mx
    pairs = [
        (mx.border_align(x, borders, 3), regionops.border_align(x, borders, 3)),
        (
            mx.roiaware_pool3d(BOXES, POINTS, POINTS, 2, 5, 1),
            regionops.roiaware_pool3d(BOXES, POINTS, POINTS, 2, 5, "avg"),
        ),
        (
            mx.roi_align_rotated(x, rotate(rois), 0.5, 2, 3, 4),
            regionops.roi_align_rotated(x, rotate(rois), (3, 4), 0.5, 2),
        ),
        (mx.roipoint_pool3d(7, points, points, boxes), regionops.roipoint_pool3d(points, points, boxes, 7)),
        (mx.RoIPointPool3d(7)(points, points, boxes), regionops.roipoint_pool3d(points, points, boxes, 7)),
        (mx.points_in_box(boxes, points), regionops.points_in_boxes_part(points, boxes, z_origin="center")),
        (mx.points_in_boxes_all(boxes, points), regionops.points_in_boxes_all(points, boxes)),
        (boxes.flatten(0, 1), BOXES),
    ]
    for found, expected in pairs:
        assert_same(found, expected)
    with pytest.raises(RuntimeError, match=r"mode must be 0 \(max\) or 1 \(avg\), but got 2"):
        mx.roiaware_pool3d(BOXES, POINTS, POINTS, 2, 5, 2)
    with pytest.raises(ImportError):
        importlib.import_module("mx_driving")


def test_an_installed_mx_driving_is_left_alone(packages):
    (packages / "mx_driving.py").write_text("border_align = 'theirs'")
    with regionops.enable():
        assert importlib.import_module("mx_driving").border_align == "theirs"
