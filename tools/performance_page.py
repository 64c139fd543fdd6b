"""Runs the benchmarks for one device, `cpu` or `cuda`, and rewrites its part of docs/performance.md.

Leave the machine otherwise idle.
"""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from regionops.bench import report, sweep
from regionops.bench.cases import CASES, LARGE_CASES
from regionops.bench.measure import Result
from regionops.info import describe

DOCS = Path(__file__).parents[1] / "docs"

PAGE = """\
# Performance

`make performance` writes the figures for a [CPU with AVX-512](#cpu) or [one without](#cpu-without-avx-512), whichever
it runs on. `make performance-cuda` writes those for [CUDA](#cuda).

## Method

- The public Python call is timed, allocation included, in float32 and NCHW. Results are compared first.
- Contenders take turns within one run, and the median is shown.
- *inference* is a forward without gradients, *training* a forward that also records the winners of a maximum, and
  *backward* goes through autograd.
- The peers are torchvision, ATen, `torch.compile`, oneDNN, ONNX Runtime, OpenVINO, mmcv, and bicubic as two matrix
  products. *baseline* is plain PyTorch, for operators that have no CPU kernel elsewhere. *Stock* is torchvision, ATen
  or the baseline.
- The *floor* is the time to read the needed input and write the output once: on the CPU with `sum` and `fill_`, and on
  CUDA at the rate of a large copy.

## CPU

Version {regionops}, measured on {cpu} ({instruction set}), {threads} threads of a shared virtual machine, with
torch {torch}. Absolute times drift there by up to 2x, and the floor most of all. A target is a speed-up over the
fastest peer. A case within 1.5x of the floor has met it too.

![Speed-up over the fastest peer](performance.png)

### With a warm allocator

`regionops bench` tells glibc to keep freed memory, as ONNX Runtime and OpenVINO do with their own buffers.

{warm}
{mmcv}
### With the stock allocator

`regionops bench --allocator stock`. glibc maps every result over 32 MiB afresh, and the page faults then take most of
our time. ONNX Runtime and OpenVINO do not pay that.

{stock}

### Other settings

Our time in each setting, as a multiple of that in float32 and NCHW on {threads} threads. The settings take turns
at `regionops bench --peers none`, and the best of three runs counts. Some of the machine's drift remains.

{settings}

### Whole models

`regionops bench --models`: unedited torchvision models with random weights, with and without `regionops.enable()`.

{models}

### Random cases

`regionops bench --sweep --seed {seed}` varies operator, size, channels, layout, dtype, arguments, threads, instruction
set and interface. {sweep}

"""
NARROW = """\
## CPU without AVX-512

Version {regionops}, measured by the same commands on {cpu} ({instruction set}), {threads} threads of a shared virtual
machine, with torch {torch}. The targets are for AVX-512, and so are not shown. The last two columns are with the stock
allocator.

{cases}

### Whole models without AVX-512

{models}

### Random cases without AVX-512

With `--seed {seed}`: {sweep}

"""
CUDA = """\
## CUDA

Measured on {cuda}, with torch {torch}, by `regionops bench --device cuda --peers stock`.
`torch.compile`, matrix products and mmcv have not been timed there.

- A *call* is one of ten in a row, and includes the host's part. Short calls wait for the host, most of all a backward
  through autograd.
- *Kernels* is the time that the GPU is busy, by the profiler, and *of floor* is the floor's share of that.
- A target is a speed-up of the call over stock.
- Our gradients are the same on every run. Those of torchvision, ATen's bicubic and the baselines are not.

{plain}

### Float16, channels-last

With `--dtype float16 --channels-last`. torchvision and the Border Align baseline run in float32, as under
autocast.

{half}

### Whole models on CUDA

With `--models`, and without TF32.

{models}

### Random cases on CUDA

With `--sweep {count} --seed {seed}`, by the call: {calls} By the kernels alone: {kernels}

"""
CASE_LIST = """\
## The cases

`regionops bench roi-box-head --shape 1x64x80x80 --set boxes=100` runs one with other options.

{cases}
"""
MMCV = """
mmcv's compiled operators need an environment of their own, here with torch {torch}, whose Python is `MMCV_PYTHON`:

{table}
"""
SETTINGS = {
    "float16": ["--dtype=float16"],
    "bfloat16": ["--dtype=bfloat16"],
    "channels-last": ["--channels-last"],
    "one thread": ["--threads=1"],
}
SEED = 2033
HALF_CASES = ["roi-box-head", "roi-mask-head", "roi-pyramid", "border", "large"]


def bench(*arguments: str, python: str = sys.executable, **variables: str) -> Any:
    command = [python, "-m", "regionops", "bench", "--json", *arguments]
    run = subprocess.run(
        command, stdout=subprocess.PIPE, env=os.environ | variables
    )  # The page lists any disagreement.
    return json.loads(run.stdout)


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


def results_of(run: Any) -> list[Result]:
    return [Result(**fields) for fields in (run["results"] if isinstance(run, dict) else run)]


