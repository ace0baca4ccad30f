"""The regression curve, the histograms and the heat map show the right numbers."""

import io

import numpy as np
import pytest
import sklearn.svm
from drawn import artists, marks, same_rows, vertices, words
from helpers import blobs
from numpy.testing import assert_allclose
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV, LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpusvm
from gpusvm import SVC, SVR, LSSVMRegressor, NuSVR, SVMSearchCV

pyplot = pytest.importorskip("matplotlib.pyplot")
from gpusvm.plot import decision_values, regression_fit, search_heatmap  # noqa: E402

pytestmark = pytest.mark.usefixtures("figures")
(X, y), (Z, z) = blobs(61), blobs(40, seed=1)
line = X[:, :1]
wave = np.sin(2 * X[:, 0]) + 0.2 * X[:, 1]


def tube_offsets(ax, model):
    across, up = vertices(ax, "tube").T
    return up - model.predict(across[:, None])


def test_curve_tube_and_support_match_libsvm(put):
    model = SVR(epsilon=0.3, tol=1e-6).fit(put(line), put(wave))
    reference = sklearn.svm.SVR(epsilon=0.3, tol=1e-6).fit(line, wave)

    ax = regression_fit(model.set_params(epsilon=9), put(line), put(wave))

    across, up = artists(ax, "prediction")[0].get_data()
    assert_allclose(up, reference.predict(across[:, None]), atol=1e-4)
    assert_allclose(abs(tube_offsets(ax, reference)), 0.3, atol=1e-4)
    points = np.column_stack([line, wave])
    assert_allclose(marks(ax, "class 0"), points)
    assert same_rows(marks(ax, "support"), points[reference.support_])


@pytest.mark.parametrize("max_rows", [None, 40])
def test_of_repeated_rows_only_the_support_vectors_are_ringed(max_rows):
    doses = np.round(line)
    model = SVR(epsilon=0.5).fit(doses, wave)
    ax = regression_fit(model, doses, wave, max_rows=max_rows)
    shown = marks(ax, "class 0")
    is_support = np.isclose(shown[:, 1:], wave[model.support_]).any(axis=1)
    assert same_rows(marks(ax, "support"), shown[is_support]) and not is_support.all()


def test_nu_svr_tube_passes_through_the_free_support_vectors():
    reference = sklearn.svm.NuSVR(nu=0.3, tol=1e-6).fit(line, wave)
    free = reference.support_[abs(reference.dual_coef_[0]) < 0.999]
    epsilon = abs(wave - reference.predict(line))[free].mean()
    model = NuSVR(nu=0.3, tol=1e-6).fit(line, wave)
    assert_allclose(abs(tube_offsets(regression_fit(model, line, wave), model)), epsilon, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "format", "known"),
    [
        (SVR(epsilon=0.25), "native", True),
        (SVR(epsilon=0.25), "libsvm", False),
        (NuSVR(), "native", False),
        (gpusvm.LinearSVR(epsilon=0.25), "native", True),
        (gpusvm.LinearSVR(epsilon=0.25), "liblinear", False),
    ],
)
def test_a_tube_is_drawn_only_if_its_width_is_known(model, format, known):
    file = io.BytesIO()
    gpusvm.save(model.fit(line, wave), file, format)
    loaded = gpusvm.load(io.BytesIO(file.getvalue()))
    assert bool(artists(regression_fit(loaded, line, wave), "tube")) == known
    ax = regression_fit(loaded, line, wave, epsilon=None if known else 0.25)
    assert_allclose(abs(tube_offsets(ax, model)), 0.25)


def test_rows_of_wider_data_keep_their_residuals():
    targets = np.column_stack([y, wave])
    model = make_pipeline(StandardScaler(), LSSVMRegressor()).fit(X, targets)

    ax = regression_fit(model, X, targets, feature=1, target=1, largest=5)

    residuals = wave - model.predict(X)[:, 1]
    across, up = marks(ax, "class 0").T
    held = np.where([0, 1, 0, 0], X, np.median(X, axis=0))
    assert_allclose(across, X[:, 1])
    assert_allclose(up - model.predict(held)[:, 1], residuals, atol=1e-9)
    # An LS-SVM's coefficients are proportional to its residuals.
    assert same_rows(marks(ax, "support")[:, 0], X[np.argsort(-abs(residuals))[:5], 1])
    assert ax.get_ylabel().startswith("Target 1, adjusted") and not artists(ax, "tube")


def test_a_named_target_stays_text():
    target = pytest.importorskip("pandas").Series(wave, name="$ per $100")
    assert "$ per $100" in words(regression_fit(SVR().fit(line, target), line, target))


def assert_histogram(ax, gid, values):
    shares, edges, _ = artists(ax, gid)[0].get_data()
    sign = 1 if gid.startswith("train") else -1
    assert_allclose(shares, sign * np.histogram(values, edges)[0] / len(values))
    assert_allclose(shares.sum(), sign)
    assert 0 in edges


