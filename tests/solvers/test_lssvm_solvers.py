"""Every LS-SVM solver against a dense float64 solve."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from helpers import kernel_oracle, to_host
from lssvm_oracle import (
    KERNELS,
    RBF,
    centre_predictions,
    predictions,
    problem,
    residual,
    solve,
    with_costs,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

import gpusvm
from gpusvm import LSSVMClassifier
from gpusvm.backends import cpu_backend, times
from gpusvm.backends.cpu.products import thin_product
from gpusvm.backends.linalg import DenseCosts
from gpusvm.backends.protocol import Kernel
from gpusvm.inputs.matrix import InputMatrix
from gpusvm.solvers.lssvm.panels import LowerPanels, TiledFactor
from gpusvm.solvers.lssvm.plan import Attempt, LssvmPlan, LssvmSettings
from gpusvm.training.lssvm_problem import LssvmProblem

EXACT = ["cholesky", "cg", "stored_cg"]
# These make a hundred rows take the paths of many thousands: tiles, float32 and chunks.
SMALL = DenseCosts(tile=24, workspace=1 << 21, summed_columns=(600, 3000))
LSSVMRegressor = with_costs(gpusvm.LSSVMRegressor, SMALL)


def planned(X, Y, weight, kernel, plan, n_centers=None, **options):
    """A problem that follows this plan, or the planner's if that is None."""
    params = {name: value for name, value in kernel.items() if name != "kernel"}
    Y, weight = np.reshape(Y, (len(Y), -1)), np.ones(len(Y)) if weight is None else weight
    options |= {"n_centers": n_centers, "plan": plan, "costs": SMALL}
    settings = LssvmSettings(Kernel(kernel["kernel"], **params), **options)
    return LssvmProblem(InputMatrix(X), Y, weight, settings)


def values(fit, X):
    return fit.model.values(X, cpu_backend())


def sampled(rows):
    attempts = Attempt("normal_cg", 32, 20, sample_rows=rows), Attempt("normal_cholesky")
    return LssvmPlan("centres", attempts, workspace=1 << 21, tile=24)


PRIMAL_CG = LssvmPlan("primal", (Attempt("normal_cg"),))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(301, 533, 1), (1031, 277, 3), (3001, 30, 1), (90, 131, 41)])
def test_products_take_slices_and_transposes(backend, put, shape, dtype):
    rows, depth, columns = shape
    rng = np.random.default_rng(0)
    A, B = (rng.normal(size=size).astype(dtype) for size in [(rows, depth + 3), (depth, columns)])
    expected = 1 - 2 * A[:, 3:].astype(float) @ B
    for left in (put(A)[:, 3:], put(A.T.copy())[3:, :].T):
        out = put(np.ones((rows + 2, columns), dtype))
        backend.linalg.accumulate(out[2:, :], left, put(B.T.copy()).T, -2.0)
        assert_allclose(to_host(out)[2:], expected, atol=5 * depth * np.finfo(dtype).eps)
        assert_array_equal(to_host(out)[:2], 1)
    gram = to_host(backend.linalg.gram(put(A)))
    assert_allclose(gram, A.T.astype(float) @ A, atol=20 * rows * np.finfo(dtype).eps)


@pytest.mark.parametrize("definite", [True, False])
def test_the_tiled_factor_inverts_a_symmetric_matrix(backend, put, definite):
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(53, 53)), rng.normal(size=(53, 3))
    A = A @ A.T + np.eye(53) if definite else A + A.T
    matrix = LowerPanels.build(53, 12, lambda i, j: put(A[i, j].copy()), backend)
    assert_allclose(to_host(matrix @ put(B)), A @ B, atol=1e-11)

    factor = TiledFactor.of(matrix)

    assert_allclose(to_host(factor.solve(put(B))), np.linalg.solve(A, B), atol=1e-8)
    assert_allclose(to_host(factor.inverse_diagonal()), np.diag(np.linalg.inv(A)), atol=1e-8)


