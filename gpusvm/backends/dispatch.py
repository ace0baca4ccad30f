"""Chooses the backend for an array. Each is imported on first use and built once a device."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

from .arrays import detached, is_cupy, is_foreign
from .protocol import Backend

DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(:[0-9]+)?")
_DLPACK_CUDA = 2

_built: dict[Any, Backend] = {}
_building = threading.RLock()


def _once(key: Any, build: Callable[..., Backend], *args: Any) -> Backend:
    if key not in _built:
        with _building:
            if key not in _built:
                _built[key] = build(*args)
    return _built[key]


def _build_cpu() -> Backend:
    from .cpu import CpuBackend

    return CpuBackend()


def _build_cuda(device_id: int) -> Backend:
    from .cuda import CudaBackend

    count = _cupy().cuda.runtime.getDeviceCount()
    if device_id >= count:
        raise ValueError(f"There is no CUDA device {device_id}: {count} are visible.")
    return CudaBackend(device_id)


def _build_generic(xp: Any, device: Any) -> Backend:
    from .generic import GenericBackend

    return GenericBackend(xp, device)


def _cupy() -> Any:
    """CuPy, with at least one card behind it."""
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            "Computing on a CUDA device needs CuPy, which cannot be imported. Install "
            "gpusvm[cuda12] or gpusvm[cuda13], or use host arrays with device='cpu'."
        ) from error
    if not cupy.cuda.is_available():
        raise RuntimeError(
            "Computing on CUDA needs a card, but no CUDA device is visible. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or use device='cpu'."
        )
    return cupy


def cpu_backend() -> Backend:
    return _built.get("cpu") or _once("cpu", _build_cpu)


def cuda_backend(device_id: int | None = None) -> Backend:
    """The backend of one card, by default the current one."""
    if device_id is None:
        device_id = _cupy().cuda.Device().id
    if backend := _built.get(("cuda", device_id)):
        return backend
    _cupy()
    return _once(("cuda", device_id), _build_cuda, device_id)


def location(array: Any) -> tuple[str, Any]:
    """Where it lies: ``("cpu", None)``, ``("cuda", id)`` or ``("generic", (xp, device))``."""
    if not is_foreign(array):
        return "cpu", None
    if is_cupy(array):
        return "cuda", (array if compat.is_cupy_array(array) else array.data).device.id
    if compat.is_torch_array(array):
        if array.device.type in ("cpu", "cuda"):
            return array.device.type, array.device.index if array.is_cuda else None
    elif compat.is_jax_array(array):
        array = detached(array)
        if array.device.platform == "cpu":
            return "cpu", None
        if array.device.platform == "gpu":
            kind, device_id = array.__dlpack_device__()
            if kind == _DLPACK_CUDA:
                return "cuda", device_id
    return "generic", (compat.array_namespace(array), compat.device(array))


def backend_of(array: Any) -> Backend:
    """The backend of the device on which `array` lies."""
    return cpu_backend() if type(array) is np.ndarray else select_backend("auto", array)


def select_backend(device: str, X: Any) -> Backend:
    """The backend named by `device`: "cpu", "cuda", "cuda:N", or "auto" to follow X."""
    if not (isinstance(device, str) and DEVICE_PATTERN.fullmatch(device)):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'. Got {device!r}.")
    kind, where = location(X)
    if device.startswith("cuda:"):
        return cuda_backend(int(device.removeprefix("cuda:")))
    if device == "cuda" or (device == "auto" and kind == "cuda"):
        return cuda_backend(where if kind == "cuda" else None)
    if device == "cpu" or kind == "cpu":
        return cpu_backend()
    return _once((where[0].__name__, repr(where[1])), _build_generic, *where)
