"""A regressor's prediction along one feature."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..estimators.parameters import check_parameters
from . import style
from .data import Slice, Table, host_targets
from .subject import CONSTRAINTS, Subject


def regression_fit(
    model: Any,
    X: Any,
    y: Any,
    *,
    feature: int | str = 0,
    at: Any = None,
    target: int = 0,
    xlim: tuple[float, float] | None = None,
    epsilon: float | None = None,
    support: bool = True,
    largest: float = 0.1,
    max_rows: int | None = 2000,
    resolution: int = 500,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw a regressor's prediction along one feature, its tube, and the rows.

    With several features each row is drawn at its own residual from the curve, so that it lies
    outside the tube exactly when its error exceeds epsilon.

    Parameters
    ----------
    model : fitted regressor
        It may end a Pipeline or be a search's best estimator.
    X : array, sparse matrix or data frame of shape (n_samples, n_features)
        The rows to draw. The model is evaluated on arrays of this type and device.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        Their targets.
    feature : int or str, default=0
        The position or column name of the horizontal feature.
    at : dict or array of shape (n_features,), optional
        Where to hold the other features, as in `decision_regions`.
    target : int, default=0
        Which of several targets to draw.
    xlim : pair of float, optional
        The range to cover. The default is a little more than the rows'.
    epsilon : float, optional
        The tube's half-width. The default is the model's own, or the one that `NuSVR` found.
        It is not known for a model from a LIBSVM file, nor for a loaded or converted `NuSVR`.
    support, largest, max_rows, legend
        As in `decision_regions`.
    resolution : int, default=500
        The number of points on the curve.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np
    >>> from gpusvm import SVR, plot
    >>> X = np.linspace(0, 6, 50)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> plot.regression_fit(SVR().fit(X, y), X, y).get_ylabel()
    'Target'
    """
    check_parameters("regression_fit", locals(), CONSTRAINTS)
    subject, table = Subject(model), Table(X, max_rows)
    if not subject.is_regressor:
        raise TypeError(f"{subject.name} is not a regressor. Use decision_regions.")
    subject.require_features()
    residuals = subject.residuals(table.rows, host_targets(y, table.n_rows)[table.index])
    if target >= residuals.shape[1]:
        raise ValueError(f"target={target}, but the model has {residuals.shape[1]} target(s).")

    def predict(rows: Any) -> np.ndarray:
        return subject.predict(rows).reshape(rows.shape[0], -1)[:, target]

    line = Slice(table, [feature], at)
    limits = line.extent(0, xlim, subject.padding / 2)
    across = np.linspace(*limits, resolution)
    curve = line.map(predict, across[:, None])
    known = np.isfinite(line.points[:, 0])
    heights = line.map(predict, line.points[known]) + residuals[known, target]
    points = np.column_stack([line.points[known], heights])
    ringed = subject.supporting(table, largest, target) if support else np.zeros_like(known)
    epsilon = subject.epsilon if epsilon is None else epsilon

    ax, area, shade = style.axes(ax), style.marker_area(len(points)), style.colour(1)
    entries: list[style.Entry] = [(style.draw_rows(ax, points, 0, area), "Rows")]
    (fit,) = ax.plot(across, curve, color=style.ink(), linewidth=1.6, zorder=4.5, gid="prediction")
    entries.append((fit, "Prediction"))
    if epsilon > 0:
        tube = ax.fill_between(across, curve - epsilon, curve + epsilon, gid="tube", **style.MARGIN)
        tube.set(facecolor=(shade, 0.25), edgecolor=style.ink())
        entries.append((tube, f"Tube, ε = {epsilon:.3g}"))
    entries += style.draw_rings(ax, points[ringed[known]], area, subject.support_name)
    ax.set_xlim(limits)
    name = _target_name(y, target, residuals.shape[1])
    adjusted = "" if line.is_whole else ", adjusted for the other features"
    style.label_axes(ax, table.name(line.free[0]), name + adjusted)
    if legend:
        style.add_legend(ax, entries, line.notes())
    return ax


def _target_name(y: Any, target: int, n_targets: int) -> str:
    name = y.columns[target] if hasattr(y, "columns") else getattr(y, "name", None)
    if isinstance(name, str) and name:
        return name
    return "Target" if n_targets == 1 else f"Target {target}"
