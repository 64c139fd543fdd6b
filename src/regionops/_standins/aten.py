"""ATen's bicubic resizing and max pooling. Autograd stays ATen's, and calls our backward kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._native import checked_on_meta
from .._ops import bicubic, max_pool
from .._ops.forms import layout_for
from .._ops.operator import Operator, with_defaults
from .patches import DEVICE_KEYS, Patches

REPLACES = "bicubic resizing and max_pool2d on CPU and CUDA"

aten = torch.ops.aten
Arguments = Callable[..., tuple[Any, ...]]

_FLOATING = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# Elements. Below these, ATen's max_pool2d is done before ours has started.
_TOO_SMALL_ON_CPU, _TOO_SMALL_ON_CUDA = 512, 2**22


def _call(original: Any, *args: Any, **outs: Tensor) -> Any:
    return original.call_boxed(*args, **outs)


class _Family(NamedTuple):
    """The overloads of an ATen operator, and ours in both forms."""

    packet: Any
    ours: Operator
    into: Operator
    arguments: Arguments  # From theirs to ours.
    otherwise: Callable[..., Any] = _call  # What to do with input that ours does not take.
    wanted: Callable[..., bool] = lambda *args: True  # Takes our arguments.


def _suggests_channels_last(x: Tensor) -> bool:
    """ATen's rule, which gives its results their strides."""
    if x.dim() != 4 or x.stride(1) == 0:
        return False
    sizes, strides = x.shape, x.stride()
    least = strides[1]
    for dim in (1, 3, 2, 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * sizes[dim]
    return True


def _is_refused(operator: Operator, args: Sequence[Any]) -> bool:
    try:
        checked_on_meta(operator.name, *args)
    except RuntimeError:
        return True
    return False


def _stand_in(op: Any, key: str, family: _Family) -> Callable[..., Any]:
    _, ours, into, arguments, otherwise, wanted = family
    original = torch.library.get_kernel(op, key)
    arguments = with_defaults(op, arguments)
    out_names = [argument.name for argument in op._schema.arguments if argument.is_out]
    layout_slot = [argument.name for argument in ours.op._schema.arguments].index("channels_last")

    def kernel(keys: Any, x: Tensor, *args: Any, **outs: Tensor) -> Any:
        if x.dtype not in _FLOATING or x.numel() == 0:
            return otherwise(original, keys, x, *args, **outs)
        mine = list(arguments(x, *args))
        if not wanted(*mine):
            return original.call_boxed(keys, x, *args, **outs)
        try:
            if not outs:
                return ours.compute(*mine)
            written = [outs[name] for name in out_names]
            if written[0].numel() > 0:
                mine[layout_slot] = layout_for(written[0], x)
            into.compute(*mine, *written)
            return written[0] if len(written) == 1 else tuple(written)
        except RuntimeError:
            # Bad arguments get ATen's own words. A bad index or an overlap would make it write out of place.
            if not _is_refused(ours, mine):
                raise
        return original.call_boxed(keys, x, *args, **outs)

    return kernel


def _pool_integers(original: Any, keys: Any, x: Tensor, *args: Any, **outs: Tensor) -> Any:
    """ATen's channels-last kernel fails on narrow integers."""
    if x.is_floating_point() or not _suggests_channels_last(x):
        return original.call_boxed(keys, x, *args, **outs)
    results = aten.max_pool2d_with_indices(x.clone(memory_format=torch.contiguous_format), *args)
    if not outs:
        return tuple(result.contiguous(memory_format=torch.channels_last) for result in results)
    return tuple(
        outs[name].resize_(result.shape).copy_(result) for name, result in zip(("out", "indices"), results, strict=True)
    )


def _pool_arguments(x: Tensor, *windows: Any) -> tuple[Any, ...]:
    return x, *windows, _suggests_channels_last(x), False


def _pool_backward_arguments(grad: Tensor, x: Tensor, *args: Any) -> tuple[Any, ...]:
    if grad.dtype != x.dtype or args[5].dtype != torch.int64:
        raise RuntimeError(
            f"max_pool2d_with_indices_backward: expected a {x.dtype} gradient and int64 indices, "
            f"but got {grad.dtype} and {args[5].dtype}"
        )
    return grad, x.shape, *args[:5], _suggests_channels_last(x), args[5]


def _pool_is_wanted(x: Tensor, size: int, dilation: Sequence[int]) -> bool:
    """ATen's kernels go wrong with dilation, and its CPU backward with a bad index."""
    return x.is_cpu or size >= _TOO_SMALL_ON_CUDA or any(step != 1 for step in dilation)


def _max_pool2d(key: str) -> Callable[..., Tensor]:
    """Skips the indices in inference, and keeps them in one byte in training."""
    original = torch.library.get_kernel(aten.max_pool2d.default, key)
    arguments = with_defaults(aten.max_pool2d.default, _pool_arguments)
    too_small = _TOO_SMALL_ON_CPU if key.endswith("CPU") else _TOO_SMALL_ON_CUDA

    def kernel(keys: Any, x: Tensor, *args: Any) -> Tensor:
        # Whatever traces or transforms this call expects to meet ATen's operators below it.
        watched = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
        plain = type(x) is Tensor and not (watched or forward_ad._current_level >= 0 or torch._C._is_tracing())
        if plain and x.dtype in _FLOATING and x.layout == torch.strided and x.numel() >= too_small:
            mine = arguments(x, *args)[:-1]
            try:
                return max_pool.max_op.eager(*mine)
            except RuntimeError:
                if not _is_refused(max_pool.max_op, mine):
                    raise
        return original.call_boxed(keys, x, *args)

    return kernel


def _families() -> Iterator[_Family]:
    yield _Family(
        aten.max_pool2d_with_indices,
        max_pool.indices_op,
        max_pool.indices_into_op,
        _pool_arguments,
        _pool_integers,
        lambda x, *windows: _pool_is_wanted(x, x.numel(), windows[3]),
    )
    yield _Family(
        aten.max_pool2d_with_indices_backward,
        max_pool.backward_op,
        max_pool.backward_into_op,
        _pool_backward_arguments,
        wanted=lambda grad, shape, *windows: _pool_is_wanted(grad, math.prod(shape), windows[3]),
    )
    for name, antialias in (("upsample_bicubic2d", False), ("_upsample_bicubic2d_aa", True)):

        def forward(x: Tensor, *args: Any, antialias: bool = antialias) -> tuple[Any, ...]:
            return x, *args, antialias, _suggests_channels_last(x)

        def backward(grad: Tensor, *args: Any, antialias: bool = antialias) -> tuple[Any, ...]:
            return grad, *args, antialias, False

        yield _Family(getattr(aten, name), bicubic.forward_op, bicubic.forward_into_op, forward)
        yield _Family(getattr(aten, f"{name}_backward"), bicubic.backward_op, bicubic.backward_into_op, backward)


def install(patches: Patches) -> None:
    keys = [prefix + key for key in DEVICE_KEYS for prefix in ("", "Autograd")]
    kernels = [(aten.max_pool2d.default, key, _max_pool2d(key)) for key in keys]
    for family in _families():
        packet = family.packet
        for op in (packet.default, packet.out if "out" in packet.overloads() else packet.grad_input):
            kernels += [(op, key, _stand_in(op, key, family)) for key in DEVICE_KEYS]
    with patches.kernels("aten") as library:
        for op, key, kernel in kernels:
            library.impl(op, kernel, key, with_keyset=True, allow_override=True)
