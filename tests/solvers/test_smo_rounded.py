"""Training on rows rounded to 16 bits: the bound on its gradients, and whole fits."""

import numpy as np
import pytest
import sklearn.svm
from helpers import kernel_oracle
from svm_oracles import kkt_gap
from threadpoolctl import threadpool_limits

from gpusvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from gpusvm.backends.cpu.source import SMO_COSTS, CpuDualSource, CpuRoundedSource
from gpusvm.backends.precision import EPS32, entry_error
from gpusvm.backends.protocol import Kernel
from gpusvm.solvers.smo import plan
from gpusvm.solvers.smo.batch import VariableSubset
from gpusvm.solvers.smo.rounding import GradientErrors

FORMS = ["normal", "float32", "shifted", "copies", "flat", "spike", "norms", "tiny", "huge"]
pytestmark = pytest.mark.skipif(
    CpuDualSource(Kernel("rbf"), np.eye(2), 0).rounded() is None,
    reason="this processor has no quick products of int16",
)


def rows_of(form, rng, n, d):
    X = rng.normal(size=(n, d))
    if form == "copies":  # their roundings are all alike
        X = X[np.arange(n) % 3] + 1e-7 * X
    elif form == "flat":  # the largest sums that the integers must hold
        X = np.repeat(X[:, :1].clip(-1.5, 1.5), d, axis=1)
    elif form == "spike":  # and the largest values
        X = 1e-3 * X + d**0.5 * np.eye(d)[np.arange(n) % min(d, 4)] * np.sign(X[:, :1])
    elif form == "norms":
        X *= rng.uniform(0, 1.5, (n, 1)) * (np.arange(n) > 0)[:, None]
    X = (X + 1e4 * (form == "shifted")) * {"tiny": 1e-5, "huge": 1e6}.get(form, 1)
    return X.astype(np.float32 if form == "float32" else np.float64)


def errors_and_bounds(X, gamma, columns, weights):
    """Of the products with each row of `weights`, at every row of X."""
    kernel, count = Kernel("rbf", gamma), len(weights)
    source, ones = CpuDualSource(kernel, X, 0).rounded(), np.ones(count, np.int64)
    rows, lists = (np.tile(np.int32(ids), (count, 1)) for ids in (range(len(X)), columns))
    arguments = rows, len(X) * ones, lists, len(columns) * ones, weights, gamma * ones
    found = source.product(*arguments, False)
    exact = weights @ kernel_oracle(X[columns], X, "rbf", gamma)
    r = np.sqrt(entry_error(kernel, source.row_norms(), source.depth) + SMO_COSTS.sum_error)
    arithmetic = EPS32 * (np.abs(weights) @ r[columns])[:, None] * r
    squares = (weights * found[:, columns] + np.abs(weights) * arithmetic[:, columns]).sum(axis=1)
    a, b = source.rounding_error(lists, weights, gamma * ones, np.sqrt(squares))
    return np.abs(found - exact), a[:, None] * np.sqrt(source.row_norms()) + b[:, None] + arithmetic


@pytest.mark.parametrize("d", [3, 66, 301, 2100])
@pytest.mark.parametrize("form", FORMS)
def test_errors_are_within_their_bounds(form, d):
    rng = np.random.default_rng(FORMS.index(form))
    X = rows_of(form, rng, 70, d)
    columns = np.sort(rng.integers(len(X), size=50))
    weights = np.stack([np.ones(50), rng.normal(size=50), np.eye(50)[7], np.zeros(50)])
    for width in 0.02, 3:
        errors, bounds = errors_and_bounds(X, width / X.var(axis=0).sum(), columns, weights)
        assert (errors <= bounds).all()


