"""`decision_regions` draws what the model computes."""

import io
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from drawn import artists, covers, marks, same_rows, vertices, words
from helpers import blobs, kernel_oracle, to_host
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import gpusvm
from gpusvm import SVC, LinearSVC, LSSVMClassifier, OneClassSVM

pyplot = pytest.importorskip("matplotlib.pyplot")
from gpusvm.plot import decision_regions  # noqa: E402

pytestmark = pytest.mark.usefixtures("figures")
X, y = blobs(61, features=2)


def draw(*arguments, **options):
    return decision_regions(*arguments, **{"resolution": 50} | options)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def assert_regions_follow(predict, ax, classes):
    low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
    points = np.random.default_rng(0).uniform(low, high, (500, 2))
    expected = predict(points)
    for code, label in enumerate(classes):
        assert np.mean(covers(ax, f"region {code}", points) == (expected == label)) > 0.995


@pytest.mark.parametrize("sparse", [False, True])
def test_two_classes_are_drawn_as_libsvm_has_them(put, sparse):
    rows = put(scipy.sparse.csr_matrix(X) if sparse else X)
    model = SVC(gamma=0.5, tol=1e-6).fit(rows, put(y))
    reference = sklearn.svm.SVC(gamma=0.5, tol=1e-6).fit(X, y)

    ax = draw(model, rows, put(y))

    # Contours interpolate between grid points.
    assert_allclose(reference.decision_function(vertices(ax, "boundary")), 0, atol=0.01)
    margins = reference.decision_function(vertices(ax, "margin"))
    assert_allclose(abs(margins), 1, atol=0.01)
    assert margins.min() < 0 < margins.max()
    assert_regions_follow(reference.predict, ax, [0, 1])
    assert same_rows(marks(ax, "support"), reference.support_vectors_)
    assert_array_equal(marks(ax, "class 1"), X[y == 1])
    count = f"Support vectors ({len(reference.support_)})"
    assert legend(ax) == ["Class 0", "Class 1", "Boundary", "Margin", count]


