"""The vocabulary of a benchmark: cases, the jobs they build, and how the jobs ended."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OURS = "gpusvm"
OUR_CPU = "gpusvm-cpu"  # the CPU backend, as a peer of the CUDA backend


class Unavailable(Exception):
    """A job cannot run here, for want of data, a program or a fitted model."""


@dataclass(frozen=True)
class Settings:
    """The choices of one run that jobs depend on."""

    device: str  # "cpu" or "cuda"
    dtype: str
    data: Path | None  # a folder of LIBSVM-format files
    sets: tuple[str, ...]  # data sets to run besides the standing cases
    scratch: Path  # shared by all contenders, removed after the run
    small: bool  # tiny sizes, to try the cases out; nothing is timed
    profile: bool = False  # also list the longest kernels of our GPU jobs
    encoder: str | None = None  # a Hugging Face repository, for the cases on real embeddings
    peer_gaps: bool = True  # recompute the peers' KKT gaps too, which can outlast their fits

    @property
    def xp(self) -> Any:
        return importlib.import_module("cupy" if self.device == "cuda" else "numpy")

    def size(self, full: int, small: int = 150) -> int:
        return min(full, small) if self.small else full


@dataclass
class Job:
    """One contender's part in a case, ready to run."""

    run: Callable[[], Any]  # timed, up to the moment the device is idle
    # Not timed: takes what `run` returned and gives figures to print, such as {"accuracy": 0.9}.
    check: Callable[[Any], Mapping[str, Any]] = lambda result: {}
    # Kernel entries or the like. If one contender gives it, all must: ratios are then of rates.
    work: float | None = None
    # On a GPU, called first so that kernels get compiled; the default is `run` itself.
    warm_up: Callable[[], Any] | None = None
    self_timed: bool = False  # `run` returns its own seconds


@dataclass(frozen=True)
class Case:
    """One job, for gpusvm and for each peer.

    ``setup(contender, settings, *args)`` returns a `Job`. It runs in the contender's own process,
    so it is a module-level function and imports the contender's library itself.

    A key of `targets` is "peer" (least speed-up over the fastest peer), "slow peer" (the same,
    but only if that peer takes over a second), "delay" (most seconds behind that peer), a ceiling's
    name (least share of its rate), "rate" (least work per second), "seconds" (most time) or,
    last, "peak MB" (the most for the job's figure of that name).
    """

    group: str
    name: str
    setup: Callable[..., Job]
    args: tuple[Any, ...] = ()
    peers: tuple[str, ...] = ()  # likeliest winner first, so that the others can be stopped early
    ceilings: tuple[str, ...] = ()  # yardsticks that are not rivals, such as a matrix product
    targets: Mapping[str, float] = field(default_factory=dict)
    any_target: bool = False  # meeting one target of speed is enough
    device: str = "cpu"
    dtype: str | None = None  # replaces the run's own
    ours: bool = True  # false to measure ceilings alone
    # The seconds that gpusvm and the ceilings should need together on an H200, set-up and check
    # included. Cases that give it run first, and share --first-budget.
    allowance: float = 0.0
    cap: float = math.inf  # stop any one call after this many seconds, if that is before --cap

    @property
    def contenders(self) -> tuple[str, ...]:
        return (OURS,) * self.ours + self.peers + self.ceilings

    @property
    def key(self) -> str:
        return f"{self.group} {self.name}".replace(" ", "-")


@dataclass
class Outcome:
    """How one contender fared in one case."""

    case: Case
    contender: str
    seconds: float | None = None  # the median; None if nothing was timed
    stopped: bool = False  # `seconds` is a lower bound
    rounds: Sequence[float] = ()  # the seconds of a call, in each round
    work: float | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""  # why it did not run

    @property
    def cost(self) -> float | None:
        return self.seconds and self.seconds / (self.work or 1.0)


def compare(cases: Iterable[Case] | Callable[[Settings], Iterable[Case]]) -> Callable[..., None]:
    """A test function that measures every contender of every case, gpusvm first."""

    def test(measure: Callable[[Case, str], None], case: Case, contender: str) -> None:
        measure(case, contender)

    test.cases = cases if callable(cases) else lambda settings: cases
    return test
