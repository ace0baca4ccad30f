"""The caller's rows: a sample of them on the host, and new ones in the same type and place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse

from ..backends import is_sparse
from ..estimators.subsets import subset
from ..inputs.arrays import floating_dtype, from_cuda_interface, is_cudf, to_numpy
from ..inputs.kinds import unwrap
from ..models.arrays import CHUNK_ENTRIES

CHUNK_ROWS = 1 << 14


def host_targets(y: Any, n_rows: int, name: str = "y") -> np.ndarray:
    """Labels or targets on the host; a single column is flattened."""
    y = to_numpy(y)
    if y.shape[:1] != (n_rows,):
        raise ValueError(f"{name} has shape {y.shape}, but there are {n_rows} rows.")
    return y[:, 0] if y.shape[1:] == (1,) else y


class RowSample:
    """At most `max_rows` rows of X. Only they are copied, so X may be large or on a GPU."""

    def __init__(self, X: Any, max_rows: int | None) -> None:
        X = from_cuda_interface(X)
        X = X if hasattr(X, "shape") else np.asarray(X)
        self.X: Any = X
        if len(X.shape) != 2 or 0 in X.shape:
            raise ValueError(
                f"X has shape {tuple(X.shape)}. It needs a row for each sample and a column for "
                "each feature, and at least one of each."
            )
        self.n_rows, self.n_features = X.shape
        self.index, self.rows = np.arange(self.n_rows), X
        if max_rows is not None and max_rows < self.n_rows:
            chosen = np.random.default_rng(0).choice(self.n_rows, max_rows, replace=False)
            self.index = np.sort(chosen)
            self.rows = subset(X, self.index)
        self.names = list(X.columns) if hasattr(X, "columns") else None
        self._host: Any = self.rows if self.names else to_numpy(self.rows)
        if is_cudf(self._host):
            self._host = self._host.to_pandas()
        elif is_sparse(self._host):
            self._host = self._host.tocsc()

    def position(self, feature: Any) -> int:
        """The column that a number or a data frame's name stands for."""
        if isinstance(feature, Integral) and -self.n_features <= int(feature) < self.n_features:
            return int(feature) % self.n_features
        if self.names and feature in self.names:
            return self.names.index(feature)
        names = f", or one of {self.names[:20]}" if self.names else ""
        raise ValueError(
            f"X has no feature {feature!r}. Give a position from 0 to {self.n_features - 1}{names}."
        )

    def name(self, position: int) -> str:
        name = self.names[position] if self.names else position
        return name if isinstance(name, str) else f"Feature {name}"

    def column(self, position: int) -> np.ndarray:
        if self.names:
            return np.asarray(self._host[self.names[position]])
        if is_sparse(self._host):
            return self._host[:, [position]].toarray()[:, 0]
        return self._host[:, position]

    def coordinates(self, position: int) -> np.ndarray:
        """A column to draw along an axis."""
        try:
            values = self.column(position).astype(np.float64)
        except (TypeError, ValueError):
            values = np.array([np.nan])
        if not np.isfinite(values).any():
            raise ValueError(
                f"{self.name(position)!r} does not hold finite numbers, so it cannot be an axis. "
                "Choose another feature."
            )
        return values

    def typical_row(self) -> np.ndarray:
        """Each feature's median, which is always one of its values, or else its commonest value."""
        if not is_sparse(self._host):
            typical = [_typical(self.column(position)) for position in range(self.n_features)]
            return np.array(typical, object)
        row = np.zeros(self.n_features, object)
        for position in np.flatnonzero(2 * np.diff(self._host.indptr) >= len(self.index)).tolist():
            row[position] = _typical(self.column(position))
        return row

    def notes(self) -> list[str]:
        sampled = len(self.index) < self.n_rows
        return [f"{len(self.index):,} of {self.n_rows:,} rows"] if sampled else []


def _typical(column: np.ndarray) -> Any:
    if column.dtype.kind not in "iuf":
        return Counter(column.tolist()).most_common(1)[0][0]
    known = np.sort(column[~np.isnan(column)])
    return known[(len(known) - 1) // 2] if len(known) else np.nan


class FeatureSlice:
    """The line or plane through feature space along which some features vary."""

    def __init__(self, sample: RowSample, features: Sequence[Any], at: Any) -> None:
        self.sample, self.free = sample, [sample.position(feature) for feature in features]
        if len(set(self.free)) < len(self.free):
            raise ValueError(f"features must be two different features. Got {features!r}.")
        self.points = np.column_stack([sample.coordinates(position) for position in self.free])
        self.is_whole = len(self.free) == sample.n_features
        self._held = "at their medians" if at is None else "held fixed"
        if at is None or isinstance(at, Mapping):
            self._row = sample.typical_row()
            for feature, value in (at or {}).items():
                if np.size(to_numpy(value)) != 1:
                    raise ValueError(f"at needs one value for feature {feature!r}. Got {value!r}.")
                self._row[sample.position(feature)] = to_numpy(value).item()
        else:
            at = to_numpy(at)
            self._row = (at.toarray() if is_sparse(at) else at).astype(object).ravel()
            if len(self._row) != sample.n_features:
                raise ValueError(
                    f"at has {len(self._row)} values, but X has {sample.n_features} features. "
                    "Give a whole row, or a dict of some features' values."
                )

    def notes(self) -> list[str]:
        return self.sample.notes() + ([] if self.is_whole else [f"Other features {self._held}"])

    def extent(self, axis: int, limits: Any, padding: float) -> tuple[float, float]:
        """The caller's limits, or the range of the rows and a share of it more on each side."""
        if limits is None:
            values = self.points[np.isfinite(self.points[:, axis]), axis]
            low, high = values.min(), values.max()
            if low == high:
                half = max(abs(low), 1.0) / 2
                return low - half * (padding > 0), high + half
            return low - padding * (high - low), high + padding * (high - low)
        if np.shape(limits) != (2,) or not -np.inf < limits[0] < limits[1] < np.inf:
            raise ValueError(f"Limits must be (low, high), finite and ascending. Got {limits!r}.")
        return float(limits[0]), float(limits[1])

    def map(self, function: Callable[[Any], np.ndarray], points: np.ndarray) -> np.ndarray:
        """`function` of the rows at these coordinates, made a few at a time."""
        sparse = is_sparse(self.sample.X)
        width = np.count_nonzero(self._row) + 2 if sparse else self.sample.n_features
        step = int(np.clip(CHUNK_ENTRIES // width, 1, CHUNK_ROWS))
        chunks = (points[start : start + step] for start in range(0, len(points), step))
        return np.concatenate([function(self._rows(chunk)) for chunk in chunks])

    def _rows(self, points: np.ndarray) -> Any:
        sample, n_points = self.sample, len(points)
        if sample.names:
            columns = [np.full(n_points, value) for value in self._row]
            for position, values in zip(self.free, points.T, strict=True):
                columns[position] = values
            return type(sample.X)(dict(zip(sample.names, columns, strict=True)))
        dtype = sample._host.dtype
        row = self._row.astype(object if dtype.kind in "OU" else floating_dtype(dtype))
        row[self.free] = 1
        stored = np.flatnonzero(row) if is_sparse(sample.X) else np.arange(len(row))
        rows: Any = np.tile(row[stored], (n_points, 1))
        rows[:, np.searchsorted(stored, self.free)] = points
        if is_sparse(sample.X):
            layout = np.tile(stored, n_points), np.arange(n_points + 1) * len(stored)
            rows = scipy.sparse.csr_matrix((rows.ravel(), *layout), (n_points, len(row)))
        return unwrap(sample.rows)[1].restore(rows)