@pytest.mark.parametrize("solver", EXACT)
@pytest.mark.parametrize("kernel", KERNELS)
def test_solvers_match_a_dense_solve(backend, put, kernel, solver):
    if backend.name == "cuda" and kernel not in ("rbf", "linear", "sigmoid"):
        pytest.skip("the kernel suite covers the other kernels, which are slow to compile")
    X, Y, weight = problem()
    coef, intercept = solve(kernel_oracle(X, X, **KERNELS[kernel]), Y, 2 * weight)

    model = LSSVMRegressor(C=2, solver=solver, tol=1e-10, **KERNELS[kernel])
    model.fit(put(X), put(Y), put(weight))

    assert model.solver_ == solver
    assert_allclose(to_host(model.dual_coef_), coef.T, atol=1e-6)
    assert_allclose(to_host(model.intercept_), intercept, atol=1e-6)


@pytest.mark.parametrize("solver", [*EXACT, "auto"])
@pytest.mark.parametrize(("C", "tol"), [(1e-6, 1e-6), (1, 1e-3), (1e3, 1e-6), (1e6, 1e-6)])
def test_a_fit_that_does_not_warn_has_the_residual_it_reports(backend, put, solver, C, tol):
    if backend.name != "cpu" and C > 1 and solver.endswith("cg"):
        pytest.skip("hundreds of iterations, which the CPU covers")
    X, Y, weight = problem(130)
    X = (X + 1000).astype(np.float32)

    model = LSSVMRegressor(C=C, tol=tol, solver=solver, **RBF).fit(put(X), put(Y), put(weight))

    recomputed = residual(model, kernel_oracle(X, X, **RBF), Y, C * weight)
    assert recomputed <= 2 * tol
    assert model.residual_ == pytest.approx(recomputed, rel=0.01, abs=1e-9)


@pytest.mark.parametrize("solver", [*EXACT, "primal"])
def test_sparse_rows_give_the_dense_answer(put, solver):
    X, Y, weight = problem(features=9)
    X[X < 2] = 0
    params = KERNELS["linear" if solver == "primal" else "rbf"]
    rows = put(scipy.sparse.csr_matrix(X))

    model = LSSVMRegressor(solver=solver, tol=1e-10, **params).fit(rows, put(Y), put(weight))

    assert_allclose(to_host(model.predict(rows)), predictions(X, Y, weight, X, params), atol=1e-7)


@pytest.mark.parametrize("solver", EXACT)
def test_a_precomputed_kernel_may_be_indefinite_with_a_singular_corner(put, solver):
    X, Y, weight = problem(60)
    K = kernel_oracle(X, X, **RBF) - 0.1 * kernel_oracle(X[:, :1], X[:, :1], "linear")
    K[0, 0] = -1 / weight[0]
    weight[7] = 0
    used = np.flatnonzero(weight)
    coef, intercept = solve(K[np.ix_(used, used)], Y[used], weight[used])

    model = LSSVMRegressor(kernel="precomputed", solver=solver, tol=1e-9)
    model.fit(put(K), put(Y), put(weight))

    assert_allclose(to_host(model.predict(put(K))), K[:, used] @ coef + intercept, atol=1e-6)


def test_the_border_can_make_a_singular_matrix_solvable(put):
    H, y = np.array([[1.0, -1, 0], [-1, 2, -1], [0, -1, 1]]), np.array([[1.0], [2], [4]])

    model = LSSVMRegressor(kernel="precomputed", C=1).fit(put(H - np.eye(3)), put(y))

    assert residual(model, H - np.eye(3), y, 1.0) < 2e-6


