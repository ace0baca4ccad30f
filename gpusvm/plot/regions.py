"""Decision regions in the plane of two features."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from scipy import ndimage

from ..estimators.parameters import check_parameters
from . import style
from .data import FeatureSlice, RowSample, host_targets
from .model import CONSTRAINTS, DrawnModel

TINT, MARGIN_TINT = 0.26, 0.11
MAX_LISTED_CLASSES = 32
# The grid of labels is halved along the borders until it has at least this many points a side.
FINE = 700

Box = list[tuple[float, float]]  # the limits of each axis


def decision_regions(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    features: Sequence[int | str] = (0, 1),
    at: Any = None,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    margins: bool = True,
    support: bool = True,
    largest: float = 0.1,
    max_rows: int | None = 2000,
    resolution: int = 200,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw a model's regions, boundary and margins over two features, and the rows on top.

    Parameters
    ----------
    model : fitted classifier or outlier detector
        It may end a Pipeline or be a search's best estimator.
    X : array, sparse matrix or data frame of shape (n_samples, n_features)
        The rows to draw. The model is evaluated on arrays of this type and device.
    y : array of shape (n_samples,), optional
        The rows' labels; for one class, -1 and 1. Without it rows show their predicted class.
    features : pair of int or str, default=(0, 1)
        The positions or column names of the horizontal and the vertical feature.
    at : dict or array of shape (n_features,), optional
        Where to hold the other features: a whole row, or values by position or name. The default
        is their medians. Rows off this slice may be drawn in a region that is not theirs.
    xlim, ylim : pair of float, optional
        The range to cover. The default is a little more than the rows'.
    margins : bool, default=True
        Whether to draw where the decision value is -1 and +1 or, for one-vs-one, where a class
        beats every other by 1.
    support : bool, default=True
        Whether to ring the rows that are support vectors.
    largest : int or float, default=0.1
        For LS-SVM, where every row has a coefficient, how many of the largest in size to ring;
        below 1, what share.
    max_rows : int or None, default=2000
        Draw a fixed random sample if there are more rows than this.
    resolution : int, default=200
        The number of grid points along each axis.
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
    >>> from gpusvm import SVC, plot
    >>> X, y = make_moons(noise=0.2, random_state=0)
    >>> plot.decision_regions(SVC().fit(X, y), X, y).get_xlabel()
    'Feature 0'
    """
    check_parameters("decision_regions", locals(), CONSTRAINTS)
    drawn, sample = DrawnModel(model), RowSample(X, max_rows)
    if drawn.is_regressor:
        raise TypeError(f"{drawn.name} is a regressor, and has no regions. Use regression_fit.")
    drawn.require_features()
    if sample.n_features < 2:
        raise ValueError("X has one feature, and regions need two. Use decision_values.")
    if np.shape(features) != (2,):
        raise ValueError(f"features must be two positions or column names. Got {features!r}.")
    # The caller's own rows come first, so that the model reports any fault in them.
    codes = drawn.predict_codes(sample.rows)
    if y is not None:
        codes = drawn.codes(host_targets(y, sample.n_rows))[sample.index]
    plane = FeatureSlice(sample, features, at)
    box = [plane.extent(axis, limits, drawn.padding) for axis, limits in enumerate((xlim, ylim))]
    margin_name = drawn.margin_name if margins else None
    # All is evaluated first, so that the model's errors come before there is a figure.
    if drawn.has_one_value:
        values = _on_grid(plane, box, drawn.values, resolution)
        draw = partial(_draw_two_classes, values, margin_name is not None)
    else:
        leads = _on_grid(plane, box, drawn.best_leads, resolution) if margin_name else None
        draw = partial(_draw_classes, _class_grid(drawn, plane, box, resolution), leads)
    ringed = drawn.support_mask(sample, largest) if support else np.zeros(len(codes), bool)

    names = drawn.class_names()
    ax = style.axes(ax, 7.5 if len(names) < style.LEGEND_ROWS - 2 else 9)
    draw(ax, drawn)
    area = style.marker_area(len(codes))
    entries: list[style.Entry] = [
        (style.draw_rows(ax, plane.points[codes == code], drawn.style_index(code), area), name)
        for code, name in enumerate(names)
    ]
    entries = entries if len(names) <= MAX_LISTED_CLASSES else []
    entries.append((style.line_sample(style.BOUNDARY), "Boundary"))
    if margin_name:
        entries.append((style.line_sample(style.MARGIN), margin_name))
    entries += style.draw_rings(ax, plane.points[ringed], area, drawn.support_name)
    ax.set(xlim=box[0], ylim=box[1])
    style.label_axes(ax, *map(sample.name, plane.free))
    if legend:
        style.add_legend(ax, entries, plane.notes() + ["Rows as predicted"] * (y is None))
    return ax


