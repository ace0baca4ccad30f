"""What the tests of the kernel SVMs check a fitted estimator with. Nothing here calls gpusvm."""

from itertools import combinations

import numpy as np
from helpers import kernel_oracle, to_dense, to_host

NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def outputs(model, X):
    """Decision values, or a regressor's predictions, on the host."""
    return to_host(getattr(model, "decision_function", model.predict)(X))


def row_coefficients(model, n_rows):
    """`dual_coef_` with a row for every training row."""
    table = np.zeros((n_rows, model.dual_coef_.shape[0]))
    table[to_host(model.support_)] = to_dense(model.dual_coef_).T
    return table


def gram(model, X):
    return kernel_oracle(X, X, model.kernel, model.gamma, model.degree, model.coef0)


def pair_problems(model, y):
    """Each pair's rows, signs and coefficients, with its first class positive."""
    table, k = row_coefficients(model, len(y)), len(np.unique(y))
    for i, j in combinations(range(k), 2):
        rows = np.flatnonzero((y == i) | (y == j))
        coef = np.where(y[rows] == i, table[rows, j - 1], table[rows, i])
        yield rows, np.where(y[rows] == i, 1.0, -1.0), -coef if k == 2 else coef


def gap_of(gradient, coef, bound):
    """The KKT gap of variables between zero and their signed bounds, which they must respect."""
    lower, upper = np.minimum(bound, 0), np.maximum(bound, 0)
    slack = 1e-9 * np.abs(coef).max()
    assert ((lower - slack <= coef) & (coef <= upper + slack)).all()
    above, below = gradient[coef > lower + slack], gradient[coef < upper - slack]
    return above.max(initial=-np.inf) - below.min(initial=np.inf)


def kkt_gap(model, X, y, weight=None):
    """The worst KKT gap in float64, from public attributes. `gamma` must be a number."""
    name, K = type(model).__name__, gram(model, X)
    weight = np.ones(len(X)) if weight is None else weight
    if name == "OneClassSVM":
        coef = row_coefficients(model, len(X))[:, 0]
        assert np.isclose(coef.sum(), model.nu * weight.sum())
        return gap_of(K @ coef, coef, weight)
    if name.endswith("SVR"):
        coef, cap = row_coefficients(model, len(X))[:, 0], model.C * weight
        assert abs(coef.sum()) <= 1e-9 * np.abs(coef).sum()
        residual, up, down = K @ coef - y, np.maximum(coef, 0), np.minimum(coef, 0)
        if name == "NuSVR":
            return max(gap_of(residual, up, cap), gap_of(residual, down, -cap))
        gradient = np.r_[residual + model.epsilon, residual - model.epsilon]
        return gap_of(gradient, np.r_[up, down], np.r_[cap, -cap])
    gaps = []
    for rows, sign, coef in pair_problems(model, y):
        assert abs(coef.sum()) <= 1e-9 * np.abs(coef).sum()
        if name == "SVC":
            gradient = K[np.ix_(rows, rows)] @ coef - sign
            gaps.append(gap_of(gradient, coef, model.C * weight[rows] * sign))
            continue
        coef = coef * model.nu * weight[rows].sum() / np.abs(coef).sum()
        gradient, bound = K[np.ix_(rows, rows)] @ coef, weight[rows] * sign
        gaps += [gap_of(gradient[s], coef[s], bound[s]) for s in (sign > 0, sign < 0)]
    return max(gaps)


def objective(model, X, y):
    """The dual objective, summed over pairs of classes, as LIBSVM reports it."""
    name, K = type(model).__name__, gram(model, X)
    if name.endswith("SVC"):
        return sum(
            coef @ K[np.ix_(rows, rows)] @ coef / 2 - (name == "SVC") * np.abs(coef).sum()
            for rows, _, coef in pair_problems(model, y)
        )
    coef = row_coefficients(model, len(X))[:, 0]
    value = coef @ K @ coef / 2
    if name == "OneClassSVM":
        return value
    return value - y @ coef + (model.epsilon * np.abs(coef).sum() if name == "SVR" else 0)
