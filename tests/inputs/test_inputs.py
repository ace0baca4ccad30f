"""Every form of X gives the answers of a plain NumPy array, in the caller's type and device."""

import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import blobs, to_dense, to_host
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.multiclass import OneVsRestClassifier

import gpusvm
from gpusvm.backends import cpu_backend
from gpusvm.inputs import kinds
from gpusvm.inputs import matrix as rows

ESTIMATORS = ["SVC", "SVR", "OneClassSVM", "LSSVMClassifier", "LSSVMRegressor", "LinearSVC"]
every_estimator = pytest.mark.parametrize("name", ESTIMATORS)
two_families = pytest.mark.parametrize("name", ["SVC", "LSSVMRegressor"])

# Small whole numbers, which every dtype holds exactly.
X, y = blobs(45, classes=3, separation=2.5)
X = np.clip(np.round(2 * X + 4), 0, None)


def make(name, **parameters):
    return getattr(gpusvm, name)(**{"tol": 1e-5, **parameters})


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def assert_same_scores(got, name, data=X):
    # Two fits that stop at different points within tol differ by a small multiple of it.
    assert_allclose(to_host(got), scores(make(name).fit(data, y), data), atol=2e-3)


def fitted_arrays(model):
    names = ("dual_coef_", "intercept_", "support_", "support_vectors_", "coef_", "classes_")
    return {name: getattr(model, name) for name in names if hasattr(model, name)}


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def unaligned(values):
    copy = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def pandas_frame(values, dtypes=None):
    frame = pytest.importorskip("pandas").DataFrame(values, columns=list("abcd"))
    frame.index = np.linspace(9, 1, len(frame))
    return frame.astype(dtypes or {})


