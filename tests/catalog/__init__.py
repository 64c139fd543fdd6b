"""Each operator described once: its samples, with their reference, and its bad inputs."""

import importlib
import pkgutil

_FAMILIES = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
    if module.name != "sample"
]
SAMPLES = [sample for family in _FAMILIES for sample in family.samples()]
SMALL_SAMPLES = [sample for sample in SAMPLES if sample.size == "small"]
BAD_CALLS = [call for family in _FAMILIES for call in family.bad_calls()]
