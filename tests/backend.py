"""Which implementation this run tests: REGIONOPS_TEST_BACKEND is cpu (the default), cuda, cuda-on-host or portable."""

import importlib
import os
import warnings

import pytest
import torch

import regionops  # noqa: F401

NAME = os.environ.get("REGIONOPS_TEST_BACKEND", "cpu")
DEVICE = (
    importlib.import_module("private_device").load()
    if NAME == "portable"
    else torch.device("cuda" if NAME == "cuda" else "cpu")
)

if NAME == "cuda" and not torch.cuda.is_available():
    pytest.exit("the cuda backend was asked for, but there is no GPU", returncode=1)

# A build that replaces the CPU kernels: the CUDA sources, or one with sanitizers.
if NAME == "cuda-on-host" or "REGIONOPS_TEST_LIBRARY" in os.environ:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.ops.load_library(os.environ["REGIONOPS_TEST_LIBRARY"])

# The CPU raises on a bad index held in a tensor. Accelerators would have to wait for the device to do that.
RAISES_ON_BAD_INDEX = NAME == "cpu"
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
