"""The table: each contender beside gpusvm, each target beside its figure, and a mean per group."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from .cases import OURS, Outcome

LEGEND = (
    "ratio: the contender's time over gpusvm's, for equal work. "
    "'>' marks a lower bound: the contender was stopped."
)


def report(cases: Iterable[list[Outcome]]) -> Iterator[str]:
    groups = collections.defaultdict(list)
    for outcomes in cases:
        groups[outcomes[0].case.group].append(outcomes)
    for group, members in groups.items():
        rows, speedups = [("case", "contender", "median", "ratio", "")], []
        for outcomes in members:
            ours = next((o for o in outcomes if o.contender == OURS and o.cost), None)
            best = fastest_peer(outcomes)
            rows += [_row(outcome, ours, outcome is outcomes[0]) for outcome in outcomes]
            if ours and ours.stopped:
                rows.append(("", "target", "", "", "MISSED: stopped, and left out of the mean"))
            elif ours:
                rows += [("", "target", "", "", text) for text in _verdict(ours, best, outcomes)]
                speedups += [(_ratio(best, ours), best.stopped)] if best else []
        yield f"\n== {group}"
        yield from _aligned(rows)
        if len(speedups) > 1:
            ratios, stopped = zip(*speedups, strict=True)
            yield (
                f"{group}, {len(ratios)} cases, against the fastest peer: geometric mean "
                f"{'>' * any(stopped)}{statistics.geometric_mean(ratios):.2f}x, "
                f"least {'>' * min(speedups)[1]}{min(ratios):.2f}x"
            )


def fastest_peer(outcomes: list[Outcome]) -> Outcome | None:
    peers = [o for o in outcomes if o.contender in o.case.peers and o.cost]
    return min(peers, key=lambda outcome: outcome.cost, default=None)


def _ratio(other: Outcome, ours: Outcome) -> float:
    return other.cost / ours.cost


def _row(outcome: Outcome, ours: Outcome | None, first: bool) -> tuple[str, ...]:
    median = ratio = ""
    figures, bound = dict(outcome.figures), ">" * outcome.stopped
    if outcome.seconds:
        median = bound + duration(outcome.seconds)
        if outcome.work and not outcome.stopped:
            figures = {"rate": f"{outcome.work / outcome.seconds:.3g}/s", **figures}
        if ours and ours is not outcome and not ours.stopped:
            ratio = f"{bound}{_ratio(outcome, ours):.2f}x"
    elif not outcome.note:
        median = "untimed"
    text = [f"{name} {_figure(value)}" for name, value in figures.items() if value is not None]
    details = ", ".join(filter(None, [*text, outcome.note]))
    return outcome.case.name * first, outcome.contender, median, ratio, details


def _verdict(ours: Outcome, best: Outcome | None, outcomes: list[Outcome]) -> Iterator[str]:
    rivals = {outcome.contender: outcome for outcome in outcomes if outcome.cost}
    rivals |= dict.fromkeys(("peer", "slow peer", "delay"), best)
    texts, met = [], []
    for name, target in ours.case.targets.items():
        if name == "seconds":
            met.append(ours.seconds <= target)
            texts.append(f"{duration(ours.seconds)} for at most {duration(target)}")
        elif name == "rate":
            met.append(1 / ours.cost >= target)
            texts.append(f"{1 / ours.cost:.3g}/s for at least {target:.3g}/s")
        elif name == "peak MB":
            met.append(ours.figures[name] <= target)
            texts.append(f"{ours.figures[name]} MB for at most {target:g} MB")
        elif rival := rivals.get(name):
            ratio, behind = _ratio(rival, ours), ours.seconds - rival.seconds
            if name == "slow peer" and rival.seconds <= 1 and not rival.stopped:
                continue
            if name == "delay":
                reached = behind <= target
                texts.append(f"{max(behind, 0):.3f} s behind {rival.contender} for {target:g} s")
            else:
                reached = ratio >= target
                texts.append(f"{'>' * rival.stopped}{ratio:.2f}x {rival.contender} for {target:g}x")
            met.append(reached or (None if rival.stopped else False))
        else:
            met.append(None)
            texts.append(f"no {'peer' if name in rivals else name} timed")
    if n := int(ours.case.any_target and len(met) - ("peak MB" in ours.case.targets)):
        met[:n] = [True if True in met[:n] else None if None in met[:n] else False]
        texts[:n] = [" or ".join(texts[:n])]
    words = {True: "met", False: "MISSED", None: "undecided"}
    yield from (f"{words[state]}: {text}" for state, text in zip(met, texts, strict=True))


def duration(seconds: float, digits: int = 4) -> str:
    seconds = float(f"{seconds:.{digits}g}")
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:g} {unit}"


def _figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 0.01 else f"{value:.4g}"
    return str(value)


def _aligned(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for case, contender, median, ratio, details in rows:
        left = f"{case:{widths[0]}}  {contender:{widths[1]}}"
        yield f"{left}  {median:>{widths[2]}}  {ratio:>{widths[3]}}  {details}".rstrip()
