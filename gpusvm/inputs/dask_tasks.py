"""Running functions on the blocks of a Dask array, under whichever scheduler is current.

Every task is a pure function of its inputs, so Dask can redo the work of a worker that it loses.
What is costly to build, such as a packed model, is cached inside those inputs and never travels.
"""

from __future__ import annotations

import hashlib
import pickle
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cloudpickle
import dask
import dask.array
from dask.delayed import Delayed
from dask.sizeof import sizeof

from ..backends.arrays import to_numpy
from ..backends.protocol import Array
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


def node(value: Any, name: str | None = None) -> Delayed:
    """One key of a graph, which a worker fetches once for all the tasks that use it."""
    return dask.delayed(value, name=name, pure=False, traverse=False)


def frozen(function: Callable[..., Any]) -> Delayed:
    """A `Recipe` for the function as it is now, whatever later happens to what it refers to."""
    payload = cloudpickle.dumps(function)
    return node(
        Recipe(pickle.loads, payload), f"gpusvm-model-{hashlib.sha256(payload).hexdigest()}"
    )


def row_blocks(X: dask.array.Array, name: str = "X") -> dask.array.Array:
    """X with whole rows in each block."""
    if X.ndim != 2 or not X.shape[1] > 0:
        raise ValueError(
            f"Expected a 2D Dask array with a known, positive number of columns for {name}, got "
            f"shape {X.shape}. Reshape it, or call compute_chunk_sizes()."
        )
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def _apply(block: Any, function: Recipe, empty: Array) -> Array:
    return function.made()(block) if block.shape[0] else empty


def map_rows(function: Callable[[Any], Array], X: dask.array.Array, example: Array) -> Array:
    """The lazy array of `function`'s results, which are shaped and typed like `example`'s rows."""
    X, example = row_blocks(X), to_numpy(example)
    origin = unwrap(X._meta)[1]
    empty = origin.restore(example[:0]) if origin.holds(example[:0]) else example[:0]
    return dask.array.blockwise(
        _apply,
        "ik"[: example.ndim],
        *(X, "ij", frozen(function), None, node(empty), None),
        new_axes={"k": example.shape[1]} if example.ndim == 2 else None,
        concatenate=True,
        token="gpusvm-predict",
        meta=empty,
    )


def _large_graphs() -> AbstractContextManager[Any]:
    # Labels go in the graph on purpose: unlike scattered data, they outlive a worker.
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"})


def kept(tasks: Sequence[Delayed]) -> list[Delayed]:
    """Results that stay on a cluster's workers. Without a cluster, each use computes them anew."""
    if not hasattr(getattr(dask.base.get_scheduler(), "__self__", None), "scheduler_info"):
        return list(tasks)
    with _large_graphs():
        return list(dask.persist(*tasks))


def on_every_worker(client: Any, value: Any) -> Any:
    """A future of `value`, sent to the cluster once. The scheduler can replace a lost copy."""
    with _large_graphs():
        future = client.submit(pickle.loads, cloudpickle.dumps(value), pure=False)
    client.replicate(future)
    return future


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
    with _large_graphs():
        return list(dask.compute(*tasks, optimize_graph=False))
