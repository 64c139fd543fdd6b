"""Makes code that was written for torchvision, ATen, mmcv, OpenPCDet or mx_driving use our kernels."""

import importlib.util
import threading
from types import TracebackType

from . import aten, mmcv, mx_driving, openpcdet, torchvision
from .patches import Patches

_lock = threading.RLock()
_active: Patches | None = None


class Enabled:
    """Leaving its `with` block returns to the state before the `enable()` that gave it."""

    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self._was_enabled:
            disable()


def enable() -> Enabled:
    """Stands in for the peers in this process, whether they are imported already or later, until `disable()`."""
    global _active
    with _lock:
        if _active is not None:
            return Enabled(True)
        _active = Patches()
        try:
            for peer in (aten, torchvision, mmcv, openpcdet, mx_driving):
                peer.install(_active)
        except BaseException:
            disable()
            raise
        return Enabled(False)


def disable() -> None:
    """Restores everything that `enable()` replaced."""
    global _active
    with _lock:
        if _active is not None:
            _active.undo()
            _active = None


def describe() -> dict[str, str]:
    """What `enable()` replaces in this environment."""
    found = {"torch": aten, "torchvision": torchvision, "mmcv": mmcv, "pcdet": openpcdet}
    described = {
        name: peer.REPLACES if importlib.util.find_spec(name) else "not installed" for name, peer in found.items()
    }
    spec = importlib.util.find_spec("mx_driving")
    return described | {
        "mx_driving": "installed, and left alone" if spec and spec.has_location else mx_driving.REPLACES
    }