@pytest.mark.parametrize("solver", EXACT)
@pytest.mark.parametrize("C", [1e6, 1e10, 1e16, 1e100])
def test_contradicting_duplicates_with_a_huge_c_are_solved_or_warn(put, solver, C):
    X, Y, _ = problem(40)
    X, Y = np.vstack([X, X[:10]]), np.vstack([Y, Y[:10] + 1])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = LSSVMRegressor(C=C, solver=solver, max_iter=150, **RBF).fit(put(X), put(Y))

    assert [each.category for each in caught] == [ConvergenceWarning] * (model.residual_ > 2e-6)
    assert np.isfinite(to_host(model.dual_coef_)).all()
    assert not (caught and C == 1e6)
    if not caught:
        assert residual(model, kernel_oracle(X, X, **RBF), Y, C) < 1e-5
        assert_allclose(to_host(model.predict(put(X[:10]))), Y[:10] + 0.5, atol=1e-3)


def test_max_iter_ends_the_iterations_with_a_warning(put):
    X, Y, _ = problem()
    with pytest.warns(ConvergenceWarning, match="max_iter=1;"):
        model = LSSVMRegressor(solver="cg", max_iter=1, **RBF).fit(put(X), put(Y))
    assert model.n_iter_ == 1


@pytest.mark.parametrize("shape", [(70, 5), (20, 45)])
def test_the_primal_matches_the_dual(put, shape):
    X, Y, weight = problem(*shape)
    coef, intercept = solve(X @ X.T, Y, 3 * weight)

    model = LSSVMRegressor(C=3, kernel="linear", solver="primal").fit(put(X), put(Y), put(weight))

    assert_allclose(to_host(model.dual_coef_), coef.T, atol=1e-9)
    assert_allclose(to_host(model.coef_), coef.T @ X, atol=1e-9)
    assert_allclose(to_host(model.intercept_), intercept, atol=1e-9)


def test_the_primal_is_accurate_on_columns_of_any_scale_and_offset(put):
    X, Y, _ = problem(200)
    X = X * [1e6, 1, 1e-3, 1] + [0, 1e8, 0, 0]
    reference = Ridge(alpha=0.01, solver="svd").fit(X, Y)

    model = LSSVMRegressor(C=100, kernel="linear").fit(put(X), put(Y))

    assert model.solver_ == "primal"
    assert_allclose(to_host(model.coef_), reference.coef_, rtol=1e-6)
    assert_allclose(to_host(model.predict(put(X))), reference.predict(X), atol=1e-6)


def test_the_primal_iterates_on_wide_sparse_rows(put):
    X = scipy.sparse.random(150, 20_000, density=2e-3, format="csr", random_state=0)
    _, Y, weight = problem(150)

    model = LSSVMRegressor(C=5, kernel="linear").fit(put(X), put(Y), put(weight))

    assert model.solver_ == "primal" and model.n_iter_ > 2
    assert residual(model, (X @ X.T).toarray(), Y, 5 * weight) <= 2e-6


def test_the_primal_takes_over_wide_rows_that_are_not_easy(put):
    X = scipy.sparse.random(150, 20_000, density=2e-3, format="csr", random_state=0)
    _, Y, weight = problem(150)
    plan = LssvmPlan("primal", (Attempt("cg", max_iterations=2), Attempt("normal_cg")))

    fit = planned(put(X), Y, weight, KERNELS["linear"], plan).path([5])[0]

    coef, _ = solve((X @ X.T).toarray(), Y, 5 * weight)
    assert fit.solution.n_iter > 4 and fit.solution.error <= 1e-6
    assert_allclose(to_host(fit.dual_coef), coef, atol=1e-5)


