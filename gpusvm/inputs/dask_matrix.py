"""Training rows that stay in the blocks of a Dask array. Only small results come back."""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from ..backends.arrays import floating_dtype, is_foreign, is_sparse, to_numpy
from ..backends.dispatch import cpu_backend
from ..backends.memory import finish_work
from ..backends.protocol import Array, Backend, Matrix
from ..backends.values import check_real
from . import dask_tasks
from .dask_tasks import Recipe, node
from .matrix import InputMatrix, check_shape


def _height(block: Any) -> int:
    return int(block.shape[0])


def _on_host(
    block: Any, device: str, kernel: str | None, call: Callable[..., Any], *more: Any
) -> Any:
    rows = InputMatrix(block, device, training=True, kernel=kernel)
    with rows.origin.computing(rows.backend), np.errstate(all="ignore"):
        return _leaving(call(rows, *more))


class DaskMatrix(InputMatrix):
    """Each block is computed where it lies, or on `device`; `backend` serves what is summed."""

    gathered = False

    def __init__(self, X: Any, device: str, kernel: str | None) -> None:
        X = dask_tasks.row_blocks(X)
        check_real(X.dtype, "X")
        self.name, self._kernel, self._device = "X", kernel, device
        self.dtype, self.sparse = floating_dtype(X.dtype), is_sparse(X._meta)
        self.home = self.backend = cpu_backend()
        blocks, heights = dask_tasks.kept(list(X.to_delayed()[:, 0])), X.chunks[0]
        if np.isnan(X.shape[0]):
            heights = dask_tasks.each([dask.delayed(_height)(block) for block in blocks])
        self._blocks = list(itertools.compress(blocks, heights))
        ends = [0, *itertools.accumulate(filter(None, heights))]
        self._spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self.shape = (ends[-1], X.shape[1])
        check_shape(self.shape, "X")

    def slice(self, start: int, stop: int) -> Matrix:
        raise TypeError("This needs all rows in one place, which a Dask array's are not.")

    def whole(self) -> Matrix:
        return self.slice(0, self.shape[0])

    def take(self, indices: np.ndarray) -> Matrix:
        order = np.argsort(indices, kind="stable")
        starts = [span.start for span in self._spans[1:]]
        groups = np.split(indices[order], indices[order].searchsorted(starts))
        parts = dask_tasks.each(
            [
                dask.delayed(_on_host)(
                    block, "auto", self._kernel, InputMatrix.take, node(group - span.start)
                )
                for block, span, group in zip(self._blocks, self._spans, groups, strict=True)
                if len(group)
            ]
        )
        if not self.sparse:
            return np.concatenate(parts)[np.argsort(order)]
        import scipy.sparse

        return InputMatrix(scipy.sparse.vstack(parts, format="csr")).take(np.argsort(order))

    def _tasks(self, call: Callable[..., Any], *per_row: np.ndarray) -> list[Delayed]:
        shared = self._device, self._kernel, node(call)
        return [
            dask.delayed(_on_host)(block, *shared, *(node(values[span]) for values in per_row))
            for block, span in zip(self._blocks, self._spans, strict=True)
        ]

    def each(self, function: Callable[[Matrix, Backend], Any]) -> list[Any]:
        return list(
            itertools.chain(*dask_tasks.each(self._tasks(lambda rows: rows.each(function))))
        )

    def map(self, function: Callable[[Matrix, Backend], Array], *_: Any, **__: Any) -> np.ndarray:
        return np.concatenate(dask_tasks.each(self._tasks(lambda rows: rows.map(function))))

    def total(self, function: Callable[..., Any], *per_row: np.ndarray) -> Any:
        return dask_tasks.total(self._tasks(function, *per_row))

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

    def spread(
        self, build: Callable[..., Any], shared: Any, per_row: Sequence[np.ndarray | None]
    ) -> Shards:
        """An object beside each block: ``build(rows, first row, shared, *its part of per_row)``."""
        common, tasks = node(shared), []
        for block, span in zip(self._blocks, self._spans, strict=True):
            own = [None if values is None else values[span] for values in per_row]
            details = node((self._device, self._kernel, build, span.start, own))
            tasks.append(dask.delayed(Recipe)(_shard, block, details, common))
        return Shards(dask_tasks.kept(tasks))


def _remade(pickled: bytes, arrays: list[Matrix], backend: Backend) -> Any:
    parts = [backend, *map(backend.asarray, arrays)]

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return parts[index]

    value = Unpacker(io.BytesIO(pickled)).load()
    finish_work(backend)
    return value


def _shard(block: Any, details: tuple[Any, ...], shared: Any) -> tuple[InputMatrix, Any]:
    device, kernel, build, start, own = details
    rows = InputMatrix(block, device, training=True, kernel=kernel)
    with rows.origin.computing(rows.backend):
        built = build(rows, start, _arrived(shared, rows.backend), *own)
        finish_work(rows.backend)
    return rows, built


def _arrived(value: Any, backend: Backend) -> Any:
    if isinstance(value, Recipe):
        return value.made(backend)
    return backend.asarray(value) if isinstance(value, np.ndarray) else value


def _leaving(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_leaving(each) for each in value]
    return to_numpy(value) if is_foreign(value) else value


def _pass_over_block(shard: Recipe, method: str, arguments: tuple[Any, ...]) -> Any:
    rows, built = shard.made()
    # The solvers look for overflow in the sums themselves.
    with rows.origin.computing(rows.backend), np.errstate(all="ignore"):
        result = getattr(built, method)(*(_arrived(each, rows.backend) for each in arguments))
        return _leaving(result)


class Shards:
    """Calls a method of each block's object. Arrays move to its device, and back to the host."""

    def __init__(self, shards: list[Delayed]) -> None:
        self._shards = shards

    def _tasks(self, method: str, arguments: tuple[Any, ...]) -> list[Delayed]:
        shared = node(arguments)
        return [dask.delayed(_pass_over_block)(shard, method, shared) for shard in self._shards]

    def total(self, method: str, *arguments: Any) -> Any:
        return dask_tasks.total(self._tasks(method, arguments))

    def joined(self, method: str, *arguments: Any) -> np.ndarray:
        """The results, which have an entry for each row, in one array."""
        return np.concatenate(dask_tasks.each(self._tasks(method, arguments)))
