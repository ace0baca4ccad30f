"""Parameters and labels as the native file spells them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .container import TYPES
from .header import cannot_hold

LABEL_TYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "str", "object"),
)
# NumPy pads every string to the longest, so a small file could otherwise claim a huge array.
MAX_LABEL_CHARACTERS = 1 << 26


def encode(value: Any, name: str) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray):
        plain = value.dtype.name in TYPES and value.ndim <= 2 and np.isfinite(value).all()
        return value if plain else {"$ndarray": encode(value.tolist(), name)}
    if isinstance(value, list | tuple):
        return [encode(item, name) for item in value]
    if isinstance(value, dict):
        return {"$dict": encode(list(value.items()), name)}
    if isinstance(value, np.random.RandomState) and "MT19937" in repr(value):
        _, key, *rest = value.get_state()
        return {"$mt19937": [np.asarray(key, np.int64), *rest]}
    raise cannot_hold("native", f"{name}={value!r}", "set_params to replace it, or pickle")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "$mt19937":
        key, position, has_gauss, gauss = content
        if not 0 <= position <= 624:
            raise ValueError("a random state has an impossible position")
        state = np.random.RandomState(0)
        state.set_state(("MT19937", key.astype(np.uint32), position, has_gauss, gauss))
        return state
    return {"$float": float, "$dict": dict, "$ndarray": np.array}[tag](decode(content))  # type: ignore[operator]


def encode_labels(classes: np.ndarray) -> dict[str, Any]:
    kind = "str" if classes.dtype.kind in "UT" else classes.dtype.name
    labels = [x.item() if isinstance(x, np.generic) else x for x in classes.tolist()]
    for label in labels:
        if kind not in LABEL_TYPES or not isinstance(label, bool | int | float | str):
            what = f"labels of type {classes.dtype}, such as {classes[0]!r}"
            raise cannot_hold("native", what, "numbers or strings, or pickle")
    return {"type": kind, "values": labels}


def decode_labels(entry: dict[str, Any]) -> np.ndarray:
    kind, labels = entry["type"], entry["values"]
    scalars = all(isinstance(label, bool | int | float | str) for label in labels)
    if kind not in LABEL_TYPES or not isinstance(labels, list) or not labels or not scalars:
        raise ValueError("the labels are not a list of numbers or strings")
    if kind == "str" and len(labels) * max(map(len, labels)) > MAX_LABEL_CHARACTERS:
        raise ValueError(f"the labels take more than {MAX_LABEL_CHARACTERS} characters")
    with np.errstate(all="raise"):
        classes = np.array(labels, dtype=kind)
    if classes.tolist() != labels:
        raise ValueError("the labels are not values of their type")
    return classes
