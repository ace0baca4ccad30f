"""Running functions on the blocks of a Dask array, under whichever scheduler is current.

Every task is a pure function of its inputs, so Dask can redo the work of a worker that it loses.
What is costly to build, such as a packed model, is cached inside those inputs and never travels.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cloudpickle
import dask
import dask.array
import numpy as np
from dask.delayed import Delayed
from dask.sizeof import sizeof
from dask.utils import parse_bytes

from ..backends.protocol import Array
from .arrays import floating_dtype, is_dask_frame, to_numpy
from .kinds import unwrap

_SUMMED_AT_ONCE = 8


class Recipe:
    """``build(*ingredients, *more)``, called once for each `more` in each process."""

    def __init__(self, build: Callable[..., Any], *ingredients: Any) -> None:
        self._build, self._ingredients = build, ingredients
        self._made: dict[Hashable, Any] = {}
        self._making = threading.Lock()

    def made(self, *more: Any) -> Any:
        with self._making:
            if more not in self._made:
                self._made[more] = self._build(*self._ingredients, *more)
            return self._made[more]

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self._build, *self._ingredients)

    def __sizeof__(self) -> int:
        # The scheduler weighs this when it chooses between moving a task and moving its inputs.
        return sum(map(sizeof, self._ingredients))


def current_client() -> Any:
    """The client of the cluster that Dask computes on, or None if it computes locally."""
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "scheduler_info") else None


def _graph_budget() -> int:
    """How many bytes of data one graph may carry, well below the size that Dask warns of."""
    return parse_bytes(dask.config.get("distributed.admin.large-graph-warning-threshold")) // 4


def _unpickled(*pieces: bytes) -> Any:
    return pickle.loads(b"".join(pieces))


def _submitted(client: Any, payload: bytes) -> Any:
    """A future of a pickled value. Unlike scattered data, it survives the loss of any worker."""
    step = max(_graph_budget(), 1 << 16)
    starts = range(0, len(payload), step)
    pieces = [client.submit(bytes, payload[i : i + step], pure=False) for i in starts]
    return client.submit(_unpickled, *pieces, pure=False)


def on_every_worker(client: Any, value: Any) -> Any:
    """A future of `value`, which is sent to the cluster once and copied to each worker."""
    future = _submitted(client, cloudpickle.dumps(value))
    client.replicate(future)
    return future


def argument(value: Any, siblings: int = 1) -> Any:
    """`value` as an argument for tasks, which a worker fetches once for all that use it.

    `siblings` is how many such values the graph will carry. Large ones travel ahead of it.
    """
    if client := current_client():
        payload = cloudpickle.dumps(value)
        if len(payload) * siblings > _graph_budget():
            return _submitted(client, payload)
    return _literal(value)


def task(function: Callable[..., Any], *arguments: Any) -> Delayed:
    """A call under a new key, so that Dask neither hashes the arguments nor reuses a result."""
    return dask.delayed(function, pure=False)(*arguments)


def _literal(value: Any, name: str | None = None) -> Delayed:
    return dask.delayed(value, name=name, pure=False, traverse=False)


def _snapshot(function: Callable[..., Any]) -> Delayed:
    """A `Recipe` for the function as it is now, whatever later happens to what it refers to."""
    payload = cloudpickle.dumps(function)
    name = f"gpusvm-model-{hashlib.sha256(payload).hexdigest()}"
    return _literal(Recipe(pickle.loads, payload), name)


def _allow_transfers(in_task: bool = False) -> None:
    if "distributed" in sys.modules:
        from .dask_transfers import prepare

        prepare(None if in_task else current_client())


def frame_dtype(X: Any) -> np.dtype:
    """The floating dtype in which the rows of a Dask data frame are computed."""
    dtypes = dict(X.dtypes.items())
    for name, dtype in dtypes.items():
        if getattr(dtype, "categories", None) is not None:
            dtypes[name] = dtype.categories.dtype if len(dtype.categories) else np.dtype(float)
    others = {k: str(x) for k, x in dtypes.items() if x.kind in "cmMSU" or str(x).startswith("str")}
    if others:
        raise TypeError(f"The columns {others} of X hold no plain numbers. Encode or drop them.")
    plain = {getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes.values()}
    return floating_dtype(np.result_type(bool, *plain))


def row_blocks(X: Any, name: str = "X") -> dask.array.Array:
    """A Dask array or data frame, as an array with whole rows in each block."""
    _allow_transfers()
    if is_dask_frame(X):
        X = X.astype(frame_dtype(X)).to_dask_array()
    if X.ndim != 2 or not X.shape[1] > 0:
        raise ValueError(
            f"Expected a 2D Dask array with a known, positive number of columns for {name}, got "
            f"shape {X.shape}. Reshape it, or call compute_chunk_sizes()."
        )
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def _apply(block: Any, function: Recipe, empty: Array) -> Array:
    _allow_transfers(in_task=True)  # the cluster may have started after the call
    return function.made()(block) if block.shape[0] else empty


def _labelled(values: Array, rows: Any) -> Any:
    """A series or a frame, of the library and with the index of `rows`."""
    if values.ndim == 1:
        return rows._constructor_sliced(values, index=rows.index)
    names = list(map(str, range(values.shape[1])))  # Parquet takes only strings
    return rows._constructor(values, index=rows.index, columns=names)


def _apply_to_partition(rows: Any, function: Recipe, dtype: np.dtype, empty: Any) -> Any:
    return _labelled(_apply(rows.astype(dtype), function, None), rows) if len(rows) else empty


def map_partitions(function: Callable[[Any], Array], X: Any, example: Array) -> Any:
    """`map_rows` for a data frame. The result has its index, and stays part of its query plan."""
    _allow_transfers()
    # pandas chooses a dtype for strings only if it sees one.
    empty = _labelled(example, X._meta_nonempty.iloc[:1]).iloc[:0]
    apply = functools.partial(_apply_to_partition, dtype=frame_dtype(X), empty=empty)
    return X.map_partitions(apply, _snapshot(function), meta=empty, enforce_metadata=False)


def map_rows(function: Callable[[Any], Array], X: dask.array.Array, example: Array) -> Array:
    """The lazy array of `function`'s results, which are shaped and typed like `example`'s rows."""
    X, example = row_blocks(X), to_numpy(example)
    kind = unwrap(X._meta)[1]
    empty = kind.restore(example[:0]) if kind.holds(example[:0]) else example[:0]
    return dask.array.blockwise(
        _apply,
        "ik"[: example.ndim],
        *(X, "ij", _snapshot(function), None, _literal(empty), None),
        new_axes={"k": example.shape[1]} if example.ndim == 2 else None,
        concatenate=True,
        token="gpusvm-predict",
        meta=empty,
    )


def _added(*terms: Any) -> Any:
    if isinstance(terms[0], tuple | list):
        return [_added(*column) for column in zip(*terms, strict=True)]
    return sum(terms[1:], terms[0])


def total(tasks: Sequence[Delayed]) -> Any:
    """The sum of host arrays, or of nested lists of them, in an order that the blocks fix."""
    while len(tasks) > 1:
        starts = range(0, len(tasks), _SUMMED_AT_ONCE)
        tasks = [dask.delayed(_added)(*tasks[i : i + _SUMMED_AT_ONCE]) for i in starts]
    return each(tasks)[0]


def each(tasks: Sequence[Delayed]) -> list[Any]:
    return list(dask.compute(*tasks, optimize_graph=False))
