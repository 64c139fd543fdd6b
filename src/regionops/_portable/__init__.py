"""The operators in ATen calls, for every device that has no kernels of ours.

They use only calls that Ascend NPUs have kernels for, and float64 only on tensors that are float64 already.
"""

from . import bicubic, border_align, max_pool, point_index, roi_align, voxel_pool  # noqa: F401
