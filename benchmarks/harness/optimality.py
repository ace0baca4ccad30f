"""How well a fitted RBF model solves its problem, recomputed in float64 without gpusvm.

Only public attributes are read, so the same code judges every library. Arrays are NumPy or CuPy.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import scipy.sparse
from array_api_compat import array_namespace

from .baselines import TiledRbf
from .datasets import to_host

CHECKED_ROWS = 256
AT_BOUND = 1e-6  # relative; some libraries round their coefficients to float32


def rbf_matmul(X: Any, Y: Any, V: np.ndarray, gamma: float) -> np.ndarray:
    """``exp(-gamma |x - y|^2) @ V`` in float64; V and the result are on the host."""
    xp = array_namespace(X)
    X, Y, V = (xp.asarray(array, dtype=xp.float64) for array in (X, Y, V))
    return to_host(TiledRbf(Y, V, gamma)(X))


def product_error(values: Any, X: Any, Y: Any, v: Any, gamma: float, bias: Any = 0.0) -> float:
    """The worst error of ``K(X, Y) @ v + bias`` on the first rows, over ``sum |v| + |bias|``."""
    values, v = values[:CHECKED_ROWS], to_host(v).astype(np.float64)
    values = values.cpu().numpy() if hasattr(values, "cpu") else to_host(values)
    exact = rbf_matmul(X[:CHECKED_ROWS], Y, v[:, None], gamma).ravel() + bias
    return float(np.abs(values.ravel() - exact).max() / (np.abs(v).sum() + np.abs(bias).sum()))


def default_gamma(X: Any) -> float:
    """What ``gamma="scale"`` stands for."""
    X = X.astype("float64")
    variance = X.multiply(X).mean() - X.mean() ** 2 if scipy.sparse.issparse(X) else X.var()
    return 1 / (X.shape[1] * float(variance))


def kkt_gap(form: str, model: Any, X: Any, y: Any) -> float:
    """The largest KKT gap over the model's problems, in the units of LIBSVM's `tol`."""
    y, support, coef = to_host(y), to_host(model.support_), to_host(model.dual_coef_)
    coef = np.asarray(coef.toarray() if scipy.sparse.issparse(coef) else coef, np.float64)
    gamma = default_gamma(X) if model.gamma == "scale" else model.gamma
    if form in ("SVC", "NuSVC"):
        return _classifier_gap(form, model, X, y, support, np.abs(coef), gamma)
    c = np.zeros(len(y))
    c[support] = coef[0]
    values = _values(X, support, coef.T, gamma)[:, 0]
    if form == "OneClassSVM":
        return _gap(c, values, 0.0, 1.0)
    # Regression has two variables a row: the positive and the negative part of its coefficient.
    epsilon = model.epsilon if form == "SVR" else 0.0
    sign = np.repeat([1.0, -1.0], len(y))
    alpha = np.concatenate([np.maximum(c, 0), np.maximum(-c, 0)])
    gradient = np.tile(values - y, 2) + sign * epsilon
    return _signed_gap(sign, alpha, gradient, model.C, per_sign=form == "NuSVR")


def lssvm_residual(model: Any, X: Any, targets: np.ndarray) -> float:
    """The relative residual of ``(K + I / C) a + b = y``, on at most 100,000 evenly spaced rows."""
    alpha = np.asarray(to_host(model.dual_coef_), np.float64)
    alpha = alpha.reshape(len(targets), -1) if len(alpha) == len(targets) else alpha.T
    rows = slice(None, None, -(-len(targets) // 100_000))
    values = rbf_matmul(X[rows], X, alpha, default_gamma(X)) + to_host(model.intercept_)
    wanted = targets.reshape(alpha.shape)[rows]
    return float(np.linalg.norm(values + alpha[rows] / model.C - wanted) / np.linalg.norm(wanted))


def _classifier_gap(
    form: str, model: Any, X: Any, y: Any, support: Any, alphas: Any, gamma: float
) -> float:
    classes, codes = np.unique(y, return_inverse=True)
    # Row j of dual_coef_ holds each vector's coefficient against the j-th of the other classes.
    every = np.zeros((len(y), len(classes) - 1))
    every[support] = alphas.T
    members = [support[codes[support] == k] for k in range(len(classes))]
    sums = [_values(X, vectors, every[vectors], gamma) for vectors in members]
    gaps = []
    for i, j in itertools.combinations(range(len(classes)), 2):
        rows = np.flatnonzero((codes == i) | (codes == j))
        sign = np.where(codes[rows] == i, 1.0, -1.0)
        alpha = np.where(sign > 0, every[rows, j - 1], every[rows, i])
        values = sums[i][rows, j - 1] - sums[j][rows, i]
        if form == "SVC":
            gaps.append(_signed_gap(sign, alpha, values - sign, model.C, per_sign=False))
        else:
            # Undo LIBSVM's rescaling, before which the coefficients add up to nu times their count.
            scale = model.nu * len(rows) / alpha.sum()
            gaps.append(_signed_gap(sign, alpha * scale, values * scale, 1.0, per_sign=True))
    return max(gaps)


def _values(X: Any, support: np.ndarray, V: np.ndarray, gamma: float) -> np.ndarray:
    if not scipy.sparse.issparse(X):
        return rbf_matmul(X, X[array_namespace(X).asarray(support)], V, gamma)
    if X.shape[1] <= 1000:
        return _values(X.toarray(), support, V, gamma)
    X = X.astype(np.float64)
    norms, Y = np.asarray(X.multiply(X).sum(axis=1)), X[support].T.tocsr()
    strips = [slice(start, start + 1000) for start in range(0, X.shape[0], 1000)]
    distances = (norms[s] + norms[support].T - 2 * (X[s] @ Y).toarray() for s in strips)
    return np.concatenate([np.exp(-gamma * block) @ V for block in distances])


def _signed_gap(sign: Any, alpha: Any, gradient: Any, C: float, per_sign: bool) -> float:
    lower, upper = np.minimum(sign * C, 0), np.maximum(sign * C, 0)
    groups = [sign > 0, sign < 0] if per_sign else [slice(None)]
    return max(_gap((sign * alpha)[g], gradient[g], lower[g], upper[g]) for g in groups)


def _gap(c: Any, gradient: Any, lower: Any, upper: Any) -> float:
    can_fall, can_rise = c > lower * (1 - AT_BOUND), c < upper * (1 - AT_BOUND)
    gap = gradient[can_fall].max(initial=-np.inf) - gradient[can_rise].min(initial=np.inf)
    return max(0.0, float(gap))