def settings_table() -> str:
    alone = ("--peers=none", "--seconds=0.05")
    runs = [partial(bench, *alone, *arguments) for arguments in ([], *SETTINGS.values())]
    runs.append(partial(bench, *alone, REGIONOPS_CPU="avx2"))
    rounds = [[results_of(run()) for run in runs] for _ in range(3)]
    columns = [
        [min(tries, key=lambda result: result.ours) for tries in zip(*column, strict=True)]
        for column in zip(*rounds, strict=True)
    ]
    rows = (
        [own.case, own.phase, *(f"{other.ours / own.ours:.2f}" for other in others)]
        for own, *others in zip(*columns, strict=True)
        if own.phase != "training"
    )
    return report.table(["case", "phase", *SETTINGS, "AVX2"], rows)


def cpu_runs() -> tuple[dict[str, str], list[Result], list[Result]]:
    """The system, and the cases with the warm and the stock allocator."""
    warm, stock = (bench("--allocator", allocator, "--seconds", "0.25") for allocator in ("warm", "stock"))
    return warm["system"], results_of(warm), results_of(stock)


def random_cases_on_cpu() -> str:
    return sweep.summary(results_of(bench("--sweep", "--seed", str(SEED))), 8)


def narrow_part() -> str:
    system, warm, stock = cpu_runs()
    rows = (
        [*report.row(result)[:-1], report.figure(other.ours), report.figure(other.speed_up(other.stock), "x")]
        for result, other in zip(warm, stock, strict=True)
    )
    cases = report.table([*report.HEADER[:-1], "ours ms", "over stock"], rows)
    header, *models = bench("--models")
    parts = {
        "cases": "\n".join([cases, "", *report.left_out(warm)]).strip(),
        "models": report.table(header[:-1], (row[:-1] for row in models)),
        "sweep": random_cases_on_cpu(),
    }
    return NARROW.format(**system, **parts, seed=SEED)


def cpu_part() -> str:
    system, warm, stock = cpu_runs()
    header, *models = bench("--models")
    chart(warm)
    mmcv = ""
    if python := os.environ.get("MMCV_PYTHON"):
        run = bench("roi-max", "roi-rotated", python=python)
        mmcv = MMCV.format(**run["system"], table=section(results_of(run), len(report.HEADER)))
    parts = {
        "warm": section(warm, len(report.HEADER)),
        "stock": section(stock, len(report.HEADER) - 1),
        "settings": settings_table(),
        "models": report.table(header, models),
        "sweep": random_cases_on_cpu(),
    }
    return PAGE.format(**system, **parts, mmcv=mmcv, seed=SEED)


def cuda_row(result: Result) -> list[str]:
    kernels, ratio = result.on_device(), result.speed_up(result.stock)
    target = 10 if result.stock == "baseline" else 1 if "pool" in result.case and result.phase != "backward" else 2
    return [
        result.case,
        result.phase,
        report.figure(result.ours * 1000),
        report.figure(ratio, "x"),
        "-" if ratio is None else f"{target}x {'met' if ratio >= target else 'missed'}",
        report.figure(kernels.ours * 1000),
        report.figure(kernels.speed_up(result.stock), "x"),
        f"{result.floor / kernels.ours:.0%}",
    ]


def cuda_section(results: list[Result]) -> str:
    header = [
        "case",
        "phase",
        "call µs",
        "over stock",
        "target",
        "kernels µs",
        "over stock",
        "of floor",
    ]
    return "\n".join([report.table(header, map(cuda_row, results)), "", *report.left_out(results)]).strip()


def cuda_part() -> str:
    on_gpu, count = ("--device=cuda", "--peers=stock"), 100
    plain = bench(*on_gpu, "--seconds", "0.05")
    half = bench(*on_gpu, "--seconds", "0.05", "--dtype=float16", "--channels-last", *HALF_CASES)
    header, *models = bench(*on_gpu, "--models", "--seconds", "1")
    random_cases = results_of(bench(*on_gpu, f"--sweep={count}", f"--seed={SEED}", "--seconds=0.005"))
    parts = {
        "plain": cuda_section(results_of(plain)),
        "half": cuda_section(results_of(half)),
        "models": report.table(header[:-1], (row[:-1] for row in models)),
        "calls": sweep.summary(random_cases).partition("\n")[0],
        "kernels": sweep.summary([result.on_device() for result in random_cases], 6),
    }
    return CUDA.format(**plain["system"], **parts, count=count, seed=SEED)


def main(device: str) -> None:
    path = DOCS / "performance.md"
    cpu, narrow, cuda, _ = re.split(r"(?m)^(?=## (?:CPU without AVX-512|CUDA|The cases)$)", path.read_text())
    if device == "cuda":
        cuda = cuda_part()
    elif describe()["instruction set"] == "avx512":
        cpu = cpu_part()
    else:
        narrow = narrow_part()
    cases = [
        [case.name, " ".join(f"{name}={value}" for name, value in case.settings().items())]
        for case in CASES + LARGE_CASES
    ]
    path.write_text(cpu + narrow + cuda + CASE_LIST.format(cases=report.table(["case", "options"], cases)))


if __name__ == "__main__":
    main(sys.argv[1])
