"""Every LIBLINEAR solver type, on every backend, against liblinear-official and NumPy."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special
import sklearn.linear_model
from helpers import blobs, require_cuda, to_device, to_host
from linear_oracle import (
    CLASSIFIERS,
    ONE_CLASS,
    REGRESSORS,
    liblinear,
    make_data,
    multinomial_objective,
    multinomial_violation,
    objective,
)
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from gpusvm.backends import backend_of
from gpusvm.backends.linear import Design
from gpusvm.inputs.matrix import InputMatrix
from gpusvm.solvers.linear import few_rows
from gpusvm.solvers.linear.losses import Multinomial
from gpusvm.training.data import TrainingData
from gpusvm.training.linear import LIBLINEAR_SOLVERS, LinearSettings, train_linear

SOLVERS = (*CLASSIFIERS, *REGRESSORS, ONE_CLASS)
DISTINCT = (0, 2, 3, 4, 5, 6, 11, 13, ONE_CLASS)  # one solver type for each objective


def train_with(settings, X, y, weight=None, class_weight=None, start=None):
    if settings.plan_changes:  # which are meant for the backend's own arrays, and the usual start
        own = {"weights_on_host": False, "interior_start": False}
        settings = replace(settings, plan_changes=own | settings.plan_changes)
    classes = None if settings.loss.endswith(("insensitive", "one_class")) else np.unique(y)
    by_class = None if class_weight is None else dict(enumerate(class_weight))
    data = TrainingData(InputMatrix(X, backend=backend_of(X)), y, weight, classes, by_class)
    fitted = train_linear(data, settings, start)
    assert fitted.history["converged"].all()
    coef, intercept = to_host(fitted.model.weights).T, to_host(fitted.model.intercept)
    if settings.loss == "crammer_singer" and len(coef) == 1:  # the oracle has a row for each class
        coef, intercept = np.r_[-coef, coef] / 2, np.r_[-intercept, intercept] / 2
    return SimpleNamespace(coef=coef, intercept=intercept, fitted=fitted, **fitted.history)


def train(solver, X, y, weight=None, class_weight=None, start=None, plan=(), **changes):
    settings = replace(
        LIBLINEAR_SOLVERS[solver], plan_changes=dict(plan), **{"bias": 1.0} | changes
    )
    return train_with(settings, X, y, weight, class_weight, start and start.fitted)


def train_by_sweeps(solver, X, y, **changes):
    """Only dual coordinate descent can end such a fit: any later method would find no plan."""
    return train(solver, X, y, plan={"systems": None}, **changes)


def weights_of(fit):
    return to_host(fit.coef), to_host(fit.intercept)


def assert_no_worse(solver, X, y, fit, reference, **terms):
    ours = objective(solver, X, y, *weights_of(fit), **terms)
    theirs = objective(solver, X, y, *reference, **terms)
    assert ours <= theirs + 1e-4 * abs(theirs)
    assert_allclose(fit.objective.sum(), ours, rtol=1e-8)


@pytest.mark.parametrize("shape", ["two", "three", "wide"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_default_tol_reaches_what_liblinear_does_at_a_tight_one(put, solver, shape):
    X, y = make_data(solver, shape)
    assert_no_worse(solver, X, y, train(solver, put(X), y), liblinear(solver, X, y, "-e 1e-6"))


@pytest.mark.parametrize("solver", DISTINCT)
def test_sparse_float32_rows_without_a_bias(put, solver):
    X, y = make_data(solver, "wide")
    X = scipy.sparse.csr_matrix(X, dtype=np.float32)
    fit = train(solver, put(X), y, bias=0.0, C=3.0, nu=0.2)
    reference = liblinear(solver, X.astype(float), y, "-e 1e-6 -c 3 -n 0.2", bias=0)
    assert_no_worse(solver, X, y, fit, reference, C=3, nu=0.2)


@pytest.mark.parametrize("solver", DISTINCT)
def test_matrix_free_methods_reach_the_same_optimum(put, solver):
    X, y = make_data(solver, "three")
    fit = train(solver, put(X), y, plan={"systems": ("diagonal CG",), "dual_sweeps": 0})
    assert_no_worse(solver, X, y, fit, liblinear(solver, X, y, "-e 1e-6"))


@pytest.mark.parametrize("solver", [5, 6])
def test_matrix_free_l1_copes_with_columns_far_from_the_origin(put, solver):
    X, y = blobs(60, features=8)
    stored = train(solver, X + 10, y, tol=1e-8)
    plan = {"systems": ("diagonal CG",), "interior_after": np.inf}
    assert_allclose(train(solver, put(X + 10), y, plan=plan).objective, stored.objective, rtol=1e-4)


@pytest.mark.parametrize("solver", [3, 4, 13, ONE_CLASS])
def test_screening_rows_does_not_change_the_optimum(put, solver):
    X, y = make_data(solver, "three")
    whole = train(solver, X, y, tol=1e-10)
    screened = train(solver, put(X), y, tol=1e-10, plan={"screen_from_rows": 0, "dual_sweeps": 0})
    assert_allclose(screened.objective, whole.objective, rtol=1e-7)


@pytest.mark.parametrize("solver", [0, 2, 5, 6, 11])
def test_unpenalised_intercept(put, solver):
    X, y = make_data(solver, "three")
    fit = train(solver, put(X + 3), y, penalize_bias=False)
    reference = liblinear(solver, X + 3, y, "-R -e 1e-8")
    assert_no_worse(solver, X + 3, y, fit, reference, bias=np.inf)


@pytest.mark.parametrize("solver", [3, 4, 13])
def test_an_unpenalised_intercept_absorbs_a_shift(solver):
    X, y = make_data(solver, "three")
    near, far = (train(solver, rows, y, penalize_bias=False, tol=1e-6) for rows in (X, X + 50))
    assert_allclose(far.coef, near.coef, atol=1e-3)


@pytest.mark.parametrize("shape", ["two", "three"])
@pytest.mark.parametrize("solver", [0, 3, 4, 5])
def test_class_weights_and_bias_mean_what_they_do_in_liblinear(solver, shape):
    X, y = make_data(solver, shape)
    factors = np.array([0.3, 4.0, 1.0])[: y.max() + 1]
    fit = train(solver, X, y, class_weight=factors, bias=2.5, tol=1e-7)
    reference = liblinear(solver, X, y, "-w0 0.3 -w1 4 -e 1e-7", bias=2.5)
    cost = factors[y][:, None]
    if shape == "three" and solver != 4:  # only where the class is the one against the rest
        cost = np.where(y[:, None] == np.arange(3), cost, 1)
    assert_no_worse(solver, X, y, fit, reference, bias=2.5, cost=cost)


@pytest.mark.parametrize("shape", ["three", "wide"])
@pytest.mark.parametrize("solver", DISTINCT)
def test_integer_weights_equal_repeated_rows(solver, shape):
    X, y = make_data(solver, shape)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    weighted = train(solver, X, y, weight=counts * 1.0, tol=1e-9)
    repeated = train(solver, X.repeat(counts, axis=0), y.repeat(counts), tol=1e-9)
    assert_allclose(weighted.objective, repeated.objective, rtol=1e-7)
    assert_allclose(weighted.coef, repeated.coef, atol=1e-4)


@pytest.mark.parametrize("shape", ["two", "wide"])
@pytest.mark.parametrize("solver", [0, 1, 3, 4, 5, 12, 13])
def test_a_warm_start_reaches_the_same_optimum_and_is_left_unchanged(solver, shape):
    X, y = make_data(solver, shape)
    start = train(solver, X, y)
    before = start.solutions[0].W.copy()
    for C in 0.3, 3.0:
        warm, cold = train(solver, X, y, start=start, C=C), train(solver, X, y, C=C)
        assert_allclose(warm.objective, cold.objective, rtol=1e-4)
    assert_array_equal(start.solutions[0].W, before)


@pytest.mark.parametrize("solver", [1, 7, 12])
def test_coordinate_descent_alone_solves_well_scaled_rows(solver):
    X, y = make_data(solver, "wide")
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    fit = train_by_sweeps(solver, scipy.sparse.csr_matrix(X), y, dual=True)
    assert_no_worse(solver, X, y, fit, liblinear(solver, X, y, "-e 1e-6"))


@pytest.mark.parametrize("tol", [1e-2, 1e-6, 1e-10])
def test_the_gradient_meets_liblinears_criterion(put, tol):
    X, y = blobs(90, features=5)
    rows, signs = np.c_[X * [1, 10, 100, 1, 1], np.ones(90)], 2 * y - 1
    w = np.c_[weights_of(train(2, put(rows[:, :-1].copy()), y, tol=tol))][0]
    gradient = w - 2 * (signs * np.maximum(1 - signs * (rows @ w), 0)) @ rows
    assert np.linalg.norm(gradient) <= tol / 2 * np.linalg.norm(2 * signs @ rows)


@pytest.mark.parametrize("seed", range(40))
def test_random_problems_converge_and_match_liblinear(seed):
    rng = np.random.default_rng(seed)
    solver, n, d = SOLVERS[seed % len(SOLVERS)], rng.integers(6, 80), rng.integers(1, 40)
    largest = 0 if solver == 4 else 2  # LIBLINEAR's solver 4 takes seconds on unscaled columns
    X = rng.normal(rng.choice([0, 3]), size=(n, d)) * 10 ** rng.uniform(-2, largest, d)
    X *= rng.random((n, d)) < rng.choice([0.3, 1])
    X[0, -1] = 1  # LIBLINEAR counts features up to the last one that it meets
    y = rng.normal(size=n) * 10 if solver in REGRESSORS else np.arange(n) % rng.integers(2, 5)
    C = float(10 ** rng.uniform(-3, 2))
    fit = train(solver, scipy.sparse.csr_array(X) if seed % 5 < 2 else X, y, C=C)
    ours = objective(solver, X, y, *weights_of(fit), C=C)
    theirs = objective(solver, X, y, *liblinear(solver, X, y, f"-c {C} -e 1e-3"), C=C)
    assert ours <= theirs + 1e-4 * abs(theirs) + 1e-6


@pytest.mark.parametrize("seed", range(12))
def test_the_objective_reported_for_separable_classes_is_that_of_the_weights(seed):
    rng = np.random.default_rng(seed)
    solver, y = (1, 3, 4)[seed % 3], np.arange(120) % 4
    X = rng.normal(size=(120, 40)) + 3 * rng.normal(size=(4, 40))[y]
    fit = train(solver, X, y, C=5e3)
    assert_allclose(
        objective(solver, X, y, *weights_of(fit), C=5e3), fit.objective.sum(), rtol=1e-6
    )


@pytest.mark.parametrize("solver", [0, 3, 5])
def test_the_thread_count_does_not_change_a_bit(solver):
    X, y = blobs(6000, classes=3, features=40)
    with threadpool_limits(1):
        serial = train(solver, X, y)
    assert_array_equal(train(solver, X, y).coef, serial.coef)


def topics(classes):
    """Wide sparse rows, each with a column of its class."""
    y = np.arange(300) % classes
    words = scipy.sparse.random(300, 900, density=0.02, random_state=0)
    return scipy.sparse.hstack(
        [words / 2, scipy.sparse.csr_matrix(np.eye(classes)[y]) / 4]
    ).tocsr(), y


@pytest.mark.parametrize("classes, dtype, bias", [(8, np.float32, 0), (35, np.float64, 2)])
@pytest.mark.parametrize("solver", [1, 3])
def test_many_classes_sweep_sparse_rows_side_by_side(solver, classes, dtype, bias):
    (X, y), said = topics(classes), []
    X, weight = X.astype(dtype), np.arange(300) % 11 / 5
    terms = {"weight": weight, "bias": bias, "tol": 1e-6}
    fit = train(solver, X, y, explain=said.append, **terms)
    assert said[0].startswith("float32 sweeps")
    alone = train(solver, X, y, plan={"side_by_side_sweeps": 0}, **terms)
    assert_allclose(fit.coef, alone.coef, atol=1e-5)
    with threadpool_limits(1):
        assert_array_equal(train(solver, X, y, **terms).coef, fit.coef)

    # From zero, three sweeps in float64 are far too few. The hinge's duality gap may need more.
    plan = {"systems": None, "dual_sweeps": 3} if solver == 1 else {}
    fit = train(solver, X, y, bias=bias, plan=plan, tol=1e-4)
    reference = liblinear(solver, X.astype(float), y, "-e 1e-6", bias=bias)
    assert_no_worse(solver, X, y, fit, reference, bias=bias)


@pytest.mark.parametrize("scale, C", [(1, 1e42), (1e25, 1), (1, 1e-50)])
def test_side_by_side_sweeps_cope_with_values_beyond_float32(scale, C):
    X, y = topics(8)
    alone = train(3, X * scale, y, C=C, plan={"side_by_side_sweeps": 0})
    assert_allclose(train(3, X * scale, y, C=C).objective, alone.objective, rtol=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "n, d, bias", [(1, 1, 0), (37, 16, 2), (301, 70, 0), (9001, 3, 1), (3, 270, 1)]
)
def test_products_match_numpy(put, backend, n, d, bias, dtype, sparse):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.9)).astype(dtype)
    design = backend.linear(put(scipy.sparse.csr_matrix(X) if sparse else X), bias)
    A = np.c_[X.astype(float), np.full((n, int(bias > 0)), bias)]
    W, D = rng.normal(size=(7, A.shape[1])), rng.normal(size=(7, n))
    D *= rng.random((7, n)) < np.linspace(0.9, 0.1, n)
    for found, expected in [
        (design.forward(put(W)), W @ A.T),
        (design.forward_where(put(D), put(W)) * put(D), W @ A.T * D),
        (design.backward(put(D)), D @ A),
        (design.normal(put(D), put(W)), (D * (W @ A.T)) @ A),
        (design.take(put([0, n - 1])).take(put([1])).forward(put(W)), W @ A[-1:].T),
        (
            design.take(put([0, n - 1])).row_products(np.arange(2), np.ones(1, int)),
            A[[0, -1]] @ A[-1:].T,
        ),
        (design.take(put([0])).forward(put(W)), W @ A[:1].T),
        (design.take_features(put([0])).backward(put(D))[:, 0], D @ A[:, 0]),
        (design.squares(put(D)), D @ A**2),
        (design.gram(put(D)), (A.T * D[:, None]) @ A),
    ]:
        assert_allclose(to_host(found), expected, atol=1e-10)


@pytest.mark.parametrize("bias", [0.0, 2.0])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "n, d, problems", [(257, 1, 4), (5000, 16, 7), (1300, 39, 9), (700, 70, 5)]
)
def test_many_problems_share_strips_of_dense_rows(n, d, problems, dtype, bias):
    rng = np.random.default_rng(0)
    X, D = rng.normal(size=(n, d)).astype(dtype), rng.random((problems, n))
    D[:, : n // 3] = 0  # some strips are skipped, and others shared
    A = np.c_[X, np.full((n, int(bias != 0)), bias)]
    design, W = backend_of(X).linear(X, bias), rng.normal(size=(problems, A.shape[1]))
    Z = W @ A.T
    means = np.sum(D * Z, axis=0) / np.maximum(D.sum(axis=0), 1e-300)
    for found, expected in [
        (design.forward(W), Z),
        (design.backward(D), D @ A),
        (design.squares(D), D @ A**2),
        (design.gram(D), (A.T * D[:, None]) @ A),
        (design.normal(D, W), (D * Z) @ A),
        (design.coupled_normal(D, W), (D * (Z - means)) @ A),
    ]:
        assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("misleading", [False, True])
def test_dense_rows_of_mostly_zeros_give_the_same_products(misleading):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6100, 50)) * (rng.random((6100, 50)) < (0.9 if misleading else 0.05))
    X[::100] = 0
    design, W = backend_of(X).linear(X, 0.0), rng.normal(size=(2, 50))
    assert design.sparse != misleading
    assert_allclose(design.forward(W), W @ X.T, atol=1e-12)
    assert_allclose(design.transposed.backward(W), W @ X.T, atol=1e-12)


@pytest.mark.parametrize("order", [1, 4, 7, 33, 130, 421])
def test_ridged_solves_match_numpy(put, backend, order):
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(3, order, order // 2)), rng.normal(size=(3, order))
    H, ridge = A @ A.mT, rng.uniform(0.1, 1, (3, order))
    x = to_host(backend.linear(put([[1.0]]), 0).solve(put(H), put(ridge), put(B)))
    assert_allclose((H @ x[..., None])[..., 0] + ridge * x, B, atol=1e-10)


@pytest.mark.parametrize("solver", [1, 2])
def test_a_few_wide_rows_of_raw_measurements_converge_in_few_steps(put, solver):
    random = np.random.default_rng(0)
    X = 10 ** random.uniform(1, 3.5, 2500) * random.lognormal(0, 0.3, (30, 2500))
    y = np.arange(30) % 2
    fit = train(solver, put(X), y, bias=0.0, max_iter=80)
    # Every row is on the margin, so the dual is one linear system.
    duals = np.linalg.solve(X @ X.T + np.eye(30) / 2, 2.0 * y - 1)
    assert (duals * (2 * y - 1) > 0).all()
    assert_no_worse(solver, X, y, fit, (duals[None] @ X, np.zeros(1)))


@pytest.mark.parametrize("most_rows", [4096, 30])
@pytest.mark.parametrize("solver", [0, 2, 3, 4, 13])
def test_steps_through_the_rows_reach_the_same_optimum(put, solver, most_rows):
    X, y = make_data(solver, "three")
    plan = {"systems": ("row products",), "max_product_rows": most_rows, "dual_sweeps": 0}
    fit = train(solver, put(X), y, plan=plan)
    assert_no_worse(solver, X, y, fit, liblinear(solver, X, y, "-e 1e-6"))


@pytest.mark.parametrize("coupled", [False, True])
def test_a_solve_through_the_rows_matches_numpy_as_they_change(put, backend, coupled):
    rng = np.random.default_rng(0)
    X, B = rng.normal(size=(40, 6)), rng.normal(size=(3, 7))
    A, rows = np.c_[X, np.full(40, 2.0)], few_rows.FewRows(backend.linear(put(X), 2.0), coupled, 40)
    for _ in range(3):
        used = rng.random((3, 40)) < 0.3
        used &= used.sum(axis=0) > coupled
        D = used * rng.uniform(1, 100, 40)
        H = np.eye(21)
        for row, d, tied in zip(A, D.T, used.T, strict=True):
            H += np.kron(
                np.diag(d) - coupled * np.outer(d, tied) / max(tied.sum(), 1), np.outer(row, row)
            )
        assert_allclose(
            to_host(rows.solve(put(D), put(B))).ravel(), np.linalg.solve(H, B.ravel()), atol=1e-9
        )


@pytest.mark.parametrize("first_columns", [51, 8])
@pytest.mark.parametrize("classes", [2, 3])
def test_l1_on_separable_rows_at_a_large_c_takes_few_steps(put, classes, first_columns):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 50)) + rng.normal(size=(60, 1)), np.arange(60) % classes
    fit = train(5, put(X), y, C=1e4, max_iter=50, plan={"interior_columns": first_columns})
    # The hard margin, a linear programme, bounds the optimum from above and lies within 1e-3.
    rows, limit = np.c_[X, np.ones(60)], 0.0
    for k in range(classes == 2, classes):
        signed = np.where(y == k, 1, -1)[:, None] * np.c_[rows, -rows]
        limit += scipy.optimize.linprog(np.ones(102), -signed, -np.ones(60)).fun
    assert 0.999 * limit < objective(5, X, y, *weights_of(fit), C=1e4) <= limit
    assert (to_host(fit.coef) == 0).any()


@pytest.mark.parametrize("solver", [3, 4])
def test_sweeps_alone_find_a_hard_margin_at_a_huge_c(solver):
    X, y = make_data(solver, "wide")
    reference = liblinear(solver, X, y, "-c 1000 -e 1e-9")
    fit = train_by_sweeps(solver, scipy.sparse.csr_matrix(X), y, C=1e7)
    assert_allclose(fit.objective.sum(), objective(solver, X, y, *reference), rtol=1e-4)
    assert_allclose(
        objective(solver, X, y, *weights_of(fit), C=1e7), fit.objective.sum(), rtol=1e-6
    )


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("classes", [7, 41])
def test_sweeps_that_leave_distant_classes_out_reach_the_joint_optimum(classes, layout):
    X, y = blobs(205, classes, features=250, separation=0.5)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    fit = train(4, layout(X), y, tol=1e-4, plan={"systems": None, "dual_sweeps": 500})
    assert_no_worse(4, X, y, fit, liblinear(4, X, y, "-e 1e-5"))


@pytest.mark.parametrize("scales", [[1], [1, 10, 100, 1000]])
@pytest.mark.parametrize("centred", [False, True])
def test_rows_around_the_origin_give_a_one_class_model_of_zero(put, scales, centred):
    X = np.random.default_rng(0).normal(size=(300, len(scales))) * scales
    X -= centred * X.mean(axis=0)
    fit = train(ONE_CLASS, put(X), np.zeros(300), nu=0.3)
    assert -1e-6 < objective(ONE_CLASS, X, None, *weights_of(fit), nu=0.3) <= 0


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("solver", [3, 13, ONE_CLASS])
def test_sweeps_alone_solve_a_few_short_rows(solver, layout):
    X, y = make_data(solver, "three")
    fit = train_by_sweeps(solver, layout(X), y, tol=1e-6)
    assert_no_worse(solver, X, y, fit, liblinear(solver, X, y, "-e 1e-6"))


def test_a_sampled_hessian_preconditions_correlated_columns():
    X, y = blobs(2000, classes=3, features=40)
    X = X @ (np.linalg.qr(X[:40])[0] * np.logspace(-1, 2, 40)) @ np.linalg.qr(X[40:80])[0]
    fit = train(0, X, y, plan={"systems": ("sampled CG",), "sample_rows": 330})
    assert_no_worse(0, X, y, fit, liblinear(0, X, y, "-e 1e-6"))


MULTINOMIAL = LinearSettings("logistic", bias=1, penalize_bias=False, multinomial=True, tol=1e-8)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize(
    "l1_ratio, plan",
    [
        (0, {"systems": ("diagonal CG",)}),
        (0, {"systems": ("sampled CG",), "sample_rows": 330}),
        (0, {"systems": ("stored Hessian",)}),
        (0.5, {"systems": ("diagonal CG",)}),
        (1, {"systems": ("diagonal CG",)}),
        (1, {"systems": ("diagonal CG",), "lasso": "accelerated gradients"}),
        (0.5, {"systems": ("stored Hessian",)}),
    ],
    ids=str,
)
def test_every_method_finds_the_multinomial_optimum(put, l1_ratio, plan, layout):
    X, y = blobs(80, classes=4, features=6)
    X = (X + 2) * [1, 1, 10, 1, 0.1, 1]
    settings = replace(MULTINOMIAL, penalty="elasticnet", l1_ratio=l1_ratio, plan_changes=plan)
    fit = train_with(settings, put(layout(X)), y)
    assert multinomial_violation(X, y, *weights_of(fit), 1.0, l1_ratio) < 1e-7 * len(y)


@pytest.mark.parametrize("l1_ratio, C", [(0.5, 1), (1, 100)])
@pytest.mark.parametrize("sampled", [False, True])
def test_l1_copes_with_many_classes_and_rare_columns(sampled, l1_ratio, C):
    rng, said = np.random.default_rng(0), []
    X = np.c_[rng.normal(size=(3000, 4)), rng.random((3000, 3)) < 0.003]
    y = (4 * X[:, :4] @ rng.normal(size=(4, 12)) + rng.gumbel(size=(3000, 12))).argmax(axis=1)
    settings = replace(MULTINOMIAL, penalty="elasticnet", l1_ratio=l1_ratio, C=C, tol=1e-7)
    plan = {} if sampled else {"hessian_rows": 0}
    fit = train_with(replace(settings, plan_changes=plan, explain=said.append), X, y)
    assert ("a sample of the rows" in said[0]) == sampled
    assert multinomial_violation(X, y, *weights_of(fit), C, l1_ratio) < 1e-7 * C * len(y)

    # Rows this far on the wrong side have no curvature left.
    fit.fitted.model.weights[-3:, :3] += 100 * np.eye(3)
    again = train_with(replace(settings, plan_changes=plan), X, y, start=fit.fitted)
    assert_allclose(again.objective, fit.objective, rtol=1e-6)


@pytest.mark.parametrize("bias", [0, 1, 3])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("classes", [2, 3, 12, 20, 57])
def test_softmax_sweeps_alone_solve_short_rows_with_any_weights(classes, layout, bias):
    rng = np.random.default_rng(classes)
    y, weight = np.arange(600) % classes, rng.choice([0, 0.5, 2], 600)
    X = rng.normal(size=(classes, 201))[y] + 3 * rng.normal(size=(600, 201))
    X = (X * (rng.random(X.shape) < 0.3) / 25).astype(np.float32 if bias else np.float64)
    settings = replace(MULTINOMIAL, bias=bias, tol=1e-3)
    plan = {"softmax_sweeps": 40, "softmax_reach": 40, "systems": None}  # no Newton step can run
    fit = train_with(replace(settings, plan_changes=plan), layout(X), y, weight)
    theirs = sklearn.linear_model.LogisticRegression(tol=1e-7, fit_intercept=bias > 0)
    theirs.fit(X.astype(float), y, weight)
    least = multinomial_objective(X, y, theirs.coef_, theirs.intercept_, weight=weight)
    assert multinomial_objective(X, y, *weights_of(fit), weight=weight) < least * (1 + 5e-5)


@pytest.mark.parametrize("seed", range(16))
def test_newton_finishes_what_softmax_sweeps_leave(seed):
    rng = np.random.default_rng(seed)
    y = np.r_[np.arange(5), rng.choice(5, 195, p=rng.dirichlet(np.full(5, 0.3)))]  # rare classes
    X = rng.normal(rng.choice([0, 3]), size=(200, 60)) * rng.lognormal(0, seed % 3, (200, 1))
    C = 10 ** rng.uniform(-3, 1.5) / np.mean(X**2) / 60
    C, X = (C * 1e60, X * 1e-30) if seed == 0 else (C, X)  # beyond float32
    settings = replace(MULTINOMIAL, C=C, tol=1e-4)
    exact = replace(settings, tol=1e-9, plan_changes={"softmax_sweeps": 0})
    fit, least = train_with(settings, X, y), train_with(exact, X, y).objective
    assert multinomial_objective(X, y, *weights_of(fit), C) < least * (1 + 5e-5)
    assert multinomial_violation(X, y, *weights_of(fit), C, 0) < 1e-4 * C * len(y)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("classes, n, d", [(3, 1, 2), (5, 301, 19), (45, 70, 3)])
def test_the_multinomial_loss_and_its_derivatives_match_scipy(put, backend, classes, n, d, layout):
    rng = np.random.default_rng(0)
    X, y, cost = (
        rng.normal(size=(n, d)),
        rng.integers(classes, size=n),
        rng.integers(3, size=n) + 0.0,
    )
    A, V = np.c_[X, np.full(n, 2.0)], rng.normal(size=(classes, d + 1))
    Z, target = rng.normal(size=(classes, n)) * 10 ** rng.uniform(0, 3, n), np.eye(classes)[y].T
    design = backend.linear(put(layout(X)), 2.0)
    loss = Multinomial(design, put(target.copy()), put(cost[None]))
    logs = scipy.special.log_softmax(Z + V @ A.T / 2, axis=0)
    H = sum(
        c * np.kron(np.diag(p) - np.outer(p, p), np.outer(row, row))
        for c, p, row in zip(cost, np.exp(logs).T, A, strict=True)
    )
    duals = cost * (target - np.exp(logs))
    line = design.line(loss, put(Z), design.forward(put(V)))
    sums = np.ravel([*line.move(np.array([0.5]), [0]), line.second_derivatives()])
    along = np.sum(duals * (V @ A.T)), V.ravel() @ H @ V.ravel()
    assert_allclose(sums, [-np.sum(cost * target * logs), *along], atol=1e-10)
    for found, expected in [
        (line.point.duals, duals),
        (loss.hessian(line.point.curvature), H),
        (loss.hessian_times(line.point.curvature, put(V)), H @ V.ravel()),
        (loss.column_moments(line.point.curvature, False)[0], np.diag(H)),
    ]:
        assert_allclose(to_host(found).ravel(), expected.ravel(), atol=1e-10)


@pytest.fixture
def slow_float64(monkeypatch):
    """CuPy, on a GPU whose float64 is slow."""
    cupy = require_cuda()
    monkeypatch.setattr(backend_of(cupy.zeros(1)), "float64_cost", 64.0)
    return cupy


def hard_for_float32(data, features):
    """Rows, labels, and a C that suits them."""
    X, y = blobs(150, classes=4, features=features)
    if data == "cancelling":
        X[:, :2] += np.random.default_rng(0).uniform(-3e6, 3e6, (150, 1))
    return (X * 1e25, y, 1e-50) if data == "huge" else (X, y, 1.0)


def note_calls(monkeypatch, kind, name):
    """A list that gets the class of each design whose method runs."""
    method, noted = getattr(kind, name), []
    monkeypatch.setattr(kind, name, lambda it, *a: noted.append(type(it)) or method(it, *a))
    return noted


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["plain", "cancelling", "huge"])
def test_slow_float64_moves_hessian_products_to_float32_while_they_serve(
    slow_float64, data, monkeypatch
):
    X, y, C = hard_for_float32(data, 80)
    used = note_calls(monkeypatch, Design, "coupled_normal")
    settings, plan = replace(MULTINOMIAL, tol=1e-4, C=C), {"systems": ("diagonal CG",)}
    fit = train_with(replace(settings, plan_changes=plan), slow_float64.asarray(X), y)
    assert_allclose(fit.objective, train_with(settings, X, y).objective, rtol=1e-4)
    rough = [kind.__name__.startswith("Float32") for kind in used]
    assert all(rough) == (data == "plain")


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["plain", "cancelling", "huge"])
@pytest.mark.parametrize(
    "settings, systems",
    [
        (MULTINOMIAL, None),  # the host factorises
        (MULTINOMIAL, "stored Hessian"),
        (MULTINOMIAL, "sampled CG"),
        (LinearSettings("squared_hinge", bias=1), None),
        (LinearSettings("squared_hinge", bias=1), "stored Hessian"),
    ],
    ids=lambda each: getattr(each, "loss", each),
)
def test_slow_float64_moves_hessians_to_float32_while_they_serve(
    slow_float64, settings, systems, data, monkeypatch
):
    X, y, C = hard_for_float32(data, 12)
    exact = note_calls(monkeypatch, Design, "outer")
    settings = replace(settings, tol=1e-4, C=C)
    plan = {"systems": (systems,), "sample_rows": 100} if systems else {}
    fit = train_with(replace(settings, plan_changes=plan), slow_float64.asarray(X), y)
    assert_allclose(fit.objective, train_with(settings, X, y).objective, rtol=1e-4)
    assert not exact or data != "plain"


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_one_launch_all_but_solves_a_small_non_smooth_batch(seed):
    rng = np.random.default_rng(seed)
    solver, n, d = (3, 13)[seed % 2], rng.integers(5, 300), rng.integers(1, 14)
    X = rng.normal(rng.choice([0, 3]), size=(n, d)) * 10 ** rng.uniform(-2, 2, d)
    y = X[:, 0] + rng.normal(size=n) if solver == 13 else np.arange(n) % 3
    weight, C = rng.choice([0, 1, 2.5], n), 10 ** rng.uniform(-2, 2)
    weight[:3] = 1
    rows = to_device(scipy.sparse.csr_matrix(X) if seed % 3 == 0 else X, require_cuda())
    fit = train(solver, rows, y, weight, C=C, tol=1e-4)
    assert_allclose(fit.objective, train(solver, X, y, weight, C=C, tol=1e-8).objective, rtol=5e-5)
    assert fit.n_iter.max() <= 4


@pytest.mark.parametrize(
    "solver, shape, words",
    [
        (2, "three", "^Newton; steps by stored Hessian$"),
        (1, "wide", "^up to .* dual coordinate descent, then Newton; .* row products$"),
        (3, "three", "then augmented Lagrangian"),
        (5, "three", "^proximal Newton; steps by coordinate descent .* interior-point"),
    ],
)
def test_the_plan_is_explained_once(solver, shape, words):
    told = []
    train(solver, *make_data(solver, shape), explain=told.append)
    assert len(told) == 1
    assert re.search(words, told[0])


@pytest.mark.parametrize("classes", [3, 15])
@pytest.mark.parametrize(("dtype", "bias"), [("float64", 0.0), ("float32", 2.0)])
def test_grams_of_class_pairs(backend, put, classes, dtype, bias):
    random, n_rows = np.random.default_rng(0), 400 if backend.on_host else 20
    rows, (A, B) = (
        random.normal(size=(n_rows, 38)).astype(dtype),
        random.random((2, classes, n_rows)),
    )
    found = backend.linear(put(rows), bias).pair_grams(put(A), put(B))
    rows = np.c_[rows, np.full((n_rows, int(bias != 0)), bias)]
    expected = [
        (rows.T * A[i] * B[j]) @ rows for i in range(classes) for j in range(i + 1, classes)
    ]
    assert_allclose(to_host(found), expected, atol=1e-10)
