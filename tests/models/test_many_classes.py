"""Among many classes, the winner comes from a few classes' pairs, and is that of a full count."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, kernel_oracle
from numpy.testing import assert_array_equal

import gpusvm
from gpusvm.backends import cpu_backend
from gpusvm.backends.protocol import Kernel
from gpusvm.models.kernel import KernelModel
from gpusvm.models.voting import OneVsOne


def counted_winners(K, coef, segments, intercept, rank):
    """LIBSVM's count, pair by pair."""
    k, own = len(rank), list(map(slice, segments[:-1], segments[1:]))
    votes = np.zeros((len(K), k))
    for b, i, j in zip(intercept, *np.triu_indices(k, 1), strict=True):
        value = K[:, own[i]] @ coef[own[i], j - 1] + K[:, own[j]] @ coef[own[j], i] + b
        first = (value > 0) | ((value == 0) & (rank[i] > rank[j]))
        votes[:, i] += first
        votes[:, j] += ~first
    return np.argmax(votes * k - rank, axis=1)


@pytest.mark.parametrize("noise", [0.0, 0.3, 100.0])
@pytest.mark.parametrize("k", [4, 9, 70])
def test_the_winner_is_that_of_a_full_count(monkeypatch, k, noise):
    """Noise makes cycles and tied votes; small integers make values of exactly zero."""
    rng, backend = np.random.default_rng(k), cpu_backend()
    monkeypatch.setattr(backend, "election_pays", lambda *_: True)
    segments = np.concatenate([[0], rng.integers(4, size=k).cumsum()])  # some classes are empty
    own = np.repeat(np.arange(k), np.diff(segments))[:, None]
    signs = np.where(np.arange(k - 1) >= own, 1.0, -1.0)
    coef = np.rint(signs + noise * rng.normal(size=signs.shape))
    vectors, Z = rng.integers(-1, 2, (2, max(len(own), 101), 5)).astype(float)
    intercept = np.rint(noise * rng.normal(size=k * (k - 1) // 2))
    model = KernelModel(Kernel("poly", 1.0, 2), vectors[: len(own)], coef, intercept, segments)
    voting, K = OneVsOne(k, rng.permutation(k)), kernel_oracle(Z, model.vectors, "poly", 1.0, 2, 0)
    expected = counted_winners(K, coef, segments, intercept, voting.rank)
    assert_array_equal(voting.election(model, backend)(Z), expected)


@pytest.mark.parametrize("form", [np.asarray, np.float32, scipy.sparse.csr_matrix])
def test_predict_holds_no_value_for_each_pair(form):
    X, y = blobs(900, 300, 6, seed=0)
    model = gpusvm.SVC(decision_function_shape="ovo").fit(form(X), y)
    Z = form(X[:60] + 0.3)
    model.predict(Z[:1])
    tracemalloc.start()
    labels, peak = model.predict(Z), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 8 * 300 * 299 / 2
    dense = Z.toarray() if hasattr(Z, "toarray") else Z.astype(float)
    fitted = model._fitted_model()
    expected = fitted.voting(model.decision_function(dense), cpu_backend())
    assert_array_equal(labels, model.classes_[expected])


def test_a_model_with_a_column_for_each_pair_counts_them_all(monkeypatch):
    monkeypatch.setattr(cpu_backend(), "election_pays", lambda *_: True)
    model = KernelModel(Kernel("rbf"), np.eye(3), np.ones((3, 6)), np.zeros(6))
    assert OneVsOne(4).election(model, cpu_backend()) is None
