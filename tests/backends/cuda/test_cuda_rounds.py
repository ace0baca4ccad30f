"""`DualSource.advance` on CUDA, checked against KKT conditions recomputed in float64."""

import dataclasses
import gc

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import kernel_oracle
from numpy.testing import assert_allclose, assert_array_equal

from gpusvm.backends import cpu_backend
from gpusvm.backends.protocol import Kernel
from gpusvm.backends.smo_protocol import AdvanceLimits, Duals, RoundPlan

pytest_plugins = ["cuda_fixtures"]
pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

TOL = 1e-3
PLAN = RoundPlan._make([0] * len(RoundPlan._fields))._replace(
    whole_variables=2048,
    working_set=1024,
    round_share=0.25,
    cache="any rows",
    shrink_work=2e10,
    idle_work=2e8,
    least_rounds=16,
)
TWO_LEVEL = {"whole_variables": 0, "working_set": 64}
both_levels = pytest.mark.parametrize("tuning", [{}, TWO_LEVEL], ids=["whole", "two-level"])


class Batch:
    """C-SVC, nu-SVC, hard-margin and one-variable problems over different rows of X."""

    def __init__(self, X, sizes=(203, 131, 37, 1), gamma=(0.05, 0.1, 0.5, 0.05), name="rbf"):
        rng = np.random.default_rng(0)
        self.X, self.name, self.sizes, self.gamma = X, name, np.array(sizes), np.array(gamma)
        self.per_sign = np.arange(len(sizes)) == 1
        shape = (len(sizes), max(sizes) + 2)
        self.rows = np.zeros(shape, np.int32)
        self.lower, self.upper, self.start, self.linear = np.zeros((4, *shape))
        score = X @ np.ones(X.shape[1])
        labels = np.where(score + rng.normal(size=len(score)) > np.median(score), 1.0, -1.0)
        for p, size in enumerate(sizes):
            self.rows[p, :size] = rng.permutation(X.shape[0])[:size]
            y = labels[self.rows[p, :size]]
            bound = y * (np.inf if p == 2 else 1.0)
            self.lower[p, :size], self.upper[p, :size] = np.minimum(bound, 0), np.maximum(bound, 0)
            if self.per_sign[p]:
                self.start[p, :size] = y * 20 / np.where(y > 0, (y > 0).sum(), (y < 0).sum())
            else:
                self.linear[p, :size] = -y

    def gradient(self, coef):
        gradient = self.linear.copy()
        for p, size in enumerate(self.sizes):
            own = self.X[self.rows[p, :size]]
            gradient[p, :size] += kernel_oracle(own, own, self.name, self.gamma[p]) @ coef[p, :size]
        return gradient

    def begin(self, backend, cache_bytes=0, **changes):
        plan = {name: changes.pop(name) for name in RoundPlan._fields if name in changes}
        backend.tuning = dataclasses.replace(backend.tuning, **changes)
        arrays = self.rows, self.lower, self.upper, self.start, self.gradient(self.start)
        arrays += (np.zeros_like(self.start),)
        self.duals = Duals(*map(cupy.asarray, arrays), self.sizes, self.gamma, self.per_sign)
        self.source = backend.dual_source(Kernel(self.name), backend.asarray(self.X), cache_bytes)
        self.source.set_plan(PLAN._replace(**plan))
        return self

    def advance(self, precise=False, max_steps=10**6, tol=TOL):
        tol, max_steps = (np.broadcast_to(value, len(self.sizes)) for value in (tol, max_steps))
        return self.source.advance(self.duals, AdvanceLimits(tol, max_steps, precise))

    def assert_solved(self, precise=False, tol=TOL):
        coef = self.duals.coef.get()
        gradient = self.gradient(coef)
        rounding = 1e-11 if precise else 1e-4
        assert_allclose(self.duals.gradient.get(), gradient, rtol=0, atol=rounding)
        assert ((self.lower <= coef) & (coef <= self.upper)).all()
        assert (self.duals.travel.get() >= np.abs(coef - self.start) * (1 - 1e-12)).all()
        second = (self.lower < 0) & self.per_sign[:, None]
        for group in (second, ~second):
            assert_allclose((group * (coef - self.start)).sum(axis=1), 0, atol=1e-11)
            highest = np.where(group & (coef > self.lower), gradient, -np.inf).max(axis=1)
            lowest = np.where(group & (coef < self.upper), gradient, np.inf).min(axis=1)
            assert (highest - lowest <= tol + 2 * rounding).all()
        return coef


def points(n=260, d=19):
    return np.random.default_rng(1).normal(size=(n, d)).astype("float32")


@both_levels
@pytest.mark.parametrize("precise", [False, True])
def test_a_mixed_batch_is_solved(every_gpu, tuning, precise):
    batch = Batch(points()).begin(every_gpu, **tuning)
    assert (batch.advance(precise) > 0).tolist() == [True, True, True, False]
    batch.assert_solved(precise)
    assert not batch.advance(precise).any()


def test_float64_reaches_a_tight_tolerance(cuda):
    batch = Batch(points()).begin(cuda, **TWO_LEVEL)
    batch.advance(precise=True, tol=1e-10)
    batch.assert_solved(precise=True, tol=1e-10)


def test_bits_do_not_depend_on_the_order_of_threads(cuda):
    cudasim, results = pytest.importorskip("cudasim"), []
    for order in ("forward", "reverse", "shuffle"):
        with cudasim.override(order=order):
            batch = Batch(points()).begin(cuda, **TWO_LEVEL)
            batch.advance()
            results.append(batch.duals.coef.get())
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])


