"""Registers estimator classes with skl2onnx, whichever of the two is imported first.

skl2onnx has no entry points, and importing it takes longer than importing gpusvm does. So a class
waits here until the user's program imports it.
"""

from __future__ import annotations

import copy
import importlib
import sys
import weakref
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

_waiting: weakref.WeakSet[type] = weakref.WeakSet()


def _register_waiting() -> None:
    while _waiting and hasattr(sys.modules.get("skl2onnx"), "update_registered_converter"):
        importlib.import_module(".onnx_converter", __package__).register(_waiting.pop())


class _Watcher:
    """Leaves every import to the other finders, and notices when that of skl2onnx has ended."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "skl2onnx":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (each for each in later if hasattr(each, "find_spec"))
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec and (loader := spec.loader):

            def exec_module(module: Any) -> None:
                module.__loader__ = spec.loader = loader
                loader.exec_module(module)
                _register_waiting()

            spec.loader = copy.copy(loader)  # one loader may serve many modules
            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Watcher())


def known_to_skl2onnx(kind: T) -> T:
    _waiting.add(kind)
    _register_waiting()
    return kind
