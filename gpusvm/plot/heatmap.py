"""A search's scores over two of its parameters."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import LeaveOneOut

from ..estimators.parameters import check_parameters
from . import style
from .model import CONSTRAINTS

MAX_WRITTEN_SIDE = 13  # cells along an axis that leave room for their scores
MAX_TICKS = 20
UNSET = "(not set)"


def search_heatmap(
    search: Any,
    *,
    x: str | None = None,
    y: str | None = None,
    metric: str | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw a search's cross-validated scores over two parameters, and frame the best.

    Where other parameters vary too, a cell shows the best of its candidates. The lowest quarter
    of the distinct scores shares the darkest colour, so that the good ones can be told apart.

    Parameters
    ----------
    search : fitted SVMSearchCV or GridSearchCV
        Anything with such ``cv_results_``.
    x, y : str, optional
        The horizontal and the vertical parameter; "C" also finds a Pipeline's "svc__C". The
        defaults are gamma and C if those vary, and otherwise whichever do.
    metric : str, optional
        Which of several metrics to draw. The default is the one that `refit` names, or the first.
    colorbar : bool, default=True
        Whether to add a colour bar.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpusvm import SVC, SVMSearchCV, plot
    >>> search = SVMSearchCV(SVC()).fit(*load_iris(return_X_y=True))
    >>> plot.search_heatmap(search).get_xlabel()
    'gamma'
    """
    check_parameters("search_heatmap", locals(), CONSTRAINTS)
    if not hasattr(search, "cv_results_"):
        kind = NotFittedError if hasattr(search, "refit") else TypeError
        raise kind(
            f"This {type(search).__name__} has no cv_results_. Pass a fitted SVMSearchCV or "
            "GridSearchCV."
        )
    candidates = search.cv_results_["params"]
    scores, best, title = _scores(search, metric)
    x, y, others = _axes_of(candidates, x, y)
    (columns, x_labels), (rows, y_labels) = _levels(candidates, x), _levels(candidates, y)
    table = np.full((len(y_labels), len(x_labels)), np.nan)
    np.fmax.at(table, (rows, columns), scores)

    ax = style.axes(ax, 6.8, 4.8 if len(y_labels) > 1 else 2.2)
    known = table[np.isfinite(table)]
    floor = np.quantile(np.unique(known), 0.25)
    image = ax.imshow(table, "cividis", vmin=floor, origin="lower", aspect="auto")
    image.set_interpolation("nearest")
    if max(table.shape) <= MAX_WRITTEN_SIDE:
        _write_scores(ax, image, table, set(zip(rows, columns, strict=True)))
    frame = Rectangle((columns[best] - 0.5, rows[best] - 0.5), 1, 1, fill=False, gid="best")
    halo = patheffects.withStroke(linewidth=4.5, foreground="white")
    frame.set(edgecolor="black", linewidth=2, path_effects=[halo], clip_on=False, zorder=5)
    ax.add_patch(frame)
    ax.grid(False)
    _set_ticks(ax.xaxis, x_labels)
    _set_ticks(ax.yaxis, y_labels)
    style.label_axes(ax, x or "", y or "")
    if colorbar:
        bar = ax.figure.colorbar(image, ax=ax, extend="min" if floor > known.min() else "neither")
        style.as_text(bar.ax.yaxis.label, title + (f", best over {others}" if others else ""))
    return ax


def _scores(search: Any, metric: str | None) -> tuple[np.ndarray, int, str]:
    """Each candidate's score, the index of the best, and the metric's title."""
    results, refit = search.cv_results_, getattr(search, "refit", None)
    metrics = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]
    scoring = getattr(search, "scoring", None)
    named = isinstance(scoring, str)
    if metric is None or (named and metric == scoring):
        metric = refit if refit in metrics else metrics[0]
    if metric not in metrics:
        raise ValueError(f"The search has no metric {metric!r}. It has {metrics}.")
    scores = np.asarray(results[f"mean_test_{metric}"], np.float64)
    if not np.isfinite(scores).any():
        raise ValueError("No candidate has a finite score, so there is nothing to draw.")
    decided = hasattr(search, "best_index_") and (len(metrics) == 1 or metric == refit)
    best = search.best_index_ if decided else np.nanargmax(scores)
    cv = getattr(search, "cv", None)
    is_loo = cv == "loo" if isinstance(cv, str) else isinstance(cv, LeaveOneOut)
    kind = "Leave-one-out" if is_loo else "Mean test"
    return scores, int(best), f"{kind} {scoring if named else metric}"


