"""Training rows that stay in the blocks of a Dask array. Only small results come back."""

from __future__ import annotations

import io
import itertools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed
from dask.sizeof import sizeof

from ..backends import cpu_backend
from ..backends.arrays import is_sparse
from ..backends.protocol import Array, Backend, Matrix
from . import dask_tasks
from .arrays import floating_dtype, is_foreign, to_numpy
from .checks import check_real, check_shape
from .dask_alignment import AlignedBlocks, verify
from .dask_tasks import Recipe, argument, task
from .matrix import InputMatrix


class _BlockReader(NamedTuple):
    """What a worker must know to read one block."""

    span: slice  # the block's rows within X
    checksum: int | None
    device: str
    kernel: str | None

    def read(self, block: Any) -> InputMatrix:
        verify(block, self.checksum)
        return InputMatrix(block, self.device, training=True, kernel=self.kernel)


class DaskMatrix(InputMatrix):
    """Each block is computed where it lies, or on `device`. Sums are on the host's `backend`.

    `per_row` holds y and the weights. They may be Dask collections, and must then be given here to
    stay aligned with X. The attribute of the same name has them on the host.
    """

    gathered = False

    def __init__(
        self, X: Any, device: str, kernel: str | None, per_row: Sequence[Any] = ()
    ) -> None:
        X = dask_tasks.row_blocks(X)
        check_real(X.dtype, "X")
        self.name, self.dtype = "X", floating_dtype(X.dtype)
        self.home = self.backend = cpu_backend()
        self._aligned = aligned = AlignedBlocks(X, per_row, keep=True)
        self.per_row = aligned.per_row
        self._blocks: list[tuple[Delayed, _BlockReader]] = []
        start = 0
        for block, (height, sparse, checksum) in aligned.blocks:
            if height:
                reader = _BlockReader(slice(start, start + height), checksum, device, kernel)
                self._blocks.append((block, reader))
                self.sparse |= sparse  # the array's meta may say otherwise
                start += height
        self.shape = (start, X.shape[1])
        check_shape(self.shape, "X")

    def slice(self, start: int, stop: int) -> Matrix:
        raise TypeError("This needs all rows in one place, which a Dask array's are not.")

    def whole(self) -> Matrix:
        return self.slice(0, self.shape[0])

    def take(self, indices: np.ndarray) -> Matrix:
        order = np.argsort(indices, kind="stable")
        starts = [reader.span.start for _, reader in self._blocks]
        groups = np.split(indices[order], indices[order].searchsorted(starts[1:]))
        tasks = []
        for (block, reader), group in zip(self._blocks, groups, strict=True):
            if len(group):
                own = reader._replace(device="auto"), [group - reader.span.start]
                tasks.append(task(_call, block, argument(own, len(starts)), InputMatrix.take))
        parts = dask_tasks.each(tasks)
        if not self.sparse:
            return np.concatenate(parts)[np.argsort(order)]
        import scipy.sparse

        stacked = scipy.sparse.vstack(list(map(scipy.sparse.csr_matrix, parts)), format="csr")
        return InputMatrix(stacked).take(np.argsort(order))

    def _tasks(self, run: Callable[..., Any], shared: Any, per_row: Sequence[Any]) -> list[Delayed]:
        """For each block, ``run(block, (its reader, its part of per_row), shared)``."""
        shared, tasks = argument(shared), []
        for block, reader in self._blocks:
            own = [None if values is None else values[reader.span] for values in per_row]
            tasks.append(task(run, block, argument((reader, own), len(self._blocks)), shared))
        return tasks

    def each(self, function: Callable[[Matrix, Backend], Any]) -> list[Any]:
        tasks = self._tasks(_call, lambda rows: rows.each(function), ())
        return list(itertools.chain(*dask_tasks.each(tasks)))

    def map(self, function: Callable[[Matrix, Backend], Array], *_: Any, **__: Any) -> np.ndarray:
        tasks = self._tasks(_call, lambda rows: rows.map(function), ())
        return np.concatenate(dask_tasks.each(tasks))

    def total(self, function: Callable[..., Any], *per_row: np.ndarray) -> Any:
        return dask_tasks.total(self._tasks(_call, function, per_row))

    def portable(self, value: Any) -> Recipe:
        """An object whose arrays are all `backend`'s, for a worker to remake on its own backend."""
        buffer, arrays, backend = io.BytesIO(), [], self.backend

        class Packer(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if isinstance(part, np.ndarray) or is_sparse(part):
                    arrays.append(part)
                    return len(arrays)
                return 0 if part is backend else None

        Packer(buffer).dump(value)
        return Recipe(_remade, buffer.getvalue(), arrays)

    def distribute(
        self, build: Callable[..., Any], shared: Any, per_row: Sequence[np.ndarray | None]
    ) -> Shards:
        """An object beside each block: ``build(rows, first row, shared, *its part of per_row)``."""
        shards = self._tasks(_Shard, (build, shared), per_row)
        if dask_tasks.current_client():
            shards = list(dask.persist(*shards, optimize_graph=False))
        return Shards(self, shards)


def _remade(pickled: bytes, arrays: list[Matrix], backend: Backend) -> Any:
    parts = [backend, *map(backend.asarray, arrays)]

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return parts[index]

    value = Unpacker(io.BytesIO(pickled)).load()
    backend.synchronize()
    return value


def _to_backend(value: Any, backend: Backend) -> Any:
    if isinstance(value, Recipe):
        return value.made(backend)
    return backend.asarray(value) if isinstance(value, np.ndarray) else value


def _to_host(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_to_host(each) for each in value]
    return to_numpy(value) if is_foreign(value) else value


def _call(block: Any, details: tuple[_BlockReader, list[Any]], function: Callable[..., Any]) -> Any:
    rows = details[0].read(block)
    with rows.kind.computing(rows.backend), np.errstate(all="ignore"):
        return _to_host(function(rows, *details[1]))


class _Shard:
    """The object that a solver keeps beside one block, built on first use.

    Dask is told only of the per-row values, since it counts and spills the block under the block's
    own key. The two are always used together, so Dask evicts them together. The constructor takes
    the block only so that it runs on the block's worker.
    """

    def __init__(self, _block: Any, details: tuple[Any, ...], common: tuple[Any, ...]) -> None:
        self._details, self._common, self._lock = details, common, threading.Lock()
        self._built: tuple[Any, ...] = (None,)  # the block, its InputMatrix and the object

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shard, (None, self._details, self._common)

    def __sizeof__(self) -> int:
        return sizeof(self._details[1])

    def built_on(self, block: Any) -> tuple[Any, ...]:
        (reader, own), (build, shared) = self._details, self._common
        with self._lock:
            if self._built[0] is not block:
                rows = reader.read(block)
                with rows.kind.computing(rows.backend):
                    built = build(rows, reader.span.start, _to_backend(shared, rows.backend), *own)
                    rows.backend.synchronize()
                self._built = block, rows, built
            return self._built[1:]


def _pass_over_block(block: Any, shard: _Shard, method: str, arguments: tuple[Any, ...]) -> Any:
    rows, built = shard.built_on(block)
    # The solvers look for overflow in the sums themselves.
    with rows.kind.computing(rows.backend), np.errstate(all="ignore"):
        result = getattr(built, method)(*(_to_backend(each, rows.backend) for each in arguments))
        return _to_host(result)


class Shards:
    """Calls a method of each block's object. Arrays move to its device, and back to the host."""

    def __init__(self, rows: DaskMatrix, shards: list[Delayed]) -> None:
        self._rows, self._shards = rows, shards

    def _tasks(self, method: str, arguments: tuple[Any, ...]) -> list[Delayed]:
        shared, pairs = argument(arguments), zip(self._rows._blocks, self._shards, strict=True)
        return [task(_pass_over_block, block, shard, method, shared) for (block, _), shard in pairs]

    def total(self, method: str, *arguments: Any) -> Any:
        return dask_tasks.total(self._tasks(method, arguments))

    def joined(self, method: str, *arguments: Any) -> np.ndarray:
        """The results, which have an entry for each row, in one array."""
        return np.concatenate(dask_tasks.each(self._tasks(method, arguments)))
