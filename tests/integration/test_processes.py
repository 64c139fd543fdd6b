"""Threads, worker processes, distributed training, and memory over many calls."""

import contextlib
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from catalog import BAD_CALLS, SAMPLES, SMALL_SAMPLES
from helpers import assert_same, noise, threads

import regionops

LARGE = [sample for sample in SAMPLES if sample.size == "large"]


def forward_and_backward(sample):
    features = [x.requires_grad_() for x in sample.features(torch.float32)]
    output = sample(*features)
    return output.detach(), torch.autograd.grad(output.sum(), features)


def test_many_python_threads():
    expected = [forward_and_backward(sample) for sample in LARGE]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(forward_and_backward, LARGE * 4)), expected * 4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers():
    def run(number):
        return LARGE[number](*LARGE[number].features(torch.float32))

    expected = [run(number) for number in range(len(LARGE))]  # The parent's thread pool is running by the fork.
    loader = torch.utils.data.DataLoader(
        range(len(LARGE)), None, num_workers=2, collate_fn=run, multiprocessing_context="fork", timeout=60
    )
    assert_same(list(loader), expected)


class Pyramid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.nn.ParameterList(torch.ones(()) for _ in range(2))

    def forward(self, rank):
        side = (8.0, 300.0)[rank]  # Each rank uses one level.
        features = [gain * torch.ones(1, 2, 80, 80) for gain in self.gains]
        return regionops.multiscale_roi_align(features, torch.tensor([[0, 0, 0, side, side]]), 1, [0.25, 0.125]).sum()


def train(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(Pyramid())
    for _ in range(2):
        model.zero_grad()
        model(rank).backward()
        assert [gain.grad.item() for gain in model.module.gains] == pytest.approx([1, 1])
    torch.distributed.destroy_process_group()


def test_distributed_with_a_level_that_one_rank_does_not_use(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train, (tmp_path / "store",), nprocs=2)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_memory_is_flat_over_100000_calls():
    calls = [(sample, [x.requires_grad_() for x in sample.features(torch.float32)]) for sample in SMALL_SAMPLES]
    x = noise(1, 2, 3, 3)

    def run(rounds):
        for _ in range(rounds):
            for sample, features in calls * 4:
                torch.autograd.grad(sample(*features).sum(), features)
            for call in BAD_CALLS:
                with contextlib.suppress(RuntimeError):
                    call.function(*call.args, **call.kwargs)
            regionops.upsample_bicubic2d(x, scale_factor=2.0, out=torch.empty(0))

    rounds = 100_000 // (8 * len(calls) + len(BAD_CALLS))
    with threads(1):
        run(rounds // 10)
        before = resident_bytes()
        run(rounds)
    assert resident_bytes() - before < 2**20


def test_limits_and_failed_allocations_under_a_memory_cap():
    program = """
import resource, torch, pytest, regionops
torch.set_num_threads(1)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (size, size))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
x, rois = torch.ones(1, 4, 8, 8), torch.tensor([[0, -1e30, -1e30, 1e30, 1e30]])
assert regionops.roi_align(x, rois, 200, mode="max").shape == (1, 4, 200, 200)
for message, call in [
    ("out of memory", lambda: regionops.roi_align(x, rois, 40000)),
    ("out of memory", lambda: regionops.upsample_bicubic2d(x, 40000)),
    ("out of memory", lambda: regionops.upsample_bicubic2d(x[:, :1], (1, 2**27))),
    ("out of memory", lambda: regionops.roiaware_pool3d(torch.ones(1, 7), torch.ones(1, 3), torch.ones(1, 1), 10**5)),
    ("at most 1024", lambda: regionops.roi_align(x, rois, 7, 1.0, 2**40)),
    ("from 1 to 1024", lambda: regionops.border_align(x, rois[None, :, 1:], 2**40)),
    ("pixels a side", lambda: regionops.max_pool2d(x[:, :, :1, :1].expand(1, 4, 2**20, 2**20), 2)),
]:
    with pytest.raises(RuntimeError, match=message):
        call()
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
