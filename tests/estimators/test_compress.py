"""Compressed models are small, agree with the original on fresh rows, and say how well."""

import io
import itertools

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, load_shared, to_host
from model_zoo import SMALL, assert_same_outputs, dataset, fitted, outputs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import r2_score

import gpusvm


def agreement(small, model, X):
    if hasattr(model, "decision_function"):
        return np.mean(small.predict(X) == model.predict(X))
    return r2_score(model.predict(X), small.predict(X))


def worst_class(small, model, X):
    ours, theirs = to_host(small.predict(X)), to_host(model.predict(X))
    return min(np.mean(ours[theirs == label] == label) for label in np.unique(theirs))


def worst_agreement(small, model, X, largest_change=True):
    """The documented meaning of ``agreement_``."""
    if not hasattr(model, "decision_function"):
        return r2_score(model.predict(X), small.predict(X), multioutput="raw_values").min()
    if not hasattr(model, "predict_proba"):
        return worst_class(small, model, X)
    change = np.abs(small.predict_proba(X) - model.predict_proba(X)).max(axis=1)
    labels = model.predict(X)
    mean = max(change[labels == label].mean() for label in np.unique(labels))
    return min(worst_class(small, model, X), 1 - mean, 1 - largest_change * change.max() / 5)


def trained(estimator, classes, n_rows=600, **parameters):
    X, y = blobs(n_rows + 3000, classes=max(classes, 2), features=3)
    y = y if classes else np.sin(X[:, 0]) + 0.3 * X[:, 1]
    model = getattr(gpusvm, estimator)(**parameters).fit(X[:n_rows], y[:n_rows])
    return model, X[n_rows:-1500], X[-1500:]


@pytest.mark.parametrize("method", ["prune", "fourier"])
@pytest.mark.parametrize(
    ("estimator", "classes", "parameters"),
    [
        ("SVC", 2, {"probability": True}),
        ("SVC", 3, {"probability": True}),
        ("NuSVR", 0, {}),
        ("OneClassSVM", 0, {}),
        ("LSSVMClassifier", 3, {}),
        ("LSSVMRegressor", 0, {}),
    ],
)
def test_the_reported_agreement_holds_on_fresh_rows(estimator, classes, parameters, method):
    model, X, Z = trained(estimator, classes, **parameters)
    before = outputs(model, Z)
    small = gpusvm.compress(model, X, method, size=70)
    assert type(small) is type(model) and outputs(small, Z).keys() == before.keys()
    assert method == "fourier" or len(small.support_) == 70 < len(model.support_) / 3
    assert agreement(small, model, Z) > 0.97
    # The held-out rows measure a share near 0.99 to about 0.01.
    assert small.agreement_ < worst_agreement(small, model, Z, largest_change=False) + 0.02
    assert small.agreement_ > worst_agreement(small, model, X) - 0.03
    assert_same_outputs(outputs(model, Z), before)
    file = io.BytesIO()
    gpusvm.save(small, file)
    loaded = gpusvm.load(io.BytesIO(file.getvalue()))
    assert loaded.agreement_ == small.agreement_
    assert_same_outputs(outputs(loaded, Z), outputs(small, Z))
    assert not hasattr(small.fit(X[:50], np.arange(50) % 2), "agreement_")


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid", "laplacian"])
def test_pruning_to_an_agreement_keeps_original_vectors(kernel):
    model, X, Z = trained("SVC", 2, kernel=kernel, gamma=0.1)
    small = gpusvm.compress(model, X, agreement=0.98)
    assert small.agreement_ >= 0.98 and agreement(small, model, Z) > 0.95
    assert len(small.support_) < len(model.support_) / 4
    places = [model.support_.tolist().index(row) for row in small.support_]
    assert_array_equal(small.support_vectors_, model.support_vectors_[places])
    if kernel != "laplacian":
        assert_array_equal(gpusvm.to_sklearn(small).predict(Z), small.predict(Z))


def test_a_kernel_of_low_rank_is_pruned_exactly():
    model, X, Z = trained("SVR", 0, kernel="poly", degree=2, coef0=1)
    small = gpusvm.compress(model, X, size=50)
    assert len(small.support_) == 10  # the monomials of degree up to 2 in 3 features
    assert_allclose(small.predict(Z), model.predict(Z), atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_pruning_survives_smooth_kernels_copies_and_unscaled_rows(seed):
    rng = np.random.default_rng(seed)
    X, y = blobs(500, classes=2 + seed % 3, features=1 + seed % 4, seed=seed)
    unit = 10.0 ** rng.integers(-3, 4)
    X = (X.round(rng.integers(1, 4)) + rng.choice([0, 1000])) * unit
    model = gpusvm.SVC(gamma=10 ** rng.uniform(-3, 0) / unit**2, C=10 ** rng.uniform(0, 2))
    small = gpusvm.compress(model.fit(X, y), X, size=0.6)
    assert len(set(small.support_)) == len(small.support_)
    assert agreement(small, model, X) > 0.97


def test_each_pair_of_classes_gets_enough_vectors_of_its_own():
    X, y = blobs(600, classes=4, features=12)
    model = gpusvm.SVC(kernel="linear").fit(X, y)
    assert agreement(gpusvm.compress(model, X, size=60), model, X) > 0.99


def with_rare_classes(n_rare, classes=2, n_rows=1500):
    """A crowd at the origin. The first `n_rare` rows lie far apart, in the other classes."""
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(n_rows, 5)), np.zeros(n_rows, int)
    X[:n_rare] = 0.3 * X[:n_rare] + rng.choice([-3, 3], (n_rare, 5))
    y[:n_rare] = 1 + (X[:n_rare, 0] > 0) * (classes - 2)
    return X, y


