"""Float64 reference implementations of the operators.

Plain PyTorch, written from the formulas; no library kernel is called. Features
are promoted to float64 and results are float64. Gradients with respect to the
features come from autograd; boxes and point coordinates get none.

``coord_dtype`` is the precision of the geometry alone. Pass ``torch.float32``
when checking a float32 kernel, so that discrete decisions (sample counts,
inside tests, voxel numbers) are taken in the kernel's own precision. Fused
multiply-add can still move a point that lies within rounding of a boundary.

Arguments are assumed valid, and 2-D box coordinates finite.
"""
