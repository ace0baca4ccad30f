"""A GPU's free memory, and copies from one GPU to another."""

from __future__ import annotations

import bisect
from typing import Any

import cupy

from ..protocol import Array

_PROBE_STEPS = 128


def free_memory() -> int:
    """Bytes that can be allocated on the current device, through CuPy's current allocator."""
    free, total = cupy.cuda.runtime.memGetInfo()
    allocator = cupy.cuda.get_allocator()
    if str(getattr(allocator, "__module__", "")).startswith("rmm"):
        # RMM does not tell how much of its pool is free, so try some sizes. None is within what
        # the driver has left, so the pool cannot grow to serve them.
        sizes = range(free, total, total // _PROBE_STEPS)
        return sizes[bisect.bisect(sizes, False, lo=1, key=_is_refused) - 1] if sizes else free
    pool: Any = getattr(allocator, "__self__", None)
    if not hasattr(pool, "get_limit"):
        pool = cupy.get_default_memory_pool()
    free, limit = free + pool.free_bytes(), pool.get_limit()
    return int(min(free, limit - pool.used_bytes()) if limit else free)


def _is_refused(n_bytes: int) -> bool:
    try:
        cupy.cuda.alloc(n_bytes)
    except MemoryError:
        return True
    return False


def to_current_device(values: Array) -> Array:
    """A dense array from any GPU. A copy is ordered with the current streams of both devices."""
    if values.device.id == cupy.cuda.runtime.getDevice():
        return values
    with values.device:
        values, source = cupy.ascontiguousarray(values), cupy.cuda.get_current_stream()
        written = source.record()
    copy, target = cupy.empty(values.shape, values.dtype), cupy.cuda.get_current_stream()
    target.wait_event(written)
    copy.data.copy_from_device_async(values.data, values.nbytes, target)
    copied = target.record()
    with values.device:
        source.wait_event(copied)  # or later work there could overwrite or reuse the values first
    return copy
