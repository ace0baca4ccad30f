"""LS-SVM in dense float64 NumPy, for the tests to compare with."""

from dataclasses import replace

import numpy as np
from helpers import kernel_oracle, to_host

KERNELS = {
    "rbf": {"kernel": "rbf", "gamma": 0.3},
    "linear": {"kernel": "linear"},
    "poly": {"kernel": "poly", "gamma": 0.2, "degree": 3, "coef0": 1.0},
    "sigmoid": {"kernel": "sigmoid", "gamma": 0.1, "coef0": -0.5},
    "laplacian": {"kernel": "laplacian", "gamma": 0.3},
    "chi2": {"kernel": "chi2", "gamma": 0.3},
}
RBF = KERNELS["rbf"]


def with_costs(estimator, costs):
    """A subclass that plans for a device with these costs."""

    class Planned(estimator):
        def _training_settings(self, *arguments):
            return replace(super()._training_settings(*arguments), costs=costs)

    return Planned


def problem(n=90, features=4, outputs=2, seed=0):
    """Rows that are not negative, smooth targets with noise, and uneven weights."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 3, (n, features))
    Y = np.sin(X @ rng.normal(size=(features, outputs)) / 2) + 0.1 * rng.normal(size=(n, outputs))
    return X, Y + 3, rng.uniform(0.3, 3, n)


def bordered(K, cost):
    ones = np.ones((len(K), 1))
    return np.block([[K + np.diag(1 / (cost * ones[:, 0])), ones], [ones.T, np.zeros((1, 1))]])


def solve(K, Y, cost):
    """The coefficients, of shape (rows, outputs), and the intercepts."""
    solution = np.linalg.solve(bordered(K, cost), np.vstack([Y, np.zeros_like(Y[:1])]))
    return solution[:-1], solution[-1]


def predictions(X, Y, cost, Z, params):
    coef, intercept = solve(kernel_oracle(X, X, **params), Y, cost)
    return kernel_oracle(Z, X, **params) @ coef + intercept


def residual(model, K, Y, cost):
    """The worst column's relative residual in the bordered system."""
    solution = np.vstack([to_host(model.dual_coef_).T, to_host(model.intercept_)])
    errors = bordered(K, cost) @ solution - np.vstack([Y, np.zeros_like(Y[:1])])
    return np.max(np.linalg.norm(errors, axis=0) / np.linalg.norm(Y - Y.mean(axis=0), axis=0))


def centre_predictions(X, Y, cost, centres, Z, params):
    """Ridge regression on the features that the centres span, by a least-squares solve."""
    values, vectors = np.linalg.eigh(kernel_oracle(centres, centres, **params))
    kept = values > 1e-13 * values[-1]
    whiten = vectors[:, kept] / np.sqrt(values[kept])

    def features(rows):
        return np.c_[kernel_oracle(rows, centres, **params) @ whiten, np.ones(len(rows))]

    roots, size = np.sqrt(cost * np.ones(len(X)))[:, None], kept.sum()
    design = np.vstack([roots * features(X), np.eye(size, size + 1)])
    targets = np.vstack([roots * Y, np.zeros((size, Y.shape[1]))])
    return features(Z) @ np.linalg.lstsq(design, targets)[0]


def signs(y):
    classes = np.unique(y)
    return np.where(y[:, None] == classes[len(classes) == 2 :], 1.0, -1.0)
