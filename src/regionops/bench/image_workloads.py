"""Workloads on images. Each takes a Setting, a shape, and options that the command line can set."""

import importlib
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import regionops

from .._ops.forms import as_list, per_axis
from . import baselines
from .runtimes import compiled, onnx_peers
from .workload import Function, Peer, Setting, Workload, stock

Shape = tuple[int, ...]
Pair = int | tuple[int, int]  # Down and across, or one for both.


def _pair(value: Pair) -> list[int]:
    return per_axis(as_list(value))


def random_rois(shape: Shape, count: int, sides: tuple[float, float], stride: float) -> Tensor:
    """Boxes inside the image, in its pixels and in order of image."""
    image = torch.tensor([shape[3], shape[2]]) * stride
    size = torch.minimum(torch.empty(count, 2).uniform_(*sides), image)
    start = torch.rand(count, 2) * (image - size)
    return torch.cat([(torch.arange(count) * shape[0] // count)[:, None], start, start + size], 1)


def _torchvision(rois: Tensor, dtype: torch.dtype, *args: Any) -> Function:
    call = importlib.import_module("torchvision.ops").roi_align
    if dtype.itemsize > 2:
        return partial(lambda boxes, x: call(x, boxes, *args), rois.to(dtype))
    return lambda x: call(x.float(), rois, *args).to(dtype)  # As under autocast: half boxes would be wrong.


def _mmcv(name: str, rois: Tensor, *args: Any) -> Function:
    call = getattr(importlib.import_module("mmcv.ops"), name)
    return lambda x: call(x.contiguous(), rois.to(x.dtype), *args)


def roi_align(
    setting: Setting,
    shape: Shape = (2, 256, 200, 336),
    boxes: int = 1024,
    sides: tuple[float, float] = (16, 112),
    stride: float = 4,
    bins: Pair = 7,
    ratio: int = 2,
    mode: Any = "avg",
) -> Workload:
    x, rois = setting.noise(shape), random_rois(shape, boxes, sides, stride).to(setting.device)
    args = (_pair(bins), 1 / stride, ratio)
    if mode == "max":
        peers = [Peer("mmcv", partial(_mmcv, "roi_align", rois, *args, "max", True))]
    else:
        peers = [Peer("torchvision", partial(_torchvision, rois, x.dtype, *args, True), stock=True)]
        height, width = _pair(bins)
        sizes = {"output_height": height, "output_width": width, "sampling_ratio": ratio, "spatial_scale": 1 / stride}
        peers += onnx_peers("RoiAlign", x, [rois[:, 1:].contiguous(), rois[:, 0].long()], **sizes)
    return Workload(
        [x],
        lambda x: regionops.roi_align(x, rois, *args, True, mode=mode),
        peers,
        mode == "max",
        sparse_features=True,
        module=partial(regionops.nn.RoIAlign(*args, True, mode=mode), rois=rois),
        stood_in_for=mode == "avg" and x.dtype.itemsize > 2,
    )


def roi_align_rotated(
    setting: Setting,
    shape: Shape = (2, 256, 200, 336),
    boxes: int = 1024,
    sides: tuple[float, float] = (16, 112),
    stride: float = 4,
    bins: Pair = 7,
    ratio: int = 2,
) -> Workload:
    image, start, end = random_rois(shape, boxes, sides, stride).split([1, 2, 2], 1)
    rois = torch.cat([image, (start + end) / 2, end - start, torch.rand(boxes, 1) * math.pi], 1).to(setting.device)
    args = (_pair(bins), 1 / stride, ratio)
    peers = [Peer("mmcv", partial(_mmcv, "roi_align_rotated", rois, *args))]
    return Workload(
        [setting.noise(shape)], lambda x: regionops.roi_align_rotated(x, rois, *args), peers, sparse_features=True
    )


def multiscale_roi_align(
    setting: Setting, shape: Shape = (2, 256, 200, 336), boxes: int = 1024, bins: Pair = 7, ratio: int = 2
) -> Workload:
    """Strides 4 to 32, and boxes whose sides spread evenly over the octaves from 32 to 640 pixels."""
    batch, channels, height, width = shape
    features = [setting.noise((batch, channels, -(-height >> level), -(-width >> level))) for level in range(4)]
    image = torch.tensor([width, height]) * 4.0
    size = torch.minimum(32 * 20 ** torch.rand(boxes, 1) * torch.empty(boxes, 2).uniform_(0.75, 1.33), image)
    start = torch.rand(boxes, 2) * (image - size)
    per_image = list(torch.cat([start, start + size], 1).to(setting.device).tensor_split(batch))

    def pooler(package: str, widen: bool = False) -> Function:
        module = importlib.import_module(package).MultiScaleRoIAlign(list("0123"), bins, ratio)
        wide = torch.promote_types(setting.dtype, torch.float32)
        return lambda *maps: module(
            {str(level): x.to(wide) if widen else x for level, x in enumerate(maps)},
            [corners.to(wide) for corners in per_image],
            [(4 * height, 4 * width)] * batch,
        ).to(setting.dtype)

    peers = [Peer("torchvision", partial(pooler, "torchvision.ops", widen=True), stock=True)]
    return Workload(
        features, pooler("regionops.nn"), peers, sparse_features=True, stood_in_for=setting.dtype.itemsize > 2
    )


def border_align(
    setting: Setting, shape: Shape = (2, 512, 100, 152), pool_size: int = 10, sides: tuple[float, float] = (2, 16)
) -> Workload:
    """A box around each pixel."""
    batch, _, height, width = shape
    centre = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    half = torch.empty(batch, height * width, 2).uniform_(*sides) / 2
    limit = torch.tensor([width - 1.0, height - 1.0] * 2)
    boxes = torch.minimum(torch.cat([centre - half, centre + half], 2).clamp(min=0), limit).to(setting.device)
    wide = torch.promote_types(setting.dtype, torch.float32)
    baseline = stock("baseline", lambda x: baselines.border_align(x.to(wide), boxes, pool_size).to(x.dtype))
    return Workload(
        [setting.noise(shape)],
        lambda x: regionops.border_align(x, boxes, pool_size),
        [baseline],
        True,
        module=partial(regionops.nn.BorderAlign(pool_size), boxes=boxes),
    )


def bicubic(
    setting: Setting, shape: Shape = (8, 3, 224, 224), size: tuple[int, int] = (448, 448), antialias: bool = False
) -> Workload:
    x = setting.noise(shape)
    widen = antialias and x.is_cpu and x.dtype.itemsize == 2  # ATen has no such kernel.

    def aten(x: Tensor) -> Tensor:
        return F.interpolate(x.float() if widen else x, size, mode="bicubic", antialias=antialias).to(x.dtype)

    def matmul() -> Function:
        def matrix(n: int, m: int) -> Tensor:
            basis = torch.eye(n, dtype=torch.float64)[None, None]
            return F.interpolate(basis, (n, m), mode="bicubic", antialias=antialias)[0, 0].to(x)

        rows, columns = matrix(shape[2], size[0]).T.contiguous(), matrix(shape[3], size[1])
        return lambda x: rows @ (x @ columns)

    filter_options = {"cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1} if antialias else {}
    peers = [stock("ATen", aten), Peer("matmul", matmul), compiled(aten)]
    peers += onnx_peers("Resize", x, [None, None, torch.tensor([*shape[:2], *size])], mode="cubic", **filter_options)
    return Workload(
        [x],
        lambda x: regionops.upsample_bicubic2d(x, size, antialias=antialias),
        peers,
        module=regionops.nn.UpsampleBicubic2d(size, antialias=antialias),
        stood_in_for=not widen,
    )


def max_pool(
    setting: Setting,
    shape: Shape = (32, 64, 112, 112),
    kernel: Pair = 3,
    stride: Pair = 2,
    padding: Pair = 1,
    dilation: Pair = 1,
) -> Workload:
    x = setting.noise(shape)

    def aten(x: Tensor) -> Tensor:
        return F.max_pool2d(x, kernel, stride, padding, dilation)

    peers = [stock("ATen", aten), compiled(aten)]
    if x.is_cpu and not setting.channels_last:
        peers.append(Peer("oneDNN", lambda: aten, prepare=Tensor.to_mkldnn))
    window = {
        "kernel_shape": _pair(kernel),
        "strides": _pair(stride),
        "pads": _pair(padding) * 2,
        "dilations": _pair(dilation),
    }
    peers += onnx_peers("MaxPool", x, [], **window)
    return Workload(
        [x],
        lambda x: regionops.max_pool2d(x, kernel, stride, padding, dilation),
        peers,
        True,
        module=regionops.nn.MaxPool2d(kernel, stride, padding, dilation),
        stood_in_for=True,
    )
