"""Finds the backend of an array or a device name. Each is imported and built on first use."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import array_api_compat as compat
import numpy as np

from .arrays import is_cupy_sparse
from .diagnostics import require_cuda
from .protocol import Array, Backend, Matrix

DEVICE_PATTERN = re.compile(r"auto|cpu|cuda(:[0-9]+)?")

_built: dict[Hashable, Backend] = {}
_building = threading.RLock()


def _once(key: Hashable, build: Callable[..., Backend], *args: Any) -> Backend:
    with _building:
        if key not in _built:
            _built[key] = build(*args)
        return _built[key]


def _build_cpu() -> Backend:
    from .cpu import CpuBackend

    return CpuBackend()


def _build_cuda(device_id: int) -> Backend:
    count = require_cuda().cuda.runtime.getDeviceCount()
    if device_id >= count:
        raise ValueError(f"There is no CUDA device {device_id}: {count} are visible.")
    from .cuda import CudaBackend

    return CudaBackend(device_id)


def _build_generic(xp: ModuleType, device: object) -> Backend:
    from .generic import GenericBackend

    return GenericBackend(xp, device, cpu_backend())


def cpu_backend() -> Backend:
    """The backend of host arrays."""
    return _built.get("cpu") or _once("cpu", _build_cpu)


def _cuda_backend(device_id: int) -> Backend:
    return _built.get(device_id) or _once(device_id, _build_cuda, device_id)


def backend_of(array: Array) -> Backend:
    """The backend whose own array this is. `inputs.kinds.unwrap` makes one of a user's array."""
    if type(array) is np.ndarray:
        return cpu_backend()
    if compat.is_cupy_array(array):
        return _cuda_backend(array.device.id)
    if is_cupy_sparse(array):
        return _cuda_backend(array.data.device.id)
    if compat.is_numpy_array(array) or not compat.is_array_api_obj(array):
        return cpu_backend()
    xp, device = compat.array_namespace(array), compat.device(array)
    key = xp.__name__, repr(device)
    return _built.get(key) or _once(key, _build_generic, xp, device)


def select_backend(device: str, home: Backend | None = None) -> Backend:
    """The backend that `device` names, for data that lies on `home` (by default, the host).

    "auto" is `home` itself. "cuda" is `home` if that is a GPU, and otherwise the current GPU.
    """
    if not (isinstance(device, str) and DEVICE_PATTERN.fullmatch(device)):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'. Got {device!r}.")
    if home is not None and device in ("auto", home.name):
        return home
    if device in ("auto", "cpu"):
        return cpu_backend()
    number = device.partition(":")[2]
    return _cuda_backend(int(number) if number else require_cuda().cuda.runtime.getDevice())


def times(A: Matrix, B: Array) -> Array:
    """`Backend.times` on the backend that holds B."""
    return backend_of(B).times(A, B)
