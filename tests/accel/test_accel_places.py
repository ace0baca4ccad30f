"""Switching the accelerator on and off, where it sends each job, and its report."""

import importlib.util
import multiprocessing.process
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib.parallel
import numpy as np
import pytest
import scipy.sparse
import sklearn.svm._base
from accel_helpers import places
from helpers import blobs, require_cuda
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, SVR, LinearSVC

from gpusvm import accel
from gpusvm.accel import jobs, plan
from gpusvm.accel.plan import Size

SMALL = "scikit-learn (small)"
HAS_CUPY = importlib.util.find_spec("cupy") is not None


def touched():
    settings = multiprocessing.process.current_process()._config
    reduce = joblib.parallel.BatchedCalls.__reduce__
    return dict(vars(sklearn.svm._base)), reduce, dict(settings), list(sys.meta_path)


def test_uninstall_restores_everything_however_often_either_is_called():
    before = touched()
    accel.install()
    accel.install("cpu")
    assert touched() != before
    accel.uninstall()
    accel.uninstall()
    assert touched() == before


def test_the_report_covers_the_time_from_install_to_uninstall():
    X, y = blobs()
    older = SVC()
    accel.install()
    older.fit(X, y)
    accel.install("cpu")
    older.fit(X, y).fit(X, y).predict(X[:7])
    accel.uninstall()
    older.predict(X)
    assert [row[:5] for row in accel.report()] == [
        ("SVC", "fit", "cpu", 2, 120),
        ("SVC", "fit", SMALL, 1, 60),
        ("SVC", "predict", "cpu", 1, 7),
    ]
    assert all(row.seconds > 0 for row in accel.report())
    assert str(accel.report()).splitlines()[1].split()[:5] == ["SVC", "fit", "cpu", "2", "120"]
    accel.install()
    assert not accel.report() and "no SVM has run" in str(accel.report())


def test_threads_are_all_counted():
    accel.install("cpu")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: SVR().fit(*blobs()), range(20)))
    assert [(row.calls, row.in_workers) for row in accel.report()] == [(20, 0)]


@pytest.mark.parametrize("device", ["gpu", "cuda:", None, 0])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(ValueError, match="device must be 'auto', 'cpu', 'cuda' or 'cuda:N'"):
        accel.install(device)


@pytest.mark.skipif(HAS_CUPY, reason="CuPy is installed")
def test_cuda_without_cupy_is_refused_at_once():
    with pytest.raises(RuntimeError, match="needs CuPy"):
        accel.install("cuda")


@pytest.mark.parametrize(
    "size, expected",
    [
        (plan.kernel_fit(150, 4), Size.SMALL),  # iris
        (plan.kernel_fit(10, 10**6), Size.SMALL),
        (plan.kernel_fit(1797, 64), Size.MEDIUM),  # digits
        (plan.kernel_fit(60_000, 784), Size.LARGE),  # Fashion-MNIST
        (plan.linear_fit(2, 1.0, (569, 30), 569 * 30, 1), Size.SMALL),
        (plan.linear_fit(2, 1.0, (1797, 64), 1797 * 64, 10), Size.MEDIUM),
        (plan.linear_fit(5, 1.0, (60_000, 784), 60_000 * 784, 10), Size.LARGE),
        (plan.prediction(1, 20_000, 784, False), Size.SMALL),
        (plan.prediction(1797, 800, 64, False), Size.MEDIUM),
        (plan.prediction(1000, 20_000, 784, False), Size.LARGE_IF_STARTED),
        (plan.prediction(10_000, 20_000, 784, False), Size.LARGE),
        (plan.prediction(10_000, 20_000, 784, True), Size.MEDIUM),
    ],
)
def test_sizes(size, expected):
    assert size is expected


@pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")
def test_small_jobs_keep_scikit_learns_very_bits():
    X, y = blobs(90, 3)

    def results():
        return (
            SVC(probability=True, random_state=0).fit(X, y).predict_proba(X),
            LinearSVC(random_state=0).fit(X, y).coef_,
        )

    expected = results()
    accel.install()
    for found, wanted in zip(results(), expected, strict=True):
        assert_array_equal(found, wanted)
    assert places() == {SMALL}


def test_larger_jobs_take_our_solvers():
    X, y = blobs(1000, 3, features=200)
    accel.install()
    SVC().fit(X, y).predict(X)
    LinearSVC().fit(X, y)
    assert len(accel.report()) == 3 and places() == {"cpu"}


