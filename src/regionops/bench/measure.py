"""Checks a workload's results, then times it beside its peers and the memory floor."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .timing import Call, Context, copy_rate, kernel_time, medians
from .workload import Function, Peer, Workload


@dataclass
class Result:
    """Times are in milliseconds. `phase` is inference, training (a forward that records winners) or backward."""

    case: str
    phase: str
    ours: float
    floor: float
    peers: dict[str, float]
    stock: str | None
    target: float | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, float] = field(default_factory=dict)  # On CUDA, the device's part of ours and of each peer.

    def on_device(self) -> "Result":
        """The same, by the time of the kernels alone."""
        peers = {name: self.kernels[name] for name in self.peers}
        return replace(self, ours=self.kernels["ours"], peers=peers, kernels={})

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    def speed_up(self, peer: str | None) -> float | None:
        return self.peers[peer] / self.ours if peer in self.peers else None

    @property
    def met(self) -> bool | None:
        """Within 1.5x of the floor counts, whatever the ratio."""
        ratio = self.speed_up(self.fastest_peer)
        if self.target is None or ratio is None:
            return None
        return ratio >= self.target or self.ours <= 1.5 * self.floor


def _plain(value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach()
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def _agree(found: Any, expected: list[Tensor], ties_matter: bool) -> bool:
    """By the norm of the difference, which a rare near-tie that goes the other way barely moves."""
    for theirs, ours in zip(map(_plain, found), expected, strict=True):
        if theirs.shape != ours.shape:
            return False
        half = ours.dtype.itemsize == 2
        tolerance = (0.5 if half else 0.05) if ties_matter else (0.05 if half else 1e-3)
        if not (theirs.double() - ours.double()).norm() <= tolerance * ours.double().norm():
            return False
    return True


def _floor(read: float, written: float) -> Call:
    source, target = (torch.ones(int(size) // 4 + 1) for size in (read, written))
    return lambda: (source.sum(), target.fill_(0))


def _calls(
    function: Function, features: list[Tensor], phase: str, grad: Tensor, prepare: Callable[[Tensor], Any]
) -> Call:
    inputs = [prepare(x) for x in features]
    if phase == "inference":
        return lambda: (function(*inputs),)
    inputs = [x.detach().requires_grad_() for x in inputs]
    if phase == "training":
        return lambda: (function(*inputs),)
    return partial(torch.autograd.grad, function(*inputs), inputs, prepare(grad), retain_graph=True)


def _floor_bytes(workload: Workload, output: Tensor, phase: str) -> tuple[float, float]:
    features = float(sum(x.nbytes for x in workload.features))
    winners = output.numel() if workload.records_winners and phase != "inference" else 0
    used = float((output != 0).float().mean()) if workload.sparse_output else 1.0
    if phase == "backward":
        return (output.nbytes + winners) * used, features
    if workload.sparse_features:
        grads: Any = _calls(workload.ours, workload.features, "backward", torch.ones_like(output), lambda x: x)()
        features = sum(float((g != 0).any(1).float().mean()) * g.nbytes for g in grads)
    return features + workload.geometry_bytes, output.nbytes + winners * used


def measure(
    name: str, workload: Workload, budget: float, peers: list[Peer], ours_within: Context = nullcontext
) -> Iterator[Result]:
    output = workload.ours(*workload.features)
    device, grad = output.device.type, torch.randn_like(output) if workload.features else output
    functions: dict[str, Function] = {}
    phases = ["inference"] + ["training"] * workload.records_winners + ["backward"] * bool(workload.features)
    for phase in phases:
        with ours_within():
            calls = {"ours": _calls(workload.ours, workload.features, phase, grad, lambda x: x)}
            expected: Any = calls["ours"]()
        expected, left_out = [_plain(x) for x in expected], {}
        for peer in peers:
            if phase != "inference" and not peer.differentiable:
                continue
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    if peer.name not in functions:
                        functions[peer.name] = peer.make()
                    call = _calls(functions[peer.name], workload.features, phase, grad, peer.prepare or (lambda x: x))
                    agrees = _agree(call(), expected, workload.records_winners and phase == "backward")
            except Exception as error:  # Each peer has its own ways to refuse.
                left_out[peer.name] = "not installed" if isinstance(error, ImportError) else "refused"
                continue
            if agrees:
                calls[peer.name] = call
            else:
                left_out[peer.name] = "gives other results"
        del expected
        moved, kernels = _floor_bytes(workload, output, phase), {}
        times = medians(calls | ({"floor": _floor(*moved)} if device == "cpu" else {}), device, budget, ours_within)
        floor = times.pop("floor") if device == "cpu" else sum(moved) / copy_rate(device)
        for contender, call in calls.items() if device == "cuda" else ():
            with ours_within() if contender == "ours" else nullcontext():
                kernels[contender] = kernel_time(call)
        stock = next((peer.name for peer in peers if peer.stock), None)
        yield Result(name, phase, times.pop("ours"), floor, times, stock, left_out=left_out, kernels=kernels)
