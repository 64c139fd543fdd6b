import ctypes
import os

import pytest
import torch
from catalog import SMALL_SAMPLES


@pytest.mark.parametrize("sample", SMALL_SAMPLES, ids=str)
def test_only_a_point_index_waits_for_the_device_and_only_once(sample):
    waits = ctypes.CDLL(os.environ["REGIONOPS_TEST_LIBRARY"]).regionops_host_waits
    before = waits()
    sample(*(x.requires_grad_() for x in sample.features(torch.float32))).sum().backward()
    assert waits() - before == sample.name.startswith(("roiaware", "voxel", "roipoint"))
