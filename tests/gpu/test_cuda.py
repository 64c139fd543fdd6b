"""What only a real GPU can show."""

import pytest
import torch
from backend import NAME
from catalog import SAMPLES
from catalog.roi_align import random_rois
from helpers import assert_matches, assert_same, noise, on_device

import regionops
from regionops import _native, check

LARGE = [sample for sample in SAMPLES if sample.size == "large"]
IMAGES = [sample for sample in LARGE if not sample.name.startswith(("roiaware", "roipoint"))]


def test_our_kernels_are_the_ones_that_run():
    assert NAME == "cuda"
    assert _native.cuda_loaded


def test_the_check_command_agrees():
    assert check.main("cuda") == 0


def step_of(sample):
    features = [x.cuda().requires_grad_() for x in sample.features(torch.float32)]
    geometry = on_device(sample.geometry)

    def step():
        output = sample.ours(*features, *geometry)
        return output.detach(), torch.autograd.grad(output, features, output.detach())

    return features, step


@torch.no_grad()
def negate(features):
    for x in features:
        x.neg_()


@pytest.mark.parametrize("sample", LARGE, ids=str)
def test_side_stream(sample):
    features, step = step_of(sample)
    expected = step()
    negate(features)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would overtake the next line.
        negate(features)
        found = step()
    torch.cuda.synchronize()
    assert_same(found, expected)


@pytest.mark.parametrize("sample", IMAGES, ids=str)
def test_graph_capture(sample):
    features, step = step_of(sample)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        negate(features)
        graph.replay()
        assert_same(captured, step())


def test_failed_allocation():
    x = noise(1, 4096, 2, 2)
    with pytest.raises(RuntimeError, match=r"CUDA out of memory\. "):
        regionops.upsample_bicubic2d(x, 40000)
    assert regionops.upsample_bicubic2d(x, 3).isfinite().all()


def test_deterministic_mode_uses_our_kernels():
    import torchvision

    def step():
        x = noise(1, 8, 20, 20).requires_grad_()
        y = torch.nn.functional.interpolate(x, 33, mode="bicubic")
        y = torchvision.ops.roi_align(y, torch.tensor([[0, 1.5, 2, 30, 28]] * 50).cuda(), 7)
        return torch.autograd.grad(y.square().sum(), x)[0]

    expected = step()
    torch.use_deterministic_algorithms(True)
    try:
        with regionops.enable():
            assert_matches(step(), expected)
            assert_same(step(), step())
    finally:
        torch.use_deterministic_algorithms(False)


def test_enabling_makes_gradients_repeat():
    import torchvision

    x, rois = noise(2, 32, 40, 40).requires_grad_(), random_rois("repeat", 500, (2, 32, 80, 80), (5, 60)).cuda()

    def step():
        y = torchvision.ops.roi_align(torch.nn.functional.interpolate(x, 80, mode="bicubic"), rois, 7)
        return torch.autograd.grad(y, x, y.detach())[0]

    with regionops.enable():
        assert_same(step(), step())
