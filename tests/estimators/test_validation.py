"""Bad input names its cause, and leaves the estimator as it was."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.utils.class_weight import compute_class_weight

import gpusvm
from gpusvm.backends import require_memory
from gpusvm.estimators.targets import encode_labels
from gpusvm.inputs.checks import check_finite
from gpusvm.inputs.sparse import canonical_rows
from gpusvm.training.progress import progress_bar
from gpusvm.training.weights import resolve_class_weight

X, y = blobs(30, classes=3)
families = pytest.mark.parametrize("name", ["SVC", "SVR", "LSSVMClassifier", "LinearSVC"])


def make(name="SVC", **parameters):
    return getattr(gpusvm, name)(**parameters)


def spoilt(values, bad):
    values = values.astype(float)
    values.flat[-1] = bad
    return values


@families
@pytest.mark.parametrize("bad,word", [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
def test_values_that_are_not_finite(put, name, bad, word):
    with pytest.raises(ValueError, match=f"X contains {word}"):
        make(name).fit(put(spoilt(X, bad)), y)
    with pytest.raises(ValueError, match=f"X contains {word}"):
        make(name).fit(X, y).predict(put(spoilt(X, bad)))
    with pytest.raises(ValueError, match=f"y contains {word}"):
        make(name).fit(put(X), put(spoilt(y, bad)))
    with pytest.raises(ValueError, match=f"sample_weight contains {word}"):
        make(name).fit(put(X), y, sample_weight=put(spoilt(y, bad)))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_nan_at_the_end_of_a_long_batch(put, form):
    with pytest.raises(ValueError, match="X contains NaN"):
        make().fit(X, y).predict(put(form(spoilt(np.ones((70_000, 4)), np.nan))))


def test_finite_values_whose_sum_overflows_are_accepted(put):
    huge = put(np.full((3, 4), 3e38, "float32"))
    model = make(kernel="laplacian").fit(X, y)
    assert model.predict(huge).shape == (3,)


@pytest.mark.parametrize("name", ["SVC", "LSSVMClassifier"])
def test_chi2_refuses_negative_values(put, name):
    with pytest.raises(ValueError, match="Negative values"):
        make(name, kernel="chi2").fit(put(X), y)
    model = make(name, kernel="chi2").fit(np.abs(X), y).set_params(kernel="rbf")
    with pytest.raises(ValueError, match="Negative values"):
        model.predict(put(X))


@pytest.mark.parametrize(
    "bad,message",
    [
        (X[0], "Reshape your data"),
        (X[None], "dim 3"),
        (X[:0], r"0 sample\(s\)"),
        (X[:, :0], r"0 feature\(s\)"),
        (X[:, :3], "X has 3 features, but SVC is expecting 4"),
        (X.astype(complex), "Complex data"),
    ],
)
def test_unusable_shapes_and_dtypes(put, bad, message):
    with pytest.raises(ValueError, match=message):
        make().fit(X, y).predict(put(bad))


@pytest.mark.parametrize(
    "bad,message",
    [
        (None, "Expected 2D"),
        ([["a"] * 4], "X must hold only numbers"),
        ([[1, 2, 3, {}]], "X must hold only numbers"),
        ([[1, 2, 3, None]], "X contains NaN"),
        ([[1, 2, 3, 10**400]], "X must hold only numbers"),
        ([[1, 2, 3, 4], [1]], "inhomogeneous"),
        (np.zeros((1, 4), "datetime64[s]"), "no plain numbers"),
        (np.ma.masked_less(X, 0), "masked"),
        (sp.coo_array(X[0]), "Reshape your data"),
    ],
)
def test_host_input_that_is_no_table_of_numbers(bad, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make().fit(X, y).predict(bad)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames_keep_their_names_and_show_their_gaps(library):
    frame = pytest.importorskip(library).DataFrame
    columns = dict(zip("abcd", X.T, strict=True))
    model = make().fit(frame(columns), y)
    assert_array_equal(model.feature_names_in_, list("abcd"))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame(dict(reversed(columns.items()))))
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.predict(X)
    with pytest.raises(ValueError, match="X contains NaN"):
        model.predict(frame(columns | {"b": [*range(29), None]}))
    with pytest.raises(ValueError, match="X must hold only numbers"):
        model.predict(frame(columns | {"b": ["text"] * 30}))
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize(
    "labels,message",
    [
        (None, "requires y to be passed"),
        (y[:-1], "inconsistent numbers of samples"),
        (np.c_[y, y], "y should be a 1d array"),
        (y + 0.5, "Unknown label type"),
        (np.zeros(30), "got 1 class"),
        (np.array(["a", "b", None] * 10), "contains None"),
        (np.array(["a", "b", np.nan] * 10, dtype=object), "contains NaN"),
        (np.array(["a", "b", 1] * 10, dtype=object), "all numbers or all strings"),
    ],
)
def test_unusable_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        make().fit(X, labels)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([7, -2, 0], "int8"),
        np.array([2**63 + 1, 2**63, 5], "uint64"),
        np.array([1.0, -1.0, 3.0], "float32"),
        np.array([True, False, True]),
        np.array(["é", "", "a"]),
        np.array(["é", "", "a"], dtype=object),
        np.array(["é", "", "a"], dtype=np.dtypes.StringDType()),
        np.array([3, 1, 2], dtype=object),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_are_encoded_as_numpy_would(classes):
    got, codes = encode_labels(classes[y], 30, "SVC")
    want, want_codes = np.unique(classes[y], return_inverse=True)
    assert got.tolist() == want.tolist()
    assert_array_equal(codes, want_codes)


def test_a_column_of_labels_warns_and_works():
    with pytest.warns(DataConversionWarning):
        model = make().fit(X, y[:, None])
    assert_array_equal(model.predict(X), make().fit(X, y).predict(X))


@pytest.mark.parametrize(
    "weight,message",
    [(np.ones(29), "inconsistent"), (np.ones((30, 2)), "1D"), (np.zeros(30), "zero or negative")],
)
def test_unusable_weights(weight, message):
    with pytest.raises(ValueError, match=message):
        make().fit(X, y, sample_weight=weight)


@pytest.mark.parametrize("class_weight", [None, {}, "balanced", {0: 2.0}, {0: 1, 1: 2, 2: 3, 9: 4}])
def test_class_weights_are_scikit_learns(class_weight):
    codes, weight = np.minimum(np.arange(30) // 4, 2), 1.0 + np.arange(30) % 3
    repeated = np.repeat(codes, weight.astype(int))
    want = compute_class_weight(class_weight, classes=np.arange(3), y=repeated)
    assert_allclose(resolve_class_weight(class_weight, np.arange(3), codes, weight), want)


def test_a_weightless_class_does_not_change_the_balance():
    assert_allclose(resolve_class_weight("balanced", np.arange(3), y, 1.0 * (y > 0)), [0, 1, 1])


@pytest.mark.parametrize("class_weight", [{"0": 2.0}, {0: -1.0}, {0: np.nan}, {0: "2"}])
def test_unusable_class_weights(class_weight):
    with pytest.raises(ValueError, match="class_weight"):
        make(class_weight=class_weight).fit(X, y)


@pytest.mark.parametrize(
    "parameter,value",
    [
        *(("C", value) for value in (0, -1, np.nan, "1", None, np.ones(2))),
        *(("gamma", value) for value in (-1, np.inf, "mean")),
        *(("device", value) for value in ("gpu", "cuda:", 0)),
        ("degree", 2.5),
        ("kernel", "RBF"),
        ("shrinking", "no"),
    ],
)
def test_a_bad_parameter_is_named(parameter, value):
    with pytest.raises(ValueError, match=f"The '{parameter}' parameter of SVC must be .* Got "):
        make(**{parameter: value}).fit(X, y)


def test_numpy_scalars_serve_as_parameters(put):
    plain = {"C": 2.0, "gamma": 0.5, "degree": 2, "coef0": 1.0, "shrinking": True}
    boxed = {name: np.asarray(value)[()] for name, value in plain.items()}
    got = make(kernel="poly", **boxed).fit(put(X), y).decision_function(X)
    assert_array_equal(got, make(kernel="poly", **plain).fit(put(X), y).decision_function(X))


@families
def test_a_failed_fit_changes_nothing(name):
    class Interrupting:
        def __array__(self, dtype=None, copy=None):
            raise KeyboardInterrupt

    model = make(name)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(spoilt(X, np.nan), y)
    assert vars(model) == vars(make(name))
    with pytest.raises(NotFittedError, match=name):
        model.predict(X)

    before = model.fit(X, y).predict(X)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :2], y + 5, sample_weight=Interrupting())
    assert_array_equal(model.predict(X), before)


def test_work_that_cannot_fit_is_refused_with_its_size(backend, put):
    with pytest.raises(MemoryError, match=r"The test needs 2\.5 PB, but only .* free\. Give up\."):
        require_memory(backend, 2.5e15, "The test", "Give up.")
    with pytest.raises(MemoryError, match=r"32\.0 TB.*kernel_matmul"):
        gpusvm.kernel_matrix(put(np.zeros((2_000_000, 1))))


def test_a_copy_that_cannot_fit_is_refused_before_it_is_made():
    endless = np.broadcast_to(np.uint8(1), (10**6, 10**7))
    with pytest.raises(MemoryError, match=r"copy of X.*80\.0 TB"):
        make(gamma=1.0).fit(endless, np.arange(10**6) % 2)


@pytest.mark.gpu
@pytest.mark.parametrize("xp", ["cupy"], indirect=True)
def test_a_full_card_is_explained(backend):
    with pytest.raises(MemoryError, match=r"bytes.*device='cpu'"), backend.activated():
        backend.xp.empty(2**45)


def test_the_progress_bar_shows_its_figures(capsys):
    with progress_bar(False, "SVC") as bar:
        assert bar is None
    with progress_bar(True, "SVC") as bar:
        bar.smo(0.00123, 45)
    assert "gap 1.23e-03, support vectors 45" in capsys.readouterr().err


def test_an_integer_beyond_float64_is_a_bad_parameter():
    with pytest.raises(ValueError, match="'C' parameter"):
        make(C=10**400).fit(X, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("place", [0, 70_000, -1])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_one_bad_value_in_a_large_array_is_found(value, place, dtype):
    X = np.full((100_001, 3), np.finfo(dtype).max, dtype)
    check_finite(X, "X")
    X.flat[place] = value
    with pytest.raises(ValueError, match="must be finite"):
        check_finite(X, "X")


@pytest.mark.parametrize("seed", range(12))
def test_one_fault_among_many_sparse_indices_is_found(seed):
    rng = np.random.default_rng(seed)
    X = sp.random(30_000, 50, rng.choice([0.02, 0.3]), "csr", random_state=seed)
    assert canonical_rows(X, 0, 30_000, X.dtype, "X") is X
    row = rng.choice(np.flatnonzero(np.diff(X.indptr) > 1)[[0, 77, -1]])
    place = X.indptr[row + 1] - 1
    X.indices[place] = X.indices[place - 1]
    merged = canonical_rows(X, 0, 30_000, X.dtype, "X")
    assert merged.nnz == X.nnz - 1
    assert_array_equal(merged[row].toarray(), X[row].toarray())
    X.indices[place] = rng.choice([-1, 50])
    with pytest.raises(ValueError, match="outside the range"):
        canonical_rows(X, 0, 30_000, X.dtype, "X")
