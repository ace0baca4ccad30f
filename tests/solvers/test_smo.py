"""The dual solver against the KKT conditions in NumPy, and against LIBSVM's objectives."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from helpers import blobs, kernel_oracle, to_host
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from gpusvm.backends import backend_of
from gpusvm.backends.protocol import Kernel
from gpusvm.solvers.smo import DualBatch, Ending, SmoSettings, plan_smo, solve_duals


@dataclasses.dataclass
class Problem:
    rows: np.ndarray
    bound: np.ndarray  # the bound that is not zero
    linear: np.ndarray
    gamma: float
    start: np.ndarray | float = 0.0
    per_sign: bool = False


def classification(y, C, gamma, rows=None):
    rows = np.arange(len(y)) if rows is None else rows
    sign = np.where(y[rows] == y.max(), 1.0, -1.0)
    return Problem(rows, C * sign, -sign, gamma)


def nu_classification(y, nu, gamma, rows):
    sign = np.where(y[rows] == y.max(), 1.0, -1.0)
    rank = np.where(sign > 0, np.cumsum(sign > 0), np.cumsum(sign < 0)) - 1
    start = sign * np.clip(nu * len(rows) / 2 - rank, 0, 1)
    return Problem(rows, sign, 0 * sign, gamma, start, per_sign=True)


def regression(target, C, gamma, epsilon=0.1):
    rows = np.arange(len(target)).repeat(2)
    sign = np.tile([1.0, -1.0], len(target))
    return Problem(rows, C * sign, epsilon * sign - target[rows], gamma)


def solve(problems, kernel, X, put=lambda values: values, **settings):
    sizes = np.array([len(problem.rows) for problem in problems])

    def padded(name, dtype=np.float64):
        values = np.zeros((len(problems), sizes.max()), dtype)
        for row, problem, size in zip(values, problems, sizes, strict=True):
            row[:size] = getattr(problem, name)
        return values

    bound = padded("bound")
    batch = DualBatch(
        put(padded("rows", np.int32)),
        put(np.minimum(bound, 0)),
        put(np.maximum(bound, 0)),
        put(padded("linear")),
        put(padded("start")) if padded("start").any() else None,
        sizes,
        np.array([float(problem.gamma) for problem in problems]),
        np.array([problem.per_sign for problem in problems]),
    )
    X = put(X)
    found = solve_duals(batch, kernel, X, backend_of(X), SmoSettings(**settings))
    return dataclasses.replace(found, coef=to_host(found.coef))


def true_gap(problem, kernel, X, coef):
    """The KKT gap from scratch, after checking that `coef` is feasible."""
    coef, bound = coef[: len(problem.rows)], problem.bound
    lower, upper = np.minimum(bound, 0), np.maximum(bound, 0)
    assert ((coef >= lower) & (coef <= upper)).all()
    support = X[problem.rows[coef != 0]]
    if kernel.name == "precomputed":
        K = support.astype(np.float64)
    else:
        K = kernel_oracle(support, X, kernel.name, problem.gamma, kernel.degree, kernel.coef0)
    gradient = (coef[coef != 0] @ K)[problem.rows] + problem.linear
    gaps = [0.0]
    for group in (bound > 0, bound < 0) if problem.per_sign else (bound != 0,):
        assert abs((coef - problem.start)[group].sum()) <= 1e-11 * np.abs(coef).sum()
        most = gradient[group & (coef > lower)].max(initial=-np.inf)
        gaps.append(most - gradient[group & (coef < upper)].min(initial=np.inf))
    return max(gaps)


def assert_solved(problems, kernel, X, found, tol=1e-3):
    assert found.converged.all()
    for problem, coef in zip(problems, found.coef, strict=True):
        assert true_gap(problem, kernel, X, coef) <= 2 * tol


def test_one_batch_mixes_sizes_gammas_and_constraints(put):
    X, y = blobs(131, separation=1.0)
    rows = [np.arange(131), np.arange(3, 40), np.arange(20, 111), np.arange(2)]
    problems = [
        classification(y, 1.0, 0.5, rows[0]),
        classification(y, 10.0, 0.05, rows[1]),
        nu_classification(y, 0.6, 0.2, rows[2]),
        classification(y, 3.0, 2.0, rows[3]),
        regression(X[:45, 0] ** 2, 2.0, 0.3),
    ]
    found = solve(problems, Kernel("rbf"), X, put, tol=1e-6)
    assert_solved(problems, Kernel("rbf"), X, found, tol=1e-6)

    references = [
        sklearn.svm.SVC(C=1.0, gamma=0.5, tol=1e-7).fit(X, y),
        sklearn.svm.SVC(C=10.0, gamma=0.05, tol=1e-7).fit(X[rows[1]], y[rows[1]]),
        sklearn.svm.NuSVC(nu=0.6, gamma=0.2, tol=1e-7).fit(X[rows[2]], y[rows[2]]),
        sklearn.svm.SVC(C=3.0, gamma=2.0, tol=1e-7).fit(X[:2], y[:2]),
        sklearn.svm.SVR(C=2.0, gamma=0.3, tol=1e-7).fit(X[:45], X[:45, 0] ** 2),
    ]
    for p, (problem, reference) in enumerate(zip(problems, references, strict=True)):
        K = kernel_oracle(X, X[problem.rows], gamma=problem.gamma)
        values = K @ found.coef[p, : len(problem.rows)] + found.intercept[p]
        values /= found.margin[p] if problem.per_sign else 1
        expected = getattr(reference, "decision_function", reference.predict)(X)
        # LIBSVM keeps kernel values in float32, which limits agreement.
        assert_allclose(values, expected, atol=3e-4)


def test_objective_is_libsvms(put):
    X, y = blobs(150, separation=1.0)
    found = solve([classification(y, 5.0, 0.3)], Kernel("rbf"), X, put, tol=1e-6)
    reference = sklearn.svm.SVC(C=5.0, gamma=0.3, tol=1e-6).fit(X, y)
    coef, vectors = reference.dual_coef_[0], reference.support_vectors_
    expected = coef @ kernel_oracle(vectors, vectors, gamma=0.3) @ coef / 2 - np.abs(coef).sum()
    assert_allclose(found.objective, expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_random_problems_meet_the_gap(seed):
    rng = np.random.default_rng(seed)
    n, d = int(rng.choice([5, 70, 500, 2300])), int(rng.choice([1, 3, 30, 90]))
    X = rng.normal(size=(n, d)) * 10 ** rng.uniform(-1, 1)
    name = rng.choice(["rbf", "rbf", "linear", "poly", "sigmoid", "laplacian", "chi2"])
    X = np.abs(X) if name == "chi2" else X + rng.choice([0, 3])
    if rng.random() < 0.4:
        X *= rng.random(X.shape) < rng.choice([0.02, 0.2])
    X = X.astype(rng.choice([np.float32, np.float64]))
    signal = X[:, 0] / (X.std() + 1e-9) + rng.normal(size=n)
    y = (signal > np.median(signal)).astype(int)
    gamma, C = 10 ** rng.uniform(-1, 0.5) / (d * np.mean(X**2) + 1e-3), 10 ** rng.uniform(-2, 2)
    problems = [
        classification(y, C, gamma),
        nu_classification(y, 0.7, gamma, np.arange(n)),
        regression(signal[: n // 2 + 1], C, gamma),
    ]
    kernel, tol = Kernel(str(name), degree=2, coef0=0.5), 10 ** rng.uniform(-6, -2)
    given = scipy.sparse.csr_array(X) if rng.random() < 0.3 else X
    found = solve(problems, kernel, given, tol=tol, shrinking=bool(rng.random() < 0.8))
    assert_solved(problems, kernel, X, found, tol)


def test_shrunken_problems_meet_the_gap_on_every_variable():
    X, y = blobs(9000, features=3, separation=2.5)
    problems = [classification(y, 10.0, 0.5), nu_classification(y, 0.2, 0.5, np.arange(7000))]
    seen = []
    found = solve(problems, Kernel("rbf"), X, progress=lambda *state: seen.append(state))
    assert_solved(problems, Kernel("rbf"), X, found)
    assert len(seen) > 2
    assert seen[-1][1] == np.count_nonzero(found.coef)


def test_many_equal_rows_do_not_hide_rounding():
    X, _ = blobs(12)
    X, y = X.repeat(400, axis=0), np.random.default_rng(0).integers(2, size=4800)
    problems = [classification(y, 100.0, 0.3)]
    assert_solved(problems, Kernel("rbf"), X, solve(problems, Kernel("rbf"), X))


def test_bits_depend_on_neither_threads_nor_cache_nor_batch():
    X, y = blobs(2600, features=150, separation=3.0)
    problems = [classification(y, 3.0, 0.005), classification(y, 1.0, 0.01, np.arange(900))]
    expected = solve(problems, Kernel("rbf"), X).coef
    with threadpool_limits(1):
        assert_array_equal(solve(problems, Kernel("rbf"), X).coef, expected)
    for cache_bytes in (1, 200_000):
        assert_array_equal(
            solve(problems, Kernel("rbf"), X, cache_bytes=cache_bytes).coef, expected
        )
    assert_array_equal(solve(problems[1:], Kernel("rbf"), X).coef[0], expected[1, :900])


def test_max_iter_is_never_exceeded(put):
    X, y = blobs(80, separation=0.3)
    problems = [classification(y, 100.0, 1.0), classification(y, 1.0, 1.0, np.arange(2))]
    found = solve(problems, Kernel("rbf"), X, put, max_iter=7)
    assert found.n_iter.tolist() == [7, 1]
    assert found.ending.tolist() == [Ending.STEP_LIMIT, Ending.CONVERGED]


HARD = {
    "unscaled linear": (Kernel("linear"), [1, 1e2, 1e4], 1.0),
    "unscaled poly": (Kernel("poly", degree=2, coef0=1.0), [1, 10, 100], 1.0),
    "huge C linear": (Kernel("linear"), [1, 1, 1], 1e9),
    "huge C rbf": (Kernel("rbf"), [0.1, 0.1, 0.1], 1e7),
}


def hard_problem(case, n):
    kernel, scales, C = HARD[case]
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 3))
    y = (X[:, 0] + rng.normal(size=n) > 0).astype(int)
    return [classification(y, C, 1.0)], kernel, X * scales


@pytest.mark.parametrize("case", HARD)
def test_newton_steps_solve_what_smo_cannot(case, put):
    problems, kernel, X = hard_problem(case, 50)
    assert_solved(problems, kernel, X, solve(problems, kernel, X, put))


@pytest.mark.parametrize("case", HARD)
def test_newton_steps_solve_larger_problems(case):
    problems, kernel, X = hard_problem(case, 3000)
    assert_solved(problems, kernel, X, solve(problems, kernel, X))


def test_a_tolerance_below_rounding_ends_unconverged_at_the_optimum(put):
    X, y = blobs(30)
    problems = [classification(y, 1.0, 0.3)]
    found = solve(problems, Kernel("rbf"), X, put, tol=1e-20)
    assert found.ending == Ending.ROUNDING and found.gap_error > 2e-20
    assert true_gap(problems[0], Kernel("rbf"), X, found.coef[0]) < 1e-11


@pytest.mark.parametrize("seed", range(6))
def test_an_unbounded_problem_ends_unconverged_or_names_the_cause(seed):
    """Rounding decides whether the coefficients stall or overflow."""
    X, y = blobs(40, features=2, separation=0.1, seed=seed)
    try:
        found = solve([classification(y, np.inf, 1.0)], Kernel("linear"), X)
    except ValueError as error:
        assert "use a finite C" in str(error)
    else:
        assert not found.converged.any() and np.isfinite(found.coef).all()


def test_overflow_is_named(put):
    X, y = blobs(20)
    with pytest.raises(ValueError, match="overflow"):
        solve([classification(y, 1.0, 1.0)], Kernel("poly", degree=9), X * 1e30, put)


@pytest.mark.parametrize("seed", range(12))
def test_rounding_hides_no_outlier(seed):
    """A few far rows, whose entries err the most."""
    rng = np.random.default_rng(seed)
    X, y = blobs(700, features=300, separation=0.3)
    X[:5] = 0.1 * X[:5] + rng.choice([2, 8])
    X *= np.exp(rng.normal(size=(700, 1)) * rng.choice([0, 0.5]))
    gamma, C = 10 ** rng.uniform(-0.5, 1) / (300 * X.var()), 10 ** rng.uniform(0, 2.5)
    problems = [classification(y, C, gamma), regression(rng.normal(size=600), C, gamma)]
    kernel = Kernel(["rbf", "rbf", "poly"][seed % 3], degree=2)
    assert_solved(problems, kernel, X, solve(problems, kernel, X))


@pytest.mark.parametrize("seed", range(12))
def test_rounding_hides_no_row_of_like_terms(seed):
    """A full row of equal values among sparse ones: its own kernel value errs the most."""
    rng = np.random.default_rng(seed)
    X = (rng.random((400, 300)) < 0.15) * rng.choice([0.1, 1 / 3, 0.7])
    X[seed], X[-30:] = X.max(), X[-1]
    problems = [regression(rng.normal(size=400) + 5 * X[:, 0], 700.0, 1 / (100 * X.var()))]
    assert_solved(problems, Kernel("rbf"), X, solve(problems, Kernel("rbf"), X, tol=1e-4), 1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_rounding_hides_no_neighbour_of_large_coefficients(seed):
    """Far near-copies that disagree sit at C, and other outliers lie farther out."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(700, 30))
    y, far = (X[:, 0] > 0) * 1, rng.uniform(2, 5) * np.sign(rng.normal(size=30))
    X[:10], y[:10] = far + 1e-4 * rng.normal(size=(10, 30)), np.arange(10) % 2
    X[10:13], y[10:13] = far + 0.3 * rng.normal(size=(3, 30)), 1
    X[-12:] *= 1.3 * abs(far[0])
    problems = [classification(y, 10 ** rng.uniform(1.8, 2.8), 10 ** rng.uniform(-2, -1))]
    assert_solved(problems, Kernel("rbf"), X, solve(problems, Kernel("rbf"), X))