def test_two_classes_get_a_histogram_each(put):
    names = np.array(["$1 or $2", "_more"])
    model = SVC(tol=1e-7).fit(put(X), names[y])
    reference = sklearn.svm.SVC(tol=1e-7).fit(X, y)

    ax = decision_values(model, put(X), put(Z), names[y], names[z])

    for code in 0, 1:
        assert_histogram(ax, f"train {code}", reference.decision_function(X[y == code]))
        assert_histogram(ax, f"test {code}", reference.decision_function(Z[z == code]))
    assert {*names, f"Test: 40 rows, {reference.score(Z, z):.1%} right"} <= set(words(ax))


@pytest.mark.parametrize("model", [SVC(decision_function_shape="ovo"), gpusvm.LSSVMClassifier()])
def test_several_classes_show_the_true_class_lead(model, monkeypatch):
    monkeypatch.setattr("gpusvm.plot.model.CHUNK_ENTRIES", 40)
    (X, y), (Z, z) = blobs(60, 3), blobs(30, 3, seed=1)
    values = model.fit(X, y).decision_function(Z)
    if isinstance(model, SVC):
        leads = [
            min([(a, b), (-a, c), (-b, -c)][k]) for (a, b, c), k in zip(values, z, strict=True)
        ]
    else:
        leads = [row[k] - np.delete(row, k).max() for row, k in zip(values, z, strict=True)]
    assert_histogram(decision_values(model, X, Z, y, z), "test 0", leads)


@pytest.mark.parametrize("bins", [1, 2, 40])
def test_one_class_and_regression_histograms_hold_every_row(bins):
    model = gpusvm.OneClassSVM().fit(X)
    assert_histogram(decision_values(model, X, Z, bins=bins), "test 0", model.decision_function(Z))
    model = SVR().fit(X, y)
    assert_histogram(decision_values(model, X, Z, y, z, bins=bins), "test 0", z - model.predict(Z))


def test_a_spike_is_cut_off_and_marked_so_that_the_test_rows_show():
    Z, z = blobs(600, seed=1)
    model = gpusvm.LSSVMClassifier(C=1e8, gamma=1).fit(X, y)  # every training value is -1 or 1

    ax = decision_values(model, X, Z, y, z)

    for code in 0, 1:
        assert_histogram(ax, f"train {code}", model.decision_function(X[y == code]))
        peak = abs(artists(ax, f"test {code}")[0].get_data().values).max()
        assert peak < 0.25 and peak / ax.get_ylim()[1] > 0.4
    cuts = artists(ax, "cut")
    assert [cut.get_text() for cut in cuts] == ["↑100%", "↑100%"]
    assert_allclose([cut.get_position()[0] for cut in cuts], [-1, 1], atol=0.1)
    assert not artists(decision_values(gpusvm.LinearSVC().fit(X, y), X, Z, y, z), "cut")


def test_far_values_join_the_end_bars_and_the_axis_says_so():
    Z, z = blobs(200, seed=1)
    model, target = SVR().fit(X, y), z + np.r_[1e6, -1e4, np.zeros(198)]

    ax = decision_values(model, X, Z, y, target)

    usual = np.r_[y - model.predict(X), (z - model.predict(Z))[2:]]
    assert_histogram(ax, "test 0", np.clip(target - model.predict(Z), usual.min(), usual.max()))
    assert np.ptp(ax.get_xlim()) < 1.2 * np.ptp(usual)
    assert "include 2 farther out" in ax.get_xlabel()


def test_a_rare_class_is_not_taken_for_far_values():
    rows, labels = np.r_[np.linspace(0, 0.1, 200), 9, 10][:, None], np.arange(202) >= 200
    model = gpusvm.LinearSVC().fit(rows, labels)
    ax = decision_values(model, rows, rows[:200], labels, labels[:200])
    assert_histogram(ax, "train 1", model.decision_function(rows[200:]))
    assert ax.get_xlabel() == "Decision value"


def test_histograms_take_whatever_the_model_takes():
    texts, labels = ["win cash", "cash now", "see you", "see mum"], ["spam", "spam", "ham", "ham"]
    model = make_pipeline(CountVectorizer(), SVC()).fit(texts, labels)
    ax = decision_values(model, texts, texts[1:], labels, labels[1:])
    assert_histogram(ax, "test 0", model.decision_function(texts[2:]))
    model = SVC(kernel="precomputed").fit(X @ X.T, y)
    ax = decision_values(model, X @ X.T, Z @ X.T)
    assert_histogram(ax, "test 0", model.decision_function(Z @ X.T))


def ticks(axis):
    return [text.get_text() for text in axis.get_ticklabels()]


def best_cell(ax):
    return tuple(np.add(artists(ax, "best")[0].get_xy(), 0.5).astype(int))