@pytest.mark.parametrize(
    "model, shape, container, where",
    [
        (LinearSVC(), (1000, 300), np.asarray, SMALL),
        (LinearSVC(loss="hinge"), (1000, 300), np.asarray, "cpu"),
        (LinearSVC(penalty="l1", C=1e-3), (2000, 300), np.asarray, SMALL),
        (LinearSVC(penalty="l1", C=1e-3), (2000, 300), scipy.sparse.csr_matrix, SMALL),
        (LinearSVC(penalty="l1", C=10), (30_000, 20), np.asarray, SMALL),
        (LinearSVC(C=100), (30_000, 20), np.asarray, SMALL),
        (LinearSVC(C=10), (30_000, 20), np.asarray, "cpu"),
        (LinearSVC(penalty="l1", C=1e-3), (12_000, 50), np.asarray, "cpu"),
    ],
)
def test_a_linear_fits_place_follows_its_loss_and_penalty(model, shape, container, where):
    X, y = blobs(shape[0], features=shape[1])
    accel.install()
    model.fit(container(X), y)
    assert places() == {where}


def test_an_import_hook_without_find_spec_is_passed_over(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [object(), *sys.meta_path])
    accel.install()
    assert sys.meta_path[0].find_spec("sklearn.svm._base", sklearn.svm.__path__)


def test_a_small_problem_that_libsvm_finds_hard_comes_to_ours():
    X, y = blobs(60, separation=0.3)
    model = SVC(kernel="linear", C=1000.0)
    expected = model.fit(X, y).decision_function(X)
    assert model.n_iter_[0] > plan.SMALL_FIT_STEPS
    accel.install()
    assert_allclose(model.fit(X, y).decision_function(X), expected, atol=0.02)
    assert places("fit") == {"cpu"}


def test_a_users_own_low_limit_of_steps_is_not_a_hard_problem():
    accel.install()
    with pytest.warns(ConvergenceWarning):
        SVC(max_iter=3).fit(*blobs())
    assert places() == {SMALL}


@pytest.fixture
def low_thresholds(monkeypatch):
    """A fit of 100 rows is medium and one of 200 large, as are 20 and 40 times as many queries."""
    for name in "KERNEL_FIT_WORK", "PREDICTION_WORK":
        monkeypatch.setattr(plan, name, 1e4)
    monkeypatch.setattr(plan, "GPU_CALL_WORK", 1e4)
    monkeypatch.setattr(plan, "GPU_START_WORK", 5e5)


@pytest.mark.skipif(HAS_CUPY, reason="CuPy is installed")
def test_a_large_job_without_a_gpu_takes_the_cpu_in_silence(low_thresholds):
    accel.install()
    SVC().fit(*blobs(200))
    assert places() == {"cpu"}


@pytest.mark.gpu
def test_only_a_large_job_starts_the_gpu_and_then_predictions_use_it(low_thresholds):
    require_cuda()
    X, y = blobs(200)
    accel.install()
    medium = SVC().fit(X[:100], y[:100])
    expected = medium.decision_function(X[:100])
    assert places() == {"cpu"}
    large = SVC().fit(X, y)
    assert places("fit") == {"cpu", "cuda"} and type(large.dual_coef_) is np.ndarray
    assert_allclose(medium.decision_function(X[:100]), expected, atol=1e-9)
    assert places("decision_function") == {"cpu", "cuda"}


@pytest.mark.gpu
@pytest.mark.parametrize("failure, tries", [(MemoryError, 2), (RuntimeError, 1)])
def test_a_gpu_that_fails_gives_way_unless_it_was_asked_for(
    failure, tries, low_thresholds, monkeypatch
):
    require_cuda()
    fit = jobs.dense_fit

    def fit_on_host(X, y, options, backend):
        if not backend.on_host:
            raise failure("trouble")
        return fit(X, y, options, backend)

    monkeypatch.setattr(jobs, "dense_fit", fit_on_host)
    accel.install()
    with pytest.warns(RuntimeWarning, match="the GPU failed: trouble") as caught:
        SVC().fit(*blobs(200)).fit(*blobs(200))
    assert len(caught) == tries and places() == {"cpu"}
    accel.install("cuda")
    with pytest.raises(failure):
        SVC().fit(*blobs())


@pytest.mark.gpu
def test_a_gpu_that_is_not_there_is_an_error():
    require_cuda()
    accel.install("cuda:99")
    with pytest.raises(ValueError, match="no CUDA device 99"):
        SVC().fit(*blobs())
