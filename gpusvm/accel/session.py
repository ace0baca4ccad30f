"""The time from `install` to `uninstall`, and how it reaches other processes."""

from __future__ import annotations

import importlib.util
import os
import re
import threading
from typing import Any

from .calls import stand_ins
from .ledger import Ledger, Report
from .patches import Patches
from .router import Router

_patches, _lock = Patches(), threading.RLock()
_router: Router | None = None  # stays after `stop`, for the report
_inherited: list[dict[str, Any]] = []  # the settings of `multiprocessing` that hold a ticket


def start(device: str) -> None:
    # `select_backend` checks the same, but would import NumPy and start the GPU before the script.
    if not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device)):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'. Got {device!r}.")
    if device.startswith("cuda") and importlib.util.find_spec("cupy") is None:
        from ..backends.diagnostics import require_cuda

        require_cuda()
    with _lock:
        if _router is None or _router.ledger.closed[0]:
            _begin(Router(device, Ledger()))
        else:
            _router.device = device


def stop() -> None:
    with _lock:
        if _router is not None:
            _router.ledger.close()
        _undo()


def report() -> Report:
    return Report() if _router is None else _router.ledger.report()


def _begin(router: Router) -> None:
    global _router
    _undo()
    _router = router

    def replace_solvers(module: Any) -> None:
        for name, stand_in in stand_ins(module, router).items():
            _patches.set(module, name, stand_in)

    _patches.apply(
        {
            "sklearn.svm._base": replace_solvers,
            "multiprocessing.process": _reach_new_processes,
            "joblib.parallel": _reach_running_workers,
        }
    )


def _undo() -> None:
    _patches.undo()
    while _inherited:
        _inherited.pop().pop(__name__, None)


class _Ticket:
    """The process that unpickles one joins the session of the process that pickled it."""

    def __reduce__(self) -> tuple[Any, ...]:
        if _router is None or _router.ledger.closed[0]:
            return _Ticket, ()
        return _join, (_router.device, _router.ledger.folder())


def _join(device: str, folder: str) -> _Ticket:
    with _lock:
        if _router is None or _router.ledger.folder() != folder:
            _begin(Router(device, Ledger(folder)))
        else:
            _router.device = device
    return _Ticket()


def _reach_new_processes(module: Any) -> None:
    """Each `Process` copies these settings, and is pickled with them unless it is forked."""
    if __name__ not in (settings := module.current_process()._config):
        settings[__name__] = _Ticket()
        _inherited.append(settings)


def _reach_running_workers(module: Any) -> None:
    """joblib keeps its workers, which may be older than the session, so each batch has a ticket."""
    reduce = module.BatchedCalls.__reduce__

    def with_ticket(batch: Any) -> tuple[Any, ...]:
        return *reduce(batch), {"_gpusvm_ticket": _Ticket()}

    _patches.set(module.BatchedCalls, "__reduce__", with_ticket)


def _before_fork() -> None:
    if _router is not None and not _router.ledger.closed[0]:
        _router.ledger.folder()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # another thread may have held it
    if _router is not None:
        _router.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