@pytest.mark.parametrize("kind", [SVMSearchCV, GridSearchCV])
def test_heat_map_has_gamma_across_and_c_up(kind):
    grid = {"svc__gamma": [1, 0.01, 0.1], "svc__C": [100, 0.1], "svc__coef0": [0]}
    search = kind(make_pipeline(StandardScaler(), SVC()), grid, cv=3).fit(X, y)

    ax = search_heatmap(search)

    expected = search.cv_results_["mean_test_score"].reshape(2, 3)[::-1, [1, 2, 0]]
    assert_allclose(ax.images[0].get_array(), expected)
    assert (ticks(ax.xaxis), ticks(ax.yaxis)) == (["0.01", "0.1", "1"], ["0.1", "100"])
    column, row = best_cell(ax)
    assert [0.01, 0.1, 1][column] == search.best_params_["svc__gamma"]
    assert [0.1, 100][row] == search.best_params_["svc__C"]
    assert [text.get_text() for text in ax.texts] == [f"{score:.3f}" for score in expected.flat]
    assert_allclose(search_heatmap(search, x="C").images[0].get_array(), expected.T)


def test_cells_show_the_best_over_other_parameters_for_the_chosen_metric():
    grid = {"C": [1, 2], "epsilon": [0.01, 0.5], "gamma": [2.0**-9, 0.5]}
    metrics = {"r2": "r2", "$ lost, in $": "neg_mean_absolute_error"}
    search = SVMSearchCV(SVR(), grid, scoring=metrics, refit=False, cv=3).fit(X, wave)

    ax = search_heatmap(search, metric="$ lost, in $")

    expected = search.cv_results_["mean_test_$ lost, in $"].reshape(2, 2, 2).max(axis=1)
    assert_allclose(ax.images[0].get_array(), expected)
    assert expected[best_cell(ax)[::-1]] == expected.max()
    assert ticks(ax.xaxis) == ["$2^{-9}$", "$2^{-1}$"]
    assert "Mean test $ lost, in $, best over epsilon" in words(ax)


@pytest.mark.parametrize(("kind", "cv"), [(SVMSearchCV, "loo"), (GridSearchCV, LeaveOneOut())])
def test_leave_one_out_scores_are_not_called_test_scores(kind, cv):
    search = kind(gpusvm.LSSVMClassifier(), {"C": [1, 10]}, cv=cv, scoring="accuracy")
    assert "Leave-one-out accuracy" in words(search_heatmap(search.fit(X[:12], y[:12])))


def test_failed_untried_and_worded_candidates_are_told_apart():
    grids = [{"C": [1], "gamma": ["scale", "$x$", 1.0001, 1.0002]}, {"C": [2]}]
    with pytest.warns(FitFailedWarning), pytest.warns(UserWarning, match="non-finite"):
        search = SVMSearchCV(SVC(), grids, cv=2).fit(X, y)
    shown = words(ax := search_heatmap(search))
    assert {"1.0001", "1.0002", "scale", "$x$", "(not set)"} <= set(shown)
    assert len(ax.texts) == 5 and shown.count("failed") == 1


@pytest.mark.parametrize("costs", [[1], [0.1, 1, 10]])
def test_one_parameter_makes_one_row(costs):
    search = SVMSearchCV(gpusvm.LinearSVC(), {"C": costs}, cv=2).fit(X, y)
    ax = pyplot.Figure().subplots()
    assert search_heatmap(search, ax=ax, colorbar=False) is ax and ax.figure.axes == [ax]
    assert_allclose(ax.images[0].get_array(), [search.cv_results_["mean_test_score"]])
    assert ax.get_xlabel() == "C" and ticks(ax.xaxis) == [str(cost) for cost in costs]


def test_bad_input_is_named_and_leaves_no_figure():
    classifier, regressor = SVC().fit(X, y), SVR().fit(X, wave)
    search = SVMSearchCV(SVC(), {"C": [1, 2]}, cv=2).fit(X, y)
    for error, message, call in [
        (TypeError, "not a regressor", lambda: regression_fit(classifier, X, y)),
        (ValueError, "has 1 target", lambda: regression_fit(regressor, X, y, target=1)),
        (ValueError, "are 4 target", lambda: regression_fit(regressor, X, X)),
        (ValueError, "NaN", lambda: regression_fit(regressor, X, y * np.nan)),
        (ValueError, "'epsilon' parameter", lambda: regression_fit(regressor, X, y, epsilon=-1)),
        (ValueError, "both y_train", lambda: decision_values(classifier, X, Z, y)),
        (ValueError, "both y_train", lambda: decision_values(regressor, X, Z)),
        (ValueError, "0 sample", lambda: decision_values(classifier, X, Z[:0], y, z[:0])),
        (ValueError, "y_test has shape", lambda: decision_values(classifier, X, Z, y, y)),
        (NotFittedError, "fitted", lambda: search_heatmap(SVMSearchCV(SVC()))),
        (TypeError, "no cv_results_", lambda: search_heatmap(classifier)),
        (ValueError, "'gamma' does not name", lambda: search_heatmap(search, x="gamma")),
        (ValueError, "different", lambda: search_heatmap(search, x="C", y="C")),
        (ValueError, "no metric 'f1'", lambda: search_heatmap(search, metric="f1")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert pyplot.get_fignums() == []
