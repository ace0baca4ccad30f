"""The small members of the protocol give NumPy's answers on every backend."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import to_host
from numpy.testing import assert_allclose, assert_array_equal


@pytest.mark.parametrize("shape", [(5, 4, 1), (3001, 40, 1), (2000, 9, 11)])
def test_float32_rows_times_float64_weights_are_summed_in_float64(backend, put, shape):
    rng, (n, d, k) = np.random.default_rng(0), shape
    A, B = rng.normal(1e4, size=(n, d)).astype("float32"), rng.normal(size=(d, k))
    found = to_host(backend.times(put(A), put(B)))
    assert_allclose(found, A.astype(float) @ B, atol=1e-8, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [3, 9000, 270_000])
def test_only_values_that_are_not_finite_fail_the_check(backend, put, dtype, size):
    values = np.full(size, np.finfo(dtype).max, dtype)
    assert backend.all_finite(put(values))
    for value in (np.nan, np.inf):
        values[-1] = value
        assert not backend.all_finite(put(values))


@pytest.mark.parametrize(
    "indices,canonical",
    [([0, 2, 1], True), ([2, 0, 1], False), ([1, 1, 1], False), ([0, 3, 1], False), ([], True)],
)
def test_sparse_indices_must_rise_within_range(backend, put, indices, canonical):
    put(sp.eye(1))  # skips a backend without sparse matrices
    indptr = put([0, 2, 2, 3] if indices else [0, 0], dtype="int32")
    assert backend.is_canonical(put(indices, dtype="int32"), indptr, 3) is canonical


def test_a_strided_array_is_made_contiguous(backend, put):
    values = np.arange(12).reshape(3, 4)
    found = to_host(backend.contiguous(put(values).T, np.dtype("float32")))
    assert_array_equal(found, values.T.astype("float32"), strict=True)
