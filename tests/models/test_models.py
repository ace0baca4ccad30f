"""Fitted models as plain arrays, against direct NumPy formulas."""

import pickle
from itertools import combinations

import numpy as np
import pytest
import scipy.sparse
from helpers import kernel_oracle, to_host
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

from gpusvm.backends.protocol import Kernel
from gpusvm.models.duplicates import first_copies
from gpusvm.models.kernel import KernelModel, reordered_pairs
from gpusvm.models.linear import LinearModel
from gpusvm.models.probability import Platt
from gpusvm.models.voting import OneVsOne
from gpusvm.training.calibration import fit_sigmoids


def one_vs_one(counts, kernel, distinct=None):
    """A random model, and a function that gives its values pair by pair."""
    rng, k, n = np.random.default_rng(0), len(counts), sum(counts)
    vectors = rng.normal(size=(n, 3))[rng.integers(distinct or n, size=n)]
    coef, intercept = rng.normal(size=(n, k - 1)), rng.normal(size=k * (k - 1) // 2)
    labels = np.repeat(np.arange(k), counts)

    def expected(X):
        K = kernel_oracle(X, vectors, kernel, 0.4)
        pairs = [
            K @ (coef[:, j - 1] * (labels == i) + coef[:, i] * (labels == j))
            for i, j in combinations(range(k), 2)
        ]
        return np.column_stack(pairs) + intercept

    segments = np.r_[0, np.cumsum(counts)]
    return KernelModel(Kernel(kernel, 0.4), vectors, coef, intercept, segments), expected


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize(
    ("counts", "distinct"), [([5, 8], None), ([7, 0, 9, 1], None), ([600, 0, 500, 30], 40)]
)
def test_pair_values_sum_over_both_classes(put, backend, kernel, counts, distinct):
    model, expected = one_vs_one(counts, kernel, distinct)
    X = np.random.default_rng(1).normal(size=(23, 3))
    assert_allclose(to_host(model.values(put(X), backend)), expected(X), atol=1e-9)
    assert "_packed" not in vars(pickle.loads(pickle.dumps(model)))


def test_renumbering_classes_permutes_and_flips_the_pairs(put, backend):
    model, expected = one_vs_one([3, 4, 0, 5], "rbf")
    order, X = np.array([2, 0, 3, 1]), np.random.default_rng(1).normal(size=(9, 3))
    table = np.zeros((9, 4, 4))
    table[:, *np.triu_indices(4, 1)] = expected(X)
    table = (table - table.transpose(0, 2, 1))[:, order][:, :, order]
    values = to_host(model.with_classes(order).values(put(X), backend))
    assert_allclose(values, table[:, *np.triu_indices(4, 1)], atol=1e-9)
    pairs, flips = reordered_pairs(order)
    assert_allclose(values, expected(X)[:, pairs] * flips, atol=1e-9)


@pytest.mark.parametrize("k", [2, 3, 7, 66])
@pytest.mark.parametrize("shuffled", [False, True])
def test_votes_and_ties_go_as_in_libsvm(put, backend, k, shuffled):
    rng = np.random.default_rng(k)
    order = np.roll(np.arange(k), 1) if shuffled else np.arange(k)
    values = rng.integers(-1, 2, size=(60, k * (k - 1) // 2)).astype(np.float32)
    table = np.zeros((60, k, k))
    table[:, *np.triu_indices(k, 1)] = values
    listed = (table - table.transpose(0, 2, 1))[:, order][:, :, order]
    votes = np.zeros((60, k))
    for i, j in combinations(range(k), 2):
        votes[np.arange(60), np.where(listed[:, i, j] > 0, i, j)] += 1

    winners = OneVsOne(k, order if shuffled else None)(put(values), backend)
    assert_array_equal(to_host(winners), order[votes.argmax(1)])


@pytest.mark.parametrize("k", [2, 3, 9])
def test_coupling_recovers_consistent_probabilities(put, backend, k):
    wanted = np.random.default_rng(0).dirichlet(np.full(k, 3.0), 30)
    first, second = np.triu_indices(k, 1)
    values = (np.log(wanted[:, first] / wanted[:, second]) + 0.5) / 2
    platt = Platt(OneVsOne(k), np.outer([-2.0, 0.5], np.ones(len(first))))
    found = to_host(platt(put(values), backend))
    # LIBSVM's stopping rule leaves this much.
    assert_allclose(found, wanted, atol=5e-3)
    assert_allclose(found.sum(axis=1), 1, atol=1e-12)
    assert_allclose(to_host(platt(put(values[:1]), backend)), found[:1], atol=1e-12)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_sigmoids_maximise_platts_likelihood(unit):
    rng, lengths = np.random.default_rng(0), np.array([40, 25, 3, 90, 10, 10])
    values = rng.normal(size=lengths.sum()) + np.repeat([1, -1, 9, -9, -1, 1], lengths)
    slope, offset = fit_sigmoids(values * unit, lengths, np.ones(len(values)))

    for index, (begin, positive, negative) in enumerate([(0, 40, 25), (65, 3, 90)]):
        own = values[begin : begin + positive + negative]
        target = np.repeat(
            [(positive + 1) / (positive + 2), 1 / (negative + 2)], [positive, negative]
        )

        def loss(point, own=own, target=target):
            z = point[0] * own + point[1]
            return np.sum(np.logaddexp(0, z) - (1 - target) * z)

        assert_allclose([slope[index] * unit, offset[index]], minimize(loss, [0, 0]).x, atol=1e-4)
    assert (slope[2], offset[2]) == (0, 0)


def test_linear_values_far_from_the_origin_survive_float32(put, backend):
    X = (np.random.default_rng(0).normal(size=(20, 3)) + 1e5).astype(np.float32)
    weights = np.array([[0.3], [0.7], [1.1]])
    values = to_host(LinearModel(weights, np.array([-2.1e5])).values(put(X), backend))
    assert_allclose(values, X @ weights - 2.1e5, atol=1e-9, strict=True)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_copies_are_exact_and_point_to_the_first(put, backend, form):
    X = np.random.default_rng(0).integers(3, size=(1500, 4)).astype(np.float64)
    _, first, group = np.unique(X, axis=0, return_index=True, return_inverse=True)
    assert_array_equal(first_copies(put(form(X)), backend), first[group])

    X[:, 0] = 1e30  # every hash is now the same
    assert_array_equal(X[first_copies(put(form(X)), backend)], X)
    assert first_copies(put(form(np.random.default_rng(0).normal(size=(1500, 4)))), backend) is None