HOST_FORMS = {
    "list": lambda X: X.tolist(),
    "tuples": lambda X: tuple(map(tuple, X)),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda X: X.astype(">f8"),
    "object": lambda X: X.astype(object),
    "masked": np.ma.masked_invalid,
    "matrix": lambda X: X.view(np.matrix),
    "pandas": pandas_frame,
    "pandas-mixed": lambda X: pandas_frame(X, {"a": "int8", "b": "Int64", "c": "Float32"}),
    "polars": lambda X: pytest.importorskip("polars").DataFrame(X),
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(rows.InputMatrix, "_chunk_rows", lambda self, size: max(700 // size, 1))


@two_families
@pytest.mark.parametrize("form", HOST_FORMS)
def test_host_forms(name, form, small_chunks):
    given = HOST_FORMS[form](X)
    got = scores(make(name, gamma="scale").fit(given, y), given)
    assert type(got) is np.ndarray and got.dtype == np.float64
    assert_allclose(got, scores(make(name, gamma="scale").fit(X, y), X), atol=1e-9)


@every_estimator
def test_results_and_attributes_stay_with_the_input(name, put):
    given = put(X)
    model = make(name).fit(given, put(y), sample_weight=put(np.ones(len(y))))
    results = {"scores": scores(model, given), "predict": model.predict(given)}
    for what, value in (results | fitted_arrays(model)).items():
        assert type(value) is type(given) and value.device == given.device, what
    assert_same_scores(results["scores"], name)
    assert_array_equal(to_host(given), X)


@every_estimator
def test_fit_on_one_backend_and_predict_on_another(name, put, small_chunks):
    assert_same_scores(scores(make(name).fit(X, y), put(X)), name)
    back = scores(make(name).fit(put(X), y), X)
    assert type(back) is np.ndarray
    assert_same_scores(back, name)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "bool", "float16", "float32"])
def test_dtypes(put, xp, dtype):
    if not hasattr(xp, dtype):
        pytest.skip(f"{xp.__name__} has no {dtype}")
    data = (X > 4 if dtype == "bool" else X).astype(dtype)
    got = to_host(make("SVC").fit(put(data), y).decision_function(put(data)))
    assert got.dtype == ("float32" if "float" in dtype else "float64")
    assert_same_scores(got, "SVC", data.astype(float))


def test_strided_device_arrays(put):
    given = put(np.repeat(X, 2, axis=0).T.copy()).T[::2, :]
    assert_same_scores(make("SVC").fit(given, y).decision_function(given), "SVC")


@pytest.mark.parametrize("name", ["SVR", "LSSVMRegressor"])
@pytest.mark.parametrize("x_dtype", ["float32", "float64"])
@pytest.mark.parametrize("y_dtype", ["float32", "float64"])
def test_a_regressor_answers_in_the_wider_dtype(put, name, x_dtype, y_dtype):
    given = put(X, dtype=x_dtype)
    got = make(name).fit(given, put(y, dtype=y_dtype)).predict(given)
    assert to_host(got).dtype == np.result_type(x_dtype, y_dtype)


def test_string_labels_beside_device_rows(put):
    names = np.array(["z", "a", "m"])
    model = make("SVC").fit(put(X), names[y].tolist())
    assert_array_equal(model.classes_, ["a", "m", "z"])
    assert_array_equal(model.predict(put(X)), names[make("SVC").fit(X, y).predict(X)])
    assert model.score(put(X), names[y]) == make("SVC").fit(X, y).score(X, y)


@two_families
def test_score_takes_device_arrays(put, name):
    model, weight = make(name).fit(X, y), np.linspace(1, 2, len(y))
    got = model.score(put(X), put(y), sample_weight=put(weight))
    assert got == pytest.approx(model.score(X, y, sample_weight=weight))


@every_estimator
def test_a_device_without_float64(name):
    xp = pytest.importorskip("array_api_strict")
    given = xp.asarray(X.astype("float32"), device=xp.Device("no_float64"))
    model = make(name).fit(given, y)
    for value in (scores(model, given), model.predict(given), *fitted_arrays(model).values()):
        assert value.device == given.device
    assert_same_scores(scores(model, given), name)


def bridged(library, device, values, dtype):
    module = pytest.importorskip(library)
    if library == "torch":
        if device == "cuda" and not module.cuda.is_available():
            pytest.skip("PyTorch has no CUDA device")
        return module.tensor(values, dtype=getattr(module, dtype), device=device)
    if device == "cuda" and module.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA device")
    return module.numpy.asarray(values, dtype=dtype, device=module.devices(device)[0])


libraries = pytest.mark.parametrize("library", ["torch", "jax"])
places = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@libraries
@places
@every_estimator
def test_torch_and_jax(library, device, name):
    given = bridged(library, device, X, "float32")
    model = make(name).fit(given, bridged(library, device, y, "int32"))
    for value in (scores(model, given), model.predict(given), *fitted_arrays(model).values()):
        assert type(value) is type(given) and value.device == given.device
    assert_same_scores(scores(model, given), name)


@libraries
@places
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_narrow_torch_and_jax_dtypes(library, device, dtype, small_chunks):
    given = bridged(library, device, X, dtype)
    model = make("SVC", gamma="median").fit(given, bridged(library, device, y, dtype))
    want = make("SVC", gamma="median").fit(X, y).decision_function(X)
    assert_allclose(to_host(model.decision_function(given)), want, atol=2e-3)


@places
def test_tensors_that_require_gradients(device):
    leaf = bridged("torch", device, X.T, "float64").requires_grad_()
    given = (leaf * 1).T
    got = make("SVC").fit(given, y, sample_weight=given[:, 0] * 0 + 1).decision_function(given)
    assert not got.requires_grad and leaf.requires_grad
    assert_same_scores(got, "SVC")


@pytest.mark.gpu
def test_work_follows_the_current_torch_stream():
    given, torch = bridged("torch", "cuda", X, "float32"), sys.modules["torch"]
    model, stream = make("SVC").fit(given, y), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        late, slow = torch.zeros_like(given), torch.ones(4096, 4096, device="cuda")
        late += given * (slow @ slow @ slow)[0, 0].sign()
        assert_same_scores(model.decision_function(late).cpu(), "SVC")


@libraries
def test_cpu_tensors_are_not_copied(library):
    given = bridged(library, "cpu", X, "float32")
    assert np.shares_memory(rows.InputMatrix(given).whole(), to_host(given))


def test_jax_copies_a_result_itself(monkeypatch):
    """``from_dlpack(copy=True)`` crashes on a GPU, and a mere view would outlive its memory."""
    jnp = pytest.importorskip("jax.numpy")
    view = bridged("jax", "cpu", X, "float32")
    monkeypatch.setattr(jnp, "from_dlpack", lambda values: view)
    result = kinds.unwrap(view)[1]._from_gpu(None)
    assert result.unsafe_buffer_pointer() != view.unsafe_buffer_pointer()
    assert_array_equal(result, X)


def test_labels_that_jax_would_truncate_stay_numpy():
    given, labels = bridged("jax", "cpu", X, "float32"), y + 2**40
    model = make("SVC").fit(given, labels)
    assert_array_equal(to_host(model.classes_), np.unique(labels))
    assert_array_equal(to_host(model.predict(given)), make("SVC").fit(X, labels).predict(X))


def test_arrays_without_readable_values_are_refused():
    model = make("SVC").fit(X, y)
    with pytest.raises(TypeError, match="outside jit"):
        pytest.importorskip("jax").jit(model.predict)(X)
    with pytest.raises(TypeError, match="layout"):
        model.predict(bridged("torch", "cpu", X, "float32").to_sparse())


def scrambled(X):
    """Unsorted, with each entry split in two, and flags that claim otherwise."""
    n, d = X.shape
    indices = np.tile(np.arange(d)[::-1], 2 * n)
    matrix = sp.csr_array((np.tile(X[:, ::-1] / 2, 2).ravel(), indices, np.arange(n + 1) * 2 * d))
    matrix.has_canonical_format = True
    return matrix


def wide_indices(X):
    matrix = sp.csr_array(X)
    matrix.indices, matrix.indptr = matrix.indices.astype("int64"), matrix.indptr.astype("int64")
    return matrix


def with_spare_room(X):
    matrix = sp.csr_matrix(X)
    matrix.data, matrix.indices = np.r_[matrix.data, np.nan], np.r_[matrix.indices, 99]
    return matrix


SPARSE_FORMS = {
    **{name: getattr(sp, f"{name}_array") for name in ("csr", "csc", "coo", "lil", "dok", "dia")},
    "bsr": lambda X: sp.bsr_matrix(X, blocksize=(3, 2)),
    "integers": lambda X: sp.csr_matrix(X.astype("int8")),
    "coo-duplicates": lambda X: scrambled(X).tocoo(),
    "csc-duplicates": lambda X: scrambled(X.T).T,
    "scrambled": scrambled,
    "int64": wide_indices,
    "spare-room": with_spare_room,
}


@pytest.mark.parametrize("name", ["SVC", "LinearSVC"])
@pytest.mark.parametrize("form", SPARSE_FORMS)
def test_sparse_forms_are_read_and_left_alone(name, form, small_chunks):
    given = SPARSE_FORMS[form](X)
    before = pickle.dumps(given)
    assert_same_scores(scores(make(name).fit(given, y), given), name)
    assert pickle.dumps(given) == before


@pytest.mark.parametrize("form", ["csr", "csc", "scrambled"])
def test_sparse_on_the_device(put, form, small_chunks):
    given = put(scrambled(X) if form == "scrambled" else sp.csr_matrix(X))
    given = given.tocsc() if form == "csc" else given
    before = to_host(given.indices).copy()
    model = make("SVC").fit(given, y)
    for query in (given, put(X)):
        got = model.decision_function(query)
        assert type(got) is type(put(X))
        assert_same_scores(got, "SVC")
    assert_array_equal(to_host(given.indices), before)
    assert_array_equal(to_dense(model.support_vectors_), X[to_host(model.support_)])


@every_estimator
def test_a_sparse_model_predicts_on_every_backend(put, name):
    assert_same_scores(scores(make(name).fit(sp.csr_matrix(X), y), put(X)), name)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(
    "part,at,value",
    [
        ("indices", 3, 45),
        ("indices", 0, -1),
        ("indptr", 0, 1),
        ("indptr", 2, 0),
        ("indptr", -1, 999),
    ],
)
def test_corrupt_index_arrays_are_refused(put, layout, part, at, value):
    given = getattr(put(sp.csr_matrix(X)), f"to{layout}")()
    getattr(given, part)[at] = value
    for call in (lambda: make("SVC").fit(given, y), lambda: make("SVC").fit(X, y).predict(given)):
        with pytest.raises(ValueError, match="X is corrupt"):
            call()


@pytest.mark.parametrize(
    "form,part",
    [("csr", "data"), ("csr", "indptr"), ("coo", "data"), ("bsr", "indices"), ("dia", "offsets")],
)
def test_sparse_parts_of_unequal_length_are_refused(form, part):
    given = SPARSE_FORMS[form](X)
    setattr(given, part, getattr(given, part)[:-1])
    with pytest.raises(ValueError, match="X is corrupt"):
        make("SVC").fit(given, y)


@pytest.mark.parametrize("form", ["mapped", "strided", "uint8", "bfloat16", "pandas"])
def test_prediction_memory_does_not_grow_with_the_batch(form, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_backend(), "chunk_bytes", 1 << 18)
    model = make("SVC").fit(np.tile(X, 50), y)
    big = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", "float32", (20_000, 200))
    big[:] = np.tile(X, (445, 50))[:20_000]
    given = {
        "mapped": lambda: big,
        "strided": lambda: big[::-1],
        "uint8": lambda: big.astype("uint8"),
        "bfloat16": lambda: big.astype(pytest.importorskip("ml_dtypes").bfloat16),
        "pandas": lambda: pytest.importorskip("pandas").DataFrame(big),
    }[form]()
    model.predict(given[:2])  # the first call may import modules
    tracemalloc.start()
    labels = model.predict(given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.size / 2  # even a mask of one byte a value would be twice this
    assert_array_equal(labels, model.predict(np.array(given, dtype="float64")))


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    if not module.cuda.is_available():
        pytest.skip("no CUDA device")
    return module


@pytest.mark.gpu
@two_families
@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix])
def test_host_arrays_computed_on_a_gpu(cupy, name, form, small_chunks):
    model = make(name, device="cuda").fit(form(X), y)
    for value in (scores(model, form(X)), model.predict(form(X)), model.intercept_):
        assert isinstance(value, np.ndarray | np.generic)
    assert_same_scores(scores(model, form(X)), name)


