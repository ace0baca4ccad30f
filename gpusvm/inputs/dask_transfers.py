"""Lets CuPy blocks travel between Dask's processes, and spill to disk.

Dask's serialiser for CuPy needs RMM or Numba's CUDA support. Without them every transfer fails and
is tried again without end. Dask pickles what it has no serialiser for, and CuPy pickles an array
through the host, which is the way that such a transfer takes anyway. The receiver needs nothing.
"""

from __future__ import annotations

import functools
import importlib.util
import weakref
from typing import Any

from distributed import WorkerPlugin
from distributed.protocol import dask_serialize

_prepared_clients: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def _prepare_process() -> None:
    if importlib.util.find_spec("rmm") is None:
        for package in "cupy", "cupyx":
            dask_serialize.register_lazy(package, lambda: None)


class _Preparation(WorkerPlugin):
    name, idempotent = "gpusvm-cupy-transfers", True

    def setup(self, worker: Any) -> None:
        _prepare_process()


def prepare(client: Any) -> None:
    """Prepare this process and any client's workers, including those that join later."""
    _prepare_process()
    if client and client not in _prepared_clients and not client.asynchronous:
        client.register_plugin(_Preparation())
        _prepared_clients.add(client)
