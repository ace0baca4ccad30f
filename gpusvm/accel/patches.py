"""Changes to other libraries' modules that wait for their import, and can be undone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..after_import import AfterImport


class Patches:
    """Calls a function with each of some modules: now if it is imported, or else once it is.

    Importing them here would slow every script, and would read settings such as OMP_NUM_THREADS
    before the script has made them.
    """

    def __init__(self) -> None:
        self._finder: AfterImport | None = None
        self._originals: list[tuple[object, str, object]] = []

    def apply(self, changes: Mapping[str, Callable[[Any], None]]) -> None:
        self._finder = AfterImport(changes, lambda module: changes[module.__name__](module))
        sys.meta_path.insert(0, self._finder)
        for name, change in changes.items():
            if module := sys.modules.get(name):
                change(module)

    def set(self, owner: object, name: str, value: object) -> None:
        self._originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def undo(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self._finder]
        while self._originals:
            setattr(*self._originals.pop())
