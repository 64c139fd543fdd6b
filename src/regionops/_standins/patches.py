"""Changes to the dispatcher and to other packages, each with its undoing."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from .._native import cuda_loaded

Spec = importlib.machinery.ModuleSpec


DEVICE_KEYS = ("CPU", "CUDA") if cuda_loaded else ("CPU",)


def either(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """For CUDA kernels that ours have not been timed against: only determinism asks for ours there."""

    def call(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()))
        wanted = first.is_cpu or (cuda_loaded and first.is_cuda and torch.are_deterministic_algorithms_enabled())
        return (ours if wanted else original)(*args, **kwargs)

    return call


def _rebind(replacements: Sequence[tuple[Any, Any]]) -> None:
    by_identity = {id(old): new for old, new in replacements}
    for name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType) or name.startswith("regionops."):
            continue
        names = object.__getattribute__(module, "__dict__")  # Does not wake a lazy module.
        names.update({key: by_identity[id(value)] for key, value in list(names.items()) if id(value) in by_identity})


class _ThenLoader(importlib.abc.Loader):
    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)


class _MadeLoader(importlib.abc.Loader):
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self._fill = fill

    def exec_module(self, module: ModuleType) -> None:
        self._fill(module)


class Patches(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._finders: dict[str, Callable[[Spec | None], Spec | None]] = {}
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)

    def undo(self) -> None:
        self._undo.close()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Spec | None:
        if name not in self._finders:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        return self._finders[name](next((spec for spec in specs if spec is not None), None))

    def once_imported(self, name: str, then: Callable[[ModuleType], None]) -> None:
        def wrap(spec: Spec | None) -> Spec | None:
            if spec is not None:
                spec.loader = _ThenLoader(spec.loader, then)
            return spec

        if name in sys.modules:
            then(sys.modules[name])
        else:
            self._finders[name] = wrap

    def supply(self, name: str, fill: Callable[[ModuleType], None], even_if_broken: bool = False) -> None:
        """Makes a module importable where it is not installed."""

        def made(module: ModuleType) -> None:
            fill(module)
            self._undo.callback(_forget, name)

        def find(spec: Spec | None) -> Spec | None:
            if spec is not None and (not even_if_broken or _loads(spec)):
                return spec
            return Spec(name, _MadeLoader(made))

        then = self._finders.get(name, lambda spec: spec)
        self._finders[name] = lambda spec: then(find(spec))

    def replace(self, replacements: Sequence[tuple[Any, Any]]) -> None:
        """Each (old, new), under every name that any module has imported it by."""
        _rebind(replacements)
        self._undo.callback(_rebind, [(new, old) for old, new in replacements])

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    @contextlib.contextmanager
    def kernels(self, namespace: str) -> Iterator[torch.library.Library]:
        library = torch.library.Library(namespace, "IMPL")
        self._undo.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            yield library


def _loads(spec: Spec) -> bool:
    """A compiled module is linked as it is created, which is when one built for another torch fails."""
    try:
        importlib.util.module_from_spec(spec)
    except ImportError:
        return False
    return True


def _forget(name: str) -> None:
    sys.modules.pop(name, None)
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        vars(sys.modules[parent]).pop(child, None)


def is_supplied(module: ModuleType) -> bool:
    return module.__spec__ is not None and not module.__spec__.has_location
