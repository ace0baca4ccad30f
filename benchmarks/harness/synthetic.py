"""Generated data that resembles users'. With no classes, the target is a real number.

Dense rows are drawn on the run's device, as the host would take longer than the fit.
"""

from __future__ import annotations

from typing import Any

import joblib
import numpy as np
import scipy.sparse

from .cases import Settings

HIDDEN = 64  # dimensions of the space that embeddings lie near


def embeddings(n_rows: int, n_features: int, n_classes: int, settings: Settings) -> tuple[Any, Any]:
    """Unit rows, as a neural network gives: a cluster for each class, seen through a linear map."""
    xp, normal = settings.xp, _normal(settings)
    cluster = xp.arange(n_rows) % max(n_classes, 1)
    hidden = normal(max(n_classes, 1), HIDDEN)[cluster] + 1.3 * normal(n_rows, HIDDEN)
    X = hidden @ normal(HIDDEN, n_features) / HIDDEN**0.5 + 0.3 * normal(n_rows, n_features)
    X /= xp.sqrt((X * X).sum(axis=1, keepdims=True))
    target = xp.sin(hidden[:, 0]) + hidden[:, 1] * hidden[:, 2] / 4 + 0.3 * normal(n_rows)
    return X, cluster if n_classes else target


def overlap(n_rows: int, n_features: int, n_classes: int, settings: Settings) -> tuple[Any, Any]:
    """Normal columns. The target is the first in much noise: no model gets over 69% of signs."""
    normal = _normal(settings)
    X = normal(n_rows, n_features)
    target = X[:, 0] + 1.5 * normal(n_rows)
    return X, (target > 0).astype("int64") if n_classes else target


def table(n_rows: int, n_features: int, n_classes: int, settings: Settings) -> tuple[Any, Any]:
    """Independent normal columns, of which four set the target. Its sign gives two classes."""
    normal = _normal(settings)
    X = normal(n_rows, n_features)
    target = settings.xp.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + X[:, 3] / 2 + 0.3 * normal(n_rows)
    return X, (target > 0).astype("int64") if n_classes else target


def text(n_rows: int, n_features: int, n_classes: int, settings: Settings) -> tuple[Any, Any]:
    """Sparse rows of 50 words, with a noisy linear target. Its median splits classes."""
    X, target = joblib.Memory(settings.scratch, verbose=0).cache(_documents)(n_rows, n_features)
    return X, (target > np.median(target)).astype("int64") if n_classes else target


def _documents(n_rows: int, n_features: int, words: int = 50) -> tuple[Any, np.ndarray]:
    random = np.random.default_rng(0)
    # The power makes the first words far more common than the last.
    columns = (n_features * random.random((n_rows, words), "float32") ** 4).astype("int32")
    columns.sort(axis=1)
    parts = np.full(columns.size, words**-0.5), columns.ravel(), np.arange(n_rows + 1) * words
    X = scipy.sparse.csr_matrix(parts, (n_rows, n_features))
    X.sum_duplicates()
    return X, X @ random.standard_normal(n_features) + 0.3 * random.standard_normal(n_rows)


def _normal(settings: Settings) -> Any:
    random = settings.xp.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, dtype="float32")