def test_several_classes_have_regions_and_margins(put):
    X, y = blobs(60, classes=3, features=2, separation=3)
    model = SVC(gamma=0.5).fit(put(X), put(y))
    reference = sklearn.svm.SVC(gamma=0.5, decision_function_shape="ovo").fit(X, y)

    ax = draw(model, put(X), put(y))

    assert_regions_follow(reference.predict, ax, range(3))
    a, b, c = reference.decision_function(vertices(ax, "margin")).T
    lead = np.max([np.minimum(a, b), np.minimum(-a, c), np.minimum(-b, -c)], axis=0)
    assert_allclose(lead, 1, atol=0.05)
    assert model.decision_function_shape == "ovr"


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_the_model_is_asked_in_the_callers_array_type(library):
    rows, seen = pytest.importorskip(library).asarray(X.astype(np.float32)), set()
    spy = FunctionTransformer(lambda rows: seen.add((type(rows), rows.dtype)) or rows)
    model = make_pipeline(spy, SVC()).fit(rows, y)

    ax = draw(model, rows, y, max_rows=60)

    assert seen == {(type(rows), rows.dtype)}
    assert len(marks(ax, "support")) >= len(to_host(model[-1].support_)) - 1


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "model",
    [
        gpusvm.NuSVC(nu=0.9),
        LinearSVC(),
        gpusvm.LogisticRegression(),
        LSSVMClassifier(),
        make_pipeline(StandardScaler(), "passthrough", make_pipeline(PCA(), SVC())),
        gpusvm.SVMSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": [1, 2]}),
        GaussianNB(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_regions_are_those_of_predict(model, n_classes):
    X, y = blobs(80, n_classes, features=2)
    X, y = X * [1, 100] + 1000, np.array(["d", "b", "c", "a"])[y]
    ax = draw(model.fit(X, y), X, y, resolution=90)
    assert_regions_follow(model.predict, ax, model.classes_)


def test_one_class_rows_are_marked_as_predicted():
    model = OneClassSVM(nu=0.2).fit(X)
    ax = draw(model, X)
    assert_regions_follow(model.predict, ax, [-1, 1])
    assert same_rows(marks(ax, "class 0"), X[model.predict(X) == 1])
    assert legend(ax)[:3] == ["Outlier", "Inlier", "Boundary"] and not artists(ax, "margin")


def test_linear_models_have_margins_only_if_they_are_svms():
    model = LinearSVC().fit(X, y)
    values = vertices(draw(model, X, y), "margin") @ model.coef_[0] + model.intercept_
    assert_allclose(abs(values), 1)
    assert legend(draw(gpusvm.LogisticRegression().fit(X, y), X, y))[2:] == ["Boundary"]


def product(A, B):
    return A @ B.T


@pytest.mark.parametrize(("largest", "count"), [(0.1, 7), (3, 3)])
@pytest.mark.parametrize(
    "options", [{"gamma": 1.0}, {"kernel": "linear", "solver": "primal"}, {"kernel": product}]
)
def test_lssvm_rings_the_largest_coefficients(options, largest, count):
    K = kernel_oracle(X, X, "rbf" if "gamma" in options else "linear")
    system = np.block([[K + np.eye(61), np.ones((61, 1))], [np.ones(61), 0]])
    sizes = abs(np.linalg.solve(system, np.append(2.0 * y - 1, 0))[:-1])
    model = LSSVMClassifier(**options).fit(X, y)

    ax = draw(model, X, y, largest=largest)

    assert same_rows(marks(ax, "support"), X[np.argsort(-sizes)[:count]])
    assert not artists(draw(model, X[::-1] * 1.1, y), "support")


def test_support_vectors_are_recognised_by_value_through_a_pipeline():
    X, y = blobs(80)
    model = make_pipeline(StandardScaler(), PCA(3), SVC()).fit(X, y)
    assert same_rows(marks(draw(model, X[::-1], y[::-1]), "support"), X[model[-1].support_, :2])
    assert not artists(draw(model, *blobs(80, seed=1)), "support")


def test_loaded_converted_and_compressed_models_are_drawn():
    model, file = SVC().fit(X, y), io.BytesIO()
    gpusvm.save(model, file, "libsvm")
    loaded = gpusvm.load(io.BytesIO(file.getvalue()))
    wider = np.column_stack([X, np.zeros(61)])
    assert same_rows(marks(draw(loaded, wider, y), "support"), X[model.support_])
    theirs = sklearn.svm.SVC().fit(X, y)
    for each in theirs, gpusvm.from_sklearn(theirs):
        assert same_rows(marks(draw(each, X, y), "support"), theirs.support_vectors_)
    for method in "prune", "fourier":
        small = gpusvm.compress(model, X, method, size=12)
        assert_regions_follow(small.predict, draw(small, X, y), [0, 1])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("at", [None, {1: 0.25}, [9.0, -0.5, 9.0, 0.75]])
def test_a_slice_holds_the_other_features(at, sparse):
    X, y = blobs(61)
    X[X < -0.3] = 0
    model = SVC().fit(X, y)
    held = np.array(at) if isinstance(at, list) else np.median(X, axis=0)
    held[1] = 0.25 if isinstance(at, dict) else held[1]

    ax = draw(model, scipy.sparse.coo_array(X) if sparse else X, y, features=(-2, 0), at=at)

    line = vertices(ax, "boundary")
    rows = np.tile(held, (len(line), 1))
    rows[:, [2, 0]] = line
    assert_allclose(model.decision_function(rows), 0, atol=0.01)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Feature 2", "Feature 0")
    assert "Other features" in ax.get_legend().get_title().get_text()


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames_may_hold_words_and_gaps(library):
    make = pytest.importorskip(library).DataFrame
    kinds, first = np.where(y + X[:, 1] > 1.5, "rare", "usual"), X[:, 0].copy()
    first[0] = np.nan
    frame = make({"kind": kinds, "a": first, "b": X[:, 1]})
    steps = make_column_transformer((OneHotEncoder(), ["kind"]), (SimpleImputer(), ["a", "b"]))
    model = make_pipeline(steps, SVC()).fit(frame, y)

    for at, kind in (None, "usual"), ({"kind": "rare"}, "rare"):
        ax = draw(model, frame, y, features=("a", "b"), at=at, max_rows=60)
        a, b = vertices(ax, "boundary").T
        values = model.decision_function(make({"kind": [kind] * len(a), "a": a, "b": b}))
        assert_allclose(values, 0, atol=0.02)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")
    with pytest.raises(ValueError, match="'kind' does not hold finite numbers"):
        draw(model, frame, y)


def test_labels_and_column_names_stay_text():
    names = np.array(["$5 to $10", "_hidden", r"\$ $\frac{$", "50% & #1"])
    X, y = blobs(40, classes=4, features=2)
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["$x$", "$a^$ _b"])
    ax = draw(SVC().fit(frame, names[y]), frame, names[y])
    assert {*names, *frame.columns} <= set(words(ax))


def test_many_classes_differ_in_look_and_are_named_in_place():
    centres = 3.0 * np.indices((4, 5)).reshape(2, -1).T
    X = centres.repeat(3, axis=0) + np.random.default_rng(0).normal(0, 0.2, (60, 2))
    y = np.repeat([f"${code:02}$" for code in range(20)], 3)
    model = SVC(gamma=0.2).fit(X, y)

    ax = draw(model, X, y)

    samples = ax.get_legend().legend_handles[:20]
    assert len({(each.get_color(), each.get_marker()) for each in samples}) == 20
    places = [text.get_position() for text in ax.texts]
    assert model.predict(places).tolist() == model.classes_.tolist()
    pyplot.setp(ax.texts, path_effects=[])  # with an outline, text is saved as curves
    assert words(ax).count("$07$") == 2


def test_large_data_is_sampled_and_wide_data_stays_sparse():
    rows = scipy.sparse.hstack([X, scipy.sparse.csr_array((61, 100_000))], format="csr")
    model = SVC().fit(rows, y)
    tracemalloc.start()
    ax = draw(model, rows, y, max_rows=30)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 50e6  # the grid, if dense, would take 2 GB
    shown = [marks(ax, f"class {code}") for code in (0, 1)]
    assert len(shown[0]) + len(shown[1]) == 30 and np.isin(shown[1], X[y == 1]).all()
    assert "30 of 61 rows" in ax.get_legend().get_title().get_text()


def test_chi2_and_constant_features_are_drawn():
    rows = np.column_stack([X[:, 0] - X[:, 0].min(), np.zeros(61)])
    ax = draw(SVC(kernel="chi2").fit(rows, y), rows.tolist(), y.tolist())
    assert ax.get_xlim() == (0, rows.max()) and ax.get_ylim() == (0, 0.5)


def test_given_axes_are_used_and_options_are_followed():
    ax = pyplot.Figure().subplots()
    options = {"margins": False, "support": False, "legend": False, "xlim": (-9, 9), "ylim": (0, 1)}
    assert draw(SVC().fit(X, y), X, y, ax=ax, **options) is ax
    assert not (artists(ax, "margin") or artists(ax, "support") or ax.get_legend())
    assert (ax.get_xlim(), ax.get_ylim(), pyplot.get_fignums()) == ((-9, 9), (0, 1), [])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": SVC()}, NotFittedError, "not fitted"),
        ({"model": X}, ValueError, "'model' parameter"),
        ({"model": StandardScaler().fit(X)}, TypeError, "no classifier"),
        ({"model": lambda: gpusvm.SVR().fit(X, y)}, TypeError, "Use regression_fit"),
        ({"model": lambda: SVC(kernel="precomputed").fit(X @ X.T, y)}, ValueError, "no features"),
        (
            {"model": lambda: GridSearchCV(SVC(), {"C": [1]}, refit=False).fit(X, y)},
            ValueError,
            "refit=True",
        ),
        ({"X": X[:, 0]}, ValueError, r"shape \(61,\)"),
        ({"X": X[:0]}, ValueError, "at least one"),
        ({"X": X[:, :1]}, ValueError, "one feature"),
        ({"X": np.hstack([X, X])}, ValueError, "X has 4 features"),
        ({"X": X * np.nan}, ValueError, "NaN"),
        ({"y": y[:5]}, ValueError, "there are 61 rows"),
        ({"y": y + 1}, ValueError, "label 2 is not among"),
        ({"y": y.astype(str)}, ValueError, "label '0' is not among"),
        ({"features": (0, 2)}, ValueError, "no feature 2"),
        ({"features": (1, -1)}, ValueError, "two different"),
        ({"features": "ab"}, ValueError, "two positions"),
        ({"at": [1.0]}, ValueError, "at has 1 values"),
        ({"at": {0: [1, 2]}}, ValueError, "one value for feature 0"),
        ({"ax": [None]}, ValueError, "'ax' parameter"),
        ({"xlim": (1, 1)}, ValueError, "ascending"),
        ({"resolution": 10**6}, ValueError, "'resolution' parameter"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(changes, error, message):
    given = {"model": SVC().fit(X, y), "X": X, "y": y}
    given |= {name: value() if callable(value) else value for name, value in changes.items()}
    with pytest.raises(error, match=message):
        draw(**given)
    assert pyplot.get_fignums() == []


def test_without_matplotlib_the_import_says_what_to_install():
    code = "import sys; sys.modules['matplotlib'] = None; import gpusvm.plot"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "'plot' extra" in result.stderr
