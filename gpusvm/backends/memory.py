"""Refuses work that cannot fit, and says how large it is and what to do instead."""

from __future__ import annotations

from .protocol import Backend

# Asking a device for its free memory costs more than a small allocation can lose.
_ALWAYS_TRIED = 64 << 20


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000:
            return f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def require_memory(backend: Backend, n_bytes: float, what: str, way_out: str) -> None:
    """Raise MemoryError unless `n_bytes` are free. `what` opens the message; `way_out` ends it."""
    if n_bytes > _ALWAYS_TRIED and n_bytes > (free := backend.free_memory()):
        place = "host" if backend.on_host else "device"
        raise MemoryError(
            f"{what} needs {format_bytes(n_bytes)}, but only {format_bytes(free)} of {place} "
            f"memory is free. {way_out}"
        )
