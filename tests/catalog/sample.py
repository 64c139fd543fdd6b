import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from helpers import on_device

# Around one and two vectors of every instruction set, and past a group of them.
CHANNELS = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 72, 150]


@dataclass
class Sample:
    """`ours` and `reference` take the features, then the geometry; `reference` also takes `coord_dtype`."""

    name: str
    shapes: list[tuple[int, ...]]
    geometry: tuple[torch.Tensor, ...]
    ours: Callable
    reference: Callable
    size: str = "medium"  # One "small" sample stands for each operator. "large" ones keep several threads busy.
    # "grid" values are exact in every dtype, so they tie for real. With "distinct" ones a maximum of interpolated
    # values has one clear winner, which half types cannot promise.
    values: str = "noise"

    def __str__(self):
        return self.name

    def features(self, dtype):
        generator = seeded(self.name)
        values = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in self.shapes]
        return [((x * 4).round() / 4 if self.values == "grid" else x).to(dtype) for x in values]

    def __call__(self, *features):
        return self.ours(*features, *on_device(self.geometry))

    def expected(self, features, grad):
        """The reference's output and gradients, for features and a gradient as a kernel received them."""
        coord_dtype = torch.float64 if features[0].dtype == torch.float64 else torch.float32
        wide = [x.detach().cpu().double().requires_grad_() for x in features]
        output = self.reference(*wide, *self.geometry, coord_dtype=coord_dtype)
        return output, torch.autograd.grad(output, wide, grad.cpu().double(), materialize_grads=True)


@dataclass
class BadCall:
    message: str
    function: Callable
    args: tuple
    kwargs: dict

    def __str__(self):
        return self.message


def bad(message, function, *args, **kwargs):
    return BadCall(message, function, args, kwargs)


def seeded(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def uniform(generator, low, high, *shape):
    return torch.rand(shape, generator=generator) * (high - low) + low
