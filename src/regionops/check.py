"""`regionops check`: every operator on a device, against the CPU."""

from typing import Any

import torch
from torch import Tensor

from .bench import report
from .bench.cases import CASES, Case
from .bench.workload import Setting
from .info import describe

_ROI: dict[str, Any] = {"shape": (2, 19, 40, 56), "boxes": 24}
_CLOUD: dict[str, Any] = {"shape": (3000, 5), "boxes": 16, "extent": 20}
_SMALL: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["roi-box-head", "roi-adaptive", "roi-pyramid", "roi-max", "roi-rotated"], _ROI),
    **dict.fromkeys(["bicubic-image", "bicubic-antialias"], {"shape": (2, 3, 40, 56), "size": (61, 23)}),  # noqa: RUF024
    **dict.fromkeys(["pool-resnet", "pool-sppf"], {"shape": (2, 19, 21, 30)}),  # noqa: RUF024
    "border": {"shape": (2, 20, 17, 23)},
    "roiaware-kitti": _CLOUD,
    "voxels-waymo": _CLOUD | {"mode": "avg"},
    "roipoint": _CLOUD,
    **dict.fromkeys(["points-in-boxes-part", "points-in-boxes-all"], _CLOUD | {"shape": (3000,)}),
}


def _run(case: Case, setting: Setting) -> list[Tensor]:
    torch.manual_seed(0)
    workload = case.make(setting, **(case.options | _SMALL[case.name]))
    features = [x.requires_grad_() for x in workload.features]
    output = workload.ours(*features)
    results = [output.detach().flatten().cpu()]
    if features:
        grads = torch.autograd.grad(output, features, setting.noise(output.shape))
        results.append(torch.cat([grad.flatten().cpu() for grad in grads]))
    return results


def _compare(case: Case, setting: Setting) -> list[str]:
    expected = _run(case, Setting("cpu", setting.dtype, setting.channels_last))
    try:
        found, again = _run(case, setting), _run(case, setting)
        errors = [
            float((a.double() - b.double()).norm() / b.double().norm()) for a, b in zip(found, expected, strict=True)
        ]
    except Exception as error:  # Whatever a device raises belongs in the table.
        return ["-", "-", "-", f"FAILED: {type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"]
    limit = 1e-4 if setting.dtype == torch.float32 else 2e-2
    repeats = "yes" if all(map(torch.equal, found, again)) else "no"
    cells = [f"{error:.0e}" for error in errors] + ["-"]
    return [*cells[:2], repeats, "ok" if all(error <= limit for error in errors) else "FAILED"]


def main(device: str) -> int:
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SystemExit(f"regionops check: torch cannot use the device {device!r}: {error}") from None
    settings = {
        "float32": Setting(device),
        "float32, channels-last": Setting(device, channels_last=True),
        "float16": Setting(device, torch.float16),
    }
    rows = [
        [case.name, name, *_compare(case, setting)]
        for case in CASES
        if case.name in _SMALL
        for name, setting in settings.items()
    ]
    print(", ".join(f"{name} {describe()[name]}" for name in ("regionops", "torch")) + f", device {device}")
    print("Errors are the norm of the difference from the CPU's result, over the norm of that result.\n")
    print(report.table(["case", "features", "output", "gradient", "same bits twice", "verdict"], rows))
    return int(any(row[-1] != "ok" for row in rows))
