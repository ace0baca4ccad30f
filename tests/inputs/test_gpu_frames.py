"""cuDF's frames and series, and arrays that have only the CUDA array interface."""

import importlib.util
import pickle
import sys

import numpy as np
import pytest
from helpers import blobs, kernel_oracle, require_cuda
from numpy.testing import assert_allclose, assert_array_equal

import gpusvm
from gpusvm import SVC, SVMSearchCV
from gpusvm.backends import select_backend

pytestmark = pytest.mark.gpu
pd = pytest.importorskip("pandas")

X, Y = blobs(60, classes=3)
WEIGHTS = 1.0 + np.arange(60) % 2
NAMES = ["age", "height", "mass", "pulse"]


class Exposed:
    """It has no shape, dtype or indexing."""

    def __init__(self, values, **entries):
        if importlib.util.find_spec("cudasim"):
            pytest.skip("the simulator's CuPy cannot import the CUDA array interface")
        self.owner = require_cuda().asarray(values)
        self.__cuda_array_interface__ = self.owner.__cuda_array_interface__ | entries


@pytest.fixture
def cupy():
    return require_cuda()


@pytest.fixture
def cudf(cupy, monkeypatch):
    import cudf_stand_in

    monkeypatch.setitem(sys.modules, "cudf", cudf_stand_in)
    cudf_stand_in.DataFrame.rows_downloaded = cudf_stand_in.DataFrame.most_rows_converted = 0
    return cudf_stand_in


@pytest.fixture(params=["cudf", "interface"])
def hold(request, cudf):
    def frame(values):
        names = NAMES if values.shape[1:] == (4,) else None
        return cudf.Series(values) if values.ndim == 1 else cudf.DataFrame(values, names)

    return frame if request.param == "cudf" else Exposed


@pytest.mark.parametrize("name", ["SVC", "SVR", "LinearSVC", "LSSVMClassifier"])
def test_a_fit_is_that_of_the_same_values_in_cupy(cupy, cudf, hold, name):
    expected = getattr(gpusvm, name)().fit(cupy.asarray(X), Y, WEIGHTS)
    model = getattr(gpusvm, name)().fit(hold(X), hold(Y), hold(WEIGHTS))
    predicted = model.predict(hold(X))

    assert type(predicted) is type(model.intercept_) is cupy.ndarray
    assert_array_equal(model.intercept_.get(), expected.intercept_.get())
    assert_array_equal(predicted.get(), expected.predict(cupy.asarray(X)).get())
    assert model.score(hold(X), hold(Y)) == expected.score(cupy.asarray(X), Y)
    assert cudf.DataFrame.rows_downloaded == 0


def test_the_kernel_functions_take_them_in_every_place(hold):
    K = kernel_oracle(X, X[:20], gamma=0.25)
    assert_allclose(gpusvm.kernel_matrix(hold(X), hold(X[:20])).get(), K, atol=1e-9)
    for V in WEIGHTS[:20], X[:20, :2].copy():
        assert_allclose(gpusvm.kernel_matmul(hold(X), hold(X[:20]), hold(V)).get(), K @ V, 0, 1e-8)


