"""Seeded random cases, to find where we fall off a cliff."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import random
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

import regionops

from . import image_workloads as images
from . import lidar_workloads as lidar
from . import report
from .measure import Result, measure
from .workload import Setting, Workload

NOTICEABLE_MS = 0.05
_GROWTH_KIB = 16 << 10
_LONGEST_SIDE = 4096  # Beyond it the peers, whose positions are float32, give other results.
_SET_VARIABLE = "REGIONOPS_CPU"
_T = TypeVar("_T")
Draw = tuple[Callable[..., Workload], dict[str, Any]]


class _Dice(random.Random):
    oblong = False  # Whether the two axes have little in common, down to images of one row or one column.

    def pair(self, draw: Callable[[], _T]) -> tuple[_T, _T]:
        first = draw()
        return first, draw() if self.oblong else first

    def size(self, low: float, high: float) -> int:
        """Evenly over the octaves."""
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def channels(self) -> int:
        return self.choice([1, 3, 4, 16, 37, 64, 256, 1024])

    def image(self, most: float, channels: int) -> tuple[int, int, int, int]:
        batch = self.choice([1, 1, 2, 8])
        pixels = min(self.size(1e3, most) / (batch * channels), 4e6)
        aspect, least = (2 ** self.uniform(-16, 16), 1) if self.oblong else (self.uniform(0.3, 3), 4)
        wanted = max(math.sqrt(pixels * aspect), pixels / _LONGEST_SIDE)
        height = max(least, round(min(wanted, pixels, _LONGEST_SIDE)))
        return batch, channels, height, max(least, round(pixels / height))

    def roi(self) -> Draw:
        shape, bins = self.image(1e8, self.channels()), self.pair(lambda: self.choice([1, 3, 7, 7, 14, 28]))
        side, ratio = self.size(2, max(shape[2:])), self.choice([0, 0, 1, 2, 2, 4])
        samples = math.prod(max(ratio * n, n, 0 if ratio else side) for n in bins)
        boxes = self.size(1, min(1e4, 3e7 / (shape[1] * samples)))
        options = {"shape": shape, "boxes": boxes, "bins": bins, "ratio": ratio}
        placed = options | {"sides": (side / 3, side), "stride": 1}
        others = [(images.roi_align, placed | {"mode": "max"}), (images.roi_align_rotated, placed)]
        pyramid = [(images.multiscale_roi_align, options | {"ratio": 2})] * (min(shape[2:]) >= 32)
        return self.choice([(images.roi_align, placed)] * 4 + others + pyramid)

    def bicubic(self) -> Draw:
        zooms = self.pair(lambda: 1.0 if self.oblong and self.random() < 0.3 else 2 ** self.uniform(-4, 3))
        shape = self.image(2e7 / max(1, math.prod(zooms)), self.channels())
        size = tuple(math.ceil(n * zoom * self.choice([1, 1, 0.6])) for n, zoom in zip(shape[2:], zooms, strict=True))
        return images.bicubic, {"shape": shape, "size": size, "antialias": self.random() < 0.4}

    def window(self) -> tuple[int, int, int, int]:
        """Kernel, stride, padding and dilation along one axis."""
        if self.oblong and self.random() < 0.6:
            kernel = self.choice([1, self.size(2, 128)])
            return kernel, kernel, 0, 1
        kernel = self.choice([1, 2, 2, 3, 3, 3, 5, 7, 13])
        return kernel, self.choice([1, 2, 2, 3, kernel]), self.choice([0, kernel // 2]), self.choice([1, 1, 1, 2])

    def pool(self) -> Draw:
        kernel, stride, padding, dilation = zip(*self.pair(self.window), strict=True)
        reuse = math.prod(kernel) / math.prod(stride)
        batch, channels, *sides = self.image(1e8 * min(1, 2 / reuse), self.channels())
        shape = (batch, channels, *(max(n, d * k) for n, d, k in zip(sides, dilation, kernel, strict=True)))
        window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        return images.max_pool, {"shape": shape, **window}

    def border(self) -> Draw:
        shape = self.image(4e6, 4 * min(self.channels(), 256))
        return images.border_align, {"shape": shape, "pool_size": self.size(1, 20), "sides": (1, self.size(2, 64))}

    def cloud(self) -> Draw:
        points, boxes = self.size(100, 5e5), self.size(1, 600)
        scene: dict[str, Any] = {"boxes": boxes, "extent": self.size(20, 200)}
        features = scene | {"shape": (points, self.choice([1, 4, 16, 37, 64]))}
        pooling = features | {
            "grid": self.size(1, 14),
            "mode": self.choice(["max", "avg"]),
            "sparse": self.random() < 0.5,
        }
        inside: dict[str, Any] = scene | {"shape": (min(points, 50000),), "every": self.random() < 0.5}
        sampled = features | {"samples": self.size(16, 512)}
        return self.choice(
            [(lidar.roiaware, pooling)] * 2 + [(lidar.points_in_boxes, inside), (lidar.roipoint, sampled)]
        )


def _run(seed: str, options: argparse.Namespace) -> Iterator[Result]:
    dice = _Dice(seed)
    dice.oblong = dice.random() < 1 / 3
    make, arguments = dice.choice([dice.roi] * 3 + [dice.bicubic] * 2 + [dice.pool] * 3 + [dice.border, dice.cloud])()
    dtype = dice.choice(["float32"] * 3 + ["float16", "bfloat16", "float64"])
    setting = Setting(options.device, getattr(torch, dtype), dice.random() < 0.4, options.device != "cpu")
    torch.set_num_threads(dice.choice([1, options.threads, options.threads]))
    torch.manual_seed(dice.getrandbits(32))
    workload = make(setting, **arguments)
    stock = [peer for peer in workload.peers if peer.stock]
    interface = dice.choice(
        ["function"] + ["module"] * (workload.module is not None) + ["enable"] * workload.stood_in_for
    )
    if interface != "function":
        workload.ours = workload.module if interface == "module" and workload.module else stock[0].make()
    how = [interface, dtype, "nhwc" if setting.channels_last else "nchw"]
    if options.device == "cpu":
        how += [f"threads={torch.get_num_threads()}", torch.ops.regionops._instruction_set()]
    settings = (f"{key}={value}".replace(" ", "") for key, value in arguments.items())
    name = " ".join([make.__name__, *settings, *how])
    return measure(
        name,
        workload,
        options.seconds or 0.02,
        stock,
        regionops.enable if interface == "enable" else contextlib.nullcontext,
    )


def _run_warm(seed: str, options: argparse.Namespace) -> list[Result]:
    """Times a case again if the heap grew during it, as the first touch of a page can cost more than the call."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    results = list(_run(seed, options))
    grew = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before > _GROWTH_KIB
    return list(_run(seed, options)) if grew and options.allocator == "warm" and options.device == "cpu" else results


