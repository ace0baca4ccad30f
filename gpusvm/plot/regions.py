"""Decision regions in the plane of two features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from scipy import ndimage

from ..estimators.parameters import check_parameters
from . import style
from .data import Slice, Table, host_targets
from .subject import CONSTRAINTS, Subject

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
    subject, table = Subject(model), Table(X, max_rows)
    _check_drawable(subject, table, features)
    # Predicting the caller's own rows lets the model word any complaint about them.
    codes = subject.predict_codes(table.rows)
    if y is not None:
        codes = subject.codes(host_targets(y, table.n_rows))[table.index]
    plane = Slice(table, features, at)
    box = [plane.extent(axis, limits, subject.padding) for axis, limits in enumerate((xlim, ylim))]
    margin_name = subject.margin_name if margins else None
    kind = _Halves if subject.has_one_value else _Territories
    regions = kind(subject, plane, box, resolution, margin_name is not None)
    ringed = subject.supporting(table, largest) if support else np.zeros(len(codes), bool)

    names = subject.class_names()
    ax = style.axes(ax, 7.5 if len(names) < style.LEGEND_ROWS - 2 else 9)
    regions.draw(ax)
    area = style.marker_area(len(codes))
    entries: list[style.Entry] = [
        (style.draw_rows(ax, plane.points[codes == code], subject.look(code), area), name)
        for code, name in enumerate(names)
    ]
    entries = entries if len(names) <= MAX_LISTED_CLASSES else []
    entries.append((style.line_sample(style.BOUNDARY), "Boundary"))
    if margin_name:
        entries.append((style.line_sample(style.MARGIN), margin_name))
    entries += style.draw_rings(ax, plane.points[ringed], area, subject.support_name)
    ax.set(xlim=box[0], ylim=box[1])
    style.label_axes(ax, *map(table.name, plane.free))
    if legend:
        style.add_legend(ax, entries, plane.notes() + ["Rows as predicted"] * (y is None))
    return ax


def _check_drawable(subject: Subject, table: Table, features: Any) -> None:
    if subject.is_regressor:
        raise TypeError(f"{subject.name} is a regressor, and has no regions. Use regression_fit.")
    subject.require_features()
    if table.n_features < 2:
        raise ValueError("X has one feature, and regions need two. Use decision_values.")
    if np.shape(features) != (2,):
        raise ValueError(f"features must be two positions or column names. Got {features!r}.")


class _Field(NamedTuple):
    """Values over a grid, with a row for each step up."""

    across: np.ndarray
    up: np.ndarray
    values: np.ndarray

    def fill(self, ax: Axes, low: float, high: float, shade: Any, name: str) -> None:
        ax.contourf(*self, [low, high], colors=[shade], zorder=0).set_gid(name)

    def trace(self, ax: Axes, level: float, name: str, weight: float = 1.0) -> None:
        line, zorder = (style.BOUNDARY, 4.2) if name == "boundary" else (style.MARGIN, 2)
        if self.values.min() < level < self.values.max():
            look = {"linestyles": line["linestyle"], "linewidths": line["linewidth"] * weight}
            ax.contour(*self, [level], colors=[style.ink()], zorder=zorder, **look).set_gid(name)


class _Regions:
    """Evaluated when made, so that a model's complaint comes before there is a figure."""

    def __init__(self, subject: Subject, plane: Slice, box: Box, size: int, margins: bool) -> None:
        self.subject, self.plane, self.box, self.margins = subject, plane, box, margins
        self._evaluate(size)

    def _evaluate(self, size: int) -> None:
        raise NotImplementedError

    def draw(self, ax: Axes) -> None:
        raise NotImplementedError

    def _ticks(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        return np.linspace(*self.box[0], size), np.linspace(*self.box[1], size)

    def _on_grid(self, function: Any, size: int) -> _Field:
        across, up = self._ticks(size)
        points = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
        return _Field(across, up, self.plane.map(function, points).reshape(size, size))

    def _shade(self, code: int, tint: float) -> Any:
        return to_rgba(style.colour(self.subject.look(code)), tint)


class _Halves(_Regions):
    """Two classes, or inside and outside: the sign of one decision value."""

    def _evaluate(self, size: int) -> None:
        self.field = self._on_grid(self.subject.values, size)

    def draw(self, ax: Axes) -> None:
        values = self.field.values.astype(np.float64)
        for code, sign in enumerate((-1, 1)):
            side, name = self.field._replace(values=sign * values), f"region {code}"
            if self.margins:
                side.fill(ax, 0, 1, self._shade(code, MARGIN_TINT), name)
                side.trace(ax, 1, "margin")
            tint = MARGIN_TINT if self.subject.is_one_class and code == 0 else TINT
            side.fill(
                ax, int(self.margins), np.abs(values).max() + 2, self._shade(code, tint), name
            )
        self.field.trace(ax, 0, "boundary")


class _Territories(_Regions):
    """Any number of classes. The regions are those of `predict`, ties included."""

    def _evaluate(self, size: int) -> None:
        self.codes = self._on_grid(self.subject.predict_codes, size).values.astype(np.int32)
        while len(self.codes) < FINE:
            self._refine()
        if self.margins:
            self.lead = self._on_grid(lambda X: self.subject.leads(X).max(axis=1), size)

    def _refine(self) -> None:
        """Halve the grid's step, asking the model only where neighbours differ."""
        codes = self.codes.repeat(2, axis=0).repeat(2, axis=1)[:-1, :-1]
        unsure = ndimage.maximum_filter(codes, 3) != ndimage.minimum_filter(codes, 3)
        unsure[::2, ::2] = False
        rows, columns = np.nonzero(unsure)
        if len(rows):
            across, up = self._ticks(len(codes))
            points = np.column_stack([across[columns], up[rows]])
            codes[unsure] = self.plane.map(self.subject.predict_codes, points)
        self.codes = codes

    def draw(self, ax: Axes) -> None:
        names, (across, up) = self.subject.class_names(prefix=""), self._ticks(len(self.codes))
        crowded = len(names) > len(style.COLOURS)
        for code, spans in enumerate(ndimage.find_objects(self.codes + 1)):
            if spans is None:
                continue
            rows, columns = (slice(max(span.start - 1, 0), span.stop + 1) for span in spans)
            inside = _Field(across[columns], up[rows], 1.0 * (self.codes[rows, columns] == code))
            inside.fill(ax, 0.5, 2, self._shade(code, TINT), f"region {code}")
            inside.trace(ax, 0.5, "boundary", 0.6 if crowded else 0.85)
            if crowded:
                _name_region(ax, inside, names[code])
        if self.margins:
            # A veil of the background colour makes the margin paler, as between two classes.
            veil = to_rgba(ax.get_facecolor(), 1 - MARGIN_TINT / TINT)
            self.lead.fill(ax, min(self.lead.values.min(), 0) - 1, 1, veil, "veil")
            self.lead.trace(ax, 1, "margin", 0.7 if crowded else 1)


def _name_region(ax: Axes, inside: _Field, name: str) -> None:
    """Colours repeat, so write the name at the region's deepest point, if there is room."""
    step = 4
    depth = ndimage.distance_transform_edt(np.pad(inside.values[::step, ::step], 1))[1:-1, 1:-1]
    if step * depth.max() < 0.014 * FINE:
        return
    row, column = np.unravel_index(depth.argmax(), depth.shape)
    text = ax.text(
        inside.across[step * column], inside.up[step * row], "", ha="center", va="center"
    )
    halo = patheffects.withStroke(linewidth=2.5, foreground=ax.get_facecolor())
    text.set(fontsize="small", fontweight="bold", zorder=4.5, path_effects=[halo], clip_on=True)
    style.as_text(text, name)
