"""Float64 products that problems on the same rows share, against NumPy."""

import numpy as np
import pytest
import scipy.sparse
from helpers import kernel_oracle, to_host
from numpy.testing import assert_allclose

from gpusvm.backends.protocol import Kernel
from gpusvm.solvers.smo import shared
from gpusvm.solvers.smo.plan import shares_entries


@pytest.mark.parametrize("form", ["dense", "float32", "sparse", "far"])
@pytest.mark.parametrize("name", ["rbf", "poly"])
def test_shared_products_are_each_problems_own(name, form, put, backend, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(70, 6)).astype(np.float32 if form == "float32" else np.float64)
    X[::2] += 1e5 * (form == "far")  # an expanded distance would have few digits left
    X = scipy.sparse.csr_matrix(X * (X > 0.5)) if form == "sparse" else X
    gamma = np.array([0.1, 0.3, 0.1, 0.2, 0.1, 0.3])
    n_rows, n_columns = np.array([[40, 40, 0, 25, 33, 1], [50, 7, 50, 50, 0, 44]])
    rows, columns = (np.sort(rng.integers(5, 70, (6, n), np.int32)) for n in (40, 50))
    weights, kernel = rng.normal(size=(6, 50)), Kernel(name, 0.1, 2, 1.0)
    monkeypatch.setattr(shared, "shares_entries", lambda _, entries, *rest: len(entries) > 1)
    monkeypatch.setattr(backend, "chunk_bytes", 32 * 25**2)  # three blocks

    with backend.activated():
        source = backend.dual_source(kernel, put(X), 0)
        products = shared.SharedProducts(source, kernel, put(X), backend)
        arguments = put(rows), n_rows, put(columns), n_columns, put(weights), gamma
        found = to_host(products.product(*arguments, precise=True))

    for p, (m, n) in enumerate(zip(n_rows, n_columns, strict=True)):
        K = kernel_oracle(X[rows[p, :m]], X[columns[p, :n]], name, gamma[p], 2, 1.0)
        assert_allclose(found[p, :m], K @ weights[p, :n], atol=1e-13 * K.max(initial=1), rtol=0)
        assert not found[p, m:].any()


def test_only_large_problems_on_the_same_rows_share():
    rbf, each = Kernel("rbf"), 3000 * 5000
    assert shares_entries(rbf, np.full(50, each), 6000, 768)
    assert not shares_entries(rbf, np.full(1, each), 6000, 768)
    assert not shares_entries(rbf, np.full(45, each // 100), 6000, 768)  # pairs of ten classes
    assert not shares_entries(rbf, np.full(50, 100 * 100), 100, 768)
    assert not shares_entries(Kernel("linear"), np.full(50, each), 6000, 768)
