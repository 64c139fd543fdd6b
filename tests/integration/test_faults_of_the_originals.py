"""Input on which torchvision or ATen is wrong or crashes, through their own calls under `regionops.enable()`."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from backend import DEVICE, RAISES_ON_BAD_INDEX
from helpers import assert_matches, assert_same, assert_values, channels_last, full, gradient, noise, ramp, tensor
from reference import bicubic
from reference import roi_align as reference

import regionops

aten = torch.ops.aten
HALVES = [torch.float16, torch.bfloat16]
POOLERS = {
    "function": lambda x, rois, bins=2, ratio=2: torchvision.ops.roi_align(x, rois, bins, 1.0, ratio, True),
    "operator": lambda x, rois, bins=2, ratio=2: torch.ops.torchvision.roi_align(x, rois, 1.0, bins, bins, ratio, True),
}
each_pooler = pytest.mark.parametrize("pool", POOLERS.values(), ids=POOLERS)


@pytest.fixture(autouse=True)
def enabled():
    with regionops.enable():
        yield


@each_pooler
@pytest.mark.parametrize("image", [2, 1e6])
def test_image_out_of_range(pool, image):
    def backward():
        return torch.ops.torchvision._roi_align_backward(ramp(1, 1, 2, 2), rois, 1.0, 2, 2, 2, 1, 4, 4, 2, True)

    rois = tensor([[image, 1, 1, 3, 3]])
    for call, elsewhere in ((lambda: pool(ramp(2, 1, 4, 4), rois), math.nan), (backward, 0)):
        if RAISES_ON_BAD_INDEX:
            with pytest.raises(RuntimeError, match=r"image index of rois\[0\]"):
                call()
        else:
            assert_values(call(), elsewhere)


@each_pooler
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("box", [[math.nan, 1, 5, 5], [1, 1, math.inf, 5]], ids=str)
def test_box_that_is_not_finite(pool, box, ratio):
    x, rois = ramp(1, 1, 8, 8), tensor([[0, *box]])
    assert_values(pool(x, rois, 2, ratio), math.nan)
    assert_values(gradient(lambda x: pool(x, rois, 2, ratio), x), 0)


@each_pooler
def test_bad_arguments(pool):
    x, rois = ramp(1, 2, 8, 8), tensor([[0, 1, 1, 5, 5]])
    for args, message in (
        ((x[:, :, :0], rois), "height and width of at least 1"),
        ((x[None], rois), r"shape \[N, C, H, W\]"),
        ((x, rois, -1), "output_size must be at least 0"),
        ((x, rois, 2, 65536), "sampling_ratio must be at most 1024"),
    ):
        with pytest.raises(RuntimeError, match=message):
            pool(*args)


def test_gradient_of_the_wrong_shape():
    with pytest.raises(RuntimeError, match="must have shape"):
        torch.ops.torchvision._roi_align_backward(ramp(1, 1, 1, 1), full((1, 5), 0.0), 1.0, 9, 9, 1, 1, 4, 4, 2, True)
    with pytest.raises(RuntimeError, match=r"must have shape|same shape"):
        aten.upsample_bicubic2d_backward(ramp(1, 1, 2, 2), [9, 9], [1, 1, 4, 4], False)


@each_pooler
def test_huge_inverted_and_outside_boxes(pool):
    x = full((1, 1, 8, 8), 1.0)
    for side in (1e4, 1e6):
        rois = tensor([[0, 0, 0, side, side]])
        assert_values(pool(x, rois, 1, 0) * side**2, 81, atol=1e-2)
        assert_values(gradient(lambda x, rois=rois: pool(x, rois, 1, 0), x).sum() * side**2, 81, atol=1e-2)
    assert_values(pool(x, tensor([[0, 6, 1, 2, 5]]), 2, 0), 0)
    x[..., 0, 0] = math.inf
    assert_values(pool(x, tensor([[0, 20, 20, 24, 24]])), 0)


@each_pooler
@pytest.mark.parametrize("dtype", HALVES)
def test_roi_align_in_half_types(pool, dtype):
    assert_values(pool(full((1, 1, 128, 128), 1.0, dtype), tensor([[0, 0, 0, 128, 128]], dtype), 1, 0), 1)
    rois = tensor([[0, 0, 0, 1, 1]] * 4096, dtype)
    assert_values(gradient(lambda x: pool(x, rois, 1, 1), full((1, 1, 1, 1), 1.0, dtype)), 4096)
    x, rois = noise(1, 2, 200, 304, dtype=dtype), tensor([[0, 250.3, 150.4, 275.2, 194.3]])
    assert_matches(
        pool(x, rois, 7), reference.roi_align(x.cpu(), rois.cpu(), 7, 1.0, 2, True, coord_dtype=torch.float32)
    )


def test_lists_of_boxes():
    x = ramp(300, 1, 1, 1)
    with torch.autocast(DEVICE.type):
        assert_same(POOLERS["function"](x, [tensor([[0, 0, 1, 1]], torch.bfloat16)] * 300, 1), x)
    assert POOLERS["function"](x, []).shape == (0, 1, 2, 2)


def test_box_of_negative_area_goes_to_the_finest_level():
    maps = {"a": full((1, 1, 16, 16), 1.0), "b": full((1, 1, 8, 8), 2.0)}
    assert_values(torchvision.ops.MultiScaleRoIAlign(["a", "b"], 2, 2)(maps, [tensor([[30, 0, 0, 30]])], [(64, 64)]), 1)


def test_transforms():
    def pool(x):
        return torchvision.ops.roi_align(x, tensor([[0, 1, 1, 5, 5]]), 2)

    x = ramp(1, 1, 6, 6)
    assert_values(torch.func.jvp(pool, (x,), (x,))[1], [15, 17, 27, 29])
    assert_values(torch.vmap(pool)(x[None]), [15, 17, 27, 29])
    assert_same(torch.func.grad(lambda x: pool(x).sum())(x), gradient(pool, x))
    assert torch.autograd.gradgradcheck(pool, x.double().requires_grad_())


@pytest.mark.parametrize("antialias", [False, True])
def test_bicubic(antialias):
    def resize(x, *size, **factors):
        return F.interpolate(x, *size, **factors, mode="bicubic", antialias=antialias)

    x = noise(1, 1, 8, 8, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: resize(x, scale_factor=(1.1, 1.1 + antialias)), x)
    for x, size in (
        (noise(1, 1, 4, 9, dtype=torch.bfloat16), (26, 1)),
        (noise(1, 1, 2, 4000), (2, 8)),
        (noise(1, 1, 1, 100003), (1, 150001)),
    ):
        assert_matches(resize(x, size), bicubic.upsample_bicubic2d(x.cpu(), size, False, antialias=antialias))
    assert_values(gradient(lambda x: resize(x, 128), full((1, 1, 1, 1), 1.0, torch.float16)), 16384)


def test_grad_input():
    grad, buffer = noise(1, 2, 4, 4), full((1, 2, 4, 8), 7.0)
    args = ([4, 4], [1, 2, 4, 4], False)
    for out in (buffer[..., ::2], channels_last(torch.zeros_like(grad))):
        aten.upsample_bicubic2d_backward(grad, *args, grad_input=out)
        assert_same(out, grad)
    assert_values(buffer[..., 1::2], 7)
    for out, message in ((grad, "share memory"), (buffer[..., :1].expand(1, 2, 4, 4), "overlap itself")):
        with pytest.raises(RuntimeError, match=message):
            aten.upsample_bicubic2d_backward(grad, *args, grad_input=out)


def test_dilated_windows():
    values, indices = F.max_pool2d(noise(1, 3, 1, 1), 2, 1, 1, 2, return_indices=True)
    assert (values.unique().item(), indices.unique().item()) == (-math.inf, -1)
    assert_values(gradient(lambda x: F.max_pool2d(x, 2, 1, 1, 2), noise(1, 3, 1, 1)), 0)
    assert_same(F.max_pool2d(noise(1, 2, 5, 5), 1, 1, 0, 2**31 - 1), noise(1, 2, 5, 5))


@pytest.mark.parametrize("index", [5, 10**9])
def test_pool_index_outside_the_plane(index):
    indices = tensor([index, 0], torch.int64).view(1, 2, 1, 1)
    args = (full((1, 2, 1, 1), 1.0), noise(1, 2, 2, 2), [2], [2], [0], [1], False, indices)
    if not RAISES_ON_BAD_INDEX:
        return assert_values(aten.max_pool2d_with_indices_backward(*args), [0, 0, 0, 0, 1, 0, 0, 0])
    with pytest.raises(RuntimeError, match="indices must name pixels"):
        aten.max_pool2d_with_indices_backward(*args)


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("return_indices", [False, True])
def test_pool_gradient_is_summed_in_float32(channels, return_indices):
    def pool(x):
        pooled = F.max_pool2d(x, 17, 1, return_indices=return_indices)
        return pooled[0] if return_indices else pooled

    peak = full((1, channels, 33, 33), 0.0, torch.bfloat16)
    peak[..., 16, 16] = 1
    assert_values(gradient(pool, peak)[..., 16, 16], 288)  # 289, rounded once.
