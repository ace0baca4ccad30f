"""Decision values of the training rows against those of the test rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle, StepPatch
from matplotlib.ticker import FuncFormatter

from ..estimators.kernel_machine import count_samples
from ..estimators.parameters import check_parameters
from ..inputs.arrays import from_cuda_interface
from . import style
from .data import host_targets
from .model import CONSTRAINTS, DrawnModel

BETWEEN_CAPTIONS = (0.08, 0.92)  # of the axes' height
# In units of the lower half's peak: a bar that is a spike, and the height that it is cut off at.
SPIKE, CUT_HEIGHT = 2.0, 1.25
TAIL_SHARE = 0.02  # of a histogram's rows at each end, which may lie far from the others


class _Half(NamedTuple):
    """The training rows or the test rows."""

    values: np.ndarray
    groups: np.ndarray  # which histogram each value belongs to
    caption: str


def decision_values(
    model: Any,
    X_train: Any,
    X_test: Any,
    y_train: Any = None,
    y_test: Any = None,
    *,
    bins: int = 40,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw histograms of decision values: training rows upwards, and test rows downwards.

    The halves of a model that generalises mirror each other. Two classes get a histogram each.
    More classes share one, of the true class's lead over its closest rival. A regressor's shows
    the residuals. The arrays come in the order that ``train_test_split`` returns them.

    So that nothing flattens the rest, a spike is cut off and marked with its share of the rows,
    and a few far values are counted in the end bars, as the axis then says.

    Parameters
    ----------
    model : fitted estimator
        It may end a Pipeline or be a search's best estimator.
    X_train, X_test : whatever the model predicts from
        All rows are scored, each set on its own device.
    y_train, y_test : array of shape (n_samples,), optional
        Labels or targets. Models of one or two classes can do without both.
    bins : int, default=40
        The number of bars.
    legend : bool, default=True
        Whether to add a legend.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from sklearn.model_selection import train_test_split
    >>> from gpusvm import SVC, plot
    >>> X, X_test, y, y_test = train_test_split(*make_moons(400, noise=0.3, random_state=0))
    >>> plot.decision_values(SVC().fit(X, y), X, X_test, y, y_test).get_xlabel()
    'Decision value'
    """
    check_parameters("decision_values", locals(), CONSTRAINTS)
    drawn = DrawnModel(model)
    if not (drawn.is_regressor or hasattr(drawn.estimator, "decision_function")):
        raise TypeError(f"{drawn.name} has no decision_function, so no values to draw.")
    if len(drawn.classes) == 1:
        raise ValueError("The model has a single class, so it has no decision values.")
    if (y_train is None) != (y_test is None) or (y_train is None and not drawn.has_one_value):
        raise ValueError(
            "Give both y_train and y_test. Only a model of one or two classes can do with neither."
        )
    halves = [_half(drawn, X_train, y_train, "train"), _half(drawn, X_test, y_test, "test")]
    low, high, n_far = _extent(halves)
    edges = _edges(low, high, bins)
    by_class = drawn.has_one_value and y_train is not None

    ax = style.axes(ax)
    entries: list[style.Entry] = []
    histograms: dict[str, list[StepPatch]] = {"train": [], "test": []}
    for group, name in enumerate(drawn.class_names() if by_class else ["All rows"]):
        index = drawn.style_index(group) if by_class else 0
        colour = style.colour(index)
        for half, sign, gid in zip(halves, (1, -1), histograms, strict=True):
            values = half.values[half.groups == group].clip(low, high)
            shares = sign * np.histogram(values, edges)[0] / max(len(values), 1)
            bars = ax.stairs(shares, edges, fill=True, gid=f"{gid} {group}")
            bars.set(hatch="////" * index, facecolor=(colour, 0.4), edgecolor=colour, linewidth=1)
            histograms[gid].append(bars)
        entries.append((bars, name))
    entries += _reference_lines(ax, drawn)
    _label_halves(ax, halves, _cut_spikes(ax, **histograms))
    name = "Decision value" if drawn.has_one_value else "Lead of the true class over its rivals"
    name = "Target less prediction" if drawn.is_regressor else name
    name += f"\n(end bars include {n_far:,} farther out)" if n_far else ""
    style.label_axes(ax, name, "Share of the class's rows" if by_class else "Share of the rows")
    if legend:
        style.add_legend(ax, entries)
    return ax


