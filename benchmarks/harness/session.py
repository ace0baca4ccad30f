"""Measures contenders within the run's time limits, and keeps their outcomes."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import time
from dataclasses import dataclass
from typing import Any

from .cases import OURS, Case, Outcome, Settings, Unavailable
from .worker import JobFailed, Worker

UNTIMED_LIMIT = 300.0  # seconds for a job's set-up, and again for its check
COMPILING = 40.0  # seconds that a GPU job's first call may take beyond its cap
SHORTEST_ROUND = 0.01  # quicker calls are timed several at once
SHORTEST_CAP = 1.0
MOST_ROUNDS = 9


class Clock:
    """pytest-benchmark's timer: it moves by the times that workers report, so not by the pipe's."""

    __name__ = "worker clock"

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now

    def advance(self, seconds: float) -> None:
        self.now += seconds


@dataclass(frozen=True)
class Limits:
    """How long things may take, as the options of the same names describe."""

    cap: float
    behind: float
    lead: float
    repeat_for: float
    budget: float


class Session:
    def __init__(self, settings: Settings, limits: Limits) -> None:
        self.settings, self.limits = settings, limits
        self.clock = Clock()
        self.outcomes: dict[str, list[Outcome]] = collections.defaultdict(list)
        self._workers: dict[str, Worker] = collections.defaultdict(Worker)
        self._deadline = time.monotonic() + limits.budget

    def measure(self, case: Case, contender: str, benchmark: Any) -> Outcome:
        """Raises `Unavailable` or `JobFailed`, having noted the reason for the report."""
        outcome = Outcome(case, contender)
        self.outcomes[case.key].append(outcome)
        # Ceilings are our own code, and share our process.
        worker = self._workers[OURS if contender in case.ceilings else contender]
        settings = dataclasses.replace(self.settings, dtype=case.dtype or self.settings.dtype)
        try:
            outcome.work = worker.call(self._left(), "setup", case, contender, settings)
            if settings.device == "cuda":
                limit = UNTIMED_LIMIT if settings.small else self._cap(outcome) + COMPILING
                worker.call(self._left(limit), "warm_up")
            if settings.small:
                worker.call(self._left(), "run", 1)
            else:
                self._time(outcome, worker, benchmark)
            if not outcome.stopped:
                outcome.figures = worker.call(self._left(), "check")
                worker.call(UNTIMED_LIMIT, "release")
        except TimeoutError:
            outcome.note = "out of time"
            raise Unavailable(outcome.note) from None
        except Unavailable as error:
            # A check raises it too, for a result that is too inaccurate to compare.
            took = f" after {outcome.seconds:.3g} s" if outcome.seconds else ""
            outcome.note, outcome.seconds = f"{error}{took}", None
            raise
        except JobFailed as error:
            outcome.note = "FAILED: " + str(error).strip().splitlines()[-1][:200]
            worker.stop()  # a failed CUDA call can leave the context unusable
            raise
        return outcome

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def _time(self, outcome: Outcome, worker: Worker, benchmark: Any) -> None:
        cap = self._left(self._cap(outcome))
        try:
            first = worker.call(cap, "run", 1)
        except TimeoutError:
            outcome.seconds, outcome.stopped = cap, True
            return
        # The first call warms up a quick job; a slow one cannot spare it and does not need to.
        if first < self.limits.repeat_for / 2:
            first = worker.call(self._left(), "run", 1)
        calls = math.ceil(SHORTEST_ROUND / first)
        rounds = min(MOST_ROUNDS, math.ceil(self.limits.repeat_for / first))
        if outcome.contender == OURS and first < 2 * self.limits.repeat_for:
            rounds = max(rounds, 3)
        later = (worker.call(self._left(), "run", calls) for _ in itertools.count())
        times = itertools.chain([first] * (calls == 1), later)
        benchmark.group = outcome.case.key
        benchmark.pedantic(lambda: self.clock.advance(next(times)), rounds=rounds)
        outcome.seconds = benchmark.stats["median"]

    def _cap(self, outcome: Outcome) -> float:
        """When to stop a peer: once it is too far behind for its exact time to matter."""
        case, caps = outcome.case, [math.inf]
        if outcome.contender in case.peers:
            for other in self.outcomes[case.key]:
                if other.cost and other.contender not in case.ceilings:
                    factor = self.limits.lead if other.contender == OURS else self.limits.behind
                    caps.append(other.cost * (outcome.work or 1.0) * factor)
        return min(self.limits.cap, max(SHORTEST_CAP, min(caps)))

    def _left(self, wanted: float = UNTIMED_LIMIT) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return min(wanted, left)
