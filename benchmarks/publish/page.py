"""Rewrites the parts of the page that lie between markers, and draws its chart.

A comment at the end of the page keeps the ratios and the machine of every table. One table can so
be measured again, and the chart redrawn, with no other record.
"""

from __future__ import annotations

import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from gpusvm.formats.files import writing

from .results import Measured, Ratio, mean

CHART = "images/performance.svg"  # from the page's folder
RECORD = re.compile(r"(?s)(?<=<!-- record\n).*?(?=\n-->)")
INK, DOT = "#1b1f24", "#2b6cb0"


def block(name: str) -> re.Pattern:
    return re.compile(rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)")


def read(path: Path, names: Sequence[str]) -> tuple[str, dict]:
    """The page's text and its record: {machine: {table: {job: ratios}}}."""
    text = path.read_text(encoding="utf-8")
    patterns = {name: block(name) for name in ["summary", *names]} | {"record": RECORD}
    if wrong := [name for name, pattern in patterns.items() if len(pattern.findall(text)) != 1]:
        raise ValueError(f"{path} needs one pair of markers for each of: {', '.join(wrong)}")
    return text, json.loads(RECORD.search(text)[0])


def update(path: Path, names: Sequence[str], measured: Measured, machine: str) -> None:
    """Put one table into the page. `names` are those of all its tables."""
    (text, old), name = read(path, names), measured.table.name
    record = {key: {n: tables[n] for n in names if n in tables} for key, tables in old.items()}
    for tables in record.values():
        tables.pop(name, None)
    record.setdefault(machine, {})[name] = {
        job: ",".join(f"{ratio.bound}{ratio.value:g}" for ratio in ratios.values())
        for job, ratios in measured.ratios.items()
    }
    record = {key: tables for key, tables in record.items() if tables}

    stored = {n: jobs for tables in record.values() for n, jobs in tables.items()}
    order = sorted(stored, key=lambda n: block(n).search(text).start())
    jobs = {job: parse(ratios) for n in order for job, ratios in stored[n].items()}
    summary = [f"![Each job's ratios and their geometric mean]({CHART})"] * bool(jobs)
    main, *others = sorted(record, key=lambda key: -len(record[key]))
    summary += [f"Measured {main}."]
    summary += [f"Measured apart ({', '.join(record[key])}): {key}." for key in others]

    for pattern, new in [
        (block(name), f"\n{measured.markdown()}\n\n"),
        (block("summary"), "\n" + "\n\n".join(summary) + "\n\n"),
        (RECORD, json.dumps(record, separators=(",", ":"))),
    ]:
        start, end = pattern.search(text).span()
        text = text[:start] + new + text[end:]
    files = ({path.parent / CHART: chart(jobs)} if jobs else {}) | {path: text.encode()}
    for target, content in files.items():
        with writing(target) as file:
            file.write(content)


def parse(ratios: str) -> list[Ratio]:
    return [Ratio(float(number), bound) for bound, number in re.findall(r"([<>]?)([^,]+)", ratios)]


def chart(jobs: Mapping[str, Sequence[Ratio]]) -> bytes:
    figure = Figure(figsize=(8, 1.3 + 0.3 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for bound, marker, label in [
        ("", "o", "a case"),
        (">", ">", "at least: the peer was stopped"),
        ("<", "<", "at most: gpusvm was stopped"),
    ]:
        points = [(r.value, y) for y, job in enumerate(jobs) for r in jobs[job] if r.bound == bound]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=DOT, alpha=0.5, mew=0, label=label)
    means, rows = [mean(ratios) for ratios in jobs.values()], range(len(jobs))
    axes.plot(
        [m.value for m in means], rows, "|", color=INK, ms=15, mew=2.5, label="geometric mean"
    )
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set(xscale="log", xlabel="Times as fast as the fastest peer", ylim=(len(jobs) - 0.5, -0.7))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=20))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.set_yticks(rows, list(jobs))
    axes.tick_params(length=0)
    axes.grid(color="#e6e8eb")
    axes.set_frame_on(False)
    place = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points", "ha": "right"}
    for right, header, ratios in (45, "Mean", means), (95, "Worst", map(min, jobs.values())):
        for y, words in enumerate([header, *ratios], -1):
            style = {"weight": "bold" if y < 0 else "normal", "annotation_clip": False}
            axes.annotate(str(words), (1, y), (right, -3.5), **place, **style)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, handletextpad=0.1)
    # Text stays text and names are fixed, so the file is small and changes only with the figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpusvm"}):
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return image.getvalue()