@pytest.mark.parametrize("C", [1e2, 1e6, 1e8])
def test_primal_weights_have_no_part_that_the_rows_do_not_see(put, C):
    X = scipy.sparse.random(15, 300, density=0.05, format="csr", random_state=0)
    X, y = X[np.arange(25) % 15], np.random.default_rng(0).normal(size=25)
    fit = planned(put(X), y, None, KERNELS["linear"], PRIMAL_CG).path([C])[0]
    expected = Ridge(alpha=1 / C, solver="svd").fit(X.toarray(), y)
    assert fit.solution.error <= 1e-6
    assert_allclose(to_host(fit.model.vectors)[0], expected.coef_, atol=1e-4)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize(
    ("scale", "offset", "C", "solvable"),
    [
        (3e3, 0, 1, True),
        (1, 2020, 1, True),
        (1, 0, 1e7, True),
        (1e7, 0, 1, False),
        (1, 1e9, 1, False),
    ],
)
def test_the_primal_reports_the_residual_of_its_dual_coefficients(
    put, layout, scale, offset, C, solvable
):
    X, Y, weight = problem(400)
    X = (X - 1.5) * scale + [offset, 0, 0, 0]

    fit = planned(put(layout(X)), Y, weight, KERNELS["linear"], None).path([C])[0]

    a, w = to_host(fit.dual_coef), to_host(fit.model.vectors).T
    errors = Y - X @ (X.T @ a) - to_host(fit.model.intercept) - a / (C * weight[:, None])
    recomputed = max(np.linalg.norm(errors, axis=0) / np.linalg.norm(Y - Y.mean(axis=0), axis=0))
    assert (
        recomputed / 3 < fit.solution.dual_error and (fit.solution.dual_error <= 1e-6) == solvable
    )
    assert fit.solution.error <= 1e-6
    assert_allclose(w.T, Ridge(alpha=1 / C, solver="svd").fit(X, Y, weight).coef_, rtol=1e-5)
    if solvable:
        assert_allclose(X.T @ a, w, atol=1e-5 * np.abs(w).max(), rtol=0)


@pytest.mark.parametrize("solver", ["auto", "cg"])
@pytest.mark.parametrize("seed", range(4))
def test_the_linear_dual_does_not_take_its_own_rounding_for_convergence(solver, seed):
    """With a year column and contradicting rows, ``X'a`` cancels about twelve digits."""
    X, Y, _ = problem(6, 12, seed=seed)
    X[3:], X[:, 0] = X[:3], 2020
    expected = Ridge(alpha=1e-2, solver="svd").fit(X, Y).predict(X)
    model = LSSVMRegressor(kernel="linear", solver=solver)

    assert_allclose(model.set_params(C=1e2).fit(X, Y).predict(X), expected, atol=2e-6)
    with pytest.warns(ConvergenceWarning, match="scale the features"):
        model.set_params(C=1e5).fit(X, Y)


def test_huge_twin_columns_neither_drown_the_others_nor_pass_in_silence(put):
    X, Y, _ = problem(200)
    twins = np.c_[1e12 * X[:, :1], 1e12 * X[:, :1], X[:, 1:]]

    with pytest.warns(ConvergenceWarning):
        model = LSSVMRegressor(kernel="linear", C=1e9).fit(put(twins), put(Y))

    assert_allclose(to_host(model.predict(put(twins))), Ridge(1e-9).fit(X, Y).predict(X), atol=1e-5)


def test_too_many_classes_are_refused_before_their_targets_are_built():
    X = np.zeros((1_000_000, 1))
    with pytest.raises(MemoryError, match=r"400,000 classes on 1,000,000 rows needs 12\.8 TB"):
        LSSVMClassifier().fit(X, np.arange(len(X)) % 400_000)


def test_sparse_rows_without_entries_predict_the_mean(put):
    X, y = scipy.sparse.csr_matrix((40, 50)), np.arange(40.0)
    model = LSSVMRegressor(kernel="linear", solver="cg").fit(put(X), y)
    assert_allclose(model.predict(X), 19.5)


