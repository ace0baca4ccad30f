"""SVMSearchCV against GridSearchCV, for subclasses, samplers and rows that are not plain tables."""

import numpy as np
import pytest
from array_api_compat import array_namespace
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from search_oracle import assert_same_search
from sklearn.base import is_regressor
from sklearn.model_selection import GridSearchCV, LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import gpusvm
from gpusvm import SVC, LSSVMClassifier, LSSVMRegressor, SVMSearchCV

X, LABELS = blobs(90, 3)
TARGET = np.sin(X[:, 0]) + X[:, 1] / 2
COSTS = {"C": [0.3, 3]}
NAMES = [
    "SVC",
    "NuSVR",
    "SVR",
    "LSSVMClassifier",
    "LSSVMRegressor",
    "LinearSVC",
    "LinearSVR",
    "LogisticRegression",
]


def targets(estimator):
    return TARGET if is_regressor(estimator) else LABELS


class Shifting:
    """Changes its rows in place, keeps a fitted attribute, and forgets to return itself."""

    def fit(self, X, y):
        self.shift_ = X.mean(axis=0) + 3
        X -= self.shift_
        super().fit(X, y)

    def predict(self, X):
        X -= self.shift_
        return super().predict(X)


class Squashing:
    def fit(self, X, y):
        return super().fit(np.tanh(X / 9) * 5, y)

    def predict(self, X):
        return super().predict(np.tanh(X / 9) * 5)


class Mirroring:
    def predict(self, X):
        return super().predict(X * [1, 1, 1, -1])


class Halving:
    def set_params(self, **parameters):
        return super().set_params(**{name: value / 50 for name, value in parameters.items()})


class Penalising:
    def score(self, X, y):
        return super().score(X, y) - self.C


def subclass(mixin, name):
    return type(name, (mixin, getattr(gpusvm, name)), {})(tol=1e-7)


@pytest.mark.parametrize("mixin", [Squashing, Mirroring, Halving, Penalising])
@pytest.mark.parametrize("name", NAMES)
def test_a_subclass_is_searched_through_its_own_methods(name, mixin):
    estimator = subclass(mixin, name)
    assert_same_search(estimator, COSTS, X, targets(estimator))


@pytest.mark.parametrize("mixin", [Squashing, Mirroring, Penalising])
def test_a_subclass_may_end_a_pipeline(mixin):
    pipeline = make_pipeline(StandardScaler(), subclass(mixin, "SVC"))
    assert_same_search(pipeline, {"svc__C": COSTS["C"]}, X, LABELS)


@pytest.mark.parametrize(
    "estimator,grid",
    [
        (subclass(Shifting, "SVC"), COSTS),
        (
            make_pipeline(FunctionTransformer(lambda A: np.subtract(A, 3, out=A)), SVC(tol=1e-7)),
            {"svc__C": COSTS["C"]},
        ),
    ],
)
def test_rows_that_are_changed_in_place_reach_no_other_fit(estimator, grid):
    assert_same_search(estimator, grid, X, LABELS, refit=False)


class Projected(LSSVMClassifier):
    """Has a parameter of its own, and fixes the rest."""

    def __init__(self, C=1.0, columns=2):
        super().__init__(C=C, gamma=0.5)
        self.columns = columns

    def fit(self, X, y):
        self.seen_ = len(X)
        return super().fit(X.reshape(len(X), -1)[:, : self.columns], y)

    def decision_function(self, X):
        return super().decision_function(X.reshape(len(X), -1)[:, : self.columns])

    def predict(self, X):
        return super().predict(X.reshape(len(X), -1)[:, : self.columns])


def test_a_subclass_has_parameters_and_attributes_of_its_own():
    search = assert_same_search(Projected(), COSTS | {"columns": [1, 3]}, X, LABELS)
    assert search.best_estimator_.seen_ == len(X)
    assert list(SVMSearchCV(Projected()).fit(X.reshape(-1, 2, 2), LABELS).param_grid_) == ["C"]


def test_a_subclass_that_fits_as_its_base_does_keeps_the_batch(monkeypatch):
    monkeypatch.setattr(SVC, "fit", lambda *_: pytest.fail("fitted alone"))
    search = SVMSearchCV(subclass(Mirroring, "SVC"), COSTS, refit=False).fit(X, LABELS)
    assert search.best_score_ > 0.4


