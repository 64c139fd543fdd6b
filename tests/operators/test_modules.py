import pickle

import pytest
import torch
from catalog.point_cloud import scene
from catalog.roi_align import random_rois, rotate
from helpers import assert_same, noise, on_device

import regionops
from regionops import nn


def cases():
    x, rois = noise(2, 8, 9, 9), on_device(random_rois("modules", 5, (2, 8, 9, 9)))
    boxes, pts = on_device(scene("modules", 3, 50, 1.0))
    turned, box = on_device(rotate(rois.cpu())), {"z_origin": "center", "margin": 0.1}
    yield nn.RoIAlign(3, 0.5, 2, True, mode="max"), (x, rois), regionops.roi_align(x, rois, 3, 0.5, 2, True, mode="max")
    yield (
        nn.RoIAlignRotated(3, 0.5, 2, False, True),
        (x, turned),
        regionops.roi_align_rotated(x, turned, 3, 0.5, 2, False, True),
    )
    yield nn.BorderAlign(3), (x[:1], rois[None, :, 1:]), regionops.border_align(x[:1], rois[None, :, 1:], 3)
    yield (
        nn.RoIAwarePool3d(2, 3, "avg", **box),
        (boxes, pts, pts),
        regionops.roiaware_pool3d(boxes, pts, pts, 2, 3, "avg", **box),
    )
    batch = pts[None], pts[None], boxes[None]
    yield nn.RoIPointPool3d(4, **box), batch, regionops.roipoint_pool3d(*batch, 4, **box)
    yield nn.UpsampleBicubic2d(None, 0.7, True, True), (x,), regionops.upsample_bicubic2d(x, None, 0.7, True, True)
    yield nn.MaxPool2d(2, 2, 1, 2, True, True), (x,), regionops.max_pool2d(x, 2, 2, 1, 2, True, True)
    maps = {"a": x, "unused": x, "b": x[..., :5, :5]}
    expected = regionops.multiscale_roi_align(
        [x, maps["b"]], rois, 3, [0.25, 0.125], 2, canonical_scale=8, canonical_level=3
    )
    yield (
        nn.MultiScaleRoIAlign(["b", "a"], 3, 2, canonical_scale=8, canonical_level=3),
        (maps, rois, [(30, 30), (36, 20)]),
        expected,
    )


@pytest.mark.parametrize("number", range(8))
def test_module_is_its_function(number):
    module, inputs, expected = list(cases())[number]
    assert_same(module(*inputs), expected)
    assert_same(pickle.loads(pickle.dumps(module))(*inputs), expected)
    assert not module.state_dict()


def test_settings_are_attributes():
    module = nn.RoIAlign(7, 0.25)
    module.output_size = 2
    assert module(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5)).shape == (1, 1, 2, 2)
    assert repr(module) == "RoIAlign(output_size=2, spatial_scale=0.25, sampling_ratio=-1, aligned=False, mode='avg')"
