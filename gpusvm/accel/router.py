"""Runs each job where the plan says, and counts it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .ledger import REFUSED, SMALL, Ledger
from .plan import Size

if TYPE_CHECKING:
    from ..backends.protocol import Backend


class Router:
    def __init__(self, device: str, ledger: Ledger) -> None:
        self.device, self.ledger = device, ledger
        self._gpu_works: bool | None = None  # unknown until a job is large enough to ask

    def forked(self) -> None:
        self.ledger.forked()
        if self._gpu_works:  # CUDA does not survive a fork
            self._gpu_works = False

    def run(
        self,
        estimator: str,
        method: str,
        n_rows: int,
        size: Size,
        ours: Callable[[Any, Backend], Any],
        theirs: Callable[[], Any],
        attempt: Callable[[], Any] | None = None,
    ) -> Any:
        """The result of `ours`, which is given the module `jobs`, or of scikit-learn's call.

        A small job goes to `attempt` if there is one, which gives None if it proves to be hard.
        """
        if self.ledger.closed[0]:
            return theirs()
        start, result, where = perf_counter(), None, SMALL
        if size is Size.SMALL and self.device == "auto":
            result = (attempt or theirs)()
        if result is None:
            result, where = self._accelerated(ours, size)
        if result is None:
            result = theirs()
        self.ledger.add((estimator, method, where), n_rows, perf_counter() - start)
        return result

    def _accelerated(self, ours: Callable[[Any, Backend], Any], size: Size) -> tuple[Any, str]:
        from ..backends import select_backend
        from . import jobs  # a script of small jobs never pays for this import

        def on(device: str) -> tuple[Any, str]:
            backend = select_backend(device)
            refusals = (ValueError, MemoryError) if device == "cpu" else (ValueError,)
            try:
                with backend.activated():
                    return ours(jobs, backend), device.partition(":")[0]
            except refusals:
                # scikit-learn either accepts this input, or has its own words to refuse it.
                return None, REFUSED

        if self.device != "auto":
            return on(self.device)
        if self._takes_gpu(size):
            try:
                return on("cuda")
            except Exception as error:  # the script did not ask for a GPU, and must not fail by it
                self._gpu_works = isinstance(error, MemoryError)
                message = f"gpusvm.accel uses the CPU, since the GPU failed: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return on("cpu")

    def _takes_gpu(self, size: Size) -> bool:
        from ..backends.diagnostics import require_cuda

        if size is Size.LARGE and self._gpu_works is None:
            try:
                require_cuda()
                self._gpu_works = True
            except RuntimeError:
                self._gpu_works = False
        return bool(self._gpu_works) and size in (Size.LARGE, Size.LARGE_IF_STARTED)
