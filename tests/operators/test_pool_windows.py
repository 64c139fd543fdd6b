"""Oblong windows and images, which the CPU pools by several algorithms, with ties and special values."""

import math

import pytest
import torch
from helpers import assert_same, channels_last, noise, on_device, threads
from reference import max_pool as reference

import regionops

# shape, kernel_size, stride, padding, dilation
CASES = {
    "points-of-groups": ((2, 9, 11, 16), (1, 16), (), 0, 1),
    "ragged-vectors": ((1, 19, 7, 64), (3, 21), (), 0, (2, 1)),
    "under-a-vector": ((1, 17, 11, 23), 5, (3, 6), 0, 1),
    "wide-indices": ((1, 41, 18, 20), (18, 20), (), 0, 1),
    "pieces-with-padding": ((2, 70, 9, 13), (4, 5), (), (1, 2), 1),
    "column": ((2, 5, 301, 1), (2, 1), (), 0, 1),
    "row": ((2, 33, 1, 131), (1, 3), (1, 2), (0, 1), 1),
    "halving-the-width": ((1, 33, 3, 71), (1, 2), (), 0, 1),
    "quartering-the-width": ((1, 3, 3, 171), (1, 4), (), 0, 1),
    "halving-the-height": ((2, 3, 9, 37), (2, 1), (), 0, 1),
    "text-recognition": ((2, 35, 7, 9), 2, (2, 1), (0, 1), 1),
    "very-long-rows": ((1, 1, 24, 4500), (11, 1), (), (3, 0), 1),
    "narrow": ((1, 19, 1100, 3), 3, 2, 1, (2, 1)),
    "narrow-with-few-planes": ((1, 2, 1100, 5), (3, 2), (), 0, 1),
    "only-padding": ((1, 40, 2, 6), 2, 2, 1, (3, 1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("name", CASES)
def test_windows(name, arrange, dtype):
    shape, *windows = CASES[name]
    clean = (noise(*shape).cpu() * 2).round() + 0
    clean[:, ::3][clean[:, ::3] == -3] = math.nan
    clean[:, 1::3][clean[:, 1::3] < 3] = -math.inf
    expected, indices = reference.max_pool2d_with_indices(clean, *windows)
    grad = noise(*indices.shape, seed=1).cpu().round()
    x = arrange(on_device(clean.to(dtype)))
    with threads(3):
        assert_same(regionops.max_pool2d(x, *windows), expected.to(dtype))
        assert_same(regionops.max_pool2d_with_indices(x, *windows), (expected.to(dtype), indices))
        values, found = regionops.max_pool2d_with_indices(x.requires_grad_(), *windows)
        assert_same((values, found), (expected.to(dtype), indices))
        (back,) = torch.autograd.grad(values, x, on_device(grad.to(dtype)))
    assert_same(back, reference.max_pool2d_with_indices_backward(grad, shape, indices).to(dtype))
