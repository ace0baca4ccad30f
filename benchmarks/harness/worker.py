"""Runs one contender's jobs in a process of its own.

The peers' solvers cannot be interrupted, so a time cap needs a process to kill. It also keeps each
library's patches, thread pools and device memory away from the others. gpusvm stops on Ctrl-C, so
on a GPU its process, with the CUDA context and loaded kernels, outlives a stopped job.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

from . import memory
from .cases import OURS, Case, Settings, Unavailable
from .profiler import longest_kernels

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "sklearn.svm", "sklearn.datasets"])
GRACE = 2.0  # seconds for an interrupted job to stop before its process is killed


class JobFailed(Exception):
    """The job raised an exception, or its process died."""


class Worker:
    """The parent's handle on a contender's process, which starts when first needed."""

    def __init__(self, interruptible: bool) -> None:
        self._interruptible = interruptible
        self._process: Any = None

    def call(self, seconds: float, method: str, *args: Any) -> Any:
        """Call a method of `_Host`; past `seconds`, stop it and raise `TimeoutError`."""
        if self._process is None:
            self._pipe, far_end = _CONTEXT.Pipe()
            self._process = _CONTEXT.Process(target=_serve, args=(far_end,))
            self._process.start()
            far_end.close()
        try:
            self._pipe.send((method, args, seconds * self._interruptible))
            if not self._pipe.poll(seconds + GRACE * self._interruptible):
                self.stop()
                raise TimeoutError
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise JobFailed("its process died") from None
        except KeyboardInterrupt:
            self.stop()
            raise
        if isinstance(reply, Exception):
            raise reply
        return reply

    def release(self) -> None:
        """Free the memory of the last job, unless its process has gone with it."""
        if self._process is not None:
            with contextlib.suppress(TimeoutError, JobFailed):
                self.call(30.0, "release")

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._process = None


class _Host:
    """The job in hand, inside the worker."""

    def setup(self, case: Case, contender: str, settings: Settings) -> float | None:
        warnings.simplefilter("default" if contender == OURS else "ignore")
        self.wait = lambda: None
        if settings.device == "cuda":
            self.wait = settings.xp.cuda.runtime.deviceSynchronize
        self.profiled = settings.profile and settings.device == "cuda" and contender == OURS
        self.job = case.setup(contender, settings, *case.args)
        self.wait()
        self.result: Any = None
        self.figures: dict[str, Any] = {}
        watched = memory.MEASURABLE and settings.device == "cpu" and not self.job.self_timed
        self.peak = memory.Peak() if watched else None
        return self.job.work

    def run(self, calls: int) -> float:
        """The mean seconds of so many calls."""
        start = time.perf_counter()
        for _ in range(calls):
            self.result = None
            self.result = self.job.run()
            self.wait()
        seconds = (time.perf_counter() - start) / calls
        if self.peak:
            self.figures["extra MB"], self.peak = self.peak.extra_megabytes(), None
        return self.result if self.job.self_timed else seconds

    def warm_up(self) -> None:
        (self.job.warm_up or self.job.run)()
        self.wait()

    def check(self) -> dict[str, Any]:
        if self.profiled and not self.job.self_timed:
            self.figures |= longest_kernels(lambda: self.run(1))
        return {**self.job.check(self.result), **self.figures}

    def release(self) -> None:
        self.__dict__.clear()
        gc.collect()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def _serve(pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that stopping the worker stops any program that a job started
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    host = _Host()
    with contextlib.suppress(EOFError):
        while True:
            method, args, seconds = pipe.recv()
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                try:
                    reply = getattr(host, method)(*args)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                reply = TimeoutError()
            except Unavailable as error:
                reply = error
            except ModuleNotFoundError as error:
                ours = str(error.name).startswith(OURS)
                reply = JobFailed(str(error)) if ours else Unavailable(f"no {error.name} installed")
            except Exception:
                reply = JobFailed(traceback.format_exc())
            pipe.send(reply)
