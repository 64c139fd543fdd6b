"""Autograd in all its modes."""

import pytest
import torch
from backend import NAME
from catalog import SMALL_SAMPLES
from helpers import assert_matches, assert_same, noise, on_device
from torch.autograd import forward_ad

each_operator = pytest.mark.parametrize("sample", SMALL_SAMPLES, ids=str)


def inputs_of(sample):
    return tuple(on_device(sample.features(torch.float64)))


def reference_of(sample):
    return lambda *features: sample.reference(*(x.cpu() for x in features), *sample.geometry, coord_dtype=torch.float64)


@each_operator
def test_gradcheck(sample):
    inputs = tuple(x.requires_grad_() for x in inputs_of(sample))
    # The backends share their derivative rules, so one of them goes through the whole Jacobian.
    assert torch.autograd.gradcheck(sample, inputs, check_forward_ad=True, fast_mode=NAME != "cpu")
    assert torch.autograd.gradgradcheck(sample, inputs, check_fwd_over_rev=True, fast_mode=True)


@each_operator
def test_forward_mode(sample):
    inputs = inputs_of(sample)
    tangents = tuple(noise(*x.shape, dtype=x.dtype) for x in inputs)
    expected = torch.autograd.functional.jvp(reference_of(sample), inputs, tangents)[1]
    assert_matches(torch.func.jvp(sample, inputs, tangents)[1], expected)
    with forward_ad.dual_level():
        dual = sample(*map(forward_ad.make_dual, inputs, tangents))
        assert_matches(forward_ad.unpack_dual(dual).tangent, expected)


@each_operator
def test_func_transforms(sample):
    first, *others = inputs_of(sample)

    def loss(function):
        return lambda x: function(x, *others).sin().sum()

    expected = torch.autograd.functional.hessian(loss(reference_of(sample)), first, vectorize=False)
    assert_matches(torch.func.hessian(loss(sample))(first), expected)
    assert_matches(torch.func.jacrev(torch.func.grad(loss(sample)))(first), expected)


@each_operator
@pytest.mark.parametrize("dim", [0, -1])
def test_vmap_over_features(sample, dim):
    batches = [torch.stack([x, -x, x.sin()], dim) for x in inputs_of(sample)]
    slices = list(zip(*(x.unbind(dim) for x in batches), strict=True))
    assert_same(torch.vmap(sample, dim)(*batches), torch.stack([sample(*each) for each in slices]))
    grad = torch.func.grad(lambda *features: sample(*features).square().sum())
    assert_matches(torch.vmap(grad, dim)(*batches), torch.stack([grad(*each) for each in slices]))


@pytest.mark.parametrize(
    "sample", [s for s in SMALL_SAMPLES if s.name.startswith(("roi_", "border", "roipoint"))], ids=str
)
def test_vmap_over_boxes(sample):
    *others, boxes = *inputs_of(sample), *on_device(sample.geometry)
    batch = torch.stack([boxes, boxes * 0.9])
    found = torch.vmap(lambda each: sample.ours(*others, each))(batch)
    assert_same(found, torch.stack([sample.ours(*others, each) for each in batch]))


@pytest.mark.parametrize("sample", [s for s in SMALL_SAMPLES if s.geometry], ids=str)
def test_geometry_gets_no_gradient(sample):
    features = [x.requires_grad_() for x in inputs_of(sample)]
    geometry = [t.clone().requires_grad_(t.is_floating_point()) for t in on_device(sample.geometry)]
    sample.ours(*features, *geometry).sum().backward()
    assert features[0].grad.abs().sum() > 0
    assert all(t.grad is None for t in geometry)
