"""Decision values of the training rows against those of the test rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from ..estimators.kernel_machine import count_samples
from ..estimators.parameters import check_parameters
from . import style
from .data import host_targets
from .subject import CONSTRAINTS, Subject

BETWEEN_CAPTIONS = (0.08, 0.92)  # of the axes' height


class _Side(NamedTuple):
    """One set of rows."""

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
    subject = Subject(model)
    if not (subject.is_regressor or hasattr(subject.estimator, "decision_function")):
        raise TypeError(f"{subject.name} has no decision_function, so no values to draw.")
    if len(subject.classes) == 1:
        raise ValueError("The model has a single class, so it has no decision values.")
    if (y_train is None) != (y_test is None) or (y_train is None and not subject.has_one_value):
        raise ValueError(
            "Give both y_train and y_test. Only a model of one or two classes can do with neither."
        )
    sides = [_side(subject, X_train, y_train, "train"), _side(subject, X_test, y_test, "test")]
    edges = _edges(np.concatenate([side.values for side in sides]), bins)
    by_class = subject.has_one_value and y_train is not None

    ax = style.axes(ax)
    entries: list[style.Entry] = []
    for group, name in enumerate(subject.class_names() if by_class else ["All rows"]):
        look = subject.look(group) if by_class else 0
        for side, sign, gid in zip(sides, (1, -1), ("train", "test"), strict=True):
            values = side.values[side.groups == group]
            shares = sign * np.histogram(values, edges)[0] / max(len(values), 1)
            bars = ax.stairs(shares, edges, fill=True, hatch="////" * look, gid=f"{gid} {group}")
            bars.set(facecolor=(style.colour(look), 0.4), edgecolor=style.colour(look), linewidth=1)
        entries.append((bars, name))
    entries += _guides(ax, subject)
    _frame(ax, sides)
    lead = "Decision value" if subject.has_one_value else "Lead of the true class over its rivals"
    style.label_axes(
        ax,
        "Target less prediction" if subject.is_regressor else lead,
        "Share of the class's rows" if by_class else "Share of the rows",
    )
    if legend:
        style.add_legend(ax, entries)
    return ax


def _side(subject: Subject, X: Any, y: Any, which: str) -> _Side:
    n_rows = count_samples(X)
    caption, groups = f"{which.title()}: {n_rows:,} rows", np.zeros(n_rows, int)
    if y is None:
        values = subject.values(X)
        outside = f", {np.mean(values < 0):.1%} outside" if subject.is_one_class else ""
        return _Side(values, groups, caption + outside)
    y = host_targets(y, n_rows, f"y_{which}")
    if subject.is_regressor:
        values = subject.residuals(X, y).ravel()
        error = np.sqrt(np.mean(values**2))
        return _Side(values, np.zeros(len(values), int), f"{caption}, RMS error {error:.3g}")
    codes = subject.codes(y)
    caption += f", {np.mean(subject.predict_codes(X) == codes):.1%} right"
    if subject.has_one_value:
        return _Side(subject.values(X), codes, caption)
    return _Side(subject.leads(X)[np.arange(n_rows), codes], groups, caption)


def _edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Even bins with an edge at zero, so that no bar holds rows from both sides of it."""
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
    width = (high - low or 1.0) / max(bins - 1, 1) * (1 + 1e-6)
    first = np.floor(low / width)
    return width * np.arange(first, max(first + bins, np.floor(high / width) + 1) + 1)


def _guides(ax: Axes, subject: Subject) -> list[style.Entry]:
    """Vertical lines at the boundary, and at the margins or the tube."""
    reach, name = 1.0, subject.margin_name
    if subject.is_regressor:
        reach, name = subject.epsilon, f"Tube, ε = {subject.epsilon:.3g}"
    zero = ax.axvline(0, *BETWEEN_CAPTIONS, color=style.ink(), **style.BOUNDARY)
    entries: list[style.Entry] = [(zero, "No error" if subject.is_regressor else "Boundary")]
    if name and reach > 0:
        for place in [reach] if subject.is_one_vs_one else [-reach, reach]:
            line = ax.axvline(place, *BETWEEN_CAPTIONS, color=style.ink(), **style.MARGIN)
        entries.append((line, name))
    return entries


def _frame(ax: Axes, sides: list[_Side]) -> None:
    """Give both halves one scale, and a caption each."""
    height = 1.22 * np.abs(ax.dataLim.intervaly).max()
    ax.set_ylim(-height, height)
    ax.axhline(0, color=style.ink(), linewidth=0.8)
    ax.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{abs(share):g}"))
    for side, (place, align) in zip(sides, [(0.975, "top"), (0.025, "bottom")], strict=True):
        text = ax.text(0.02, place, "", transform=ax.transAxes, va=align)
        style.as_text(text, side.caption)
