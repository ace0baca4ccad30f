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

from ..backends import backend_of, cpu_backend, is_sparse, select_backend
from ..backends.protocol import Array, Backend
from .arrays import detached, is_exotic, is_foreign, to_numpy, widened

_DLPACK_CUDA = 2


class ArrayKind:
    """An array type and a device, without any data.

    This base class is NumPy's kind, which also stands for lists, data frames and SciPy matrices.
    """

    backend: Backend | None = None  # a device's backend whose arrays are of this very kind

    @property
    def home(self) -> Backend:
        """The backend of the device on which such arrays lie."""
        return self.backend or cpu_backend()

    def borrow(self, values: Any) -> Any:
        """`values` as an array of `home`, which is a copy only if NumPy lacks the dtype."""
        return values

    def restore(self, values: Array) -> Array:
        """An array of any backend, in the caller's type and on the caller's device."""
        return to_numpy(values)

    def computing(self, backend: Backend) -> AbstractContextManager[None]:
        """The context for all work on behalf of the caller."""
        return backend.activated()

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


class _Native(ArrayKind):
    """CuPy, or any library that the generic backend serves directly."""

    backend: Backend

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def _has_64_bits(self) -> bool:
        return self.backend.has_float64

    def restore(self, values: Array) -> Array:
        if is_sparse(values) and not self.backend.has_sparse:
            return to_numpy(values)
        return move(values, self.backend)


class _NativeJax(_Native):
    """JAX on a TPU or the like, where float32 products round their operands unless told not to."""

    @contextlib.contextmanager
    def computing(self, backend: Backend) -> Iterator[None]:
        with sys.modules["jax"].default_matmul_precision("highest"), backend.activated():
            yield


class _Lent(_Native):
    """Memory of cuDF or of the CUDA array interface. Results are CuPy's."""

    @contextlib.contextmanager
    def computing(self, backend: Backend) -> Iterator[None]:
        with backend.activated():
            yield
        self.backend.synchronize()  # the owner may now overwrite or free it, on any stream


native_to: Callable[[Backend], ArrayKind] = functools.cache(_Native)  # type: ignore[assignment]


class _Bridged(ArrayKind):
    """A library whose CPU arrays are computed as NumPy's and whose CUDA arrays as CuPy's."""

    def __init__(self, device: object, home: Backend) -> None:
        self.device, self._home = device, home

    @property
    def home(self) -> Backend:
        return self._home

    def borrow(self, values: Any) -> Any:
        if self.home.on_host:
            return to_numpy(values)
        # DLPack makes CuPy's current stream wait for whatever is still writing the values.
        with self.computing(self.home):
            return sys.modules["cupy"].from_dlpack(widened(values))

    def restore(self, values: Array) -> Array:
        if is_sparse(values):
            return values
        if self.home.on_host or not compat.is_cupy_array(values):
            return self._from_host(to_numpy(values))
        with self.computing(self.home):
            return self._from_gpu(self.home.contiguous(move(values, self.home), values.dtype))

    def _from_host(self, values: np.ndarray) -> Array:
        raise NotImplementedError

    def _from_gpu(self, values: Array) -> Array:
        raise NotImplementedError


class _Torch(_Bridged):
    def _from_host(self, values: np.ndarray) -> Array:
        return sys.modules["torch"].from_numpy(np.require(values, None, ["C", "W"])).to(self.device)

    def _from_gpu(self, values: Array) -> Array:
        return sys.modules["torch"].from_dlpack(values)

    def computing(self, backend: Backend) -> AbstractContextManager[None]:
        return backend.activated() if self.home.on_host else self._on_torch_stream(backend)

    @contextlib.contextmanager
    def _on_torch_stream(self, backend: Backend) -> Iterator[None]:
        # Both memory pools reuse a block as soon as its own stream is done with it, so arrays
        # that the two libraries share are safe only if all work on their GPU is on one stream.
        torch, cupy = sys.modules["torch"], sys.modules["cupy"]
        handle = torch.cuda.current_stream(self.device).cuda_stream
        stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        with (
            torch.cuda.device(self.device),  # PyTorch exports tensors from no other device
            self.home.activated(),
            cupy.cuda.Stream.from_external(stream),
            backend.activated(),
        ):
            yield


class _Jax(_Bridged):
    def _has_64_bits(self) -> bool:
        return bool(sys.modules["jax"].config.jax_enable_x64)

    def _from_host(self, values: np.ndarray) -> Array:
        return sys.modules["jax"].device_put(values, self.device)

    def _from_gpu(self, values: Array) -> Array:
        # JAX reads on a stream of its own, which CuPy's pool knows nothing of, so it gets a copy.
        # `from_dlpack(copy=True)` cannot make it: that reads the GPU's memory as if it were the
        # host's, and crashes.
        jnp = sys.modules["jax"].numpy
        return jnp.array(jnp.from_dlpack(values), copy=True).block_until_ready()


def _bridged_kind(values: Array) -> ArrayKind | None:
    """The kind of a PyTorch or JAX array on the CPU or a CUDA device; None for any other."""
    is_torch, is_jax = bool(compat.is_torch_array(values)), bool(compat.is_jax_array(values))
    device: Any = values.device if is_torch or is_jax else None
    if is_torch and device.type in ("cpu", "cuda"):
        return _Torch(device, select_backend("cpu" if device.type == "cpu" else str(device)))
    if is_jax and device.platform == "cpu":
        return _Jax(device, cpu_backend())
    if is_jax and device.platform == "gpu":
        device_type, number = values.__dlpack_device__()
        if device_type == _DLPACK_CUDA:
            return _Jax(device, select_backend(f"cuda:{number}"))
    return None


def kind_of(values: Array) -> ArrayKind:
    """That of an array-API library's array, whose values it does not read."""
    native = _NativeJax if compat.is_jax_array(values) else native_to
    return _bridged_kind(values) or native(backend_of(values))


def unwrap(values: Any) -> tuple[Any, ArrayKind]:
    """`values` as an array of a backend, and the kind that it was.

    Lists and the host's data frames are left as they are. So is an array whose dtype NumPy lacks,
    because borrowing would copy all of it: pass its parts to the kind's `borrow`.
    """
    if not is_foreign(values):
        return values, HOST
    given, values = values, detached(values)
    if values is not given and compat.is_cupy_array(values):
        return values, _Lent(backend_of(values))
    kind = kind_of(values)
    return (values if is_exotic(values) else kind.borrow(values)), kind


def move(values: Array, backend: Backend) -> Array:
    """An array of any backend, on `backend`; narrowed if the device lacks its dtype."""
    source = backend_of(values)
    if source is backend:
        return values
    direct = source.xp is backend.xp and backend.has_float64
    return backend.asarray(values if direct else source.to_host(values))
