"""Import hooks: callbacks that run before any import, or after a given module's."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_patches: dict[str, list[Callable[[Any], None]]] = {}
_listeners: list[Callable[[str], None]] = []


def starts_fabric(module_name: str) -> bool:
    return module_name == "mpi4py.MPI" or module_name.startswith("horovod.")


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in _patches.pop(module.__name__, ()):
            patch(module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        for listener in _listeners:
            listener(name)
        if name in _patches:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    spec.loader = _PatchingLoader(spec.loader)
                    return spec
        return None


_finder = _Finder()


def _install_finder() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def watch(before_import: Callable[[str], None]) -> None:
    _listeners.append(before_import)
    _install_finder()


def after(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        _patches.setdefault(name, []).append(patch)
        _install_finder()
