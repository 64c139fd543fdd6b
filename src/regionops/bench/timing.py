"""Interleaved medians, and the allocator that they run under."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

Call = Callable[[], object]
Context = Callable[[], AbstractContextManager[None]]
ROUNDS = 5


def keep_freed_memory() -> None:
    """Stops glibc from mapping large blocks afresh on every call, for the rest of this process."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


def _seconds(call: Call, device: str) -> float:
    if device == "cpu":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    repeats = 10  # Enough to hide the wait for the first launch.
    torch.accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.accelerator.synchronize()
    return (time.perf_counter() - start) / repeats


def kernel_time(call: Call, repeats: int = 5) -> float:
    """Milliseconds that a CUDA device is busy for each call. A short call takes the host longer than that."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    recorded: Any = profiler.profiler
    on_device = (event for event in recorded.kineto_results.events() if event.device_type().name == "CUDA")
    return sum(event.duration_ns() for event in on_device) / repeats / 1e6


@functools.cache
def copy_rate(device: str) -> float:
    """Bytes read and written in a millisecond, by a copy that is too large for any cache."""
    source, target = (torch.rand(2**27, device=device) for _ in range(2))
    return 2 * source.nbytes / medians({"copy": lambda: target.copy_(source)}, device, 0.05)["copy"]


def _turn(call: Call, device: str, budget: float) -> list[float]:
    end = time.perf_counter() + budget / ROUNDS
    times = [_seconds(call, device)]
    while time.perf_counter() < end or (len(times) < 3 and times[0] < budget):
        times.append(_seconds(call, device))
    return times[1:] or times  # The first call finds the caches as another contender left them.


def medians(
    calls: Mapping[str, Call], device: str, budget: float, ours_within: Context = nullcontext
) -> dict[str, float]:
    """Milliseconds. Contenders take turns, for about `budget` seconds each in all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(ROUNDS):
        for name, call in calls.items():
            if turn >= ROUNDS // 2 + 1 and min(times[name]) > budget:
                continue
            with ours_within() if name == "ours" else nullcontext():
                times[name] += _turn(call, device, budget)
    return {name: statistics.median(values) * 1e3 for name, values in times.items()}
