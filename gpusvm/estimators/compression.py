"""The public `compress`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import csr_matrix

from ..backends import cpu_backend, is_sparse
from ..inputs.arrays import to_numpy
from ..models.fitted import FittedModel, with_n_features
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from ..models.steps import Scaling
from ..training import compression
from ..training.imitation import Imitation
from .conversion import own_last_step
from .lookup import estimator_of, fitted_of
from .parameters import NONE, Constraints, Integer, Number, Options, check_parameters
from .pipelines import transformed, with_last_step, with_steps

T = TypeVar("T")

DEFAULT_AGREEMENT = 0.99
_ALLOWED: Constraints = {
    "method": [Options("prune", "fourier", "table")],
    "size": [Integer(1), Number(0.0, 1.0, closed="neither"), NONE],
    "agreement": [Number(0.0, 1.0, closed="right"), NONE],
    "validation_fraction": [Number(0.0, 1.0, closed="neither")],
    "random_state": [Integer(0)],
}


def compress(
    model: T,
    X: Any,
    method: str = "prune",
    *,
    size: float | None = None,
    agreement: float | None = None,
    levels: Sequence[Any] | None = None,
    validation_fraction: float = 0.2,
    random_state: int = 0,
) -> T:
    """Return a smaller, faster model that imitates a fitted one.

    Parameters
    ----------
    model : fitted estimator
        Or a Pipeline that ends in one; a search stands for its best estimator. It is not changed.
    X : array or sparse matrix of shape (n_samples, n_features)
        Rows like those that will be predicted. They need no labels. A Pipeline takes them raw.
    method : {"prune", "fourier", "table"}, default="prune"
        "prune" keeps some support vectors and refits their coefficients and the intercept.
        "fourier" replaces an RBF or laplacian kernel with random cosine features. "table" stores
        the decision values at every combination of the features' levels.
    size : int or float, optional
        The number of vectors or cosines, or below 1 their share of the model's support vectors.
        With `agreement`, it is the upper limit.
    agreement : float, optional
        Find the smallest model that reaches this agreement. Without `size`, the default is 0.99.
    levels : sequence of arrays, optional
        For "table", the values that each feature can take. The default is those that occur in X.
        A Pipeline takes them raw, and only if its other steps are scalers.
    validation_fraction : float, default=0.2
        The share of each class's rows that is held out of the fit, to measure agreement on.
    random_state : int, default=0
        The seed of the split and of the cosines.

    Returns
    -------
    estimator
        A fitted gpusvm estimator of the model's class, or a copy of the Pipeline that ends in one.
        The estimator's ``agreement_`` is the share of rows that keep their label, in the class
        where that is lowest. It is lower still if probabilities move: at 0.99, by at most 0.01 on
        average in each class, and 0.05 in any row. For a regressor it is R² against the model's
        predictions, for the worst target. With several labels, the rows with and without each one
        count as classes.

    Examples
    --------
    >>> import gpusvm
    >>> from sklearn.datasets import make_moons
    >>> X, y = make_moons(2000, noise=0.3, random_state=0)
    >>> model = gpusvm.SVC().fit(X, y)
    >>> small = gpusvm.compress(model, X, size=20)
    >>> len(small.support_), small.agreement_ > 0.98
    (20, True)
    """
    check_parameters("compress", locals(), _ALLOWED)
    original = fitted_of(last := own_last_step(model))
    _check_method(original, method, size is not None or agreement is not None, levels is not None)
    rows, sparse = last._query(transformed(model, X)), is_sparse(X)
    if rows.shape[0] < 2:
        raise ValueError("compress needs at least two rows: one to fit, and one to hold out.")
    backend = rows.backend if rows.backend.has_float64 else cpu_backend()
    if original.n_features is None:
        original = with_n_features(original, rows.shape[1], may_cut=True)
    with backend.activated():
        X = to_numpy(rows.whole())
        task = Imitation(original, X, backend, validation_fraction, random_state, method != "table")
        if method == "table":
            axes = compression.observed_levels(X) if levels is None else _axes(levels, X.shape[1])
            if levels is not None:
                axes = _scaled_axes(axes, original, model, X.dtype, sparse)
            small: Any = compression.tabulate(task, axes)
            reached = task.agreement(small)
        else:
            small, reached = _shrink(task, method, size, agreement)
    kept = ("target_dtype", "shape_fit", "class_weight", "target_is_2d", "sparse_target", "offset")
    details = {key: value for key, value in original.details.items() if key in kept}
    if original.rule == "one-class" and hasattr(original.model, "intercept") and method == "table":
        details["offset"] = -float(original.model.intercept[0])  # a table has no intercept
    # Scaled rows lie on a table's grid only in the dtype that its levels were scaled in.
    dtype = X.dtype if method == "table" and last is not model else original.input_dtype
    details |= {"agreement": reached, "input_dtype": dtype.name}
    compressed = replace(original, model=small, details=details, history={})
    return with_last_step(model, estimator_of(compressed).set_params(device=last.device))


def _check_method(original: FittedModel, method: str, has_size: bool, has_levels: bool) -> None:
    model, kernel = original.model, original.kernel_name
    if has_levels if method != "table" else has_size:
        raise ValueError("levels goes with method='table', and size and agreement with the others.")
    if kernel == "precomputed":
        raise ValueError("A model with a precomputed kernel has no vectors to compress.")
    if isinstance(model, LinearModel):
        raise ValueError(
            f"A {original.estimator} is one weight for each feature, and no method is smaller or "
            "faster than that. To drop features, fit with the L1 penalty."
        )
    has_vectors = isinstance(model, KernelModel) and len(model.coef)
    if method != "table" and (not has_vectors or original.details.get("solver") == "primal"):
        raise ValueError(
            f"method={method!r} needs support vectors, and this {original.estimator} has none. "
            "Only method='table' applies to it."
        )
    if method == "fourier" and kernel not in ("rbf", "laplacian"):
        raise ValueError(
            f"method='fourier' needs the rbf or laplacian kernel, not {kernel!r}. "
            "Use method='prune'."
        )


def _axes(levels: Sequence[Any], n_features: int) -> list[np.ndarray]:
    axes = [np.unique(np.asarray(to_numpy(axis), np.float64)) for axis in levels]
    if len(axes) != n_features or not all(len(axis) and np.isfinite(axis).all() for axis in axes):
        raise ValueError(f"levels must list some finite values for each of {n_features} features.")
    return axes


def _scaled_axes(
    axes: list[np.ndarray], original: FittedModel, model: Any, dtype: np.dtype, sparse: bool
) -> list[np.ndarray]:
    """The levels as a Pipeline's last step receives them."""
    try:
        scalers = with_steps(original, model).scalers
    except ValueError as error:
        raise ValueError(
            "levels needs a Pipeline whose other steps are all scikit-learn's own scalers. Leave "
            "it out, and pass an X in which every level occurs."
        ) from error
    if not scalers:
        return axes
    grid = np.column_stack([np.resize(axis, max(map(len, axes))) for axis in axes]).astype(dtype)
    # scikit-learn multiplies sparse rows by a reciprocal, which rounds otherwise.
    if sparse:
        return _axes(list(transformed(model, csr_matrix(grid)).toarray().T), len(axes))
    return _axes(list(Scaling(scalers, dtype)(grid).T), len(axes))


def _shrink(
    task: Imitation, method: str, size: float | None, wanted: float | None
) -> tuple[Any, float]:
    n_vectors = len(task.original.model.coef)  # type: ignore[union-attr]
    build = (compression.pruner if method == "prune" else compression.fourier_fitter)(task)
    limit = n_vectors if size is None else max(int(size * n_vectors if size < 1 else size), 1)
    advice = "Allow a larger size" + (" or use method='prune'" if method == "fourier" else "")
    if size is not None and wanted is None:
        if (reached := task.agreement(model := build(limit))) == 0:
            fault = f"At a size of {limit}, one class loses the label of every row that was tried"
            warnings.warn(f"{fault}. {advice}, or pass agreement instead.", stacklevel=3)
        return model, reached
    wanted = wanted or DEFAULT_AGREEMENT
    model, reached = compression.smallest_agreeing(task, build, limit, wanted)
    if reached < wanted:
        fault = f"The agreement is {reached:.4f} at a size of {limit}, short of {wanted:g}"
        warnings.warn(f"{fault}. {advice}, or pass more rows.", stacklevel=3)
    return model, reached