class _Grid(NamedTuple):
    """Values at the points of a grid, with a row for each vertical position."""

    xs: np.ndarray
    ys: np.ndarray
    values: np.ndarray

    def fill(self, ax: Axes, low: float, high: float, shade: tuple[Any, float], name: str) -> None:
        ax.contourf(*self, [low, high], colors=[to_rgba(*shade)], zorder=0).set_gid(name)

    def outline(self, ax: Axes, level: float, name: str, weight: float = 1.0) -> None:
        line, zorder = (style.BOUNDARY, 4.2) if name == "boundary" else (style.MARGIN, 2)
        if self.values.min() < level < self.values.max():
            lines = ax.contour(
                *self, [level], colors=[style.line_colour()], linestyles=line["linestyle"]
            )
            lines.set(linewidth=line["linewidth"] * weight, zorder=zorder, gid=name)


def _on_grid(plane: FeatureSlice, box: Box, function: Any, size: int) -> _Grid:
    xs, ys = (np.linspace(*limits, size) for limits in box)
    points = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    return _Grid(xs, ys, plane.map(function, points).reshape(size, size).astype(np.float64))


def _class_grid(drawn: DrawnModel, plane: FeatureSlice, box: Box, size: int) -> _Grid:
    """The predicted classes. The step is halved repeatedly, but only where neighbours differ."""
    xs, ys, codes = _on_grid(plane, box, drawn.predict_codes, size)
    codes = codes.astype(np.int32)
    while len(codes) < FINE:
        codes = codes.repeat(2, axis=0).repeat(2, axis=1)[:-1, :-1]
        xs, ys = (np.linspace(*limits, len(codes)) for limits in box)
        on_border = ndimage.maximum_filter(codes, 3) != ndimage.minimum_filter(codes, 3)
        on_border[::2, ::2] = False
        rows, columns = np.nonzero(on_border)
        if len(rows):
            points = np.column_stack([xs[columns], ys[rows]])
            codes[on_border] = plane.map(drawn.predict_codes, points)
    return _Grid(xs, ys, codes)


def _draw_two_classes(grid: _Grid, margins: bool, ax: Axes, drawn: DrawnModel) -> None:
    """Two classes, or inliers and outliers, by the sign of one decision value."""
    for code, sign in enumerate((-1, 1)):
        side, name = grid._replace(values=sign * grid.values), f"region {code}"
        colour = style.colour(drawn.style_index(code))
        if margins:
            side.fill(ax, 0, 1, (colour, MARGIN_TINT), name)
            side.outline(ax, 1, "margin")
        tint = MARGIN_TINT if drawn.is_one_class and code == 0 else TINT
        side.fill(ax, int(margins), np.abs(grid.values).max() + 2, (colour, tint), name)
    grid.outline(ax, 0, "boundary")


def _draw_classes(grid: _Grid, leads: _Grid | None, ax: Axes, drawn: DrawnModel) -> None:
    """Any number of classes. The regions are those of `predict`, ties included."""
    names, (xs, ys, codes) = drawn.class_names(prefix=""), grid
    crowded = len(names) > len(style.COLOURS)
    for code, spans in enumerate(ndimage.find_objects(codes + 1)):
        if spans is None:
            continue
        rows, columns = (slice(max(span.start - 1, 0), span.stop + 1) for span in spans)
        inside = _Grid(xs[columns], ys[rows], 1.0 * (codes[rows, columns] == code))
        inside.fill(ax, 0.5, 2, (style.colour(drawn.style_index(code)), TINT), f"region {code}")
        inside.outline(ax, 0.5, "boundary", 0.6 if crowded else 0.85)
        if crowded:
            _name_region(ax, inside, names[code])
    if leads is not None:
        # A translucent layer of the background colour makes the margin paler.
        overlay = ax.get_facecolor(), 1 - MARGIN_TINT / TINT
        leads.fill(ax, min(leads.values.min(), 0) - 1, 1, overlay, "veil")
        leads.outline(ax, 1, "margin", 0.7 if crowded else 1)


def _name_region(ax: Axes, inside: _Grid, name: str) -> None:
    """Colours repeat, so write the name as far from the border as can be, if there is room."""
    step = 4
    depth = ndimage.distance_transform_edt(np.pad(inside.values[::step, ::step], 1))[1:-1, 1:-1]
    if step * depth.max() < 0.014 * FINE:
        return
    row, column = np.unravel_index(depth.argmax(), depth.shape)
    x, y = inside.xs[step * column], inside.ys[step * row]
    text = ax.text(x, y, "", ha="center", va="center")
    halo = patheffects.withStroke(linewidth=2.5, foreground=ax.get_facecolor())
    text.set(fontsize="small", fontweight="bold", zorder=4.5, path_effects=[halo], clip_on=True)
    style.as_text(text, name)