@pytest.mark.parametrize(
    ("kernel", "plan", "shape"),
    [
        ("rbf", LssvmPlan("dual", (Attempt("cg", rank=6),)), (120, 300)),
        ("rbf", LssvmPlan("dual", (Attempt("stored_cg", rank=6),)), (120, 300)),
        ("linear", LssvmPlan("primal", (Attempt("cg"), Attempt("normal_cg"))), (120, 3000)),
        ("linear", PRIMAL_CG, (400, 300)),
        ("rbf", sampled(64), (2000, 300)),
    ],
)
def test_iterations_start_from_the_next_smaller_c(put, kernel, plan, shape):
    X = scipy.sparse.random(*shape, density=0.05, format="csr", random_state=0)
    y, Cs = np.random.default_rng(0).normal(size=shape[0]) + 5, [1.001, 30.0, 1.0]
    centres = 8 if plan.form == "centres" else None
    task = planned(put(X), y, None, {"kernel": kernel, "gamma": 0.02}, plan, centres)
    warm, cold = task.path(Cs), [task.path([C])[0] for C in Cs]
    for ours, alone in zip(warm, cold, strict=True):
        assert_allclose(values(ours, X), values(alone, X), atol=1e-4)
    assert warm[0].solution.n_iter < cold[0].solution.n_iter


@pytest.mark.parametrize("kernel", ["rbf", "sigmoid"])
def test_every_row_as_a_centre_gives_the_exact_model(put, kernel):
    X, Y, weight = problem(50)

    model = LSSVMRegressor(n_centers=1000, **KERNELS[kernel]).fit(put(X), put(Y), put(weight))

    expected = predictions(X, Y, weight, X + 0.1, KERNELS[kernel])
    assert_allclose(to_host(model.predict(put(X + 0.1))), expected, atol=1e-4)


@pytest.mark.parametrize(("features", "C"), [(6, 1.0), (6, 1e4), (1, 10.0)])
def test_centres_solve_their_least_squares_problem(put, features, C):
    """With one feature, most centres add nothing to the others and are dropped."""
    X, Y, weight = problem(700, features)
    weight[::5] = 0

    fit = planned(put(X), Y, weight, RBF, sampled(240), 30).path([C])[0]

    assert fit.solution.solver == "nystrom" and fit.solution.n_iter > 2
    assert (len(fit.support) == 30) == (features > 1) and weight[fit.support].all()
    expected = centre_predictions(X, Y, C * weight, X[fit.support], X, RBF)
    assert_allclose(values(fit, X), expected, atol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "sigmoid"])
def test_crowded_centres_and_outlying_rows_converge(put, kernel):
    """The centres' matrix is singular, and a sample misses the rows of greatest leverage."""
    X = np.random.default_rng(0).standard_t(2, size=(1200, 2)) / 4
    y = np.tanh(X[:, :1])

    fit = planned(put(X), y, None, KERNELS[kernel], sampled(560), 70).path([1e5])[0]

    assert fit.solution.error <= 2e-6 and fit.solution.n_iter < 40
    assert np.var(values(fit, X) - y) < 0.05 * y.var()
    if kernel == "rbf":
        expected = centre_predictions(X, y, 1e5, X[fit.support], X, RBF)
        assert_allclose(values(fit, X), expected, atol=1e-3)


def test_a_tiled_factor_is_as_accurate_as_lapacks_near_singularity(put):
    X, _, _ = problem(120, 1)
    y = np.sin(X)
    model = LSSVMRegressor(C=1e13, tol=1e-9, solver="cholesky", **RBF).fit(put(X), put(y))
    assert_allclose(to_host(model.predict(put(X))), y, atol=1e-6)


@pytest.mark.parametrize(
    "params",
    [RBF, KERNELS["sigmoid"], KERNELS["linear"], {"kernel": "linear", "solver": "cholesky"}],
    ids=["rbf", "sigmoid", "primal", "dual"],
)
def test_leave_one_out_equals_refitting(put, params):
    X, Y, weight = problem(40)
    weight[3] = 0
    kernel = {name: value for name, value in params.items() if name != "solver"}

    model = LSSVMRegressor(C=4, leave_one_out=True, **params).fit(put(X), put(Y), put(weight))

    for row in range(len(X)):
        rest = np.setdiff1d(np.flatnonzero(weight), row)
        refit = predictions(X[rest], Y[rest], 4 * weight[rest], X[[row]], kernel)
        assert_allclose(to_host(model.loo_residuals_)[row], Y[row] - refit[0], atol=1e-7)


