"""Unedited torchvision models, with and without `regionops.enable()`."""

import argparse
import json
import sys
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor
from torchvision.models import detection

import regionops

from . import report
from .image_workloads import random_rois
from .timing import medians

Step = Callable[[], Tensor]


def _faster_rcnn(device: str) -> Step:
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None).to(device)
    images = [torch.rand(3, 320, 427).to(device) for _ in range(2)]
    targets = [
        {
            "boxes": random_rois((1, 3, 320, 427), 6, (30, 200), 1)[:, 1:].to(device),
            "labels": torch.arange(1, 7, device=device),
        }
        for _ in images
    ]

    def step() -> Tensor:
        torch.manual_seed(0)  # It samples its proposals.
        model.zero_grad()
        losses = torch.stack(list(model(images, targets).values()))
        losses.sum().backward()
        return losses.detach()

    return step


def _mask_rcnn(device: str) -> Step:
    model = detection.maskrcnn_resnet50_fpn(weights_backbone=None, min_size=384, max_size=512, box_score_thresh=0.0)
    model, images = model.eval().to(device), [torch.rand(3, 384, 512).to(device)]
    return torch.inference_mode()(lambda: model(images)[0]["scores"])


def _resnet(device: str) -> Step:
    model, images = torchvision.models.resnet18().eval().to(device), torch.rand(8, 3, 224, 224).to(device)
    return torch.inference_mode()(lambda: model(images))


MODELS = [
    ("Faster R-CNN MobileNetV3 320, training step, 2 images", _faster_rcnn, 1.8),
    ("Mask R-CNN ResNet-50, inference, 384 x 512", _mask_rcnn, 1.25),
    ("ResNet-18, inference, 8 images", _resnet, 1.12),
]
HEADER = ["model", "stock ms", "enabled ms", "speed-up", "target"]


def main(options: argparse.Namespace) -> int:
    torch.backends.cudnn.allow_tf32 = False  # Its rounding would magnify the last bit of ours.
    rows = []
    for number, (name, make, target) in enumerate(MODELS, 1):
        print(f"[{number}/{len(MODELS)}] {name}", file=sys.stderr)
        torch.manual_seed(options.seed)
        step = make(options.device)
        expected = step()
        with regionops.enable():
            torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-5)
        times = medians({"ours": step, "stock": step}, options.device, options.seconds or 3, regionops.enable)
        ratio = times["stock"] / times["ours"]
        verdict = f"{target}x {'met' if ratio >= target else 'missed'}" if options.device == "cpu" else "-"
        rows.append([name, report.figure(times["stock"]), report.figure(times["ours"]), f"{ratio:.2f}x", verdict])
    print(json.dumps([HEADER, *rows]) if options.json else report.table(HEADER, rows))
    return 0