def test_the_gap_of_a_capped_problem_is_not_mere_rounding():
    X, y = blobs(900, features=1, separation=0.3)
    problems, kernel = [nu_classification(y, 0.05, 3.0, np.arange(900))], Kernel("poly", coef0=1.0)
    for max_iter in (100, 300, 1000, 3000):
        found = solve(problems, kernel, X, tol=1e-9, max_iter=max_iter)
        assert true_gap(problems[0], kernel, X, found.coef[0]) <= 1.1 * found.gap[0] + 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_shared_kernel_rows_change_no_bit(seed):
    """Rows are stored whole, in part, or not at all; alone, they are added as they are needed."""
    rng = np.random.default_rng(seed)
    n, d = [(300, 1100), (900, 900), (1500, 200), (2300, 300)][seed % 4]
    X, y = blobs(n, features=d, separation=0.3, seed=seed)
    name = ["rbf", "poly", "linear", "laplacian"][seed // 4]
    given = scipy.sparse.csr_array(X := X * (X > 0.8)) if seed % 3 == 0 else X
    gamma, kernel, some = 1 / (d * X.var()), Kernel(name, degree=2), rng.permutation(n)[: n // 2]
    problems = [
        classification(y, 1.0, gamma),
        nu_classification(y, 0.4, gamma, some),
        regression(X[:, 0], 0.1, gamma),
    ]
    together = solve(problems, kernel, given)
    assert_solved(problems, kernel, X, together)
    for problem, expected in zip(problems, together.coef, strict=True):
        for cache_bytes in (1, 2 * n * n, 1 << 30):
            coef = solve([problem], kernel, given, cache_bytes=cache_bytes).coef[0]
            assert_array_equal(coef, expected[: len(coef)])


@pytest.mark.parametrize("seed", range(24))
def test_a_slow_working_set_is_finished_in_few_steps(seed):
    """SMO alone takes from 100,000 steps to many millions on most of these."""
    rng = np.random.default_rng(seed)
    X, y = blobs(300, features=int(rng.choice([2, 6])), separation=0.7, seed=seed)
    X[-20:] = X[:20]
    kernel = Kernel(["rbf", "linear", "poly"][seed % 3], degree=2, coef0=1.0)
    C = 10 ** rng.uniform(3, 5)
    problems = [
        classification(y, C, 0.1),
        nu_classification(y, 0.3, 0.1, np.arange(300)),
        regression(X[:, 0] ** 3 / 10 + rng.normal(size=300), C, 0.1),
    ]
    assert_solved(problems, kernel, X, solve(problems, kernel, X, max_iter=199_000))


def aligned_errors(seed):
    """Problems whose rounding errors add up: groups of far rows that are nearly equal."""
    rng = np.random.default_rng(seed)
    name = rng.choice(["rbf"] * 5 + ["poly", "linear", "sigmoid", "laplacian", "precomputed"])
    n, d = int(rng.choice([400, 900, 2300])), int(rng.choice([4, 20, 70, 200]))
    X, gamma = rng.normal(size=(n, d)), rng.choice([0.3, 1, 4]) / d
    y = (X[:, 0] > 0) * 1
    far = rng.normal(size=d) if rng.random() < 0.5 else np.ones(d)
    far *= np.sqrt(rng.uniform(1, 70) / gamma) / np.linalg.norm(far)
    copies, step = int(rng.uniform(0.05, 0.4) * n), 1 / np.sqrt(gamma * d)
    X[: 2 * copies], y[: 2 * copies] = far, np.arange(2 * copies) % 2
    X[1 : 2 * copies : 2] += rng.normal(size=d) * step * 10 ** rng.uniform(-4, -1.5)
    X[: 2 * copies, -1] += rng.normal(size=2 * copies) * step * rng.choice([0, 1e-7, 1e-2])
    X[-20:] = far + rng.normal(size=(20, d)) * step * rng.uniform(0.2, 1)
    if rng.random() < 0.3:  # far from the origin
        X += rng.choice([10, 1e4]) if name in ("rbf", "laplacian") else 1
    elif rng.random() < 0.3:
        X[2 * copies : -20] *= rng.random((n - 2 * copies - 20, d)) < 0.1
    X = X.astype(rng.choice([np.float32, np.float64]))
    if name == "precomputed":  # indefinite, with nothing on the diagonal to show its scale
        X = kernel_oracle(X, X, gamma=gamma) - 1
    gamma *= 1 if name in ("rbf", "laplacian") else 0.1
    C, form = 10 ** rng.uniform(0, 2.3), rng.integers(4)
    if form == 2:
        problem = nu_classification(y, 0.4, gamma, np.arange(n))
    else:
        problem = regression(2.0 * y, C, gamma) if form == 3 else classification(y, C, gamma)
    if form == 1:  # a warm start that must be undone
        ones, zeros = (np.flatnonzero(y == label)[: n // 4] for label in (1, 0))
        problem.start = np.zeros(n)
        problem.start[ones], problem.start[zeros] = C, -C
    return problem, Kernel(str(name), degree=2, coef0=0.5), X, rng.choice([1e-3, 1e-3, 1e-4])


@pytest.mark.parametrize("seed", range(16))
def test_errors_that_add_up_hide_no_gap(seed):
    problem, kernel, X, tol = aligned_errors(seed)
    planner = changed_plan(plain_recheck_up_to=0) if seed % 2 else plan_smo
    assert_solved([problem], kernel, X, solve([problem], kernel, X, tol=tol, planner=planner), tol)


def test_errors_that_add_up_hide_no_gap_on_any_backend(put):
    X, y = blobs(330, separation=2.0)
    X[:200], y[:200] = 3.0, np.arange(200) % 2
    X[1:200:2] += 1e-3
    X[-8:] = 3 + 0.4 * X[-8:]
    X = X.astype(np.float32)
    problems = [classification(y, 20.0, 0.3), nu_classification(y, 0.7, 0.2, np.arange(330))]
    planner = changed_plan(plain_recheck_up_to=0, tighten_from=0, tighten_trial=0)
    found = solve(problems, Kernel("rbf"), X, put, tol=1e-4, planner=planner)
    assert_solved(problems, Kernel("rbf"), X, found, 1e-4)


def changed_plan(**changes):
    def planner(shape, costs):
        plan = plan_smo(shape, costs)
        rounds = {name: changes[name] for name in plan.rounds._fields if name in changes}
        own = {name: changes[name] for name in changes.keys() - rounds.keys()}
        return plan._replace(rounds=plan.rounds._replace(**rounds), **own)

    return planner


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize(
    "changes",
    [
        {"whole_variables": 0, "working_set": 32, "subsample_from": 100},
        {"whole_variables": 0, "single_rows": False, "cache": "reused rows", "collapse": False},
        {"whole_variables": 0, "single_rows": False, "cache": "any rows", "mirror": True},
        {"whole_variables": 0, "working_set": 16, "largest_set": 64, "whole_bytes": 0},
        {"whole_variables": 0, "working_set": 16, "whole_free_share": 0.02, "relaxation": 1.9},
        {"float32_trial": np.array([30, 10**6])},
        {"active_set": 0.0, "newton_after": np.array([50, 50])},
        {"float64": np.array([True, False])},
        {"plain_recheck_up_to": 0},
        {"plain_recheck_up_to": 0, "tighten_from": 0, "tighten_trial": 0},
    ],
    ids=" ".join,
)
def test_every_plan_meets_the_gap(kernel, changes):
    X, y = blobs(500, separation=1.0)
    problems = [classification(y, 30.0, 0.3), regression(X[:200, 0] ** 2, 3.0, 0.3)]
    found = solve(problems, Kernel(kernel), X, planner=changed_plan(**changes))
    assert_solved(problems, Kernel(kernel), X, found)


@pytest.mark.parametrize("contradicted", [0, 40])
def test_wide_rows_try_float32_whatever_c(contradicted):
    """Near-copies with the other label put coefficients at C, where float32 fails."""
    (X, y), plans = blobs(400, features=250, separation=1.0), []
    X[:contradicted], y[:contradicted] = X[360:][:contradicted] + 1e-5, 1 - y[360:][:contradicted]

    def planner(shape, costs):
        plans.append(plan_smo(shape, costs))
        return plans[-1]

    problems = [classification(y, 1e6, 1 / 250)]
    assert_solved(problems, Kernel("rbf"), X, solve(problems, Kernel("rbf"), X, planner=planner))
    assert plans[0].float32_trial.all() and not plans[0].float64.any()


def test_the_plan_in_use_is_the_one_explained():
    (X, y), shown = blobs(300), []
    planner = changed_plan(step_limit=np.array([5]))
    found = solve(
        [classification(y, 1.0, 0.3)], Kernel("rbf"), X, planner=planner, explain=shown.append
    )
    assert found.n_iter == 5 and found.ending == Ending.STEP_LIMIT
    assert len(shown) == 1 and "limit 5 steps" in shown[0]


def test_a_capped_problem_that_meets_the_promise_is_converged():
    X, y = blobs(100, separation=1.0)
    problems = [classification(y, 1.0, 0.3)]
    ends = [solve(problems, Kernel("rbf"), X, tol=0.02, max_iter=steps) for steps in range(1, 90)]
    assert any(0.02 < found.gap[0] <= 0.04 for found in ends)
    assert all(found.converged == (found.gap <= 0.04) for found in ends)


def test_a_precomputed_matrix_whose_diagonal_understates_it_hides_no_gap():
    X, y = blobs(600, separation=0.5)
    K = 1e5 * (kernel_oracle(X, X, gamma=0.3) - 1) + 1
    problems, kernel = [classification(y, 0.3, 1.0)], Kernel("precomputed")
    assert_solved(problems, kernel, K, solve(problems, kernel, K))
