"""Tensors of more than 2^31 elements. Needs about 12 GiB of memory."""

import pytest
import torch
from backend import DEVICE
from helpers import assert_matches, assert_same, gradient, noise, tensor

import regionops

BOXES = tensor([[400.5, 380, 510, 511]])
CALLS = {
    "roi_align": lambda x: regionops.roi_align(x, torch.cat([tensor([[len(x) - 1.0]]), BOXES], 1), 7),
    "rotated": lambda x: regionops.roi_align_rotated(x, tensor([[len(x) - 1, 450, 450, 60, 40, 1.0]]), 7),
    "border_align": lambda x: regionops.border_align(x, BOXES.expand(len(x), 1, 4), 10),
    "bicubic": lambda x: regionops.upsample_bicubic2d(x, 100),
    "max_pool": lambda x: regionops.max_pool2d(x, 5, 4, 2),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_last_image(call, layout):
    x = torch.empty(33, 256, 512, 512, dtype=torch.float16, device=DEVICE, memory_format=layout).zero_()
    x[-1] = noise(256, 512, 512, dtype=torch.float16)
    assert x[:-1].numel() >= 2**31
    assert_same(call(x)[-1], call(x[-1:])[0])
    assert_same(gradient(call, x)[-1], gradient(call, x[-1:])[0])


def test_last_voxel():
    rois, pts, features = (
        tensor([[0, 0, 0, 1, 1, 1, 0.0]] * 9),
        tensor([[0.499, 0.499, 1]]),
        noise(1, 16).half(),
    )

    def pool(x):
        return regionops.roiaware_pool3d(rois, pts, x, 256)

    assert_same(pool(features)[-1, -1, -1, -1], features[0])
    assert_matches(gradient(pool, features), torch.full((1, 16), 9.0))
