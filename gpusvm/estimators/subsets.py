"""Taking rows from anything that a caller may pass as X."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from ..backends import backend_of, is_sparse
from ..inputs.arrays import is_cudf, is_exotic, is_foreign
from ..inputs.kinds import unwrap
from ..models.arrays import take_rows


def subset(X: Any, rows: np.ndarray, columns: np.ndarray | None = None) -> Any:
    """The rows at these host indices, in X's own type and on its device. None stays None."""
    if X is None:
        return None
    if is_sparse(X):
        X = X.tocsr()
    if is_cudf(X):
        return X.iloc[rows] if columns is None else X.iloc[rows, columns]
    if not is_foreign(X):
        X = _safe_indexing(X, rows)
        return X if columns is None else _safe_indexing(X, columns, axis=1)
    if is_exotic(X):  # such as bfloat16, which borrowing would widen
        return X[rows] if columns is None else X[rows][:, columns]
    borrowed, kind = unwrap(X)
    backend = backend_of(borrowed)
    with kind.computing(backend):
        part = take_rows(borrowed, rows, backend)
        if columns is not None:
            part = backend.xp.take(part, backend.asarray(columns), axis=1)
        return kind.restore(part)
