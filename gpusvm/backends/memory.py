"""Refuses work that cannot fit, and says how large it is and what to do instead."""

from __future__ import annotations

import contextlib
import sys
from contextlib import AbstractContextManager

from .protocol import Backend

# Asking a device for its free memory costs more than a small allocation can lose.
_ALWAYS_TRIED = 64 << 20
_NOTHING_TO_DO = contextlib.nullcontext()


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000:
            return f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def require_memory(backend: Backend, n_bytes: float, what: str, way_out: str) -> None:
    """Raise MemoryError unless `n_bytes` are free. `what` opens the message; `way_out` ends it."""
    if n_bytes > _ALWAYS_TRIED and n_bytes > (free := backend.free_memory()):
        place = "host" if backend.name == "cpu" else "device"
        raise MemoryError(
            f"{what} needs {format_bytes(n_bytes)}, but only {format_bytes(free)} of {place} "
            f"memory is free. {way_out}"
        )


def using(backend: Backend) -> AbstractContextManager[None]:
    """A context in which the backend's device is current, and running out of it is explained."""
    return _OnCard(int(backend.device)) if backend.name == "cuda" else _NOTHING_TO_DO


def finish_work(backend: Backend) -> None:
    """Wait for what has been queued, so that threads on other streams may read its results."""
    if backend.name == "cuda":
        import cupy

        cupy.cuda.get_current_stream(int(backend.device)).synchronize()


class _OnCard:
    """A class, because a generator's context would take a tenth of a one-row prediction."""

    def __init__(self, device_id: int) -> None:
        self._id, self._cuda = device_id, sys.modules["cupy"].cuda

    def __enter__(self) -> None:
        self._before = self._cuda.runtime.getDevice()
        self._cuda.runtime.setDevice(self._id)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._before != self._id:
            self._cuda.runtime.setDevice(self._before)
        if error is not None and isinstance(error, self._cuda.memory.OutOfMemoryError):
            raise MemoryError(
                f"CUDA device {self._id} is full: {error} Use fewer rows, float32 input or a "
                "smaller cache_size, free other arrays on the device, or use device='cpu'."
            ) from None
