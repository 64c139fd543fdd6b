"""The command, the examples, and the code in the manual."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import regionops
from regionops import cli
from regionops.bench.lidar_workloads import street_scene
from regionops.bench.measure import measure
from regionops.bench.workload import Workload, stock

ROOT = Path(__file__).parents[2]
QUICK = ["--allocator", "stock", "--seconds", "0.001"]


def test_info(capsys):
    assert cli.main(["info"]) == 0
    assert re.search(
        r"instruction set: (avx512|avx2|baseline)\n(.*\n)*torchvision: +roi_align", capsys.readouterr().out
    )


def test_bench_with_a_shape_of_the_user(capsys):
    assert cli.main(["bench", "roi-box", "--shape", "1x5x20x30", "--set", "boxes=9", "--json", *QUICK]) == 0
    inference, backward = json.loads(capsys.readouterr().out)["results"]
    assert {"torchvision", "ONNX Runtime"} <= inference["peers"].keys()
    assert (backward["phase"], list(backward["peers"])) == ("backward", ["torchvision"])


def test_bench_leaves_out_a_peer_that_disagrees():
    workload = Workload([torch.ones(4)], torch.sin)
    result = next(measure("case", workload, 0.001, [stock("wrong", torch.cos), stock("right", torch.sin)]))
    assert (list(result.peers), result.left_out) == (["right"], {"wrong": "gives other results"})


def test_sweep(capsys):
    before = torch.get_num_threads()
    assert cli.main(["bench", "--sweep", "3", *QUICK]) == 0
    assert "Worst against stock PyTorch" in capsys.readouterr().out
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "nothing"], "no case starts with 'nothing'"),
        (["bench", "border", "--set", "boxes=3"], "border has only the options shape, pool_size"),
        (["bench", "border", "--shape", "3x3"], "border takes a shape like"),
        (["check", "--device", "abacus"], "torch cannot use the device 'abacus'"),
    ],
)
def test_bad_commands_are_explained(arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli.main([*arguments, *QUICK * (arguments[0] == "bench")])


def example(name, *arguments, folder):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True, cwd=folder).stdout


def test_demo(tmp_path):
    differences = re.findall(r"\de[-+]\d\d", example("demo.py", folder=tmp_path))
    assert len(differences) == 10
    assert max(map(float, differences)) < 1e-2
    assert (tmp_path / "demo.png").stat().st_size > 50_000


def test_pyramid_head(tmp_path):
    assert int(example("pyramid_head.py", folder=tmp_path).split()[0]) >= 95


@pytest.mark.parametrize("scan", [[], ["scan.bin"]])
def test_lidar_head(tmp_path, scan):
    torch.nn.functional.pad(street_scene(5000, 40, 40)[1], (0, 1)).numpy().tofile(tmp_path / "scan.bin")
    assert int(example("lidar_head.py", *scan, folder=tmp_path).split()[0]) > 100
    assert (tmp_path / "lidar_head.png").exists()


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "docs/operators.md", ROOT / "docs/migrating.md", ROOT / "docs/pytorch.md"],
    ids=lambda p: p.name,
)
def test_code_in_the_manual(page):
    blocks, names = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), {}
    assert blocks
    try:
        for block in blocks:
            exec(block, names)
    finally:
        regionops.disable()
