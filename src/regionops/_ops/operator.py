"""One route from Python to a dispatcher operator, and one mechanism for all its derivatives.

Every operator is linear in its first argument, the features, at least once a maximum has recorded its winners.
So its forward-mode derivative is itself, its gradient is its transpose, and higher orders follow.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._native import library
from .batching import batching_rule
from .forms import Form

Rule = Callable[..., Any]

_below_autograd = torch._C._AutoDispatchBelowAutograd
_in_transform = torch._C._are_functorch_transforms_active
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled


def is_tracked(features: Tensor | Sequence[Tensor]) -> bool:
    """Whether some derivative may be taken through a call on these features."""
    if _is_grad_enabled() and (
        features.requires_grad if isinstance(features, Tensor) else any(f.requires_grad for f in features)
    ):
        return True
    return forward_ad._current_level >= 0 or _in_transform()


@torch.compiler.assume_constant_result
def _exporting_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def with_defaults(op: Any, rule: Rule) -> Rule:
    """The dispatcher drops trailing arguments that equal their defaults."""
    defaults = [argument.default_value for argument in op._schema.arguments if not argument.kwarg_only]
    return lambda *args: rule(*args, *defaults[len(args) :])


class Operator:
    """An operator with no derivative. `channel_axis` is where its features keep their channels, if it has any."""

    def __init__(self, name: str, fake: Rule, channel_axis: int | None = None) -> None:
        self.name = name
        self.op = getattr(torch.ops.regionops, name).default
        self._run = self.op._op
        self.as_onnx: Rule = self._no_onnx_form
        torch.library.register_fake(self.op, with_defaults(self.op, fake), lib=library)
        library.impl(name, with_defaults(self.op, self.eager), "Autograd")
        if not self.op._schema.is_mutable:
            torch.library.register_vmap(self.op, batching_rule(self.op, channel_axis), lib=library)

    def __call__(self, *args: Any) -> Any:
        """Takes every argument of the schema."""
        # A Function with `jvp` breaks torch.compile, and one that only the dispatcher reaches breaks torch.func.
        if not _is_compiling():
            return self.eager(*args)
        return self.as_onnx(*args) if _exporting_to_onnx() else self.op(*args)

    def _no_onnx_form(self, *args: Any) -> None:
        raise NotImplementedError(f"regionops' {self.name} has no standard ONNX form")

    def eager(self, *args: Any) -> Any:
        return self._differentiate(args) if is_tracked(args[0]) else self.compute(*args)

    def _differentiate(self, args: tuple[Any, ...]) -> Any:
        return self.compute(*args)

    def compute(self, *args: Any) -> Any:
        with _below_autograd():
            return self._run(*args)


def warn_if_resized(out: Tensor, before: torch.Size) -> None:
    if out.shape != before and before.numel() > 0:
        warnings.warn(f"An output with elements was resized from {list(before)} to {list(out.shape)}", stacklevel=3)


class Into(Operator):
    """Writes its last `outputs` arguments."""

    def __init__(self, name: str, outputs: int = 1) -> None:
        super().__init__(name, lambda *args: None)
        self._outputs = outputs

    def eager(self, *args: Any) -> None:
        written = args[-self._outputs :]
        for tensor in (args[0], *written):
            if (_is_grad_enabled() and tensor.requires_grad) or forward_ad.unpack_dual(tensor).tangent is not None:
                raise RuntimeError(
                    f"{self.name.removesuffix('_into')}: out= does not support automatic differentiation"
                )
        if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in written):
            raise RuntimeError(
                f"{self.name.removesuffix('_into')}: out= is an inference tensor, outside inference mode"
            )
        self.compute(*args)
        torch.autograd.graph.increment_version(written)

    def compute(self, *args: Any) -> None:
        # Here, as a warning from C++ does not reach Python in every version of torch.
        before = [(out, out.shape) for out in args[-self._outputs :]]
        super().compute(*args)
        for out, shape in before:
            warn_if_resized(out, shape)


class Linear(Operator):
    """`transpose(grad, Form of the features, *other arguments)` gives the gradient."""

    records_winners = False

    def __init__(self, name: str, fake: Rule, transpose: Rule, channel_axis: int = -3) -> None:
        super().__init__(name, fake, channel_axis)
        self.transpose = transpose
        self.tangent: Rule = self
        others = self.op._schema.arguments[1:]
        self.tensor_slots = [slot for slot, argument in enumerate(others) if "Tensor" in str(argument.type)]

    def _differentiate(self, args: tuple[Any, ...]) -> Any:
        call = _Call(self, args)
        features = args[0] if call.many else args[:1]
        tensors = [args[1 + slot] for slot in self.tensor_slots]
        if forward_ad._current_level >= 0 or _in_transform():
            tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
        return (_Transformable if _in_transform() else _Plain).apply(call, *features, *tensors)


class WithWinners(Linear):
    """Returns values and winners. Both `transpose` and `tangent` get the winners as a last argument."""

    records_winners = True

    def __init__(self, name: str, fake: Rule, transpose: Rule, tangent: Rule, channel_axis: int = -3) -> None:
        super().__init__(name, fake, transpose, channel_axis)
        self.tangent = tangent


class Maximum(Operator):
    """Returns values alone, and records winners through `with_winners` only for a derivative."""

    def __init__(self, name: str, fake: Rule, with_winners: Rule, channel_axis: int = -3) -> None:
        super().__init__(name, fake, channel_axis)
        self._with_winners = with_winners

    def _differentiate(self, args: tuple[Any, ...]) -> Any:
        return self._with_winners(*args)[0]


class _Call:
    """A call without its tensors, which have to pass through autograd's hands."""

    __slots__ = ("count", "many", "operator", "others")

    def __init__(self, operator: Linear, args: tuple[Any, ...]) -> None:
        self.operator = operator
        self.many = not isinstance(args[0], Tensor)
        self.count = len(args[0]) if self.many else 1
        self.others = list(args[1:])
        for slot in operator.tensor_slots:
            self.others[slot] = None

    def features(self, values: Sequence[Any]) -> Any:
        return list(values[: self.count]) if self.many else values[0]

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The other arguments, then the winners if there are any."""
        others, slots = self.others.copy(), self.operator.tensor_slots
        for slot, tensor in zip(slots, tensors, strict=False):
            others[slot] = tensor
        others.extend(tensors[len(slots) :])
        return others


def _forward(call: _Call, *tensors: Tensor) -> Any:
    result = call.operator.compute(call.features(tensors), *call.arguments(tensors[call.count :]))
    return tuple(result) if isinstance(result, list) else result


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    call = ctx.call = inputs[0]
    ctx.form = [Form.of(f) for f in inputs[1 : 1 + call.count]] if call.many else Form.of(inputs[1])
    saved = inputs[1 + call.count :]
    if call.operator.records_winners:
        saved += (output[1],)
        ctx.set_materialize_grads(False)
    ctx.many_outputs = isinstance(output, tuple) and not call.operator.records_winners
    ctx.save_for_backward(*saved)
    if forward_ad._current_level >= 0 or _in_transform():
        ctx.save_for_forward(*saved)


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        constants = (None,) * len(call.operator.tensor_slots)
        if grads[0] is None:
            return (None, None, *constants)
        grad = list(grads) if ctx.many_outputs else grads[0]
        result = call.operator.transpose(grad, ctx.form, *call.arguments(ctx.saved_tensors))
        return (None, *result, *constants) if call.many else (None, result, *constants)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Any:
        call = ctx.call
        result = call.operator.tangent(call.features(tangents), *call.arguments(ctx.saved_tensors))
        if call.operator.records_winners:
            return result, None
        return tuple(result) if ctx.many_outputs else result


class _Transformable(_Derivatives):
    """The form that torch.func needs."""

    generate_vmap_rule = True
    forward = staticmethod(_forward)
    setup_context = staticmethod(_setup_context)


class _Plain(_Derivatives):
    """The same, 10 microseconds cheaper."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _forward(*inputs)
        _setup_context(ctx, inputs, output)
        return output
