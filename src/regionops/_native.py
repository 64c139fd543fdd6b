"""Loads the compiled libraries."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

if torch.__version__ < "2.10.0.dev":
    raise ImportError(f"regionops needs torch 2.10 or newer, but this is torch {torch.__version__}")


def library_path(name: str) -> Path | None:
    # An editable install spreads the package over two folders.
    paths = (Path(folder) / f"lib{name}.so" for folder in sys.modules["regionops"].__path__)
    return next((path for path in paths if path.exists()), None)


_cpu = library_path("regionops")
if _cpu is None:
    raise ImportError("regionops was imported from its source folder, with no compiled library: run `pip install .`")
torch.ops.load_library(str(_cpu))

_cuda = library_path("regionops_cuda")
cuda_built = _cuda is not None
cuda_loaded = cuda_built and torch.version.cuda is not None
if cuda_loaded:
    torch.ops.load_library(str(_cuda))

library = torch.library.Library("regionops", "FRAGMENT")


def checked_on_meta(name: str, *args: Any) -> tuple[Any, Any]:
    """Makes the checks of a C++ operator without computing. Returns its results and its arguments, as meta tensors."""
    on_meta = tree_map_only(
        torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), args
    )
    return getattr(torch.ops._regionops_checks, name).default(*on_meta), on_meta