def test_leave_one_out_with_centres_equals_refitting_on_the_same_centres(put):
    X, Y, weight = problem(40)

    model = LSSVMRegressor(n_centers=9, leave_one_out=True, **RBF).fit(put(X), put(Y), put(weight))

    centres = to_host(model.support_vectors_)
    for row in range(len(X)):
        refit = centre_predictions(X, Y, weight * (np.arange(40) != row), centres, X[[row]], RBF)
        assert_allclose(to_host(model.loo_residuals_)[row], Y[row] - refit[0], atol=1e-7)


@pytest.mark.parametrize("kernel", ["rbf", "sigmoid"])
def test_one_decomposition_gives_every_c_its_leave_one_out_values(put, kernel):
    X, Y, weight = problem(23)
    X[5] = X[4]
    Cs = np.logspace(-2, 3, 6)
    model = LSSVMRegressor(leave_one_out=True, **KERNELS[kernel])
    alone = [model.set_params(C=C).fit(X, Y, weight).loo_residuals_ for C in Cs]
    only_shared = LssvmPlan("dual", (), store_kernel=kernel == "rbf", one_reduction=True)

    fits = planned(put(X), Y, weight, KERNELS[kernel], only_shared, leave_one_out=True).path(Cs)

    assert_allclose([fit.loo_residuals for fit in fits], alone, atol=1e-6)


@pytest.mark.parametrize("params", [{"solver": each} for each in EXACT] + [{"n_centers": 9}])
def test_fits_repeat_bit_for_bit(put, params):
    X, Y, _ = problem()
    first, second = (LSSVMRegressor(**params, **RBF).fit(put(X), put(Y)) for _ in range(2))
    assert_array_equal(to_host(first.dual_coef_), to_host(second.dual_coef_))


@pytest.mark.parametrize("params", [{"solver": each} for each in EXACT] + [{"n_centers": 9}])
def test_targets_of_any_size_scale_the_solution(put, params):
    X, Y, _ = problem(outputs=1)
    sizes = np.array([1, 1e-200, 1e200, 0])

    model = LSSVMRegressor(**params, **RBF).fit(put(X), put(Y * sizes))

    coef = to_host(model.dual_coef_)
    assert_allclose(coef[1:3] / sizes[1:3, None], coef[[0, 0]], atol=1e-4)
    assert not coef[3].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [1, 23, 49, 300])
def test_the_inverse_of_a_cholesky_factor_matches_numpy(put, backend, order, dtype):
    A = np.random.default_rng(0).normal(size=(order, 2 * order))
    H, inverse = (A @ A.T).astype(dtype), backend.linalg.inverse_cholesky
    expected = np.linalg.inv(np.linalg.cholesky(H.astype(float)))
    assert_allclose(to_host(inverse(put(H))), expected, atol=1e3 * np.finfo(dtype).eps)
    H[order // 2, order // 2] = -1
    assert inverse(put(H)) is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [1, 2, 7, 31])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_threaded_products_match_numpy(layout, count, dtype):
    rng = np.random.default_rng(0)
    A = (rng.normal(size=(3001, 131)) * (rng.random((3001, 131)) < 0.4)).astype(dtype)
    for given, dense in (layout(A), A), (layout(A).T, A.T):
        B = rng.normal(size=(dense.shape[1], count)).astype(dtype)
        found = times(given, B)
        assert found.dtype == dtype
        assert_allclose(found, dense.astype(float) @ B, atol=5e3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("width", [3, 16, 21, 520, 1031])
def test_float32_rows_are_multiplied_in_float64(width):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(301, width)).astype(np.float32)
    for count in (1, 2, 7, 8):
        B = rng.normal(size=(width, count))
        assert_allclose(thin_product(A, False, B), A.astype(float) @ B, atol=1e-12, rtol=0)