def _with_avx2(count: int, options: argparse.Namespace) -> list[Result]:
    """In a process of its own, as the instruction set is chosen once."""
    passed = [f"--{name}={getattr(options, name)}" for name in ("seed", "threads", "allocator")]
    command = [sys.executable, "-m", "regionops", "bench", "--json", f"--sweep={count}", *passed]
    output = subprocess.run(command, env=os.environ | {_SET_VARIABLE: "avx2"}, stdout=subprocess.PIPE).stdout
    return [Result(**fields) for fields in json.loads(output)]


def main(options: argparse.Namespace) -> int:
    own_set = torch.ops.regionops._instruction_set()
    shared = (
        options.sweep // 4 if own_set == "avx512" and options.device == "cpu" and _SET_VARIABLE not in os.environ else 0
    )
    results = _with_avx2(shared, options) if shared else []
    for number in range(options.sweep - shared):
        print(f"\r[{number + 1}/{options.sweep - shared}] {own_set}", end="", file=sys.stderr)
        results += _run_warm(f"{options.seed} {own_set} {number}", options)
    torch.set_num_threads(options.threads)
    print(file=sys.stderr)
    if options.json:
        print(json.dumps([dataclasses.asdict(result) for result in results]))
    else:
        print(summary(results))
        if results and results[0].kernels:
            print("\nThe kernels alone:", summary([result.on_device() for result in results]))
    return int(any("gives other results" in result.left_out.values() for result in results))


def summary(results: list[Result], shown: int = 12) -> str:
    ratios = [(r.speed_up(r.stock) or 0.0, r) for r in results if r.peers.get(r.stock or "", 0) > NOTICEABLE_MS]
    ratios.sort(key=lambda pair: pair[0])
    far = sorted((r for r in results if r.ours > NOTICEABLE_MS), key=lambda r: r.floor / r.ours)

    def listed(some: list[Result]) -> str:
        rows = (
            [report.figure(r.speed_up(r.stock), "x"), f"{r.ours / r.floor:.0f}", report.figure(r.ours), r.phase, r.case]
            for r in some[:shown]
        )
        return report.table(["over stock", "x floor", "ours ms", "phase", "case"], rows)

    lines = [f"{len(results)} timings, {len(ratios)} of which take stock PyTorch over {NOTICEABLE_MS * 1000:.0f} µs."]
    if ratios:
        slower = sum(ratio < 1 for ratio, _ in ratios)
        lines[0] += (
            f" Ours is slower in {slower} of those, and the median speed-up is {ratios[len(ratios) // 2][0]:.1f}x."
        )
    lines += [
        "",
        "Worst against stock PyTorch:",
        "",
        listed([r for _, r in ratios]),
        "",
        "Furthest from the floor:",
        "",
        listed(far),
    ]
    return "\n".join([*lines, *report.left_out(results)])
