"""What a published table is, and how its measured cases read as Markdown."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..harness import OURS, Case
from ..harness.cases import Outcome
from ..harness.report import duration, fastest_peer
from ..harness.session import Limits

QUICK = 0.05  # seconds; a table of worst cases leaves out those that a peer ends sooner
SCORES = ("accuracy", "R2")  # how the names of figures end, where higher is better


class Ratio(NamedTuple):
    """A rival's time over gpusvm's."""

    value: float
    bound: str = ""  # ">" if the rival was stopped, "<" if gpusvm was, "~" for a mean of both kinds

    def __str__(self) -> str:
        value = float(f"{self.value:.2g}")
        return f"{self.bound}{value:.1f}x" if 1 <= value < 10 else f"{self.bound}{value:,g}x"


def mean(ratios: Sequence[Ratio]) -> Ratio:
    bounds = {ratio.bound for ratio in ratios} - {""}
    value = statistics.geometric_mean(ratio.value for ratio in ratios)
    return Ratio(value, "~" if len(bounds) > 1 else "".join(bounds))


class Result:
    """The outcomes of one case. Each method but `ratio` gives the text of a cell."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        self.outcomes = {outcome.contender: outcome for outcome in outcomes if outcome.cost}
        self.ours, self.peer = self.outcomes[OURS], fastest_peer(outcomes)

    def ratio(self, ceiling: str | None = None) -> Ratio | None:
        """Against the fastest peer or a ceiling. There is none if both sides were stopped."""
        rival = self.outcomes.get(ceiling) if ceiling else self.peer
        if not rival or (rival.stopped and self.ours.stopped):
            return None
        value = float(f"{rival.cost / self.ours.cost:.4g}")  # as the page's record will keep it
        return Ratio(value, ">" * rival.stopped + "<" * self.ours.stopped)

    def time(self, contender: str = OURS) -> str:
        outcome = self.outcomes[contender]
        return ">" * outcome.stopped + duration(outcome.seconds, 2)

    def speed(self) -> str:
        return ", ".join(map(str, filter(None, [self.time(), self.ratio()])))

    def against(self, ceiling: str) -> str:
        return str(self.ratio(ceiling) or "")

    def share(self, *ceilings: str) -> str:
        """Our rate as a share of the slowest ceiling's."""
        return f"{max(self.outcomes[name].cost for name in ceilings) / self.ours.cost:.0%}"

    def figure(self, name: str, form: str) -> str:
        return form.format(self.ours.figures[name]) if name in self.ours.figures else ""

    def memory(self) -> str:
        theirs = self.peer and self.peer.figures.get("extra MB")
        return self.figure("extra MB", "{:,} MB") + (f" ({theirs:,})" if theirs else "")


@dataclass(frozen=True)
class Column:
    header: str
    show: Callable[[Result], str] = Result.speed
    case: int = 0  # which of the row's cases
    job: str = ""  # the mean, and the line of the chart, that its ratios count for


@dataclass(frozen=True)
class Table:
    name: str  # in the page's markers, and on the command line
    heading: str  # of the rows' labels
    columns: Sequence[Column]
    rows: Mapping[str, Sequence[Case | None]]
    limits: Limits
    worst: int = 0  # show only so many rows: those with the lowest ratios

    @property
    def cases(self) -> list[Case]:
        return [case for cases in self.rows.values() for case in cases if case]


class Measured:
    """A table with the results of its cases, by their keys."""

    def __init__(self, table: Table, results: Mapping[str, Result]) -> None:
        self.table, self.results = table, list(results.values())
        self.rows = {
            label: {i: results[case.key] for i, case in enumerate(cases) if case}
            for label, cases in table.rows.items()
        }
        # For each job, the ratios by their rows' labels and their places in those rows.
        self.ratios: dict[str, dict[tuple[str, int], Ratio]] = collections.defaultdict(dict)
        for column in (column for column in table.columns if column.job):
            for label, row in self.rows.items():
                if ratio := column.case in row and row[column.case].ratio():
                    self.ratios[column.job][label, column.case] = ratio

    def markdown(self) -> str:
        columns, rows = self.table.columns, self.rows
        if self.table.worst:
            slow = [k for k, row in rows.items() if row[0].ratio() and row[0].peer.seconds > QUICK]
            slow.sort(key=lambda label: rows[label][0].ratio())
            rows = {label: rows[label] for label in slow[: self.table.worst]}
        cells = [[self.table.heading, *(column.header for column in columns)]]
        for label, row in rows.items():
            cells.append([label, *(c.show(row[c.case]) if c.case in row else "" for c in columns)])
        lines = [f"| {' | '.join(line)} |" for line in cells]
        lines.insert(1, "|" + "---|" * len(cells[0]))
        return "\n".join([*lines, "", " ".join([*self._means(), *self._checks()])]).strip()

    def _means(self) -> Iterator[str]:
        for job, ratios in self.ratios.items():
            worst, average = min(ratios, key=ratios.get), mean(list(ratios.values()))
            figures = f"**{average}**, worst **{ratios[worst]}**"
            if self.table.worst:  # the reader cannot see every row
                yield f"Mean of all {len(ratios)}: {figures} ({worst[0]})."
            else:
                yield f"{job}: mean {figures}." if len(self.ratios) > 1 else f"Mean {figures}."

    def _checks(self) -> Iterator[str]:
        """The worst of our answers beside those of the fastest peers that finished."""
        pairs = [(r.ours.figures, r.peer.figures if r.peer else {}) for r in self.results]
        both = [(k, ours[k], theirs[k]) for ours, theirs in pairs for k in ours if k in theirs]
        if scores := [theirs - ours for name, ours, theirs in both if name.endswith(SCORES)]:
            worst = round(max(scores), 3)
            yield f"Our scores trail by at most {worst}." if worst > 0 else "No peer scores higher."
        objectives = [(float(a), float(b)) for name, a, b in both if name == "objective"]
        if objectives:
            worst = max((ours - theirs) / abs(theirs) for ours, theirs in objectives)
            higher = f"Our objectives exceed the peers' by at most {worst:.0e}, relatively."
            yield higher if worst > 0 else "No peer reaches a lower objective."
        for name, words in ("gap", "KKT gaps"), ("residual", "residuals"):
            if values := [ours[name] for ours, _ in pairs if name in ours]:
                yield f"Our {words} are at most {max(values):.1e}."
        if products := [r.outcomes["gemm"] for r in self.results if "gemm" in r.outcomes]:
            rate = statistics.median(1e-9 / product.cost for product in products)
            yield f"The float32 matrix product ran at {rate:.0f} GFLOPS."
        if stopped := sum(r.ours.stopped and not r.ratio() for r in self.results):
            limit = duration(self.table.limits.cap)
            yield f"In {stopped} more, no library finished within {limit}."
