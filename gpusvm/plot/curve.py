"""A regressor's prediction along one feature."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..estimators.parameters import check_parameters
from . import style
from .data import FeatureSlice, RowSample, host_targets
from .model import CONSTRAINTS, DrawnModel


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
    drawn, sample = DrawnModel(model), RowSample(X, max_rows)
    if not drawn.is_regressor:
        raise TypeError(f"{drawn.name} is not a regressor. Use decision_regions.")
    drawn.require_features()
    residuals = drawn.residuals(sample.rows, host_targets(y, sample.n_rows)[sample.index])
    if target >= residuals.shape[1]:
        raise ValueError(f"target={target}, but the model has {residuals.shape[1]} target(s).")

    def predict(rows: Any) -> np.ndarray:
        return drawn.predict(rows).reshape(rows.shape[0], -1)[:, target]

    line = FeatureSlice(sample, [feature], at)
    limits = line.extent(0, xlim, drawn.padding / 2)
    xs = np.linspace(*limits, resolution)
    curve = line.map(predict, xs[:, None])
    known = np.isfinite(line.points[:, 0])
    heights = line.map(predict, line.points[known]) + residuals[known, target]
    points = np.column_stack([line.points[known], heights])
    ringed = drawn.support_mask(sample, largest, target) if support else np.zeros_like(known)
    epsilon = drawn.epsilon(target) if epsilon is None else epsilon

    ax, area, shade = style.axes(ax), style.marker_area(len(points)), style.colour(1)
    entries: list[style.Entry] = [(style.draw_rows(ax, points, 0, area), "Rows")]
    (fit,) = ax.plot(
        xs, curve, color=style.line_colour(), linewidth=1.6, zorder=4.5, gid="prediction"
    )
    entries.append((fit, "Prediction"))
    if epsilon > 0:
        tube = ax.fill_between(xs, curve - epsilon, curve + epsilon, gid="tube", **style.MARGIN)
        tube.set(facecolor=(shade, 0.25), edgecolor=style.line_colour())
        entries.append((tube, f"Tube, ε = {epsilon:.3g}"))
    entries += style.draw_rings(ax, points[ringed[known]], area, drawn.support_name)
    ax.set_xlim(limits)
    name = y.columns[target] if hasattr(y, "columns") else getattr(y, "name", None)
    if not (isinstance(name, str) and name):
        name = "Target" if residuals.shape[1] == 1 else f"Target {target}"
    adjusted = "" if line.is_whole else ", adjusted for the other features"
    style.label_axes(ax, sample.name(line.free[0]), name + adjusted)
    if legend:
        style.add_legend(ax, entries, line.notes())
    return ax
