"""Runs the benchmarks and writes docs/performance.md and its chart. Leave the machine otherwise idle."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from regionops.bench import report, sweep
from regionops.bench.cases import CASES
from regionops.bench.measure import Result

DOCS = Path(__file__).parents[1] / "docs"

PAGE = """\
# Performance

`make performance` writes this page. Every figure is from the CPU: **the CUDA kernels have not been timed**.

Measured on {cpu} ({instruction set}), {threads} threads of a shared virtual machine, with torch {torch}. Absolute
times drift there by up to 2x, and the floor most of all.

![Speed-up over the fastest peer](performance.png)

## Method

- The public Python call is timed, allocation included, in float32 and NCHW. Results are compared first.
- Contenders take turns within one run, and the median is shown.
- *inference* is a forward without gradients, *training* a forward that also records the winners of a maximum, and
  *backward* goes through autograd.
- The peers are torchvision, ATen, `torch.compile`, oneDNN, ONNX Runtime, OpenVINO, mmcv, and bicubic as two matrix
  products. *baseline* is plain PyTorch, for operators that have no CPU kernel elsewhere. *Stock* is torchvision, ATen
  or the baseline.
- The *floor* is the time that `sum` and `fill_` take to read the needed input and write the output once.
- A target is a speed-up over the fastest peer. A case within 1.5x of the floor has met it too.

## With a warm allocator

`regionops bench` tells glibc to keep freed memory, as ONNX Runtime and OpenVINO do with their own buffers.

{warm}
{mmcv}
## With the stock allocator

`regionops bench --allocator stock`. glibc maps every result over 32 MiB afresh, and the page faults then take most of
our time. ONNX Runtime and OpenVINO do not pay that.

{stock}

## Whole models

`regionops bench --models`: unedited torchvision models with random weights, with and without `regionops.enable()`.

{models}

## Random cases

`regionops bench --sweep --seed {seed}` varies operator, size, channels, layout, dtype, arguments, threads, instruction
set and interface. {sweep}

## The cases

`regionops bench roi-box-head --shape 1x64x80x80 --set boxes=100` runs one with other options.

{cases}
"""
MMCV = """
mmcv's compiled operators need an environment of their own, here with torch {torch}, whose Python is `MMCV_PYTHON`:

{table}
"""
SEED = 2027


def bench(*arguments: str, python: str = sys.executable) -> Any:
    command = [python, "-m", "regionops", "bench", "--json", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)  # The page lists any disagreement.


def chart(results: list[Result]) -> None:
    cases = list(dict.fromkeys(result.case for result in results if result.peers))
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(cases) + 1), layout="constrained")
    for phase, shift in (("inference", -0.2), ("backward", 0.2)):
        shown = [
            (cases.index(r.case) + shift, r.speed_up(r.fastest_peer) or 1)
            for r in results
            if r.phase == phase and r.peers
        ]
        bars = axes.barh([y for y, _ in shown], [ratio - 1 for _, ratio in shown], 0.4, left=1, label=phase)
        axes.bar_label(bars, [report.figure(ratio, "x") for _, ratio in shown], padding=2, fontsize=7)
    axes.set(xscale="log", xlim=(0.5, 300), ylim=(len(cases) - 0.5, -0.5), xlabel="speed-up over the fastest peer")
    axes.set_yticks(range(len(cases)), cases)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend()
    figure.savefig(DOCS / "performance.png", dpi=100)


def section(results: list[Result], columns: int) -> str:
    table = report.table(report.HEADER[:columns], (report.row(result)[:columns] for result in results))
    return "\n".join([table, "", *report.left_out(results)]).strip()


def main() -> None:
    runs = [bench("--allocator", allocator, "--seconds", "0.25") for allocator in ("warm", "stock")]
    warm, stock = ([Result(**fields) for fields in run["results"]] for run in runs)
    header, *models = bench("--models")
    random_cases = [Result(**fields) for fields in bench("--sweep", "--seed", str(SEED))]
    cases = [[case.name, " ".join(f"{name}={value}" for name, value in case.settings().items())] for case in CASES]
    chart(warm)
    mmcv = ""
    if python := os.environ.get("MMCV_PYTHON"):
        run = bench("roi-max", "roi-rotated", python=python)
        mmcv = MMCV.format(
            **run["system"], table=section([Result(**fields) for fields in run["results"]], len(report.HEADER))
        )
    parts = {
        "warm": section(warm, len(report.HEADER)),
        "stock": section(stock, len(report.HEADER) - 1),
        "models": report.table(header, models),
        "sweep": sweep.summary(random_cases, 8),
        "cases": report.table(["case", "options"], cases),
    }
    (DOCS / "performance.md").write_text(PAGE.format(**runs[0]["system"], **parts, mmcv=mmcv, seed=SEED))


if __name__ == "__main__":
    main()
