"""Counts what ran where, across processes.

Each worker counts in a mapped file of its own. That costs no system call for each job, and nothing
is lost when a pool kills its workers.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import mmap
import os
import threading
from typing import NamedTuple

ESTIMATORS = ("SVC", "NuSVC", "OneClassSVM", "SVR", "NuSVR", "LinearSVC", "LinearSVR")
METHODS = ("fit", "predict", "decision_function", "predict_proba")
SMALL, REFUSED = "scikit-learn (small)", "scikit-learn (refused)"
_KEYS = list(itertools.product(ESTIMATORS, METHODS, ("cuda", "cpu", SMALL, REFUSED)))
_OFFSETS = {key: 3 * index for index, key in enumerate(_KEYS)}  # of its calls, rows and seconds
_TABLE_BYTES = 3 * 8 * len(_KEYS)
_made: list[tuple[int, Ledger]] = []  # each that has made a folder, after its process's id


class Row(NamedTuple):
    """The calls of one method of one kind of estimator that ran in one place."""

    estimator: str
    method: str
    where: str
    calls: int
    rows: int
    seconds: float
    in_workers: int


class Report(tuple[Row, ...]):
    """A tuple of `Row`, which prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "gpusvm.accel: no SVM has run."
        lines = [Row._fields] + [
            (*row[:3], f"{row.calls:,}", f"{row.rows:,}", f"{row.seconds:.3f}", f"{row[-1]:,}")
            for row in self
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [f"{{:{'<' if i < 3 else '>'}{width}}}" for i, width in enumerate(widths)]
        return "\n".join("  ".join(formats).format(*line) for line in lines)


class Ledger:
    """One process's counts. A worker's is given the `folder` of the first process's."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._table: memoryview[float] | None = None
        self._is_worker = folder is not None
        # One byte for all processes, which `close` sets.
        self.closed: bytearray | mmap.mmap = self._map("closed", 1) if folder else bytearray(1)

    def folder(self) -> str:
        """Where workers count. It is made when the first may start, and removed at exit."""
        with self._lock:
            if self._folder is None:
                import tempfile

                self._folder = tempfile.mkdtemp(prefix="gpusvm-accel-")
                self.closed = self._map("closed", 1)
                _made.append((os.getpid(), self))
            return self._folder

    def add(self, key: tuple[str, str, str], rows: int, seconds: float) -> None:
        at = _OFFSETS[key]
        with self._lock:
            if (table := self._table) is None:
                name = f"{os.getpid()}-{os.urandom(4).hex()}.counts"
                room = self._map(name, _TABLE_BYTES) if self._is_worker else bytearray(_TABLE_BYTES)
                table = self._table = memoryview(room).cast("d")
            table[at] += 1
            table[at + 1] += rows
            table[at + 2] += seconds

    def forked(self) -> None:
        """Become a worker's."""
        self._lock, self._table, self._is_worker = threading.Lock(), None, self._folder is not None

    def close(self) -> None:
        """Tell all workers to stop. One worker does not speak for the rest."""
        if self._is_worker:
            self.closed = bytearray(1)
        self.closed[0] = 1

    def report(self) -> Report:
        own = [] if self._table is None else [self._table]
        others = [] if self._is_worker else self._workers_tables()
        rows = []
        for key, at in _OFFSETS.items():
            calls, n_rows, seconds = (sum(t[at + i] for t in own + others) for i in range(3))
            if calls:
                in_workers = int(sum(table[at] for table in others))
                rows.append(Row(*key, int(calls), int(n_rows), seconds, in_workers))
        return Report(rows)

    def _workers_tables(self) -> list[memoryview[float]]:
        from pathlib import Path

        files = [] if self._folder is None else Path(self._folder).glob("*.counts")
        contents = (file.read_bytes() for file in files)
        return [memoryview(each).cast("d") for each in contents if len(each) == _TABLE_BYTES]

    def _map(self, name: str, size: int) -> mmap.mmap | bytearray:
        assert self._folder is not None
        # A worker may outlive the first process and its folder, and then goes on uncounted.
        with contextlib.suppress(FileNotFoundError), open(f"{self._folder}/{name}", "a+b") as file:
            if file.tell() < size:
                file.truncate(size)
            return mmap.mmap(file.fileno(), size)
        return bytearray(size)


# Registered on import, so that it runs after later handlers, which may wait for workers or report.
@atexit.register
def _remove_folders() -> None:
    for owner, ledger in _made:
        if owner == os.getpid():  # a forked child inherits the list
            import shutil

            ledger.closed = bytearray(ledger.closed)  # Windows cannot delete a mapped file
            shutil.rmtree(ledger.folder(), ignore_errors=True)
