"""Prints the instruction sets that this machine has."""

import torch

import regionops  # noqa: F401

ALL = ["avx512", "avx2", "baseline"]
print(*ALL[ALL.index(torch.ops.regionops._instruction_set()) :])
