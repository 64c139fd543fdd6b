"""The forms that write into the caller's tensors."""

import pytest
import torch
from backend import DEVICE
from helpers import assert_same, assert_values, channels_last, full, noise

import regionops

SHAPE = (2, 3, 6, 6)


def pool(x, out=None):
    indices = torch.empty(0, dtype=torch.int64, device=DEVICE)
    return regionops.max_pool2d_with_indices(x, 3, 1, 1, out=None if out is None else (out, indices))[0]


def unpool(x, out=None):
    taps = regionops.max_pool2d_with_indices(noise(*SHAPE, seed=1), 3, 1, 1, compact=True)[1]
    return regionops.max_pool2d_with_indices_backward(x, x.detach(), 3, 1, 1, 1, False, taps, out=out)


CALLS = {
    "bicubic": lambda x, out=None: regionops.upsample_bicubic2d(x, scale_factor=1.1, out=out),
    "bicubic_backward": lambda x, out=None: regionops.upsample_bicubic2d_backward(
        x, 6, SHAPE, False, 1.1, 1.1, out=out
    ),
    "pool": pool,
    "pool_backward": unpool,
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize("arrange_input", [torch.clone, channels_last])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_keeps_storage_and_strides(call, arrange, arrange_input):
    out = arrange(full(SHAPE, torch.nan))
    before = out.data_ptr(), out.stride(), out._version
    assert call(arrange_input(noise(*SHAPE)), out) is out
    assert_same(out, call(noise(*SHAPE)))
    assert (out.data_ptr(), out.stride()) == before[:2]
    assert out._version > before[2]


@each_call
def test_writes_only_its_view(call):
    buffer = full((2, 3, 6, 12), 7.0)
    call(noise(*SHAPE), buffer[..., ::2])
    assert_same(buffer[..., ::2], call(noise(*SHAPE)))
    assert_values(buffer[..., 1::2], 7)


@each_call
def test_two_halves_of_one_buffer(call):
    buffer = noise(2, 6, 6, 6)
    assert_same(call(buffer[:, :3], buffer[:, 3:]), call(noise(2, 6, 6, 6)[:, :3]))


@each_call
def test_resizes(call, recwarn):
    out = call(channels_last(noise(*SHAPE)), full((0,), 0.0))
    assert_same(out, call(noise(*SHAPE)))
    assert out.is_contiguous(memory_format=torch.channels_last)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"was resized from \[5\]"):
        assert_same(call(noise(*SHAPE), full((5,), 0.0)), out)


@each_call
def test_refusals_overwrite_nothing(call):
    x, buffer = noise(*SHAPE), full((300,), 7.0)
    refusals = {
        "must be float32, but got float16": (x, full(SHAPE, 7.0, torch.float16)),
        "must not overlap itself": (x, buffer[:1].expand(SHAPE)),
        "must not share memory": (buffer[:216].view(SHAPE), buffer[84:].view(SHAPE)),
        "must not share memory with another": (buffer[:216].view(SHAPE),) * 2,
        "does not support automatic differentiation": (x.clone().requires_grad_(), buffer[:216].view(SHAPE)),
    }
    for message, (input, out) in refusals.items():
        with pytest.raises(RuntimeError, match=message):
            call(input, out)
        assert_values(out, 7)


@pytest.mark.parametrize("compact", [False, True])
def test_pool_indices_and_three_dimensions(compact):
    x = noise(3, 6, 6)
    expected = regionops.max_pool2d_with_indices(x, [2], [2], [1], [1], compact=compact)
    out = tuple(torch.empty_like(result) for result in expected)
    assert_same(regionops.max_pool2d_with_indices(x, [2], [2], [1], [1], compact=compact, out=out), expected)
    args = (expected[0], x, [2], [2], [1], [1], False, expected[1])
    grad = regionops.max_pool2d_with_indices_backward(*args, out=torch.empty_like(x))
    assert grad.shape == x.shape
    assert_same(grad, regionops.max_pool2d_with_indices_backward(*args))


def test_resize_that_changes_nothing_into_the_strided_input():
    memory = noise(1, 1, 8, 8)
    x, out = memory[..., ::2], memory.view(-1)[16:48].view(1, 1, 8, 4)
    expected = x.clone()
    assert_same(regionops.upsample_bicubic2d(x, (8, 4), out=out), expected)