def test_device_arrays_computed_on_the_host(put, small_chunks):
    model = make("SVC", device="cpu").fit(put(X), y)
    for value in (model.decision_function(put(X)), model.predict(put(X)), model.intercept_):
        assert type(value) is type(put(X))
    assert_same_scores(model.decision_function(put(X)), "SVC")


@pytest.mark.gpu
@every_estimator
def test_rows_on_a_gpu_never_reach_the_host(cupy, name):
    if not cupy.__version__.endswith("cudasim"):
        pytest.skip("only the simulator counts transfers")
    import cudasim

    given = cupy.asarray(np.tile(X, 200))
    with cudasim.count() as fitting:
        model = make(name, tol=1e-3).fit(given, y)
    assert fitting.to_host_bytes < given.nbytes / 4
    model.predict(given)
    with cudasim.count() as predicting:
        model.predict(given)
    # The one wait is for the answer to whether every value is finite.
    assert predicting.syncs == 1 and predicting.to_host_bytes <= 8 and predicting.to_device == 0


@pytest.mark.gpu
def test_a_gpu_that_does_not_exist(cupy):
    with pytest.raises(ValueError, match="no CUDA device 99"):
        make("SVC", device="cuda:99").fit(X, y)


WITHOUT_OTHER_LIBRARIES = """
import pickle, sys

class Refuse:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("cupy", "cupyx", "torch", "jax", "array_api_strict"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Refuse())
import numpy as np
X, y, pairs = pickle.load(sys.stdin.buffer)
for model, want in pairs:
    assert isinstance(model.intercept_, np.ndarray | np.generic | float)
    got = getattr(model, "decision_function", model.predict)(X)
    np.testing.assert_allclose(got, want, atol=1e-3)
try:
    model.set_params(device="cuda").fit(X, y)
except RuntimeError as error:
    print(error)
"""


