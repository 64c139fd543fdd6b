"""Every element of every output and gradient, against the float64 reference."""

import pytest
import torch
from backend import DEVICE, DTYPES
from catalog import BAD_CALLS, SAMPLES, SMALL_SAMPLES
from helpers import assert_matches, assert_same, channels_last, noise, on_device, threads


def run(sample, features, arrange=lambda x: x):
    inputs = [arrange(x.to(DEVICE)).requires_grad_() for x in features]
    output = sample(*inputs)
    grad = noise(*output.shape, dtype=output.dtype)
    return output, grad, torch.autograd.grad(output, inputs, arrange(grad))


CASES = [
    pytest.param(sample, dtype, id=f"{sample}-{str(dtype).removeprefix('torch.')}")
    for sample in SAMPLES
    for dtype in DTYPES
    if sample.values != "distinct" or dtype.itemsize > 2
]


@pytest.mark.parametrize(("sample", "dtype"), CASES)
def test_matches_reference(sample, dtype):
    features = sample.features(dtype)
    output, grad, grads = run(sample, features)
    expected, expected_grads = sample.expected(features, grad)
    assert output.dtype == dtype
    assert output.is_contiguous()
    assert_matches(output, expected)
    for found, wanted in zip(grads, expected_grads, strict=True):
        assert found.dtype == dtype
        assert_matches(found, wanted)
    assert_same(sample(*on_device(features)), output)  # Inference records no winners.

    if features[0].dim() != 4:
        return
    output, _, grads = run(sample, features, channels_last)
    assert_matches(output, expected)
    assert (
        output.is_contiguous(memory_format=torch.channels_last)
        or output.numel() == 0
        or features[0].shape[2:] == (1, 1)
    )
    for found, wanted in zip(grads, expected_grads, strict=True):
        assert found.is_contiguous(memory_format=torch.channels_last) or found.numel() == 0
        assert_matches(found, wanted)
    assert_same(sample(*(channels_last(x) for x in on_device(features))), output)


def every_second(x):
    return x.repeat_interleave(2, -1)[..., ::2] if x.dim() else x


def reversed_dims(x):
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


def misaligned_between_nans(x):
    guarded = torch.full((x.numel() + 67,), torch.nan if x.is_floating_point() else 0, dtype=x.dtype).to(x.device)
    return guarded[33:-34].view(x.shape).copy_(x)


@pytest.mark.parametrize("arrange", [every_second, reversed_dims, misaligned_between_nans])
@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.size == "small" or "c17" in s.name], ids=str)
def test_strides_do_not_matter(sample, arrange):
    features = sample.features(torch.float32)
    output, grad, grads = run(sample, features)
    inputs = [arrange(x.to(DEVICE)).requires_grad_() for x in features]
    found = sample.ours(*inputs, *(arrange(t) for t in on_device(sample.geometry)))
    assert_same(found, output)
    assert_same(torch.autograd.grad(found, inputs, arrange(grad)), grads)


@pytest.mark.parametrize("sample", SMALL_SAMPLES, ids=str)
def test_expanded_features_and_gradient(sample):
    features = [x.to(DEVICE)[:1].expand(x.shape).requires_grad_() for x in sample.features(torch.float32)]
    output = sample(*features)
    expected, expected_grads = sample.expected(features, torch.ones(output.shape))
    assert_matches(output, expected)
    if sample.values != "distinct":  # Equal images tie to within rounding.
        for found, wanted in zip(torch.autograd.grad(output.sum(), features), expected_grads, strict=True):
            assert_matches(found, wanted)


@pytest.mark.parametrize("box_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sample", [s for s in SMALL_SAMPLES if s.geometry], ids=str)
def test_boxes_of_any_floating_dtype(sample, box_dtype):
    geometry = [t.to(box_dtype) if t.is_floating_point() else t for t in sample.geometry]
    features = sample.features(torch.float32)
    coord_dtype = torch.promote_types(box_dtype, torch.float32)
    expected = sample.reference(*features, *geometry, coord_dtype=coord_dtype)
    assert_matches(sample.ours(*on_device(features), *on_device(geometry)), expected)


@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.size == "large"], ids=str)
def test_same_bits_on_every_run_and_thread_count(sample, arrange):
    features = sample.features(torch.float32)
    with threads(1):
        first = run(sample, features, arrange)
    for count in (2, 7):
        with threads(count):
            assert_same(run(sample, features, arrange), first)


@pytest.mark.parametrize("call", BAD_CALLS, ids=str)
def test_bad_input_is_named(call):
    with pytest.raises(RuntimeError, match=call.message):
        call.function(*on_device(call.args), **on_device(call.kwargs))
