"""The state of CuPy in which all work on a GPU is done."""

from __future__ import annotations

import os
import threading

import cupy


class _Tf32Switch:
    """Keeps TF32 off while any thread computes for gpusvm.

    Under ``CUPY_TF32=1`` every float32 matrix product rounds its operands to 11 bits. CuPy has one
    setting for the whole process, so the last thread to finish puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def suspend(self) -> None:
        products = cupy._core._routines_linalg
        with self._lock:
            if not self._users:
                self._before = products.get_compute_type("float32")
                products.set_compute_type("float32", products.COMPUTE_TYPE_DEFAULT)
            self._users += 1

    def resume(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                cupy._core.set_compute_type("float32", self._before)


_tf32 = _Tf32Switch()


class Activation:
    """Makes a GPU current, keeps float32 products exact, and explains running out of memory.

    It is a class because a generator's context would take a tenth of a one-row prediction.
    """

    def __init__(self, device_id: int) -> None:
        self._id = device_id

    def __enter__(self) -> None:
        self._before = cupy.cuda.runtime.getDevice()
        cupy.cuda.runtime.setDevice(self._id)
        self._suspends_tf32 = os.environ.get("CUPY_TF32", "0") != "0"
        if self._suspends_tf32:
            _tf32.suspend()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._suspends_tf32:
            _tf32.resume()
        if self._before != self._id:
            cupy.cuda.runtime.setDevice(self._before)
        if error is not None and isinstance(error, cupy.cuda.memory.OutOfMemoryError):
            raise MemoryError(
                f"CUDA device {self._id} is full: {error} Use fewer rows, float32 input or a "
                "smaller cache_size, free other arrays on the device, or use device='cpu'."
            ) from None
