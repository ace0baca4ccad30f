"""Under the accelerator, scikit-learn's estimators hold and give what they do without it."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
import sklearn
from accel_helpers import places, with_and_without
from helpers import blobs, require_cuda, to_dense
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM

import gpusvm
from gpusvm import accel

pytestmark = pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")

WEIGHTS = {0: 2.0, 1: 0.5}
TIGHT = {"tol": 1e-7, "max_iter": 10**6}
MODELS = [
    SVC(class_weight=WEIGHTS, **TIGHT),
    SVC(kernel="poly", degree=2, coef0=1.0, decision_function_shape="ovo", **TIGHT),
    SVC(kernel="sigmoid", gamma=0.01, class_weight="balanced", break_ties=True, **TIGHT),
    NuSVC(nu=0.4, class_weight=WEIGHTS, **TIGHT),
    SVR(epsilon=0.3, **TIGHT),
    NuSVR(kernel="linear", **TIGHT),
    OneClassSVM(nu=0.3, **TIGHT),
    LinearSVC(class_weight=WEIGHTS, intercept_scaling=3.0, **TIGHT),
    LinearSVC(loss="hinge", fit_intercept=False, **TIGHT),
    LinearSVC(penalty="l1", C=0.1, **TIGHT),
    LinearSVC(multi_class="crammer_singer", C=0.1, class_weight=WEIGHTS, **TIGHT),
    LinearSVR(epsilon=0.2, **TIGHT),
    LinearSVR(loss="squared_epsilon_insensitive", **TIGHT),
]
METHODS = "predict", "decision_function", "score_samples", "predict_proba"
STEP_COUNTS = "n_iter_", "_num_iter"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        require_cuda()
    return request.param


def answers(model, X):
    return {name: getattr(model, name)(X) for name in METHODS if hasattr(model, name)}


def assert_alike(found, expected, atol, ignore=()):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert type(found[name]) is type(value), name
        if not hasattr(value, "dtype"):
            assert name in ignore or found[name] == value, name
            continue
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        if name not in ignore:
            assert_allclose(to_dense(found[name]), to_dense(value), atol=atol, err_msg=name)


@pytest.mark.parametrize("classes, container", [(2, np.float32), (3, scipy.sparse.csr_array)])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_attributes_and_answers_are_scikit_learns(model, classes, container, device):
    X, y = blobs(60, classes)
    queries = container(blobs(20, classes, seed=1)[0])
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))

    def job():
        fitted = clone(model).fit(container(X), y, sample_weight=weight)
        return vars(fitted), answers(fitted, queries)

    found, expected = with_and_without(job, device)
    # scikit-learn leaves the counts of a sparse regressor or one-class model uninitialised.
    unset = ("_n_support",) * (classes == 3 and "classes_" not in expected[0])
    # LIBSVM caches kernel values in float32, and coefficients are less well determined than values.
    assert_alike(found[0], expected[0], 2e-3, STEP_COUNTS + unset)
    assert_alike(found[1], expected[1], 1e-4)


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("classes", [2, 4])
def test_one_model_gives_the_same_answers_from_either_library(classes, container, device):
    X, y = blobs(80, classes)
    X = container(X * (np.arange(4) < 3))  # the sparse functions are not told of an empty column
    accel.install(device)
    model = SVC(probability=True, random_state=0).fit(X, np.array(list("dcba"))[y])
    found, expected = with_and_without(lambda: answers(model, X), device)
    assert_array_equal(found.pop("predict"), expected.pop("predict"))
    assert_alike(found, expected, 1e-9)


@pytest.mark.parametrize(
    "kind, weights", [(SVC, [1, 1, 1]), (SVC, [50, 50, 50]), (SVC, [5.5, 1, 1]), (NuSVC, [3, 2, 2])]
)
def test_probabilities_differ_as_little_as_two_of_scikit_learns_seeds(kind, weights):
    X, y = blobs(240, 3, features=10, separation=0.5)

    def probabilities(seed=0):
        model = kind(probability=True, random_state=seed)
        return model.fit(X, y, sample_weight=np.take(weights, y)).predict_proba(X)

    found, expected = with_and_without(probabilities)
    assert abs(found - expected).mean() < 3 * abs(probabilities(1) - expected).mean()


@pytest.mark.parametrize("kernel", ["precomputed", rbf_kernel])
@pytest.mark.parametrize("kind", [SVC, SVR, OneClassSVM])
def test_precomputed_and_callable_kernels(kind, kernel):
    X, y = blobs(50, 3)
    queries = blobs(20, 3, seed=1)[0]
    if kernel == "precomputed":
        X, queries = rbf_kernel(X), rbf_kernel(queries, X)
    found, expected = with_and_without(
        lambda: answers(kind(kernel=kernel, tol=1e-7).fit(X, y), queries)
    )
    assert_alike(found, expected, 1e-4)


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_matrix])
def test_a_model_without_support_vectors(container):
    X, y = blobs()
    found, expected = with_and_without(
        lambda: answers(SVR(epsilon=5).fit(container(X), y), container(X))
    )
    assert_alike(found, expected, 1e-9)


@pytest.mark.skipif("sparse_interface" not in sklearn.get_config(), reason="an older scikit-learn")
def test_sparse_attributes_follow_scikit_learns_setting():
    X, y = blobs()
    with sklearn.config_context(sparse_interface="sparray"):
        found, expected = with_and_without(lambda: SVC().fit(scipy.sparse.csr_matrix(X), y))
    assert type(found.support_vectors_) is type(expected.support_vectors_) is scipy.sparse.csr_array


def test_rows_of_no_weight_count_in_support():
    X, y = blobs()
    weight = np.where(np.arange(len(y)) % 3, 1.0, [0.0, -1.0] * (len(y) // 2))
    found, expected = with_and_without(lambda: SVC(tol=1e-7).fit(X, y, sample_weight=weight))
    assert_array_equal(X[found.support_], expected.support_vectors_)


def test_a_fit_draws_from_the_global_generator_as_before():
    def next_number():
        np.random.seed(0)
        SVC().fit(*blobs())
        LinearSVC().fit(*blobs())
        return np.random.random()

    found, expected = with_and_without(next_number)
    assert found == expected


@pytest.mark.parametrize(
    "model, weight",
    [
        (NuSVC(nu=0.9), [1.0] * 10 + [0.1] * 10),
        (SVC(), [0.0] * 20),
        (SVC(), [1.0] * 10 + [0.0] * 10),
        (SVC(), [[1.0]] * 20),
        (SVC(kernel="laplacian"), None),
        (LinearSVR(epsilon=-1.0), None),
        (LinearSVC(penalty="l1", loss="hinge"), None),
    ],
)
def test_errors_are_scikit_learns(model, weight):
    def error():
        with pytest.raises(ValueError) as caught:
            clone(model).fit(blobs(20)[0], np.arange(20) // 10, sample_weight=weight)
        return caught.type, str(caught.value)

    expected = error()
    accel.install("cpu")
    assert error() == expected


def test_the_checks_of_a_column_and_of_an_unfitted_model_still_run():
    X, y = blobs()
    accel.install()
    with pytest.warns(DataConversionWarning):
        SVR(kernel=rbf_kernel).fit(X, y[:, None])
    with pytest.raises(NotFittedError):
        SVC().predict(X)


def test_what_gpusvm_refuses_runs_in_scikit_learn_and_is_reported():
    expected = SVC(gamma=0.0).fit(*blobs()).dual_coef_
    accel.install("cpu")
    assert_array_equal(SVC(gamma=0.0).fit(*blobs()).dual_coef_, expected)
    assert places() == {"scikit-learn (refused)"}


@pytest.mark.parametrize("model", [SVC(max_iter=2), LinearSVC(max_iter=1, C=100.0, tol=1e-10)])
def test_an_unfinished_fit_gives_scikit_learns_one_warning(model):
    def messages():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            clone(model).fit(*blobs())
        return [(each.category, str(each.message)) for each in caught]

    found, expected = with_and_without(messages)
    assert found == expected and [category for category, _ in found] == [ConvergenceWarning]


def test_predictions_follow_edited_attributes():
    X, y = blobs()
    accel.install("cpu")
    model = SVC().fit(X, y)
    before = model.decision_function(X)
    model._dual_coef_ *= 2
    model._intercept_ *= 2
    assert_allclose(model.decision_function(X), 2 * before, atol=1e-12)


def test_a_fit_shares_no_memory_with_its_input():
    X, y = blobs()
    accel.install("cpu")
    model = SVR(epsilon=0.0, C=1e-3).fit(X, y)
    assert len(model.support_) == len(X) and not np.shares_memory(model.support_vectors_, X)


@pytest.mark.parametrize("model", [SVC(probability=True), NuSVR(), OneClassSVM(), LinearSVC()])
def test_pickles_and_copies_name_nothing_of_ours_and_cross_both_ways(model):
    X, y = blobs(60, 3)
    made_without = pickle.dumps(clone(model).fit(X, y))
    accel.install("cpu")
    fitted = clone(model).fit(X, y)
    made_with, twin = pickle.dumps(fitted), copy.deepcopy(fitted)
    assert b"gpusvm" not in made_with
    for make in lambda: pickle.loads(made_with), lambda: pickle.loads(made_without), lambda: twin:
        accel.install("cpu")
        found = answers(make(), X)
        accel.uninstall()
        assert_alike(found, answers(make(), X), 1e-9)


def test_our_own_functions_take_an_accelerated_estimator(tmp_path):
    X, y = blobs(60, 3)
    accel.install("cpu")
    model = SVC().fit(X, y)
    gpusvm.save(model, tmp_path / "model")
    converted = gpusvm.to_sklearn(gpusvm.from_sklearn(model))
    assert type(converted) is type(gpusvm.to_sklearn(model)) is SVC
    for other in converted, gpusvm.load(tmp_path / "model"):
        assert_allclose(other.decision_function(X), model.decision_function(X), atol=1e-9)
    assert (gpusvm.compress(model, X).predict(X) == model.predict(X)).mean() > 0.9


def test_a_users_subclass_is_accelerated():
    class Shifted(SVR):
        def predict(self, X):
            return super().predict(X) + 1

    X, y = blobs()
    found, expected = with_and_without(lambda: Shifted(tol=1e-7).fit(X, y).predict(X))
    assert_allclose(found, expected, atol=1e-4)


def test_logistic_regression_is_left_alone():
    expected = LogisticRegression(solver="liblinear", random_state=0).fit(*blobs()).coef_
    accel.install("cpu")
    found = LogisticRegression(solver="liblinear", random_state=0).fit(*blobs()).coef_
    assert_array_equal(found, expected)
    assert not accel.report()
