"""Which methods an LS-SVM plan names, and that the memory it states is enough."""

import math
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from gpusvm.backends import cpu_backend
from gpusvm.backends.protocol import Kernel
from gpusvm.inputs.matrix import InputMatrix
from gpusvm.solvers.lssvm.plan import LssvmSettings, LssvmShape, plan_lssvm
from gpusvm.training.lssvm_problem import LssvmProblem

COSTS = cpu_backend().linalg.costs
RBF, LINEAR = Kernel("rbf", 0.03), Kernel("linear")


def plan_for(shape, free=math.inf, **options):
    return plan_lssvm(shape, COSTS, free, LssvmSettings(shape.kernel, **options))


@pytest.mark.parametrize(
    ("shape", "free", "expected"),
    [
        (LssvmShape(RBF, 1000, 32), math.inf, "dual cholesky64"),
        (LssvmShape(RBF, 4000, 3000), math.inf, "dual cholesky64"),
        (LssvmShape(RBF, 10_000, 32), math.inf, "dual stored_cg32 cholesky32 cholesky64"),
        (LssvmShape(RBF, 10_000, 32, float32=False), math.inf, "dual stored_cg64 cholesky64"),
        (LssvmShape(RBF, 50_000, 8), math.inf, "dual cg32 cholesky32 cholesky64"),
        (LssvmShape(RBF, 50_000, 8), 8e9, "dual cg32 cholesky32 cg64"),
        (LssvmShape(RBF, 50_000, 8), 1e9, "dual cg32 cg64"),
        (LssvmShape(RBF, 10**6, 32), 2e9, "dual cg32 cg64"),
        (LssvmShape(RBF, 1500, 8), 1e7, "dual cg32 cg64"),
        (LssvmShape(LINEAR, 100, 500), math.inf, "dual cholesky64"),
        (LssvmShape(LINEAR, 10_000, 500), math.inf, "primal normal_cholesky64"),
        (LssvmShape(LINEAR, 10_000, 5000, 1, 400), math.inf, "primal normal_cholesky64"),
        (LssvmShape(LINEAR, 10_000, 5000, 1, 400), 2e8, "primal normal_cg64"),
        (LssvmShape(LINEAR, 10_000, 50_000, 1, 70), math.inf, "primal cg64 normal_cg64"),
        (LssvmShape(RBF, 5000, 32, centres=500), math.inf, "centres normal_cholesky64"),
        (
            LssvmShape(RBF, 10**6, 32, centres=500),
            math.inf,
            "centres normal_cg32 normal_cholesky64",
        ),
    ],
)
def test_the_methods_follow_shape_and_memory(shape, free, expected):
    plan = plan_for(shape, free)
    names = [f"{each.method}{each.bits}" for each in plan.attempts]
    assert " ".join([plan.form, *names]) == expected
    assert all(each.n_bytes <= free for each in plan.attempts)


def test_values_of_c_share_a_reduction_only_if_it_pays_and_fits():
    def shares(count, free):
        shape = LssvmShape(RBF, 4000, 32, values_of_c=count)
        return plan_for(shape, free, leave_one_out=True).one_reduction

    assert [shares(20, 1e9), shares(3, 1e9), shares(20, 2e8)] == [True, False, False]


def test_a_plan_reads_as_a_sentence():
    text = str(plan_for(LssvmShape(RBF, 50_000, 8), 1e9))
    assert text.startswith("LS-SVM, dual: cg in float32, rank=")
    assert " MB; if that falls short, cg in float64" in text


@pytest.mark.parametrize(
    ("kernel", "rows", "features", "outputs", "options"),
    [
        (RBF, 2000, 20, 1, {"solver": "cholesky"}),
        (RBF, 1200, 300, 3, {"leave_one_out": True}),
        (RBF, 2000, 20, 10, {"solver": "stored_cg"}),
        (RBF, 2000, 200, 1, {"solver": "cg"}),
        (Kernel("sigmoid", 0.01), 2000, 20, 1, {"solver": "cg"}),
        (LINEAR, 5000, 3000, 2, {}),
    ],
)
def test_a_fit_allocates_no_more_than_its_plan_says(kernel, rows, features, outputs, options):
    """The count covers the compiled code's buffers too, which this does not see."""
    rng, sparse = np.random.default_rng(0), kernel is LINEAR
    X = scipy.sparse.random_array((rows, features), density=0.01 if sparse else 1, random_state=0)
    X = X.tocsr() if sparse else X.toarray().astype(np.float32)
    shape = LssvmShape(kernel, rows, features, outputs, X.nnz / rows if sparse else None)
    plan = plan_for(shape, 1e8, **options)
    settings = LssvmSettings(kernel, tol=1e-3, plan=plan, **options)
    Y = rng.normal(size=(rows, outputs))
    problem = LssvmProblem(InputMatrix(X), Y, np.ones(rows), settings)

    tracemalloc.start()
    (fit,) = problem.path([1.0])
    peak = tracemalloc.get_traced_memory()[1] - (0 if sparse else X.nbytes)  # the model's own rows
    tracemalloc.stop()

    assert fit.solution.error <= 1e-3 and peak <= plan.attempts[0].n_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_auto_iterates_where_the_process_may_not_store_the_matrix():
    code = """if True:
        import resource, numpy as np, psutil, gpusvm
        X = np.random.default_rng(0).normal(size=(6000, 40))
        model = gpusvm.LSSVMRegressor(tol=1e-3, solver="cg").fit(X[:1000], X[:1000, 0])
        limit = psutil.Process().memory_info().vms + 60_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        print(model.set_params(solver="auto").fit(X, X[:, 0]).solver_)
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout.strip() == b"cg", done.stderr
