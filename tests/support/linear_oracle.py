"""The linear objectives in float64 NumPy, and LIBLINEAR's solutions. Nothing here calls gpusvm."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special
from helpers import blobs

CLASSIFIERS, REGRESSORS, ONE_CLASS = (0, 1, 2, 3, 4, 5, 6, 7), (11, 12, 13), 21


def make_data(solver, shape):
    """Tall dense rows in 2 or 3 classes, or wide sparse ones in 3; or their regression targets."""
    rng = np.random.default_rng(3)
    if shape == "wide":
        y = np.arange(45) % 3
        X = rng.normal(size=(45, 260)) + np.eye(3)[y] @ rng.normal(size=(3, 260))
        X *= rng.random(X.shape) < 0.05
    else:
        X, y = blobs(90, classes=3 if shape == "three" else 2, features=5)
    if solver in REGRESSORS:
        y = X[:, :5] @ np.arange(5.0) + 2 + rng.normal(size=len(y))
    return (np.abs(X) if solver == ONE_CLASS else X), y


def objective(solver, X, y, coef, intercept, C=1.0, epsilon=0.1, nu=0.5, bias=1.0, cost=1.0):
    """The sum over a model's problems. An infinite `bias` leaves the intercept unpenalised."""
    Z = X @ coef.T + intercept
    if solver == ONE_CLASS:
        losses = nu * intercept + np.maximum(-Z, 0)
        return (coef**2).sum() / 2 + (cost * losses).sum()
    W = np.append(coef, intercept / (bias or 1))
    penalty = np.abs(W).sum() if solver in (5, 6) else (W**2).sum() / 2
    own = None if solver in REGRESSORS else y[:, None] == np.unique(y)
    if solver in REGRESSORS:
        losses = np.maximum(np.abs(y[:, None] - Z) - epsilon, 0) ** (1 if solver == 13 else 2)
    elif solver == 4:
        losses = ((Z + ~own).max(axis=1) - Z[own])[:, None]
    else:
        margins = np.where(own[:, -Z.shape[1] :], Z, -Z)
        hinge = np.maximum(1 - margins, 0) ** (1 if solver == 3 else 2)
        losses = np.logaddexp(0, -margins) if solver in (0, 6, 7) else hinge
    return penalty + C * (cost * losses).sum()


def _log_probabilities(X, coef, intercept):
    Z = X @ coef.T + intercept
    return scipy.special.log_softmax(np.c_[0 * Z, Z] if len(coef) == 1 else Z, axis=1)


def multinomial_objective(X, y, coef, intercept, C=1.0, l1_ratio=0.0, weight=1.0):
    """scikit-learn's, times C and the total weight. For an infinite C, the loss alone."""
    loss = -np.sum(weight * _log_probabilities(X, coef, intercept)[np.arange(len(y)), y])
    penalty = l1_ratio * np.abs(coef).sum() + (1 - l1_ratio) * (coef**2).sum() / 2
    return loss if np.inf == C else C * loss + penalty


def multinomial_violation(X, y, coef, intercept, C, l1_ratio):
    """The largest entry of that objective's smallest subgradient."""
    errors = C * (np.exp(_log_probabilities(X, coef, intercept)) - np.eye(y.max() + 1)[y])
    errors = errors[:, -len(coef) :]
    smooth = errors.T @ X + (1 - l1_ratio) * coef
    signs = np.where(coef == 0, np.clip(-smooth / (l1_ratio or 1), -1, 1), np.sign(coef))
    return max(np.abs(smooth + l1_ratio * signs).max(), np.abs(errors.sum(axis=0)).max())


def least_log_loss(X, y):
    """The infimum with no penalty, by damped Newton steps on an orthonormal basis of X."""
    A = np.c_[X - X.mean(axis=0), np.ones(len(X))]
    U, sizes, _ = np.linalg.svd(A / (np.linalg.norm(A, axis=0) + 1e-300), full_matrices=False)
    A, own = U[:, sizes > 1e-11] * len(A) ** 0.5, y[:, None] == np.unique(y)
    W, damping, best = np.zeros((own.shape[1], A.shape[1])), 1.0, np.inf
    for _ in range(60):
        logs = scipy.special.log_softmax(A @ W.T, axis=1)
        if better := -logs[own].sum() < best:
            best, kept, P = -logs[own].sum(), W, np.exp(logs)
            B = (P[:, :, None] * A[:, None]).reshape(len(A), -1)
            H = scipy.linalg.block_diag(*np.split(B.T @ A, len(W))) - B.T @ B
        damping = max(damping / 5, 1e-10) if better else damping * 20
        step = np.linalg.solve(H + damping * np.eye(W.size), ((own - P).T @ A).ravel())
        W = kept + step.reshape(W.shape)
    return best


def liblinear(solver, X, y, options="", bias=1.0):
    """Coefficients and intercepts from liblinear-official, in the order of the sorted classes."""
    train = pytest.importorskip("liblinear.liblinearutil").train
    bias = 0 if solver == ONE_CLASS else bias
    flags = f"-q -s {solver} -B {bias or -1} {options}"
    model = train(np.asarray(y, float), scipy.sparse.csr_matrix(X), flags)
    columns = model.nr_class if solver == 4 or (solver < 10 and model.nr_class > 2) else 1
    W = np.ctypeslib.as_array(model.w, (X.shape[1] + bool(bias), columns)).T.copy()
    if solver < 10:
        labels = model.get_labels()
        W = W[np.argsort(labels)] if columns > 1 else W * np.sign(labels[0] - labels[1])
    if solver == ONE_CLASS:
        return W, np.array([-model.rho])
    return W[:, : X.shape[1]], bias * W[:, -1]