RARE = [
    (gpusvm.SVC(C=10), 2),
    (gpusvm.SVC(C=10), 3),
    (gpusvm.SVC(C=10, kernel="laplacian"), 2),
    (gpusvm.SVC(C=0.03, kernel="poly", degree=2, coef0=1), 3),
    (gpusvm.NuSVC(nu=0.01), 2),
    (gpusvm.LSSVMClassifier(C=10), 3),
]


@pytest.mark.parametrize("shown", [0, 1, 3, 12])
@pytest.mark.parametrize(("estimator", "classes"), RARE)
def test_pruning_keeps_a_rare_class_however_few_of_its_rows_it_is_shown(estimator, classes, shown):
    X, y = with_rare_classes(12, classes)
    model = clone(estimator).fit(X, y)
    small = gpusvm.compress(model, X[12 - shown :])
    assert_array_equal(model.predict(X[:12]), y[:12])
    assert_array_equal(small.predict(X[:12]), y[:12])
    assert worst_class(small, model, X) >= 0.99 and small.agreement_ >= 0.99
    assert len(small.support_) < len(model.support_)


@pytest.mark.parametrize("method", ["fourier", "table"])
def test_cosines_and_tables_keep_a_rare_class(method):
    X, y = with_rare_classes(6)
    X = X.round()
    model = gpusvm.LSSVMClassifier(C=10).fit(X, y)
    small = gpusvm.compress(model, X, method)
    assert small.predict(X[:6]).all() and worst_class(small, model, X) >= 0.99


@pytest.mark.parametrize("values", [1 << 25, 5000])
def test_a_rare_class_is_fitted_among_more_rows_than_a_fit_uses(values, monkeypatch):
    monkeypatch.setattr("gpusvm.training.imitation.MAX_VALUES", values)
    X, y = with_rare_classes(8, n_rows=120_000)
    model = gpusvm.SVC(C=10).fit(X[:1000], y[:1000])
    assert gpusvm.compress(model, X, size=30).predict(X[:8]).all()


def test_every_backend_keeps_a_rare_class(put):
    X, y = with_rare_classes(4, n_rows=200)
    model = gpusvm.SVC(C=10).fit(X, y)
    assert gpusvm.compress(model, put(X), size=0.5).predict(X[:4]).all()


def test_a_size_that_loses_a_class_says_so():
    X, y = with_rare_classes(12, classes=3)
    with pytest.warns(UserWarning, match="one class loses"):
        assert gpusvm.compress(gpusvm.SVC(C=10).fit(X, y), X, size=1).agreement_ == 0


@pytest.mark.parametrize(
    "options", [{}, {"size": 1}, {"size": 8}, {"method": "fourier", "size": 150}]
)
@pytest.mark.parametrize(
    ("kernel", "layout"),
    [("rbf", np.asarray), ("laplacian", scipy.sparse.csr_array), ("chi2", np.asarray)],
)
@pytest.mark.filterwarnings("ignore:At a size")
def test_gross_outliers_stay_flagged_when_x_has_none(kernel, layout, options):
    if kernel == "chi2":
        options = {"size": options.get("size")}
    rng = np.random.default_rng(0)
    X, far = np.abs(rng.normal(size=(2000, 3)) + 2), rng.uniform(20, 60, (500, 3))
    model = gpusvm.OneClassSVM(kernel=kernel, nu=0.05, gamma=0.3).fit(layout(X[:1000]))
    inliers = X[1000:][model.predict(X[1000:]) == 1]
    small = gpusvm.compress(model, layout(inliers), **options)
    assert (small.predict(far) == -1).all()
    assert small.agreement_ <= worst_class(small, model, inliers) + 0.03


@pytest.mark.parametrize(("estimator", "classes"), [("SVC", 2), ("SVC", 3), ("LSSVMClassifier", 3)])
def test_probabilities_stay_close_under_the_default_agreement(estimator, classes):
    model, X, _ = trained(estimator, classes, probability=True)
    small = gpusvm.compress(model, X)
    assert np.abs(small.predict_proba(X) - model.predict_proba(X)).max() <= 0.05
    assert len(small.support_) < len(model.support_) / 2


