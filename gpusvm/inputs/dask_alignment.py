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
from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple

import array_api_compat as compat
import dask
import dask.array
import numpy as np
from dask.core import flatten, get_dependencies, istask
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.utils import key_split

from ..backends.arrays import is_sparse
from .arrays import is_dask, to_numpy
from .dask_tasks import current_client, task

Graph = dict[Any, Any]

# The names of the tasks that make the partitions of a shuffled or merged data frame.
_SHUFFLES = {"diskshuffle", "taskshuffle", "p2pshuffle", "hashjoinp2p", "broadcastjoin"}
# Rows in the checksum that every pass takes. Reading all would cost about as much as the pass.
_SAMPLED_ROWS = 1024
_CURE = (
    "Call persist() on the data frame or array that X, y and sample_weight all come from, and "
    "select them afterwards; or write it to storage and read it back; or convert a data frame with "
    "a single to_dask_array() and slice all of them from that array."
)


class BlockSummary(NamedTuple):
    height: int
    sparse: bool
    checksum: int | None  # None for a block that is never computed again


def _checksum(block: Any, sampled: bool = False) -> int:
    checksum = 0
    if sampled:
        checksum, step = block.shape[0], max(block.shape[0] // _SAMPLED_ROWS, 1)
        block = (block.tocsr() if is_sparse(block) else block)[::step, :]
    block = to_numpy(block.tocsr() if is_sparse(block) else block)
    for part in (block.data, block.indices, block.indptr) if is_sparse(block) else (block,):
        # The transpose saves a copy of a data frame's values, which are stored by columns.
        values = part.T if part.flags.f_contiguous else part
        values = values.astype(str) if values.dtype.hasobject else values
        checksum = zlib.crc32(values.ravel().view(np.uint8).data, checksum)
    return checksum


def verify(block: Any, checksum: int | None) -> None:
    """Raise unless a block that Dask computed again is the one that the targets belong to."""
    if checksum is not None and _checksum(block, sampled=True) != checksum:
        raise ValueError(
            "Dask computed a block of X again, for another pass or after losing a worker, and its "
            "rows came out differently, so they no longer match y. Seed whatever draws random "
            "numbers in X's graph, or write the rows to storage and read them back."
        )


def _summary(block: Any, with_checksum: bool, path: str | None) -> BlockSummary:
    if path:
        with open(path, "wb") as file:
            pickle.dump(block, file, pickle.HIGHEST_PROTOCOL)
    checksum = _checksum(block, sampled=True) if with_checksum else None
    return BlockSummary(block.shape[0], is_sparse(block), checksum)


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


def _writes_disk_shuffle(key: Any) -> bool:
    return key_split(key) == "shuffle-partition"


def _disk_shuffle_order(graph: Graph, reverse: bool = False) -> Graph:
    """Replacements for the tasks that write to a disk shuffle, each waiting for the one before."""
    writers = sorted(filter(_writes_disk_shuffle, graph), reverse=reverse)
    return {
        key: (operator.getitem, [before, graph[key]], 1)
        for before, key in itertools.pairwise(writers)
        if before[0] == key[0]
    }


def _needed(graph: Graph, keys: Sequence[Any]) -> Graph:
    """The tasks that `keys` depend on. Unlike Dask's `cull`, it allows for futures outside them."""
    needed, waiting = {}, list(keys)
    while waiting:
        if (key := waiting.pop()) in graph and key not in needed:
            needed[key] = graph[key]
            waiting += get_dependencies(graph, key)
    return needed


def _delayed(graph: Graph, keys: Sequence[Any]) -> list[Delayed]:
    layer = f"gpusvm-input-{uuid.uuid4().hex}"
    layers = HighLevelGraph({layer: _needed(graph, keys)}, {layer: set()})
    return [Delayed(key, layers, layer=layer) for key in keys]


def _is_random(
    graph: Graph, keys: Sequence[list[Any]], with_values_in_memory: bool, scheduler: str | None
) -> bool:
    """Whether the collections differ between computations. Raises unless they change together.

    `keys` has the blocks of each collection, and those of X first. The first and last blocks are
    computed twice to find out.
    """
    needs = [_needed(graph, blocks) for blocks in keys]
    # Values that are computed from the blocks of X follow those blocks.
    checked = [
        blocks
        for blocks, tasks in zip(keys, needs, strict=True)
        if any(map(istask, tasks.values())) and (blocks is keys[0] or keys[0][0] not in tasks)
    ]
    tried = list({key: None for blocks in checked for key in (blocks[0], blocks[-1])})
    ordered = other = graph | _disk_shuffle_order(graph)
    shuffled = [any(map(_writes_disk_shuffle, tasks)) for tasks in needs]
    if any(shuffled) and (with_values_in_memory or not all(shuffled)):
        # They match only if the order of the shuffle makes no difference, as when a sort follows.
        tried, other = list(itertools.chain(*checked)), graph | _disk_shuffle_order(graph, True)

    def checksums(graph: Graph) -> tuple[int, ...]:
        tasks = [task(_checksum, block) for block in _delayed(graph, tried)]
        return dask.compute(*tasks, optimize_graph=False, scheduler=scheduler)

    if checksums(ordered) == checksums(other):
        return False
    if other is ordered and not with_values_in_memory:
        # Try again with one result in place of each task that all the collections share.
        shared = set(graph).intersection(*needs)
        own = _needed(graph, tried).keys() - shared
        inputs = shared & set(tried).union(*(get_dependencies(graph, key) for key in own))
        for result in dask.persist(*_delayed(ordered, list(inputs)), scheduler=scheduler):
            ordered.update(result.__dask_graph__())
        if checksums(ordered) == checksums(ordered):
            return True
    raise ValueError(
        "The rows of a Dask collection come out differently each time it is computed, as after a "
        "merge, a shuffle or an unseeded random step. X, y and sample_weight do not all share "
        f"that step, so their rows would not match. {_CURE}"
    )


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
    blocks : list of (Delayed, BlockSummary)
    per_row : list
    """

    def __init__(self, X: Any, per_row: Sequence[Any], keep: bool) -> None:
        graphs, keys = zip(*map(_row_blocks_of, filter(is_dask, [X, *per_row])), strict=True)
        _check_shuffles_match(graphs)
        # Optimised one by one, each would get its own copy of the tasks that they share.
        merged, all_keys = HighLevelGraph.merge(*graphs), list(itertools.chain(*keys))
        # The optimiser drops the futures of persisted blocks, which `merged` still has.
        graph = _needed({**merged, **dask.array.optimize(merged, all_keys)}, all_keys)
        order, on_cluster = _disk_shuffle_order(graph), current_client() is not None
        # Threads would read far ahead of a shuffle's writers, which now take turns.
        scheduler = "sync" if order and not on_cluster else None
        is_data = not any(map(istask, _needed(graph, keys[0]).values()))
        random = _is_random(graph, keys, any(map(_is_in_memory, per_row)), scheduler)

        count = len(keys[0])
        nodes = _delayed(graph | order, all_keys)
        paths: Sequence[str | None] = [None] * count
        if keep and on_cluster:
            nodes = list(dask.persist(*nodes, optimize_graph=False))
        elif keep and (order or random):
            folder = tempfile.mkdtemp(prefix="gpusvm-", dir=dask.config.get("temporary_directory"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            paths = [os.path.join(folder, str(index)) for index in range(count)]
        recomputed = keep and (on_cluster or not (is_data or paths[0]))
        tasks = [task(_summary, nodes[index], recomputed, path) for index, path in enumerate(paths)]
        tasks += [task(to_numpy, node) for node in nodes[count:]]
        results = iter(dask.compute(*tasks, optimize_graph=False, scheduler=scheduler))
        if paths[0]:
            blocks = [task(_read, path) for path in paths]
        else:  # tasks of y left in the graph would keep the local scheduler from freeing blocks
            blocks = nodes[:count] if on_cluster else _delayed(graph, keys[0])
        self.blocks = list(zip(blocks, itertools.islice(results, count), strict=True))
        fetched = (_joined(list(itertools.islice(results, len(own)))) for own in keys[1:])
        self.per_row = [next(fetched) if is_dask(each) else each for each in per_row]


def fetch_aligned(X: Any, *per_row: Any) -> list[Any]:
    """`per_row`, with its Dask collections computed in the order of the rows of X.

    X may be in memory. If it is a Dask collection, it is not brought here.
    """
    lazy = next(filter(is_dask, [X, *per_row]))
    return AlignedBlocks(lazy, [X if lazy is not X else None, *per_row], keep=False).per_row[1:]
