"""Pretrained models, downloaded from Hugging Face, on a photograph."""

import pytest
import skimage.data
import timm
import torch
import transformers

import regionops


def resnet():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def dinov2():
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    return lambda x: model(x).last_hidden_state


@pytest.mark.parametrize(("load", "operator"), [(resnet, "max_pool2d"), (dinov2, "upsample_bicubic2d")])
@torch.no_grad()
def test_same_outputs(load, operator):
    model = load()
    photo = (torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None, :, :294, :434] / 255 - 0.45) / 0.225
    expected = model(photo)
    with regionops.enable(), torch.profiler.profile() as profiler:
        found = model(photo)
    assert f"regionops::{operator}" in {event.name for event in profiler.events()}
    assert (found - expected).norm() <= 1e-5 * expected.norm()