def test_a_small_target_is_not_hidden_by_a_large_one():
    X = blobs(1500, features=2)[0]
    model = gpusvm.LSSVMRegressor(C=100).fit(
        X[:500], np.c_[1e6 * X[:500, 0], np.sin(2 * X[:500, 1])]
    )
    assert worst_agreement(gpusvm.compress(model, X[500:]), model, X) > 0.98


def test_agreement_is_measured_on_rows_that_were_not_fitted():
    model, X, _ = trained("SVR", 0, gamma=5.0)
    assert gpusvm.compress(model, X[:40], "fourier", size=300).agreement_ < 0.8


def test_an_agreement_out_of_reach_warns():
    model, X, _ = trained("SVR", 0)
    with pytest.warns(UserWarning, match="short of 0.999"):
        assert len(gpusvm.compress(model, X, size=2, agreement=0.999).support_) == 2


@pytest.mark.parametrize("method", ["prune", "fourier", "table"])
def test_every_backend_compresses_and_predicts_alike(method, put):
    model, X, _ = trained("SVC", 2, n_rows=60)
    X, options = X[:100].round(), {} if method == "table" else {"size": 12}
    expected = gpusvm.compress(model, X, method, **options).decision_function(X)
    small = gpusvm.compress(model, put(X), method, **options)
    assert_allclose(to_host(small.decision_function(put(X))), expected, atol=1e-6)
    assert_allclose(to_host(small.decision_function(put(X, dtype=np.float32))), expected, atol=1e-3)


@pytest.mark.parametrize("method", ["prune", "fourier"])
def test_sparse_rows_and_loaded_models_compress(method):
    model, Z = fitted("svc-sparse")
    small = gpusvm.compress(model, dataset("svc-sparse", 500)[0], method, size=0.7)
    assert agreement(small, model, Z) > 0.85
    loaded, X = gpusvm.load(io.BytesIO(SMALL)), blobs(200, features=5)[0] / 3
    assert agreement(gpusvm.compress(loaded, X, method, size=40), loaded, X) > 0.9


def test_cosines_match_numpy_at_every_length(backend):
    for size in 1, 9, 70_001:
        angles = np.random.default_rng(size).uniform(-40, 40, (1, size))
        found = to_host(backend.cosine(backend.asarray(angles.copy())))
        assert_allclose(found, np.cos(angles), rtol=0, atol=2e-14)


def test_a_table_is_exact_on_its_grid_and_refuses_other_rows():
    model, _, _ = trained("SVC", 3, probability=True)
    levels = [[0.1, -1, 2], [0], np.linspace(-1, 1, 7)]
    grid = np.array(list(itertools.product(*levels)))
    table = gpusvm.compress(model, grid[:5], "table", levels=levels)
    assert table.agreement_ == 1
    for rows in grid, scipy.sparse.csr_array(grid), grid.astype(np.float32):
        assert_same_outputs(outputs(table, rows), outputs(model, grid), 1e-5)
    for value in 0.11, 3, -2, 1e300:
        with pytest.raises(ValueError, match="Feature 0 has the value"):
            table.predict([[value, 0, 1]])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("svc", {"method": "zip"}, "'method' parameter"),
        ("svc", {"size": 0}, "'size' parameter"),
        ("svc", {"agreement": 99}, "'agreement' parameter"),
        ("svc", {"method": "table"}, "limit is 33,554,432"),
        ("svc", {"method": "table", "size": 3}, "levels goes with"),
        ("svc", {"method": "table", "levels": [[1]]}, "each of 5 features"),
        ("svc", {"method": "table", "levels": [[1e9, 1e9 + 1]] * 5}, "float32"),
        ("svc-linear", {"method": "fourier"}, "rbf or laplacian"),
        ("svc-precomputed", {}, "precomputed"),
        ("linear-svc", {}, "one weight for each feature"),
        ("linear-svr", {"method": "table", "levels": [[1]] * 5}, "one weight for each feature"),
        ("lssvm-primal", {}, "has none"),
    ],
)
def test_impossible_requests_are_explained(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        gpusvm.compress(*fitted(name), **options)


def test_a_tenth_of_the_vectors_keep_99_percent_of_adult_labels():
    (X, y), (Z, _) = load_shared("a9a", 123), load_shared("a9a.t", 123)
    model = gpusvm.SVC(gamma="auto").fit(X[:8000], y[:8000])
    small = gpusvm.compress(model, X[:8000], size=0.1)
    assert len(small.support_) == len(model.support_) // 10
    assert agreement(small, model, Z[:4000]) >= 0.99
    assert worst_class(small, model, Z[:4000]) >= 0.98