def _axes_of(candidates: list[dict], x: Any, y: Any) -> tuple[str | None, str | None, str]:
    """The full names of the two parameters to draw, and a list of the others that vary."""
    names = list(dict.fromkeys(name for candidate in candidates for name in candidate))

    def full_name(name: str) -> str:
        found = [name] if name in names else [each for each in names if each.endswith(f"__{name}")]
        if len(found) != 1:
            raise ValueError(f"{name!r} does not name one of the searched parameters, {names}.")
        return found[0]

    x, y = (None if name is None else full_name(name) for name in (x, y))
    if x is not None and x == y:
        raise ValueError(f"x and y must be different parameters. Both are {x!r}.")
    rest = [name for name in names if name not in (x, y) and len(_levels(candidates, name)[1]) > 1]

    def take(*favourites: str) -> str | None:
        liked = (name for each in favourites for name in rest if name.split("__")[-1] == each)
        chosen = next(liked, None) or next(iter(rest), None)
        return chosen and rest.pop(rest.index(chosen))

    # One parameter alone runs along the horizontal axis.
    if y is None and (x is not None or len(rest) > 1):
        y = take("C", "nu")
    x = x or take("gamma") or next((name for name in names if name != y), None)
    return x, y, ", ".join(rest)


def _levels(candidates: list[dict], name: str | None) -> tuple[np.ndarray, list[str]]:
    """Each candidate's position along a parameter's axis, and the labels of the positions."""
    if name is None:
        return np.zeros(len(candidates), int), [""]
    values = [candidate.get(name, UNSET) for candidate in candidates]
    keys = [
        float(value) if isinstance(value, Real) and not isinstance(value, bool) else str(value)
        for value in values
    ]
    numbers = sorted({key for key in keys if isinstance(key, float)})
    words = list(dict.fromkeys(key for key in keys if isinstance(key, str)))
    position = {key: index for index, key in enumerate([*numbers, *words])}
    labels = _number_labels(numbers) + [style.escaped(word) for word in words]
    return np.array([position[key] for key in keys]), labels


def _number_labels(numbers: list[float]) -> list[str]:
    """Powers of two where those would be long, or else as few digits as tell the numbers apart."""
    powers = all(math.frexp(number)[0] == 0.5 for number in numbers)
    if powers and any(not 0.1 < number < 1000 for number in numbers):
        return [f"$2^{{{round(math.log2(number))}}}$" for number in numbers]
    for digits in range(3, 18):
        labels = [f"{float(f'{number:.{digits}g}'):.{max(digits, 5)}g}" for number in numbers]
        if len(set(labels)) == len(labels):
            break
    return labels


def _set_ticks(axis: Axis, labels: list[str]) -> None:
    places = range(0, len(labels), math.ceil(len(labels) / MAX_TICKS)) if any(labels) else range(0)
    shown = [labels[place] for place in places]
    slant: dict[str, Any] = {}
    letters = max((3 if label.startswith("$") else len(label) for label in shown), default=0)
    if isinstance(axis, XAxis) and letters * len(shown) > 45:
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(list(places), shown, usetex=False, parse_math=True, **slant)


def _write_scores(ax: Axes, image: AxesImage, table: np.ndarray, tried: set) -> None:
    width = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi * 72 / table.shape[1]
    low, high = image.get_clim()
    small = np.abs(table[np.isfinite(table)]).max() < 10
    for row, column in sorted(tried):
        score = table[row, column]
        words, shade = "failed", style.line_colour()
        if np.isfinite(score):
            words = f"{score:.3f}" if small and abs(high) > 0.01 else f"{score:.3g}"
            shade = "black" if score > (low + high) / 2 else "white"
        size = min(10, width / (0.85 * max(len(words), 5)))
        ax.text(column, row, words, color=shade, ha="center", va="center", fontsize=size)
