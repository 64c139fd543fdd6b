import contextlib

import torch
from backend import DEVICE
from torch.utils._pytree import tree_map_only


def on_device(tree):
    return tree_map_only(torch.Tensor, lambda t: t.to(DEVICE), tree)


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).to(DEVICE)


def full(shape, value, dtype=torch.float32):
    return torch.full(shape, value, dtype=dtype).to(DEVICE)


def ramp(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) + 1).view(shape).to(dtype).to(DEVICE)


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype).to(DEVICE)


def channels_last(x):
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if x.dim() == 4 else x


def gradient(function, x, grad=None):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, torch.ones_like(y) if grad is None else grad)[0]


def assert_matches(actual, expected):
    """Against float64: the error of float32 sums, and for half types one rounding on top of that."""
    assert actual.shape == expected.shape
    expected = expected.detach().cpu().double()
    finite = expected[expected.isfinite()].abs()
    scale = max(1.0, finite.max().item()) if finite.numel() else 1.0
    atol = scale * (1e-12 if actual.dtype == torch.float64 else 1e-5)
    rtol = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.detach().cpu().double(), expected, atol=atol, rtol=rtol, equal_nan=True)


def assert_same(actual, expected):
    actual, expected = tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), (actual, expected))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def assert_values(actual, values, atol=1e-5):
    expected = torch.tensor(values, dtype=torch.float64).flatten()
    found = actual.detach().cpu().double().flatten()
    torch.testing.assert_close(found, expected.expand_as(found), atol=atol, rtol=0, equal_nan=True)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
