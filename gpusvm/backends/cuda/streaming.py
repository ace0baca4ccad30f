"""Passes host rows through the device in chunks, copying some while it computes another.

Three parties work at once. Threads read chunks into pinned memory, a stream of our own copies both
ways, and the caller's stream computes. The copy stream's order is

    upload 0, upload 1, download 0, upload 2, download 1, ...

so upload i + 1 and download i - 1 run beside computation i. CuPy's pools hand a freed block to the
next request at once, trusting the order of the stream that allocated it. Everything is allocated on
the caller's stream, so whatever the copy stream touches must stay referenced until it is done.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import cupy
import cupyx
import numpy as np

from ..protocol import Array, Matrix
from .operands import ceil_div
from .packing import find_faults

if TYPE_CHECKING:
    from . import CudaBackend

# One chunk computes, one uploads, and two are being read.
_SLOTS = 4
# A thread copies several times slower than the bus, so threads share a chunk.
_READERS, _LEAST_READ_BYTES = min(os.cpu_count() or 1, 8), 1 << 21


class _Slot:
    """The buffers of one chunk on its way. Its download is its last use of every one of them."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype) -> None:
        self.host_rows, self.rows = cupyx.empty_pinned(shape, dtype), cupy.empty(shape, dtype)
        self.host_refused, self.refused = cupyx.empty_pinned(1, np.int32), cupy.zeros(1, np.int32)
        self.host_result: Array = None
        self.result: Array = None
        self.uploaded, self.computed = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
        self.downloaded = cupy.cuda.Event(block=True, disable_timing=True)
        self.count = 0
        self.reading: list[Future[None]] = []

    def upload(self, copies: cupy.cuda.Stream) -> None:
        for piece in self.reading:
            piece.result()
        self.rows[: self.count].set(self.host_rows[: self.count], stream=copies)
        self.uploaded.record(copies)

    def download(self, result: Array, copies: cupy.cuda.Stream) -> None:
        """`result` has been queued on the current stream."""
        self.result = result = cupy.ascontiguousarray(result)
        if self.host_result is None:
            shape = (len(self.rows), *result.shape[1:])
            self.host_result = cupyx.empty_pinned(shape, result.dtype)
        self.computed.record(cupy.cuda.get_current_stream())
        copies.wait_event(self.computed)
        result.get(stream=copies, out=self.host_result[: self.count], blocking=False)
        self.refused.get(stream=copies, out=self.host_refused, blocking=False)
        self.downloaded.record(copies)

    def collect(self) -> np.ndarray | None:
        self.downloaded.synchronize()
        self.result = None
        return None if self.host_refused[0] else self.host_result[: self.count]


def stream_rows(
    backend: CudaBackend,
    read: Callable[[int, int], np.ndarray],
    n_rows: int,
    step: int,
    function: Callable[[Matrix], Array],
    dtype: np.dtype,
    lowest: float,
) -> Generator[np.ndarray | None]:
    """The `RowStreamer` of a GPU."""
    n_chunks, first = ceil_div(n_rows, step), read(0, 1)
    slots = [_Slot((step, first.shape[1]), first.dtype) for _ in range(min(_SLOTS, n_chunks))]
    work, copies = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    # The pool may have given the slots memory that earlier kernels have yet to finish with.
    copies.wait_event(work.record())
    readers = ThreadPoolExecutor(_READERS, "gpusvm-reader")

    def slot(index: int) -> _Slot:
        return slots[index % _SLOTS]

    def begin_reading(index: int) -> None:
        own, start = slot(index), index * step
        own.count = count = min(step, n_rows - start)
        piece = max(ceil_div(count, _READERS), ceil_div(_LEAST_READ_BYTES, first.nbytes))

        def copy(top: int) -> None:
            bottom = min(top + piece, count)
            np.copyto(own.host_rows[top:bottom], read(start + top, start + bottom))

        own.reading = [readers.submit(copy, top) for top in range(0, count, piece)]

    def compute(own: _Slot) -> Array:
        work.wait_event(own.uploaded)
        X = own.rows[: own.count].astype(dtype, copy=False)
        find_faults(backend, X, lowest, own.refused)
        return function(X)

    try:
        for index in range(len(slots)):
            begin_reading(index)
        slot(0).upload(copies)
        for index in range(n_chunks):
            if index + 1 < n_chunks:
                slot(index + 1).upload(copies)
            slot(index).download(compute(slot(index)), copies)
            if index:
                yield slot(index - 1).collect()
                if index - 1 + _SLOTS < n_chunks:
                    begin_reading(index - 1 + _SLOTS)
        yield slot(n_chunks - 1).collect()
    finally:
        # After an error too, nothing may write to the slots once the pools have them back.
        readers.shutdown(cancel_futures=True)
        copies.synchronize()
