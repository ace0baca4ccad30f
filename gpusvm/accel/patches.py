"""Changes to other libraries' modules that wait for their import, and can be undone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Patches:
    """Calls a function with each of some modules: now if it is imported, or else once it is.

    Importing them here would slow every script, and would read settings such as OMP_NUM_THREADS
    before the script has made them.
    """

    def __init__(self) -> None:
        self._changes: Mapping[str, Callable[[Any], None]] = {}
        self._originals: list[tuple[object, str, object]] = []

    def apply(self, changes: Mapping[str, Callable[[Any], None]]) -> None:
        self._changes = changes
        sys.meta_path.insert(0, self)
        for name in changes.keys() & sys.modules.keys():
            self.change(sys.modules[name])

    def change(self, module: ModuleType) -> None:
        if change := self._changes.get(module.__name__):
            change(module)

    def set(self, owner: object, name: str, value: object) -> None:
        self._originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def undo(self) -> None:
        self._changes = {}
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        while self._originals:
            setattr(*self._originals.pop())

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._changes:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = _ThenChange(spec.loader, self.change)  # type: ignore[assignment]
                return spec
        return None


class _ThenChange:
    """A loader for one import, which leaves the module with its usual one."""

    def __init__(self, loader: Any, change: Callable[[ModuleType], None]) -> None:
        self._loader, self._change = loader, change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._change(module)
