"""Decision regions in the plane of two features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
    regions = (_Halves if subject.has_one_value else _Territories)(subject, plane, box)
    regions.evaluate(resolution, margin_name is not None)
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


class _Regions:
    """Values over a grid, whose rows run along the vertical axis."""

    def __init__(self, subject: Subject, plane: Slice, box: list[tuple[float, float]]) -> None:
        self.subject, self.plane, self.box = subject, plane, box

    def _ticks(self, size: int) -> list[np.ndarray]:
        return [np.linspace(*limits, size) for limits in self.box]

    def _on_grid(self, function: Any, size: int) -> np.ndarray:
        points = np.stack(np.meshgrid(*self._ticks(size)), axis=-1).reshape(-1, 2)
        return self.plane.map(function, points).reshape(size, size)

    def _fill(self, ax: Axes, field: np.ndarray, band: Any, code: int, tint: float) -> None:
        shade = to_rgba(style.colour(self.subject.look(code)), tint)
        ticks = self._ticks(len(field))
        ax.contourf(*ticks, field, band, colors=[shade], zorder=0).set_gid(f"region {code}")

    def _trace(
        self, ax: Axes, field: np.ndarray, level: float, name: str, width: float = 1
    ) -> None:
        line = style.BOUNDARY if name == "boundary" else style.MARGIN
        if field.min() < level < field.max():
            ax.contour(
                *self._ticks(len(field)),
                field,
                [level],
                colors=[style.ink()],
                linestyles=line["linestyle"],
                linewidths=line["linewidth"] * width,
                zorder=4.2 if name == "boundary" else 2,
            ).set_gid(name)


class _Halves(_Regions):
    """Two classes, or inside and outside: the sign of one decision value."""

    def evaluate(self, resolution: int, margins: bool) -> None:
        self.values = self._on_grid(self.subject.values, resolution).astype(np.float64)
        self.margins = margins

    def draw(self, ax: Axes) -> None:
        beyond = 2 * np.abs(self.values).max() + 2
        for code, field in enumerate((-self.values, self.values)):
            if self.margins:
                self._fill(ax, field, [0, 1], code, MARGIN_TINT)
                self._trace(ax, field, 1, "margin")
            tint = MARGIN_TINT if self.subject.is_one_class and code == 0 else TINT
            self._fill(ax, field, [int(self.margins), beyond], code, tint)
        self._trace(ax, self.values, 0, "boundary")


class _Territories(_Regions):
    """Any number of classes. The regions are those of `predict`, ties included."""

    def evaluate(self, resolution: int, margins: bool) -> None:
        subject = self.subject
        self.codes = self._on_grid(subject.predict_codes, resolution)
        while len(self.codes) < FINE:
            self._refine()
        self.lead = None
        if margins:
            self.lead = self._on_grid(lambda X: subject.leads(X).max(axis=1), resolution)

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
        names = self.subject.class_names(prefix="")
        crowded = len(names) > len(style.COLOURS)
        for code in np.unique(self.codes):
            inside = (self.codes == code).astype(np.float32)
            self._fill(ax, inside, [0.5, 2], code, TINT)
            self._trace(ax, inside, 0.5, "boundary", 0.6 if crowded else 0.85)
            if crowded:
                self._name_region(ax, inside, names[code])
        if self.lead is not None:
            self._trace(ax, self.lead, 1, "margin", 0.7 if crowded else 1)
            # A veil of the background colour makes the margin paler, as between two classes.
            veil = to_rgba(ax.get_facecolor(), 1 - MARGIN_TINT / TINT)
            band = [min(self.lead.min(), 0) - 1, 1]
            ax.contourf(*self._ticks(len(self.lead)), self.lead, band, colors=[veil], zorder=0.5)

    def _name_region(self, ax: Axes, inside: np.ndarray, name: str) -> None:
        """Colours repeat, so write the name at the region's deepest point, if there is room."""
        step = 4
        depth = ndimage.distance_transform_edt(np.pad(inside[::step, ::step], 1))[1:-1, 1:-1]
        if depth.max() < 0.012 * len(depth):
            return
        row, column = np.unravel_index(depth.argmax(), depth.shape)
        across, up = self._ticks(len(inside))
        text = ax.text(across[step * column], up[step * row], "", ha="center", va="center")
        halo = patheffects.withStroke(linewidth=2.5, foreground=ax.get_facecolor())
        text.set(fontsize="small", fontweight="bold", zorder=4.5, path_effects=[halo], clip_on=True)
        style.as_text(text, name)
