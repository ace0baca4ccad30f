"""Registers estimator classes with skl2onnx, whichever of the two is imported first.

skl2onnx has no entry points, and importing it takes longer than importing gpusvm does. So a class
waits here until the user's program imports it.
"""

from __future__ import annotations

import importlib
import sys
import weakref
from typing import TypeVar

from ..after_import import AfterImport

T = TypeVar("T", bound=type)

_waiting: weakref.WeakSet[type] = weakref.WeakSet()


def register_waiting() -> None:
    if _waiting and hasattr(sys.modules.get("skl2onnx"), "update_registered_converter"):
        converter = importlib.import_module(".onnx_converter", __package__)
        # If it is the converter that is importing skl2onnx, it calls again when it is whole.
        while _waiting and hasattr(converter, "register"):
            converter.register(_waiting.pop())


sys.meta_path.insert(0, AfterImport({"skl2onnx"}, lambda _: register_waiting()))


def known_to_skl2onnx(kind: T) -> T:
    _waiting.add(kind)
    register_waiting()
    return kind
