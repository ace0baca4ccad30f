"""Computing X, y and the weights of a Dask job so that each row stays with its own target.

Dask does not promise that a collection comes out the same twice. Its disk shuffle orders rows by
which task finishes first, and a user's function may draw random numbers. So everything is computed
in one graph, disk shuffles get a fixed order, and each block of X gets a checksum that it must
match whenever it is computed again.
"""

from __future__ import annotations

import itertools
import operator
import os
import pickle
import shutil
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import array_api_compat as compat
import dask
import dask.array
import numpy as np
from dask.core import flatten, get_dependencies, istask
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.utils import key_split

from ..backends.arrays import is_dask, is_sparse, to_numpy
from .dask_tasks import current_client

Graph = dict[Any, Any]

# The names of the tasks that make the partitions of a shuffled or merged data frame.
_SHUFFLES = {"diskshuffle", "taskshuffle", "p2pshuffle", "hashjoinp2p", "broadcastjoin"}
_CURE = (
    "Call persist() on the data frame or array that X, y and sample_weight all come from, and "
    "select them afterwards; or write it to storage and read it back; or convert a data frame with "
    "a single to_dask_array() and slice all of them from that array."
)


class BlockSummary(NamedTuple):
    height: int
    sparse: bool
    checksum: int | None  # None for a block that is never computed again


def _checksum(block: Any) -> int:
    block, checksum = to_numpy(block), 0
    if is_sparse(block):
        block = block.tocsr()
    for part in (block.data, block.indices, block.indptr) if is_sparse(block) else (block,):
        # The transpose saves a copy of a data frame's values, which are stored by columns.
        values = part.T if part.flags.f_contiguous else part
        values = values.astype(str) if values.dtype.hasobject else values
        checksum = zlib.crc32(np.ascontiguousarray(values), checksum)
    return checksum


def verify(block: Any, checksum: int | None) -> None:
    """Raise unless a block that Dask computed again is the one that the targets belong to."""
    if checksum is not None and _checksum(block) != checksum:
        raise ValueError(
            "Dask computed a block of X again, for another pass or after losing a worker, and its "
            "rows came out differently, so they no longer match y. Seed whatever draws random "
            "numbers in X's graph, or write the rows to storage and read them back."
        )


def _summary(block: Any, with_checksum: bool, path: str | None) -> BlockSummary:
    if path:
        with open(path, "wb") as file:
            pickle.dump(block, file, pickle.HIGHEST_PROTOCOL)
    return BlockSummary(
        block.shape[0], is_sparse(block), _checksum(block) if with_checksum else None
    )


def _read(path: str) -> Any:
    with open(path, "rb") as file:
        return pickle.load(file)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _is_in_memory(values: Any) -> bool:
    return not (values is None or isinstance(values, Number) or is_dask(values))


def _row_blocks_of(values: Any) -> tuple[Any, list[Any]]:
    """The graph of a Dask collection, and the keys of its blocks of whole rows."""
    if compat.is_dask_array(values):
        values = values.rechunk(dict.fromkeys(range(1, values.ndim), -1))
    elif hasattr(values, "to_dask_array"):
        values = values.optimize()  # drops the unused columns of a data frame
    else:
        values = dask.delayed(values)
    return values.__dask_graph__(), list(flatten(values.__dask_keys__()))


def _check_shuffles_match(graphs: Sequence[Any]) -> None:
    """Dask plans a shuffle anew for each choice of columns, with fewer partitions for fewer."""
    first, *others = ({key for key in graph if key_split(key) in _SHUFFLES} for graph in graphs)
    for other in others:
        if first - other and other - first and len(first) != len(other):
            raise ValueError(
                "X and y (or sample_weight) come from separate Dask shuffles or merges with "
                f"different numbers of partitions, which order the rows differently. {_CURE}"
            )


def _disk_shuffle_order(graph: Graph, reverse: bool = False) -> Graph:
    """Replacements for the tasks that write to a disk shuffle, each waiting for the one before."""
    writers = sorted(
        (key for key in graph if key_split(key) == "shuffle-partition"), reverse=reverse
    )
    return {
        key: (operator.getitem, [before, graph[key]], 1)
        for before, key in itertools.pairwise(writers)
        if before[0] == key[0]
    }


def _delayed(graph: Graph, keys: Sequence[Any]) -> list[Delayed]:
    layer = f"gpusvm-input-{uuid.uuid4().hex}"
    layers = HighLevelGraph({layer: cull(graph, list(keys))[0]}, {layer: set()})
    return [Delayed(key, layers, layer=layer) for key in keys]