@both_levels
def test_bits_do_not_depend_on_the_room_for_scratch(cuda, tuning):
    results = []
    for gram_bytes in (1 << 30, 1):
        batch = Batch(points()).begin(cuda, gram_bytes=gram_bytes, **tuning)
        batch.advance()
        results.append(batch.assert_solved())
    assert_array_equal(*results)


@both_levels
def test_each_problem_keeps_to_its_own_steps(cuda, tuning):
    batch = Batch(points()).begin(cuda, **tuning)
    assert batch.advance(max_steps=[45, 0, 1, 5]).tolist() == [45, 0, 1, 0]
    assert_array_equal(batch.duals.coef.get()[1], batch.start[1])
    assert_allclose(batch.duals.gradient.get(), batch.gradient(batch.duals.coef.get()), atol=1e-4)


@pytest.mark.parametrize("threshold", ["shrink_work", "idle_work"])
def test_a_call_that_returns_early_is_taken_up_by_the_next(cuda, threshold):
    changes = {threshold: 0, "least_rounds": 0, "rounds_per_check": 1}
    batch = Batch(points()).begin(cuda, **changes, **TWO_LEVEL)
    calls, steps = 0, np.ones(4, np.int64)
    tol = np.array([1.0, TOL, TOL, TOL])  # the largest problem stops first
    while steps.any():
        calls, steps = calls + 1, batch.advance(max_steps=10**6 * (steps > 0), tol=tol)
    assert calls > 2
    batch.assert_solved(tol=tol)


def test_the_worst_violators_are_found_among_more_variables_than_buckets(every_gpu):
    size, worst = 20_011, [20_010, 4130]  # one data row, so that they make the best pair
    batch = Batch(points(40), sizes=(4,), gamma=(0.05,)).begin(every_gpu, working_set=32)
    gradient = np.random.default_rng(2).uniform(-1, 1, (1, size))
    gradient[0, worst] = -9, 9
    rows = (np.arange(size, dtype=np.int32) % 40)[None]
    coef, bound = np.full((1, size), 0.5), np.ones((1, size))
    arrays = map(cupy.asarray, (rows, 0 * bound, bound, coef, gradient, 0 * bound))
    batch.duals = Duals(*arrays, np.array([size]), batch.gamma, batch.per_sign)
    every_gpu.tuning = dataclasses.replace(every_gpu.tuning, rounds_per_check=1)
    assert batch.advance(max_steps=1) == 1
    coef[0, worst] = 1, 0
    assert_array_equal(batch.duals.coef.get(), coef)


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_sparse_rows_with_and_without_the_stored_matrix(every_gpu, cache_bytes):
    X = sp.random(90, 900, density=0.02, random_state=0, format="csr")
    batch = Batch(X, sizes=(90, 71), gamma=(0.1, 0.1)).begin(every_gpu, cache_bytes, **TWO_LEVEL)
    gc.collect()  # or earlier tests' arrays may be freed meanwhile
    before = cupy.get_default_memory_pool().used_bytes()
    batch.advance()
    batch.assert_solved()
    kept = cupy.get_default_memory_pool().used_bytes() - before
    assert (kept >= 90 * 90 * (4 if every_gpu.slow_float64 else 8)) == (cache_bytes > 0)


def test_a_round_is_five_launches_and_eight_share_one_wait(cuda, counted):
    batch = Batch(points()).begin(cuda, **TWO_LEVEL)
    with counted() as cost:
        batch.advance()
    rounds = cost.kernels["solve"]
    assert rounds > 8
    assert cost.launches <= 5 * rounds + 3
    assert cost.syncs - 1 == cost.to_host == rounds / 8  # the other wait is for the packed rows
    assert cost.to_device == 1 and cost.array_ops <= 2


def test_small_problems_are_solved_in_one_or_two_launches(cuda, counted):
    batch = Batch(points()).begin(cuda)
    with counted() as cost:
        batch.advance()
    assert cost.kernels["solve"] == cost.to_host <= 2


@pytest.mark.parametrize("per_sign", [[False, False, False], [True, False, True]])
def test_kkt_extremes_match_the_cpus(every_gpu, per_sign):
    rng, shape = np.random.default_rng(0), (3, 9001)
    bound, gradient = rng.choice([-2.0, 0.0, 1.0], shape), rng.normal(size=shape)
    arrays = (
        np.minimum(bound, 0),
        np.maximum(bound, 0),
        bound * rng.choice([0, 0.5, 1], shape),
        gradient,
    )

    def extremes(backend):
        duals = Duals(
            None, *map(backend.asarray, arrays), None, np.zeros(3), None, np.array(per_sign)
        )
        return backend.dual_source(Kernel("rbf"), backend.asarray(points(4))).kkt_extremes(duals)

    for found, expected in zip(extremes(every_gpu), extremes(cpu_backend()), strict=True):
        assert_allclose(cupy.asnumpy(found), expected, atol=1e-11)
    arrays[1][2, -1], arrays[2][2, -1], gradient[2, -1] = 1, 0.5, np.nan
    assert np.isnan(extremes(every_gpu).most[:, 2]).any()


@pytest.mark.parametrize("precise", [False, True])
def test_row_norms_are_those_of_the_packed_rows(cuda, precise):
    X = points() + 3
    batch = Batch(X, name="linear").begin(cuda)
    batch.advance(precise, max_steps=1)
    assert_allclose(batch.source.row_norms().get(), (X.astype(float) ** 2).sum(axis=1), rtol=1e-6)