@pytest.mark.parametrize(
    "estimator,grid",
    [
        (subclass(Squashing, "LSSVMClassifier").set_params(gamma=0.5), COSTS),
        (subclass(Mirroring, "LSSVMClassifier").set_params(gamma=0.5), COSTS),
        (subclass(Penalising, "LSSVMClassifier").set_params(gamma=0.5), COSTS),
        (subclass(Squashing, "LSSVMRegressor").set_params(gamma=0.5), COSTS),
        (Projected(), {"columns": [1, 3]}),
    ],
)
def test_leave_one_out_respects_a_subclass(estimator, grid):
    scoring = "neg_mean_squared_error" if isinstance(estimator, LSSVMRegressor) else None
    data = X[:21], targets(estimator)[:21]
    ours = SVMSearchCV(estimator, grid, cv="loo", scoring=scoring).fit(*data)
    theirs = GridSearchCV(estimator, grid, cv=LeaveOneOut(), scoring=scoring).fit(*data)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


def test_a_subclass_of_the_search_keeps_its_attributes_and_loses_stale_results():
    class Counting(SVMSearchCV):
        def fit(self, X, y):
            self.fits_ = getattr(self, "fits_", 0) + 1
            return super().fit(X, y)

    search = Counting(SVC(), COSTS).fit(X, LABELS).set_params(refit=False).fit(X, LABELS)
    assert search.fits_ == 2 and not hasattr(search, "best_estimator_")


def in_bfloat16(library):
    if library == "torch":
        return pytest.importorskip("torch").tensor(X).bfloat16()
    dtype = pytest.importorskip("ml_dtypes").bfloat16
    return pytest.importorskip(library).asarray(X, dtype=dtype)


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "numpy"])
@pytest.mark.parametrize(
    "estimator,grid,options",
    [
        (SVC(), None, {}),
        (SVC(probability=True), COSTS, {"scoring": "neg_log_loss"}),
        (gpusvm.LogisticRegression(), COSTS, {}),
        (LSSVMClassifier(), COSTS, {"cv": "loo"}),
        (make_pipeline(FunctionTransformer(), SVC()), None, {}),
    ],
)
def test_bfloat16_rows_are_searched_as_their_float32_values(library, estimator, grid, options):
    narrow = in_bfloat16(library)
    wide = narrow.float().numpy() if library == "torch" else np.asarray(narrow, np.float32)
    ours, theirs = (SVMSearchCV(estimator, grid, **options).fit(A, LABELS) for A in (narrow, wide))
    assert_allclose(*(each.cv_results_["mean_test_score"] for each in (ours, theirs)), atol=1e-6)
    assert ours.score(narrow, LABELS) == pytest.approx(theirs.score(wide, LABELS), abs=1e-6)


def flattened(A):
    xp = array_namespace(A)
    return xp.reshape(A, (A.shape[0], -1))


def image_kernel(A, B):
    return flattened(A) @ flattened(B).T


@pytest.mark.parametrize(
    "estimator,grid",
    [
        (make_pipeline(FunctionTransformer(flattened), SVC(tol=1e-7)), {"svc__C": COSTS["C"]}),
        (SVC(kernel=image_kernel, tol=1e-7), COSTS),
        (SVC(kernel=image_kernel, tol=1e-7, probability=True), COSTS),
        (LSSVMClassifier(kernel=image_kernel), COSTS),
    ],
)
def test_rows_may_have_several_axes(put, estimator, grid):
    images = X.reshape(-1, 2, 2)
    scoring = "neg_log_loss" if getattr(estimator, "probability", False) else None
    assert_same_search(estimator, grid, images, LABELS, put=put, scoring=scoring)
    assert SVMSearchCV(estimator, cv=2).fit(put(images), put(LABELS)).best_score_ > 0.6


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_images_of_other_libraries_are_split_as_they_are(library):
    images = pytest.importorskip(library).asarray(X.reshape(-1, 2, 2).astype(np.float32))
    pipeline = make_pipeline(FunctionTransformer(lambda A: A.reshape(len(A), -1)), SVC())
    ours = SVMSearchCV(pipeline, {"svc__C": COSTS["C"]}).fit(images, LABELS)
    theirs = GridSearchCV(SVC(), COSTS).fit(X.astype(np.float32), LABELS)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


@pytest.mark.parametrize("last", [SVC(tol=1e-7), gpusvm.NuSVC(tol=1e-7), LSSVMClassifier()])
@pytest.mark.parametrize("scale_after", [False, True])
@pytest.mark.filterwarnings("ignore:With nu=")
def test_a_sampler_resamples_only_the_training_rows(last, scale_after):
    sampler = pytest.importorskip("imblearn.over_sampling").SMOTE(random_state=0)
    steps = [sampler, StandardScaler()][:: 1 if scale_after else -1]
    pipeline, y = pytest.importorskip("imblearn.pipeline").make_pipeline(*steps, last), LABELS == 0
    grid = SVMSearchCV(pipeline, cv=2).fit(X, y).param_grid_
    assert max(grid.get("nusvc__nu", [0.75])) == 0.75  # feasible only for the balanced classes
    search = assert_same_search(pipeline, {name: grid[name][1:3] for name in grid}, X, y)
    assert_array_equal(search.predict(X), search.best_estimator_.predict(X))
