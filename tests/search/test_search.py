"""SVMSearchCV against GridSearchCV over the same estimator."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn
from helpers import blobs, kernel_oracle, to_host
from numpy.testing import assert_allclose, assert_array_equal
from search_oracle import assert_same_search
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut, ShuffleSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import gpusvm
from gpusvm import SVC, SVR, NuSVC, NuSVR, SVMSearchCV
from gpusvm.backends.cpu import CpuBackend
from gpusvm.training import svm, svm_paths

X, LABELS = blobs(120, 3)
TARGET = np.sin(X[:, 0]) + X[:, 1] / 2
GRID = {"C": [10, 0.1, 1], "gamma": [0.05, "scale"]}


@pytest.fixture
def batches(monkeypatch):
    """The number of fits in each batch that is solved."""
    seen, joined = [], svm.joined
    monkeypatch.setattr(svm, "joined", lambda groups: seen.append(len(groups)) or joined(groups))
    return seen


@pytest.mark.parametrize(
    ("name", "grid", "scoring"),
    [
        ("SVC", GRID, None),
        ("NuSVC", {"nu": [0.3, 0.6]}, "f1_macro"),
        ("SVR", {"C": [0.3, 3], "epsilon": [0.05, 0.2]}, None),
        ("NuSVR", {"C": [0.1, 0.5], "nu": [0.2, 0.6]}, "neg_mean_absolute_error"),
        ("LSSVMClassifier", GRID, "balanced_accuracy"),
        ("LSSVMRegressor", {"C": [0.3, 3]}, None),
        ("LinearSVC", {"C": [1, 0.01]}, None),
        ("LinearSVR", {"C": [1, 0.01]}, None),
        ("LogisticRegression", {"C": [1, 0.01]}, "neg_log_loss"),
    ],
)
def test_every_estimator_scores_as_in_a_grid_search(put, name, grid, scoring):
    estimator = getattr(gpusvm, name)(tol=1e-7)
    y = TARGET if sklearn.base.is_regressor(estimator) else LABELS
    search = assert_same_search(estimator, grid, X, y, put=put, scoring=scoring)
    assert type(search.predict(put(X))) is type(put(X))


def test_folds_and_gammas_share_one_batch_for_each_c(batches):
    SVMSearchCV(SVC(), GRID, refit=False).fit(X, LABELS)
    assert batches == [10, 10, 10]


def test_a_small_budget_splits_the_batches_and_changes_nothing(batches, monkeypatch):
    monkeypatch.setattr(svm_paths, "BUDGET_BYTES", 120_000)
    assert_same_search(SVC(tol=1e-7), GRID, X, LABELS)
    assert 1 < max(batches) < 6


def test_warm_starts_along_c_save_steps():
    rows, y = blobs(600, separation=0.3)
    options = {"scoring": lambda model, X, y: model.n_iter_[0], "refit": False}
    warm, cold = (
        search(SVC(gamma=0.01), {"C": [0.01, 0.02, 0.04]}, **options).fit(rows, y).cv_results_
        for search in (SVMSearchCV, GridSearchCV)
    )
    assert warm["mean_test_score"][1:].sum() < cold["mean_test_score"][1:].sum() / 2


def test_wide_rows_share_one_kernel_matrix_for_each_gamma(monkeypatch):
    made, build = [], CpuBackend.dual_source
    monkeypatch.setattr(CpuBackend, "dual_source", lambda *given: made.append(1) or build(*given))
    rows, y = blobs(450, features=210)
    grid = {"C": [0.3, 3], "gamma": [0.002, 0.005]}
    SVMSearchCV(SVR(), grid, refit=False).fit(rows, 1.0 * y)
    assert len(made) == 2
    assert_same_search(SVR(tol=1e-7), grid, rows, 1.0 * y)


def coefficients(model, X, y):
    """A score that depends on which training rows the fitted attributes point to."""
    return model.support_ @ np.abs(model.dual_coef_).sum(axis=0) / 1e4 + model.score(X, y)


@pytest.mark.parametrize(
    ("estimator", "rows", "options"),
    [
        (SVC(class_weight="balanced"), X, {"cv": KFold(3, shuffle=True, random_state=0)}),
        (SVC(), X, {"cv": ShuffleSplit(2, random_state=0), "scoring": coefficients}),
        (SVC(), X, {"cv": [(np.r_[:80, :30], np.r_[80:120])], "return_train_score": True}),
        (SVC(), X, {"cv": [(np.flatnonzero(LABELS < 2), np.r_[:30]), (np.r_[:60], np.r_[60:90])]}),
        (SVC(probability=True), X, {"scoring": "neg_log_loss"}),
        (SVC(), scipy.sparse.coo_matrix(X), {}),
        (SVC(), X.tolist(), {}),
        (SVC(kernel="precomputed"), kernel_oracle(X, X), {"scoring": coefficients}),
        (SVC(kernel=lambda A, B: A @ B.T), X, {}),
        (SVC(), X, {"scoring": ["accuracy", "f1_macro"], "refit": "f1_macro"}),
        (SVC(), X, {"scoring": {"a": "accuracy", "b": coefficients}, "refit": False}),
        (SVC(), X, {"scoring": lambda m, X, y: {"a": m.score(X, y)}, "refit": "a"}),
        (SVC(), X, {"refit": lambda results: 1}),
    ],
)
def test_inputs_folds_and_scorings_of_every_form(estimator, rows, options):
    estimator = clone(estimator).set_params(tol=1e-8)
    assert_same_search(estimator, {"C": [3, 0.3]}, rows, LABELS, **options)


def test_several_grids_over_any_parameters():
    grids = [
        {"kernel": ["linear"], "C": [0.1, 1]},
        {"class_weight": [None, {0: 5}], "gamma": [1.0]},
    ]
    search = assert_same_search(SVC(tol=1e-7), grids, X, np.array(["a", "b", "c"])[LABELS] == "a")
    assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_weights_and_groups_reach_the_fits_the_scorer_and_the_splitter():
    params = {"sample_weight": np.arange(120) % 4, "groups": np.arange(120) // 10}
    unrouted = SVMSearchCV(SVC(tol=1e-7), GRID, cv=GroupKFold(3)).fit(X, LABELS, **params)
    # In scikit-learn 1.6, GridSearchCV gives weights to a scorer only through routing.
    with sklearn.config_context(enable_metadata_routing=True):
        model = SVC(tol=1e-7).set_fit_request(sample_weight=True)
        for weighted in False, True:
            scorer = get_scorer("accuracy").set_score_request(sample_weight=weighted)
            options = {"cv": GroupKFold(3), "scoring": scorer}
            routed = assert_same_search(model, GRID, X, LABELS, params, **options)
    assert_allclose(*(each.cv_results_["mean_test_score"] for each in (unrouted, routed)))


def test_a_pipeline_fits_its_transformers_once_for_each_fold(batches):
    seen = []

    class Watched(StandardScaler):
        def fit(self, X, y=None):
            seen.append(len(X))
            return super().fit(X)

    pipeline = Pipeline([("scale", Watched()), ("svm", SVC(tol=1e-7))])
    grid = {f"svm__{name}": values for name, values in GRID.items()}
    SVMSearchCV(pipeline, grid, cv=3, refit=False).fit(X, LABELS)
    assert seen == [80] * 3 and batches == [2] * 9

    grid = {
        "scale": [MinMaxScaler(), "passthrough", PCA(2)],
        "svm": [SVC(tol=1e-7), gpusvm.LSSVMClassifier()],
        "svm__C": [0.1, 10],
    }
    assert_same_search(pipeline, grid, X, LABELS, {"svm__sample_weight": 1 + np.arange(120) % 3})


def test_a_failing_candidate_follows_error_score():
    y, grid = np.arange(120) % 4 == 0, {"nu": [0.9, 0.3, -1]}
    for error_score in np.nan, 0.0:
        with pytest.warns(Warning) as seen:
            search = SVMSearchCV(NuSVC(), grid, cv=3, error_score=error_score).fit(X, y)
        assert seen[0].category is FitFailedWarning
        assert "6 fits failed" in str(seen[0].message) and "infeasible" in str(seen[0].message)
        assert_array_equal(search.cv_results_["split1_test_score"][::2], [error_score] * 2)
        assert_array_equal(search.cv_results_["rank_test_score"], [2, 1, 2])
    with pytest.raises(ValueError, match="infeasible"):
        SVMSearchCV(NuSVC(), grid, error_score="raise").fit(X, y)
    with pytest.raises(ValueError, match=r"(?s)All the 5 fits failed.*NaN"):
        SVMSearchCV(SVC(), {"C": [1]}).fit(X * np.nan, y)


def test_a_candidate_that_overflows_does_not_take_its_batch_with_it():
    grid = {"gamma": [0.1, 1e200]}
    with pytest.warns(FitFailedWarning, match="overflow"):
        search = SVMSearchCV(SVC(kernel="poly"), grid, error_score=0).fit(X, LABELS)
    assert search.cv_results_["mean_test_score"][1] == 0 and search.best_score_ > 0.5


def test_capped_fits_warn_and_stop_where_they_would_alone():
    with pytest.warns(ConvergenceWarning, match="max_iter=5"):
        assert_same_search(SVC(max_iter=5), {"C": [1, 10]}, X, LABELS)


@pytest.mark.parametrize(
    ("name", "y", "scoring"),
    [
        ("LSSVMClassifier", LABELS, None),
        ("LSSVMClassifier", LABELS > 0, "accuracy"),
        ("LSSVMRegressor", TARGET, "neg_mean_squared_error"),
    ],
)
def test_closed_form_leave_one_out_equals_refitting(put, name, y, scoring):
    estimator, grid = getattr(gpusvm, name)(), {"C": [0.1, 10], "gamma": [0.1, 1]}
    closed = SVMSearchCV(estimator, grid, cv="loo", scoring=scoring).fit(put(X[:25]), put(y[:25]))
    refitted = GridSearchCV(estimator, grid, cv=LeaveOneOut(), scoring=scoring).fit(X[:25], y[:25])
    assert_allclose(closed.cv_results_["mean_test_score"], refitted.cv_results_["mean_test_score"])
    assert closed.best_params_ == refitted.best_params_


@pytest.mark.parametrize(
    "estimator",
    [SVC(), NuSVC(), SVR(), NuSVR(), "LSSVMRegressor", "LinearSVC", make_pipeline(PCA(), SVC())],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:With nu=")
def test_the_default_grid_follows_the_datas_units(estimator):
    estimator = getattr(gpusvm, estimator)() if isinstance(estimator, str) else estimator
    regresses = sklearn.base.is_regressor(estimator)
    y = TARGET if regresses else LABELS
    rows, y = X[:60], y[:60]
    plain = SVMSearchCV(estimator, cv=3).fit(rows, y)
    rescaled = SVMSearchCV(estimator, cv=3).fit(rows * 100, y * 1000 if regresses else y)
    assert plain.best_score_ > (0.85 if regresses else 0.6)
    assert rescaled.best_score_ == pytest.approx(plain.best_score_, abs=0.03)
    assert rescaled.param_grid_ != plain.param_grid_


def test_progress_counts_the_fits(capsys):
    SVMSearchCV(SVC(), GRID, verbose=1).fit(X, LABELS)
    assert "30/30" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (SVMSearchCV(SVC(), GRID, cv="loo"), "LeaveOneOut"),
        (SVMSearchCV(SVC(), {"cost": [1]}), "Invalid parameter 'cost'"),
        (SVMSearchCV(SVC(), GRID, scoring=["accuracy"]), "refit must be set"),
        (SVMSearchCV(SVC(), GRID, cv=[]), "No fits"),
        (SVMSearchCV(SVC(), GRID, error_score="skip"), "'error_score' parameter"),
        (SVMSearchCV(SVC(kernel="precomputed"), GRID), "square"),
    ],
)
def test_bad_searches_are_refused_by_cause(search, message):
    with pytest.raises(ValueError, match=message):
        search.fit(X, LABELS)


def test_labels_and_metrics_work_beside_device_rows(put):
    labels = np.array(["no", "yes"])[1 * (LABELS > 0)]
    search = SVMSearchCV(SVC(), {"C": [0.1, 1]}, scoring="roc_auc", cv=3).fit(put(X), labels)
    expected = GridSearchCV(SVC(), {"C": [0.1, 1]}, scoring="roc_auc", cv=3).fit(X, labels)
    assert search.best_score_ == pytest.approx(expected.best_score_, abs=5e-3)
    assert_array_equal(to_host(search.predict(put(X))), expected.predict(X))


@pytest.mark.parametrize(
    "estimator",
    [SVC(probability=True, tol=1e-7), gpusvm.LSSVMClassifier(n_centers=4, probability=True)],
)
def test_every_fit_draws_from_a_random_state_as_a_clone_would(estimator):
    estimator = clone(estimator).set_params(random_state=np.random.RandomState(0))
    assert_same_search(estimator, {"C": [0.1, 1]}, X, LABELS, scoring="neg_log_loss")


@pytest.mark.parametrize("estimator", [SVC(tol=1e-7), SVR(tol=1e-7)], ids=["SVC", "SVR"])
@pytest.mark.parametrize("ragged", [False, True])
def test_problems_that_c_no_longer_bounds_are_not_solved_again(estimator, ragged, monkeypatch):
    rows, y = blobs(60, classes=3, separation=3.0)
    grid = [{"C": [0.1, 3, 1e3, 1e4, 1e5], "gamma": [0.3]}, {"C": [1e3, 1e4], "gamma": [1.0]}]
    grid, counts, solve = grid if ragged else grid[0], [], svm.solve_in_batches
    assert_same_search(estimator, grid, rows, y)
    monkeypatch.setattr(svm, "solve_in_batches", lambda *x: counts.append(x[0].counts) or solve(*x))
    SVMSearchCV(estimator, grid, refit=False).fit(rows, y)
    assert counts[0][0] > 0 and counts[-1][0] == 0
