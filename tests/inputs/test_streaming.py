"""Large host input: bounded memory, the way through a GPU, progress, and threads."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import blobs, kernel_oracle, require_cuda, to_host
from numpy.testing import assert_allclose, assert_array_equal

from gpusvm import SVC, LogisticRegression, kernel_matrix
from gpusvm.backends import cpu_backend, select_backend
from gpusvm.inputs import matrix as rows

X, CODES = blobs(90, classes=3)
NAMES = np.array(["ant", "bee", "cicada"])[CODES]
Z = blobs(203, classes=3, seed=1)[0]
CHUNK_ROWS = 20


@pytest.fixture
def cupy():
    return require_cuda()


@pytest.fixture
def small_chunks(monkeypatch, request):
    monkeypatch.setattr(cpu_backend(), "chunk_bytes", CHUNK_ROWS * Z[0].nbytes)
    if request.node.get_closest_marker("gpu"):
        require_cuda()
        n_bytes = CHUNK_ROWS * Z[0].nbytes * rows._STREAM_SHARE
        monkeypatch.setattr(select_backend("cuda"), "chunk_bytes", n_bytes)


def mapped(values, folder):
    np.save(folder / "rows.npy", values)
    return np.load(folder / "rows.npy", mmap_mode="r")


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("method", ["predict", "decision_function"])
def test_a_memory_map_is_scored_in_memory_that_does_not_grow_with_it(
    monkeypatch, tmp_path, dtype, method
):
    monkeypatch.setattr(cpu_backend(), "chunk_bytes", 1 << 16)
    score = getattr(SVC().fit(X, CODES.astype(np.int8)), method)
    many = mapped(np.tile(np.abs(Z), (1000, 1)).astype(dtype), tmp_path)
    expected = np.concatenate([score(many[: len(Z)])] * 1000)
    tracemalloc.start()
    found = score(many)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - found.nbytes < 4 * len(many)
    assert_allclose(found, expected, atol=1e-5)


def test_prediction_shows_progress_on_request_when_there_are_several_chunks(small_chunks, capsys):
    model = SVC().fit(X, NAMES)
    quiet = model.predict(Z)
    model.set_params(verbose=True).predict(Z[: CHUNK_ROWS // 2])
    assert capsys.readouterr() == ("", "")
    assert_array_equal(model.predict(Z), quiet)
    assert "203/203" in capsys.readouterr().err


FORMS = {
    "float64": lambda folder: Z,
    "float32 map": lambda folder: mapped(Z.astype(np.float32), folder),
    "Fortran map": lambda folder: mapped(np.asfortranarray(Z), folder),
    "strided": lambda folder: np.repeat(Z, 2, axis=1)[::-1, ::2],
    "bytes": lambda folder: np.abs(Z).astype(np.uint8),
    "float16": lambda folder: Z.astype(np.float16),
    "big-endian": lambda folder: Z.astype(">f8"),
    "data frame": lambda folder: pd.DataFrame(Z).astype({0: "Float64"}),
    "sparse": lambda folder: scipy.sparse.csr_matrix(Z),
}


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_streamed_scores_equal_the_cpus(cupy, small_chunks, tmp_path, form):
    model, given = SVC(decision_function_shape="ovo").fit(X, NAMES), FORMS[form](tmp_path)
    values, labels = model.decision_function(given), model.predict(given)
    found = model.set_params(device="cuda").decision_function(given)
    assert (type(found), found.dtype) == (np.ndarray, values.dtype)
    assert_allclose(found, values, atol=1e-3 if values.dtype == np.float32 else 1e-8)
    assert_array_equal(model.predict(given), labels)


@pytest.mark.gpu
@pytest.mark.parametrize("n_rows", [21, 40, 61, 80, 81, 100, 161])
def test_every_count_of_chunks_comes_back_whole_and_in_order(cupy, small_chunks, n_rows):
    found = rows.InputMatrix(Z[:n_rows], "cuda").map(lambda chunk, backend: chunk[:, ::-1])
    assert_array_equal(found, Z[:n_rows, ::-1])


@pytest.mark.gpu
def test_kernel_matrices_stream_too(cupy, small_chunks):
    found = kernel_matrix(Z, X, gamma=0.5, device="cuda")
    assert_allclose(found, kernel_oracle(Z, X, gamma=0.5), atol=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("row", [0, 57, 202])
@pytest.mark.parametrize(
    "value,message", [(np.nan, "NaN"), (-np.inf, "infinity"), (-1, "Negative")]
)
def test_the_gpu_finds_bad_values_and_never_computes_with_them(
    cupy, small_chunks, row, value, message
):
    spoiled, seen, threads = np.abs(Z), [], set(threading.enumerate())
    spoiled[row, 3] = value
    given = spoiled.copy()

    def first_column(chunk, backend):
        seen.append(to_host(chunk))
        return chunk[:, 0]

    with pytest.raises(ValueError, match=message):
        rows.InputMatrix(given, "cuda", kernel="chi2").map(first_column)
    assert 0 <= np.concatenate(seen).min() <= np.concatenate(seen).max() < np.inf
    assert len(seen) <= row // CHUNK_ROWS + 2
    assert_array_equal(given, spoiled)
    assert set(threading.enumerate()) <= threads


@pytest.mark.gpu
def test_valid_rows_get_no_pass_on_the_host(cupy, small_chunks, monkeypatch):
    monkeypatch.setattr(cpu_backend(), "all_finite", lambda *_: pytest.fail("checked"))
    assert_array_equal(rows.InputMatrix(Z, "cuda").map(lambda chunk, backend: chunk[:, 0]), Z[:, 0])


@pytest.mark.gpu
def test_a_batch_larger_than_the_memory_allowed_is_scored(cupy, monkeypatch):
    monkeypatch.setattr(select_backend("cuda"), "chunk_bytes", 1 << 20)
    model, many = LogisticRegression().fit(X, CODES), np.tile(Z, (1300, 1))
    expected, pool = model.predict_proba(many), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + many.nbytes // 3)
    try:
        found = model.set_params(device="cuda").predict_proba(many)
    finally:
        pool.set_limit(size=0)
    assert_allclose(found, expected, atol=1e-12)


def test_threads_share_a_model_from_its_first_call(put, small_chunks):
    model, reference = (SVC(probability=True, random_state=0).fit(X, CODES) for _ in range(2))
    given, together = put(Z), threading.Barrier(6)
    to_host(given)  # the threads' streams do not wait for this one's upload
    methods = ["predict", "decision_function", "predict_proba"] * 2

    def call(method):
        together.wait()
        return to_host(getattr(model, method)(given))

    with ThreadPoolExecutor(6) as pool:
        for method, found in zip(methods, pool.map(call, methods), strict=True):
            assert_array_equal(found, to_host(getattr(reference, method)(given)))


@pytest.mark.gpu
def test_threads_stream_through_one_model_on_streams_of_their_own(cupy, small_chunks):
    model, together = SVC(decision_function_shape="ovo").fit(X, CODES), threading.Barrier(4)
    expected = model.decision_function(Z)
    model.set_params(device="cuda")

    def call(first):
        together.wait()
        with cupy.cuda.Stream(non_blocking=True):
            return model.decision_function(Z[first:])

    with ThreadPoolExecutor(4) as pool:
        for first, found in enumerate(pool.map(call, range(4))):
            assert_allclose(found, expected[first:], atol=1e-8)