@pytest.mark.parametrize("block", [1 << 22, 1 << 16])
def test_weights_that_follow_the_roundings_come_near_the_bound(block, monkeypatch):
    monkeypatch.setattr("gpusvm.backends.cpu.source._BLOCK_VALUES", block)
    X, every = rows_of("normal", np.random.default_rng(0), 600, 16), np.arange(600)
    gamma = 0.02 / 16
    source, ids = CpuDualSource(Kernel("rbf", gamma), X, 0).rounded(), np.int32(every)
    ones, rows = np.ones(600, np.int64), np.tile(ids[:20], (600, 1))
    K = source.product(
        rows, 20 * ones, ids[:, None], ones, 1.0 * ones[:, None], gamma * ones, False
    )
    weights = (K - kernel_oracle(X, X[:20], "rbf", gamma)).T.copy()
    errors, bounds = errors_and_bounds(X, gamma, every, weights)
    assert (errors <= bounds).all()
    assert (errors / bounds).max() > 0.1


@pytest.fixture
def rounded_calls(monkeypatch):
    """Fits of any size start from rounded rows. The list grows with each descent on them."""
    calls, original = [], CpuRoundedSource.rounding_error
    monkeypatch.setattr(plan, "_rounds_rows", lambda shape, costs: True)
    monkeypatch.setattr(
        CpuRoundedSource, "rounding_error", lambda *a: calls.append(1) or original(*a)
    )
    return calls


def noisy(n, d, classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)) * rng.uniform(0.2, 1, d) ** 3
    y = X[:, :8].sum(axis=1) + rng.normal(size=n)
    return X, np.searchsorted(np.quantile(y, np.arange(1, classes) / classes), y) if classes else y


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (SVC(), 2),
        (SVC(C=30, tol=1e-5), 3),
        (SVC(C=30, tol=1e-10), 2),
        (NuSVC(nu=0.4), 2),
        (SVR(C=10), 0),
        (NuSVR(), 0),
        (OneClassSVM(nu=0.3), 0),
    ],
    ids=str,
)
def test_fits_meet_the_gap_whatever_the_cache_and_threads(model, classes, rounded_calls):
    X, y = noisy(1000, 70, classes)
    first = model.set_params(gamma=0.03, device="cpu").fit(X, y)
    assert rounded_calls
    assert kkt_gap(first, X, y) <= 2 * first.tol
    with threadpool_limits(1):
        second = type(model)(**model.get_params() | {"cache_size": 1}).fit(X, y)
    np.testing.assert_array_equal(first.dual_coef_, second.dual_coef_)
    np.testing.assert_array_equal(first.intercept_, second.intercept_)


def test_every_gradient_is_within_its_bound_at_every_recheck(rounded_calls, monkeypatch):
    (X, y), shares, original = noisy(900, 70, 2), [], GradientErrors._in_doubt
    K = kernel_oracle(X, X, "rbf", 0.02)

    def checked(errors, duals, *rest):
        rows, everything = duals.rows[0], VariableSubset(duals.rows >= 0, errors._backend)
        exact = K[np.ix_(rows, rows)] @ duals.coef[0] + errors._batch.linear[0]
        bounds = np.minimum(errors._accrued(everything) - errors._removed, errors._worst)[0]
        shares.append((np.abs(duals.gradient[0] - exact) / (bounds + 1e-11)).max())
        return original(errors, duals, *rest)

    monkeypatch.setattr(GradientErrors, "_in_doubt", checked)
    SVC(C=30, gamma=0.02, tol=1e-5, device="cpu").fit(X, y)
    assert len(rounded_calls) > 1
    assert 1e-3 < max(shares) <= 1


def test_a_large_wide_fit_takes_rounded_rows(monkeypatch):
    calls, original = [], CpuDualSource.rounded
    monkeypatch.setattr(CpuDualSource, "rounded", lambda s: calls.append(1) or original(s))
    X = np.random.default_rng(0).normal(size=(9100, 64))
    X[:, :4] += 2 * (y := np.arange(9100) % 2)[:, None]
    model = SVC(device="cpu").fit(X, y)
    assert calls
    reference = sklearn.svm.SVC().fit(X, y).decision_function(X[:500])
    np.testing.assert_allclose(model.decision_function(X[:500]), reference, atol=5 * model.tol)
