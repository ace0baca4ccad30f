"""What all pictures share: colours, markers, legends, and text that is not read as TeX."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.text import Text

# Okabe and Ito's palette for colour-blind readers, with grey in place of black.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#888888")
# Eight colours and seven markers give each of 56 classes a pair of its own.
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
BOUNDARY: dict[str, Any] = {"linestyle": "solid", "linewidth": 1.3}
MARGIN: dict[str, Any] = {"linestyle": "dashed", "linewidth": 0.8}
LEGEND_ROWS = 18

Entry = tuple[Artist, str]  # of a legend


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def line_colour() -> Any:
    """The colour of lines, which follows a dark style."""
    return mpl.rcParams["text.color"]


def axes(ax: Axes | None, width: float = 7.5, height: float = 4.8) -> Axes:
    """The caller's axes, or those of a new figure. Only the latter needs pyplot."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def escaped(words: object) -> str:
    """Between two plain dollar signs, matplotlib would read a formula."""
    return str(words).replace("$", r"\$")


def as_text(text: Text, words: object) -> None:
    """Show `words` as they are, whatever the style says about TeX."""
    text.set(text=escaped(words), usetex=False, parse_math=True)


def label_axes(ax: Axes, x: object, y: object) -> None:
    as_text(ax.xaxis.label, x)
    as_text(ax.yaxis.label, y)


def line_sample(style: dict[str, Any]) -> Line2D:
    return Line2D([], [], color=line_colour(), **style)


def marker_area(n_rows: int) -> float:
    """In square points; smaller as the picture fills."""
    return float(np.clip(450 / math.sqrt(n_rows), 7, 32))


def draw_rows(ax: Axes, points: np.ndarray, index: int, area: float) -> Line2D:
    """Scatter the rows of class `index`, and return a sample for the legend."""
    marker, (x, y) = MARKERS[index % len(MARKERS)], points.T
    edge = (
        line_colour() if colour(index) == COLOURS[6] else ax.get_facecolor()
    )  # yellow is faint on white
    dots = ax.scatter(x, y, area, color=colour(index), marker=marker, edgecolors=edge)
    dots.set(linewidth=area / 80, zorder=3, gid=f"class {index}")
    return Line2D([], [], color=colour(index), marker=marker, linestyle="none")


def draw_rings(ax: Axes, points: np.ndarray, area: float, name: str) -> list[Entry]:
    if not len(points):
        return []
    x, y = points.T
    rings = ax.scatter(x, y, 2.6 * area, facecolors="none", edgecolors=line_colour(), gid="support")
    rings.set(linewidth=0.2 + area / 60, alpha=0.8 if len(points) < 200 else 0.55, zorder=4)
    sample = Line2D(
        [], [], color=line_colour(), marker="o", fillstyle="none", linestyle="none", ms=8
    )
    return [(sample, f"{name} ({len(points):,})")]


def add_legend(ax: Axes, entries: Sequence[Entry], notes: Sequence[str] = ()) -> None:
    """Beside the axes if the figure makes room by itself, and otherwise inside them."""
    place: dict[str, Any] = {"loc": "best", "framealpha": 0.9}
    if ax.figure.figure.get_layout_engine() is not None:
        place = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "borderaxespad": 0}
        place["frameon"] = False
    # The names go in afterwards, as a legend drops those that begin with an underscore.
    legend = ax.legend(
        [sample for sample, _ in entries],
        [" "] * len(entries),
        ncols=math.ceil(len(entries) / LEGEND_ROWS),
        fontsize="small",
        title="\n".join(textwrap.fill(note, 28) for note in notes),
        title_fontsize="small",
        alignment="left",
        columnspacing=0.5,
        **place,
    )
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        as_text(text, textwrap.fill(name, 30))
