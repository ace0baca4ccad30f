"""The benchmarks' own judges: the recomputed KKT gap, and the verdicts of the table."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from helpers import blobs

harness = pytest.importorskip("benchmarks.harness", reason="run python -m pytest from the root")
cases = pytest.importorskip("benchmarks.harness.cases")
optimality = pytest.importorskip("benchmarks.harness.optimality")
report = pytest.importorskip("benchmarks.harness.report")


@pytest.mark.parametrize("form", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("tol", [1e-1, 1e-4])
def test_recomputed_gap_is_where_libsvm_stopped(form, classes, tol):
    X, y = blobs(600, classes)
    model = getattr(sklearn.svm, form)(tol=tol).fit(X, y)

    assert tol / 3 < optimality.kkt_gap(form, model, X, y) < 1.1 * tol


def test_recomputed_gap_of_wide_sparse_rows_equals_that_of_dense_ones():
    X = scipy.sparse.random(80, 1200, density=0.02, format="csr", random_state=0)
    y = np.arange(80) % 3
    model = sklearn.svm.SVC().fit(X, y)

    gaps = [optimality.kkt_gap("SVC", model, rows, y) for rows in (X, X.toarray())]

    assert gaps[0] == pytest.approx(gaps[1], rel=1e-6)


def outcomes(seconds, stopped=(), **options):
    case = harness.Case("fit", "a", print, peers=("fast", "slow"), ceilings=("gemm",), **options)
    return [cases.Outcome(case, name, time, name in stopped) for name, time in seconds.items()]


@pytest.mark.parametrize(
    ("options", "stopped", "verdict"),
    [
        ({"targets": {"peer": 2.5}}, (), "met: 3.00x fast"),
        ({"targets": {"peer": 4}}, (), "MISSED: 3.00x fast"),
        ({"targets": {"peer": 4}}, ("fast",), "undecided: >3.00x fast"),
        ({"targets": {"peer": 2.5}}, ("gpusvm",), "MISSED: stopped"),
        ({"targets": {"peer": 4, "gemm": 0.8}}, (), "MISSED"),
        ({"targets": {"peer": 4, "gemm": 0.8}, "any_target": True}, (), "met"),
    ],
)
def test_targets_are_judged_against_the_fastest_peer(options, stopped, verdict):
    seconds = {"gpusvm": 1.0, "slow": 9.0, "fast": 3.0, "gemm": 0.9}

    assert verdict in "\n".join(report.report([outcomes(seconds, stopped, **options)]))


def test_a_stopped_peer_makes_the_mean_a_lower_bound():
    first = outcomes({"gpusvm": 1.0, "fast": 2.0, "gemm": 0.5})
    second = outcomes({"gpusvm": 1.0, "fast": 8.0}, stopped=("fast",))

    assert list(report.report([first, second]))[-1].endswith("mean >4.00x, least 2.00x")
