"""Acts on another library once the user's program has imported it, and not before."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Container
from importlib.machinery import ModuleSpec
from typing import Any


class AfterImport:
    """For `sys.meta_path`. It leaves each import to the later finders, and notices its end."""

    def __init__(self, names: Container[str], action: Callable[[Any], None]) -> None:
        self._names, self._action = names, action  # which is called with the module

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            finder.find_spec(name, path, target)
            for finder in others
            if hasattr(finder, "find_spec")
        )
        spec: Any = next(filter(None, specs), None)
        if spec and (loader := spec.loader):

            def exec_module(module: Any) -> None:
                module.__loader__ = spec.loader = loader
                loader.exec_module(module)
                self._action(module)

            spec.loader = copy.copy(loader)  # one loader may serve many modules
            spec.loader.exec_module = exec_module
        return spec