def _half(drawn: DrawnModel, X: Any, y: Any, which: str) -> _Half:
    X = from_cuda_interface(X)
    n_rows = count_samples(X)
    caption, groups = f"{which.title()}: {n_rows:,} rows", np.zeros(n_rows, int)
    if y is None:
        values = drawn.values(X)
        outside = f", {np.mean(values < 0):.1%} outside" if drawn.is_one_class else ""
        return _Half(values, groups, caption + outside)
    y = host_targets(y, n_rows, f"y_{which}")
    if drawn.is_regressor:
        values = drawn.residuals(X, y).ravel()
        error = np.sqrt(np.mean(values**2))
        return _Half(values, np.zeros(len(values), int), f"{caption}, RMS error {error:.3g}")
    codes = drawn.codes(y)
    caption += f", {np.mean(drawn.predict_codes(X) == codes):.1%} right"
    if drawn.has_one_value:
        return _Half(drawn.values(X), codes, caption)
    return _Half(drawn.leads(X)[np.arange(n_rows), codes], groups, caption)


def _extent(halves: list[_Half]) -> tuple[float, float, int]:
    """The range to draw, which holds zero, and the number of far values that it leaves out."""
    ends = [
        np.quantile(values[groups == group], [TAIL_SHARE, 1 - TAIL_SHARE], method="nearest")
        for values, groups, _ in halves
        for group in np.unique(groups)
    ]
    low, high = np.min(ends, initial=0), np.max(ends, initial=0)
    reach = (high - low) / 2 or np.inf
    values = np.concatenate([half.values for half in halves])
    near = values[(low - reach <= values) & (values <= high + reach)]
    return float(near.min(initial=0)), float(near.max(initial=0)), len(values) - len(near)


def _edges(low: float, high: float, bins: int) -> np.ndarray:
    """Even bins with an edge at zero, so that no bar holds rows from both sides of it."""
    width = (high - low or 1.0) / max(bins - 1, 1) * (1 + 1e-6)
    first = np.floor(low / width)
    return width * np.arange(first, max(first + bins, np.floor(high / width) + 1) + 1)


def _reference_lines(ax: Axes, drawn: DrawnModel) -> list[style.Entry]:
    """Vertical lines at the boundary, and at the margins or the tube."""
    distance, name = 1.0, drawn.margin_name
    if drawn.is_regressor:
        distance, name = drawn.epsilon(), f"Tube, ε = {drawn.epsilon():.3g}"
    zero = ax.axvline(0, *BETWEEN_CAPTIONS, color=style.line_colour(), **style.BOUNDARY)
    entries: list[style.Entry] = [(zero, "No error" if drawn.is_regressor else "Boundary")]
    if name and distance > 0:
        for place in [distance] if drawn.is_one_vs_one else [-distance, distance]:
            line = ax.axvline(place, *BETWEEN_CAPTIONS, color=style.line_colour(), **style.MARGIN)
        entries.append((line, name))
    return entries


def _cut_spikes(ax: Axes, train: list[StepPatch], test: list[StepPatch]) -> float:
    """Cut off the bars that would flatten the other half, and return the height that is left."""
    lower, higher = sorted(
        max(np.abs(bars.get_data()[0]).max() for bars in half) for half in (train, test)
    )
    if higher <= SPIKE * lower:
        return higher
    height = CUT_HEIGHT * lower
    for bars in train + test:
        bars.set_clip_path(
            Rectangle((0, -height), 1, 2 * height, transform=ax.get_yaxis_transform())
        )
        shares, edges, _ = bars.get_data()
        is_cut = np.abs(shares) > height
        # Neighbours share one mark, as theirs would overlap.
        for start, stop in np.flatnonzero(np.diff(is_cut, prepend=0, append=0)).reshape(-1, 2):
            share, middle = shares[start:stop].sum(), edges[[start, stop]].mean()
            mark = ax.text(middle, np.sign(share) * height * 0.93, "", ha="center", va="center")
            mark.set(fontsize="small", bbox={"color": ax.get_facecolor(), "pad": 1}, gid="cut")
            style.as_text(mark, f"{'↑' if share > 0 else '↓'}{abs(share):.0%}")
    return height


def _label_halves(ax: Axes, halves: list[_Half], tallest: float) -> None:
    """Give both halves one scale, and a caption each."""
    ax.set_ylim(-1.22 * tallest, 1.22 * tallest)
    ax.axhline(0, color=style.line_colour(), linewidth=0.8)
    ax.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * abs(share):g}%"))
    for half, (place, align) in zip(halves, [(0.975, "top"), (0.025, "bottom")], strict=True):
        text = ax.text(0.02, place, "", transform=ax.transAxes, va=align)
        style.as_text(text, half.caption)
