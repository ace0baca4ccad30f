"""The caller's array type and device: borrowing values from it, and handing results back."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import array_api_compat as compat
import numpy as np

from ..backends.arrays import detached, is_cupy, is_exotic, is_foreign, is_sparse, to_numpy, widened
from ..backends.dispatch import cuda_backend, location, select_backend
from ..backends.memory import using
from ..backends.protocol import Array, Backend


class ArrayKind:
    """NumPy, which also answers for lists, data frames and SciPy. It holds no data."""

    backend: Backend | None = None  # a device's backend whose arrays are the caller's own type

    def borrow(self, values: Any) -> Any:
        """`values` as an array of the backend on whose device it lies; a copy only if exotic."""
        return values

    def restore(self, values: Array) -> Array:
        """An array of any backend, in the caller's type and on the caller's device."""
        return to_numpy(values)

    def computing(self, backend: Backend) -> AbstractContextManager[None]:
        """The context for all work on behalf of the caller."""
        return using(backend)

    def holds(self, labels: np.ndarray) -> bool:
        """Whether the caller's array type can hold these host values exactly."""
        if labels.dtype.kind not in "biuf" or labels.dtype.itemsize > 8:
            return False
        if labels.dtype.itemsize < 8 or self._has_64_bits():
            return labels.dtype.isnative
        with np.errstate(over="ignore"):
            return bool((labels.astype(f"{labels.dtype.kind}4") == labels).all())

    def _has_64_bits(self) -> bool:
        return True

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A pickle must open where neither the library nor the device exists.
        return _host, ()


HOST = ArrayKind()


def _host() -> ArrayKind:
    return HOST


class _Namespace(ArrayKind):
    """CuPy, or any library that the generic backend serves directly."""

    backend: Backend

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def _has_64_bits(self) -> bool:
        return self.backend.has_float64

    def restore(self, values: Array) -> Array:
        if self.backend.name == "generic" and is_sparse(values):
            return to_numpy(values)
        with using(self.backend):
            return move(values, self.backend)


native_to: Callable[[Backend], ArrayKind] = functools.cache(_Namespace)  # type: ignore[assignment]


class _Bridged(ArrayKind):
    """A library whose CPU arrays are computed as NumPy's and whose CUDA arrays as CuPy's."""

    def __init__(self, device: Any, cuda_id: int | None) -> None:
        self.device, self.cuda_id = device, cuda_id

    def borrow(self, values: Any) -> Any:
        if self.cuda_id is None:
            return to_numpy(values)
        # DLPack makes CuPy's current stream wait for whatever is still writing the values.
        with using(cuda_backend(self.cuda_id)):
            return sys.modules["cupy"].from_dlpack(widened(values))

    def restore(self, values: Array) -> Array:
        if is_sparse(values):
            return values
        if self.cuda_id is None or not is_cupy(values):
            return self._from_host(to_numpy(values))
        backend = cuda_backend(self.cuda_id)
        with self.computing(backend):
            return self._from_card(sys.modules["cupy"].ascontiguousarray(move(values, backend)))

    def _from_host(self, values: np.ndarray) -> Array:
        raise NotImplementedError

    def _from_card(self, values: Array) -> Array:
        raise NotImplementedError


class _Torch(_Bridged):
    def _from_host(self, values: np.ndarray) -> Array:
        return sys.modules["torch"].from_numpy(np.require(values, None, ["C", "W"])).to(self.device)

    def _from_card(self, values: Array) -> Array:
        return sys.modules["torch"].from_dlpack(values)

    def computing(self, backend: Backend) -> AbstractContextManager[None]:
        on_own_card = backend.name == "cuda" and int(backend.device) == self.cuda_id
        return self._on_torch_stream(backend) if on_own_card else using(backend)

    @contextlib.contextmanager
    def _on_torch_stream(self, backend: Backend) -> Iterator[None]:
        # Both memory pools reuse a block as soon as its own stream is done with it, so arrays
        # that the two libraries share are safe only if all the work is on one stream.
        handle = sys.modules["torch"].cuda.current_stream(self.device).cuda_stream
        stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        with using(backend), sys.modules["cupy"].cuda.Stream.from_external(stream):
            yield


class _Jax(_Bridged):
    def _has_64_bits(self) -> bool:
        return bool(sys.modules["jax"].config.jax_enable_x64)

    def _from_host(self, values: np.ndarray) -> Array:
        return sys.modules["jax"].device_put(values, self.device)

    def _from_card(self, values: Array) -> Array:
        # JAX reads on a stream of its own, which CuPy's pool knows nothing of: it gets a copy.
        return sys.modules["jax"].numpy.from_dlpack(values, copy=True).block_until_ready()


def unwrap(values: Any) -> tuple[Any, ArrayKind]:
    """`values` as an array of a backend, and where it came from.

    What is no array is left as it is. So is one whose dtype is exotic, which borrowing would copy.
    """
    if not is_foreign(values):
        return values, HOST
    values = detached(values)
    kind, where = location(values)
    origin: ArrayKind
    if kind == "generic" or is_cupy(values):
        origin = native_to(select_backend("auto", values))
    else:
        origin = (_Torch if compat.is_torch_array(values) else _Jax)(values.device, where)
    return (values if is_exotic(values) else origin.borrow(values)), origin


def move(values: Array, backend: Backend) -> Array:
    """An array of any backend, on `backend`; narrowed if the device lacks its dtype."""
    if location(values)[0] != "cpu" and select_backend("auto", values) is backend:
        return values
    if backend.name == "cuda" and compat.is_cupy_array(values):
        return values.copy()  # from another card to the current one
    return backend.asarray(to_numpy(values))
