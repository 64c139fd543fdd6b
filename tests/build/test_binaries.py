"""What the compiled libraries import, execute and compile to."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from regionops import _native

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/cmake"


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def require(condition, what):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def flags_of(target):
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    words = next(shlex.split(entry["command"]) for entry in entries if f"/{target}.dir/" in entry["command"])
    torch_headers = words[words.index("-isystem") + 1]
    return [*(word for word in words if word.startswith(("-D", "-I", "-m", "-std"))), "-isystem", torch_headers]


@pytest.mark.parametrize("name", ["regionops", "regionops_cuda"])
def test_imports_only_the_stable_abi_and_exports_nothing(name):
    require(_native.library_path(name), "nvcc")
    imported = output_of("nm", "--dynamic", "--undefined-only", "--demangle", _native.library_path(name))
    assert "aoti_torch_empty_strided" in imported
    assert not re.findall(r".*\b(?:at|c10|torch|caffe2)::.*|.* (?:_?Py|Sleef).*", imported)
    assert not output_of("nm", "--dynamic", "--defined-only", _native.library_path(name))


def test_a_cpp_program_calls_an_operator():
    assert output_of(BUILD / "cpp_example", _native.library_path("regionops")).split() == ["15", "17", "27", "29"]


@pytest.mark.skipif(torch.ops.regionops._instruction_set() != "avx512", reason="every other test shows it")
def test_runs_on_a_cpu_without_avx512():
    require(shutil.which("valgrind"), "valgrind")
    program = """
import torch
from catalog import SAMPLES
from helpers import channels_last
for sample in SAMPLES:
    if sample.size != "medium" or "c17" in sample.name:
        for dtype, arrange in ((torch.float, torch.clone), (torch.half, channels_last), (torch.double, torch.clone)):
            features = [arrange(x).requires_grad_() for x in sample.features(dtype)]
            sample(*features).sum().backward()
print(torch.ops.regionops._instruction_set())
"""
    command = ["valgrind", "--tool=none", sys.executable, "-c", program]
    assert output_of(*command, cwd=ROOT / "tests", env=os.environ | {"OMP_NUM_THREADS": "1"}).split() == ["avx2"]


def check_syntax(compiler, target):
    sources = sorted({*ROOT.glob("csrc/**/*.cpp")} - {*ROOT.glob("csrc/cuda/*")})
    sources = [path for path in sources if path.name.endswith(".simd.cpp") == (target != "regionops")]
    assert len(sources) > 10
    unit = "".join(f'#include "{path}"\n' for path in sources)
    output_of(compiler, *flags_of(target), "-fsyntax-only", "-x", "c++", "-", input=unit)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="built natively")
@pytest.mark.parametrize("target", ["baseline", "regionops"])
def test_compiles_for_aarch64(target):
    require(os.environ.get("AARCH64_CXX"), "a cross compiler in AARCH64_CXX")
    check_syntax(os.environ["AARCH64_CXX"], target)


@pytest.mark.skipif(torch.ops.regionops._instruction_set() != "avx2", reason="only an AVX2 build may leave it out")
def test_compiles_for_avx512():
    check_syntax(os.environ.get("CXX", "c++"), "avx512")


def test_cuda_kernels_do_not_spill():
    reports = "".join(path.read_text() for path in BUILD.glob("CMakeFiles/regionops_cuda.dir/**/*.log"))
    require("sm_90" in reports, "nvcc, and a build for sm_90")
    found = re.findall(r"for 'sm_90'\n.*Function properties for (\S+)\n.* (\d+) bytes spill stores", reports)
    spills = {name: int(spilled) for name, spilled in found if name.startswith("_ZN9regionops")}
    assert len(spills) > 100
    # PoolPatches spills only for long bins. GatherTiles is faster with a few spills than with fewer warps.
    allowed = {name: 320 if re.search("PoolPatches|GatherTiles", name) else 0 for name in spills}
    assert not {output_of("c++filt", name): size for name, size in spills.items() if size > allowed[name]}


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (
            "torch.__version__ = torch.torch_version.TorchVersion('2.9.1')",
            "needs torch 2.10 or newer, but this is torch 2.9.1",
        ),
        ("os.environ['REGIONOPS_CPU'] = 'sse'", "REGIONOPS_CPU must be avx512, avx2 or baseline, but is 'sse'"),
    ],
)
def test_a_wrong_environment_is_named(setup, message):
    program = f"import os, torch; {setup}; import regionops; regionops.max_pool2d(torch.ones(1, 2, 2), 2)"
    assert message in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_ships_type_information():
    assert (Path(_native.__file__).parent / "py.typed").exists()
