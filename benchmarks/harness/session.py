"""Measures contenders within the run's time limits, and keeps their outcomes."""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass

from .cases import OUR_CPU, OURS, Case, Outcome, Settings, Unavailable
from .worker import GRACE, JobFailed, Worker

UNTIMED_LIMIT = 300.0  # seconds for a job's set-up, and again for its check
# Seconds that a GPU job's first call may take beyond its cap, as it compiles kernels.
OUR_COMPILING, PEER_COMPILING = 10.0, 40.0
SHORTEST_ROUND = 0.01  # quicker calls are timed several at once
SHORTEST_CAP = 1.0
MOST_ROUNDS = 9


@dataclass(frozen=True)
class Limits:
    """How long things may take, as the options of the same names describe."""

    cap: float = 120.0
    behind: float = 1.5
    lead: float = math.inf
    least_lead: float = 0.0
    repeat_for: float = 1.0
    budget: float = math.inf
    first_budget: float = 150.0


def turn(case: Case, contender: str) -> int:
    """When a GPU run measures this: our cases with an allowance, our other cases, then the peers.

    Every case's likeliest winner comes before any case's second peer.
    """
    if contender in case.peers:
        return 2 + case.peers.index(contender)
    return 0 if case.allowance else 1


class Shares:
    """Divides a time budget among cases, so that a slow one cannot take the later ones' time.

    A case may take its allowance and half of the time that is not promised to any case.
    """

    def __init__(self, cases: Iterable[Case], seconds: float) -> None:
        self._waiting = {case.key: case.allowance for case in cases if case.allowance}
        self._seconds = seconds
        self._deadlines: dict[str, float] = {}

    def deadline(self, case: Case, now: float) -> float:
        """When the case must end. The first call starts the budget; a case's first, its share."""
        if not self._deadlines:
            self._end = now + self._seconds
        if case.key not in self._deadlines:
            left, promised = self._end - now, sum(self._waiting.values())
            own = self._waiting.pop(case.key) * min(left / promised, 1)
            spare = max(left - promised, 0) * (0.5 if self._waiting else 1)
            self._deadlines[case.key] = now + own + spare
        return self._deadlines[case.key]


class Session:
    def __init__(self, settings: Settings, limits: Limits) -> None:
        self.settings, self.limits = settings, limits
        self.outcomes: dict[str, list[Outcome]] = collections.defaultdict(list)
        self._workers: dict[str, Worker] = {}
        self._end = self._deadline = time.monotonic() + limits.budget

    def expect(self, cases: Iterable[Case]) -> None:
        """Name the cases that this run will measure."""
        self._shares = Shares(cases, self.limits.first_budget - GRACE)

    def measure(self, case: Case, contender: str) -> Outcome:
        """Raises `Unavailable` or `JobFailed`, having noted the reason for the report."""
        outcome = Outcome(case, contender)
        self.outcomes[case.key].append(outcome)
        # Ceilings are our own code, and share our process.
        owner = OURS if contender in case.ceilings else contender
        interruptible = case.device == "cuda" and owner in (OURS, OUR_CPU)
        worker = self._workers.setdefault(owner, Worker(interruptible))
        self._deadline = self._end
        if turn(case, contender) == 0 and not self.settings.small:
            self._deadline = min(self._end, self._shares.deadline(case, time.monotonic()))
        settings = dataclasses.replace(self.settings, dtype=case.dtype or self.settings.dtype)
        try:
            outcome.work = worker.call(self._left(), "setup", case, contender, settings)
            if settings.device == "cuda":
                compiling = OUR_COMPILING if owner == OURS else PEER_COMPILING
                limit = UNTIMED_LIMIT if settings.small else self._cap(outcome) + compiling
                worker.call(self._left(limit), "warm_up")
            if settings.small:
                outcome.rounds = [worker.call(self._left(), "run", 1)]
            else:
                self._time(outcome, worker)
            if not outcome.stopped:
                outcome.figures = worker.call(self._left(), "check")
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
        finally:
            worker.release()
        return outcome

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()

    def _time(self, outcome: Outcome, worker: Worker) -> None:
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
        times = [first] * (calls == 1)
        times += [worker.call(self._left(), "run", calls) for _ in range(rounds - len(times))]
        outcome.rounds, outcome.seconds = times, statistics.median(times)

    def _cap(self, outcome: Outcome) -> float:
        """When to stop a peer: once it is too far behind for its exact time to matter."""
        case, limits = outcome.case, self.limits
        longest, behind = min(limits.cap, case.cap), math.inf
        for other in self.outcomes[case.key] if outcome.contender in case.peers else ():
            if other.cost and other.contender not in case.ceilings:
                seconds = other.cost * (outcome.work or 1.0)
                is_ours = other.contender == OURS
                behind = min(behind, seconds * (limits.lead if is_ours else limits.behind))
                if is_ours and not other.stopped:
                    longest = max(longest, seconds * limits.least_lead)
        return min(longest, max(SHORTEST_CAP, behind))

    def _left(self, wanted: float = UNTIMED_LIMIT) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return min(wanted, left)