class AlignedBlocks:
    """The blocks of a Dask collection X, and host copies of values that go with its rows.

    Parameters
    ----------
    X : Dask collection
    per_row : sequence
        Dask collections are computed together with X. Anything else is passed on as it is.
    keep : bool
        Whether the blocks will be read again. A cluster then keeps them on its workers. Without
        one, blocks that are shuffled or random go to a temporary folder, and others are recomputed.

    Attributes
    ----------
    blocks : list of Delayed
    summaries : list of BlockSummary
    per_row : list
    """

    def __init__(self, X: Any, per_row: Sequence[Any], keep: bool) -> None:
        graphs, keys = zip(*map(_row_blocks_of, filter(is_dask, [X, *per_row])), strict=True)
        _check_shuffles_match(graphs)
        self._keys, *self._per_row_keys = keys
        # Optimised one by one, each would get its own copy of the tasks that they share.
        self._unordered = dict(dask.array.optimize(HighLevelGraph.merge(*graphs), list(keys)))
        order, on_cluster = _disk_shuffle_order(self._unordered), current_client() is not None
        self._graph, self._shuffled = self._unordered | order, bool(order)
        # Threads would read far ahead of a shuffle's writers, which now take turns.
        self._scheduler = "sync" if order and not on_cluster else None
        is_data = not any(map(istask, cull(self._graph, self._keys)[0].values()))
        random = not is_data and self._is_random(any(map(_is_in_memory, per_row)))

        count = len(self._keys)
        nodes = _delayed(self._graph, list(itertools.chain(*keys)))
        paths: Sequence[str | None] = [None] * count
        if keep and on_cluster:
            nodes = list(dask.persist(*nodes, optimize_graph=False))
        elif keep and (order or random):
            folder = tempfile.mkdtemp(prefix="gpusvm-", dir=dask.config.get("temporary_directory"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            paths = [os.path.join(folder, str(index)) for index in range(count)]
        recomputed = keep and (on_cluster or not (is_data or paths[0]))
        summarise = dask.delayed(_summary, pure=False)
        tasks = [summarise(nodes[index], recomputed, path) for index, path in enumerate(paths)]
        tasks += map(dask.delayed(to_numpy, pure=False), nodes[count:])
        results = iter(self._compute(tasks))
        self.summaries: list[BlockSummary] = list(itertools.islice(results, count))
        self.blocks = list(map(dask.delayed(_read), paths)) if paths[0] else nodes[:count]
        fetched = (_joined(list(itertools.islice(results, len(own)))) for own in self._per_row_keys)
        self.per_row = [next(fetched) if is_dask(each) else each for each in per_row]

    def _compute(self, tasks: Iterable[Delayed]) -> tuple[Any, ...]:
        return dask.compute(*tasks, optimize_graph=False, scheduler=self._scheduler)

    def _checksums(self, graph: Graph, keys: Sequence[Any]) -> tuple[int, ...]:
        return self._compute(map(dask.delayed(_checksum, pure=False), _delayed(graph, keys)))

    def _is_random(self, with_values_in_memory: bool) -> bool:
        """Whether X differs between computations. Raises if y would not change along with it."""
        keys, other = list(dict.fromkeys([self._keys[0], self._keys[-1]])), self._graph
        if self._shuffled and with_values_in_memory:
            # They can match only if X does not depend on the shuffle's order, as when it is sorted.
            keys, other = self._keys, self._unordered | _disk_shuffle_order(self._unordered, True)
        if self._checksums(self._graph, keys) == self._checksums(other, keys):
            return False
        if not with_values_in_memory:
            fixed = self._with_shared_tasks_fixed(keys)
            if self._checksums(fixed, keys) == self._checksums(fixed, keys):
                return True
        raise ValueError(
            "The rows of a Dask collection come out differently each time it is computed, as after "
            "a merge, a shuffle or an unseeded random step, and X, y and sample_weight do not all "
            f"share that step, so they would not match. {_CURE}"
        )

    def _with_shared_tasks_fixed(self, keys: list[Any]) -> Graph:
        """The graph, with one result in place of each task that these blocks share with y."""
        graph = dict(self._graph)
        shared = set(graph).intersection(*(cull(graph, own)[0] for own in self._per_row_keys))
        own = cull(graph, keys)[0].keys() - shared
        inputs = shared & set(keys).union(*(get_dependencies(graph, task) for task in own))
        for result in dask.persist(*_delayed(graph, list(inputs)), scheduler=self._scheduler):
            graph.update(result.__dask_graph__())
        return graph


def fetch_aligned(X: Any, *per_row: Any) -> list[Any]:
    """`per_row`, with its Dask collections computed in the order of the rows of X.

    X may be in memory. If it is a Dask collection, it is not brought here.
    """
    lazy = next(filter(is_dask, [X, *per_row]))
    return AlignedBlocks(lazy, [X if lazy is not X else None, *per_row], keep=False).per_row[1:]