def test_pickles_open_where_only_numpy_exists():
    inputs = []
    for library in ("cupy", "torch", "jax.numpy", "array_api_strict"):
        try:
            inputs.append(__import__(library, fromlist=["asarray"]).asarray(X.astype("float32")))
        except (ImportError, RuntimeError):
            continue
    models = [(make(name).fit(given, y), given) for name in ESTIMATORS for given in inputs]
    payload = pickle.dumps(
        (X, y, [(model, to_host(scores(model, given))) for model, given in models])
    )
    child = subprocess.run(
        [sys.executable, "-c", WITHOUT_OTHER_LIBRARIES], input=payload, capture_output=True
    )
    assert child.returncode == 0, child.stderr.decode()
    assert "needs CuPy" in child.stdout.decode()


WITH_DISPATCH = """
import importlib, sys
import numpy as np, sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from helpers import blobs, to_device, to_host
from gpusvm import SVC

sklearn.set_config(array_api_dispatch=True)
X, y = blobs(45, classes=3, separation=3)
given, labels = (to_device(values, importlib.import_module(sys.argv[1])) for values in (X, y))
for wrapper in (
    make_pipeline(StandardScaler(), SVC()),
    GridSearchCV(SVC(), {"C": [0.01, 1]}, cv=2, scoring="accuracy", error_score="raise"),
    CalibratedClassifierCV(SVC(), method="temperature", cv=2),
):
    got = wrapper.fit(given, labels).predict(given)
    assert type(got) is type(given) and got.device == given.device, wrapper
    assert (to_host(got) == wrapper.fit(X, y).predict(X)).all(), wrapper
"""


def test_scikit_learn_passes_device_arrays_along_with_dispatch(xp):
    pytest.importorskip("sklearn", minversion="1.9")
    if xp is np:
        pytest.skip("NumPy needs no dispatch")
    # SciPy reads this variable as it is imported, so the test needs a process of its own.
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    environment = os.environ | {"SCIPY_ARRAY_API": "1", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", WITH_DISPATCH, xp.__name__], env=environment, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [OneVsRestClassifier, CalibratedClassifierCV])
def test_wrappers_that_need_host_arrays_can_still_compute_on_a_gpu(cupy, wrap):
    got = wrap(make("SVC", device="cuda")).fit(X, y).predict(X)
    assert_array_equal(got, wrap(make("SVC")).fit(X, y).predict(X))


def test_importing_the_package_loads_nothing_heavy():
    code = (
        "import sys, gpusvm; assert 'numpy' not in sys.modules; gpusvm.kernel_matrix([[1.0]]);"
        "assert not {'sklearn', 'cupy', 'torch', 'jax', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