@pytest.mark.parametrize("kernel", ["rbf", "precomputed"])
def test_a_search_scores_them_as_it_does_numpy(cupy, cudf, hold, kernel):
    rows = X if kernel == "rbf" else kernel_oracle(X, X)
    options = {"param_grid": {"C": [0.1, 3.0]}, "cv": 2, "scoring": "f1_macro"}
    expected = SVMSearchCV(SVC(kernel=kernel), **options).fit(rows, Y)
    search = SVMSearchCV(SVC(kernel=kernel), **options).fit(hold(rows), hold(Y))

    assert_allclose(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert type(search.predict(hold(rows))) is cupy.ndarray
    assert search.score(hold(rows), hold(Y)) == expected.score(rows, Y)
    assert cudf.DataFrame.rows_downloaded == 0


def test_a_compressed_model_takes_them_too(hold):
    model = SVC().fit(hold(X), Y)
    small = gpusvm.compress(model, hold(X), size=15)
    assert (small.predict(hold(X)) == model.predict(hold(X))).mean() > 0.85


def test_plots_draw_what_they_draw_of_numpy(cudf, hold):
    figure = pytest.importorskip("matplotlib.figure")

    def drawn(hold):
        rows, labels, targets = hold(X), hold(Y), hold(X[:, 0].copy())
        svc, svr = SVC().fit(rows, labels), gpusvm.SVR().fit(rows, targets)
        regions, curve, values = figure.Figure().subplots(3)
        gpusvm.plot.decision_regions(svc, rows, labels, resolution=8, max_rows=20, ax=regions)
        gpusvm.plot.regression_fit(svr, rows, targets, resolution=8, max_rows=20, ax=curve)
        gpusvm.plot.decision_values(svc, rows, rows, labels, labels, ax=values)
        points = [np.asarray(marks.get_offsets()) for marks in regions.collections]
        return np.concatenate(points), curve.lines[0].get_ydata(), values.patches[0].get_data()[0]

    for ours, expected in zip(drawn(hold), drawn(np.asarray), strict=True):
        assert_allclose(ours, expected, atol=5e-3)  # the two fits agree to `tol`
    assert cudf.DataFrame.rows_downloaded <= 4 * 20  # only the sampled rows


def test_a_callable_kernel_gets_frames_or_cupy_arrays(cudf, hold):
    def kernel(A, B):
        assert type(A) is type(B) and type(A) is not Exposed
        return gpusvm.kernel_matrix(A, B, gamma=0.5)

    model = SVC(kernel=kernel).fit(hold(X), Y)
    assert_array_equal(model.predict(hold(X)).get(), SVC(gamma=0.5).fit(X, Y).predict(X))


def test_feature_names_are_kept_and_checked(cudf):
    model = SVC().fit(cudf.DataFrame(X, NAMES), Y)
    assert model.feature_names_in_.tolist() == NAMES
    assert pickle.loads(pickle.dumps(model)).score(pd.DataFrame(X, columns=NAMES), Y) > 0.7
    with pytest.raises(ValueError, match="same order"):
        model.predict(cudf.DataFrame(X, NAMES[::-1]))
    with pytest.warns(UserWarning, match="fitted without feature names"):
        SVC().fit(X, Y).predict(cudf.DataFrame(X, NAMES))


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_labels_may_be_strings_or_categories(cudf, dtype):
    labels = np.array(["ant", "bee", "cat"])[Y]
    model = SVC().fit(cudf.DataFrame(X), cudf.Series(pd.Series(labels, dtype=dtype)))
    assert_array_equal(model.predict(cudf.DataFrame(X)), SVC().fit(X, labels).predict(X))


def test_nulls_and_text_are_refused_by_the_name_of_their_column(cudf):
    holed = X.copy()
    holed[41, 2] = np.nan
    with pytest.raises(ValueError, match=r"\['mass'\] contain nulls"):
        SVC().fit(cudf.DataFrame(holed, NAMES), Y)
    for y, weights in (
        (cudf.Series(holed[:, 2], "dose"), None),
        (Y, cudf.Series(holed[:, 2], "dose")),
    ):
        with pytest.raises(ValueError, match=r"\['dose'\] contain nulls"):
            gpusvm.SVR().fit(X, y, weights)
    with pytest.raises(TypeError, match=r"'town'.*no plain numbers"):
        SVC().fit(cudf.DataFrame({"age": X[:, 0], "town": ["Ayr"] * 60}), Y)
    with pytest.raises(ValueError, match="0 sample"):
        SVC().fit(cudf.DataFrame(X[:0]), Y[:0])


@pytest.mark.parametrize(("other", "computed"), [("int8", "f4"), ("bool", "f4"), ("int64", "f8")])
def test_mixed_columns_take_the_dtype_that_holds_them_all(cudf, other, computed):
    frame = cudf.DataFrame({"a": X[:, 0].astype("f4"), "b": Y.astype(other)})
    assert gpusvm.kernel_matrix(frame).dtype == computed


def test_a_frame_is_converted_a_chunk_at_a_time(cudf, monkeypatch):
    model = SVC().fit(X, Y)
    monkeypatch.setattr(select_backend("cuda"), "chunk_bytes", 2000)
    assert_array_equal(model.predict(cudf.DataFrame(X)).get(), model.predict(X))
    assert 1 < cudf.DataFrame.most_rows_converted < len(X)


def test_strides_are_followed_and_a_mask_is_refused(cupy):
    model = SVC().fit(X, Y)
    strided = Exposed(cupy.asarray(np.repeat(X, 2, axis=1))[:, ::2])
    assert_array_equal(model.predict(strided).get(), model.predict(X))
    with pytest.raises(ValueError, match="masked"):
        model.predict(Exposed(X, mask=Exposed(X > 0)))


def test_the_owners_stream_is_waited_for_and_so_is_the_result(cupy):
    count = pytest.importorskip("realcupy").count
    model, stream = SVC().fit(X, Y), cupy.cuda.Stream(non_blocking=True)

    def waits(rows):
        model.predict(rows)
        with count() as counted:
            model.predict(rows)
        return counted.waits

    own = waits(cupy.asarray(X))
    assert waits(Exposed(X, stream=None)) == own + 1
    assert waits(Exposed(X, stream=stream.ptr)) == own + 2
