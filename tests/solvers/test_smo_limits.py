"""The dual solver at the limits of memory and of one library call."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpusvm import SVC
from gpusvm.solvers.smo import newton


def test_a_cache_larger_than_the_machine_is_cut_to_fit():
    """All kernel rows would take 90 GB."""
    X = np.random.default_rng(0).random((150_000, 70), dtype=np.float32)
    with pytest.warns(ConvergenceWarning):
        usual, huge = (
            SVC(cache_size=size, max_iter=20, shrinking=False).fit(X, X[:, 0] > 0.5)
            for size in (200, 1e9)
        )
    assert_array_equal(huge.dual_coef_, usual.dual_coef_)


@pytest.mark.parametrize("shape", [(0, 5), (3, 5), (200, 1), (200, 40)])
@pytest.mark.parametrize("size", [1.0, 1e9])
def test_the_hessian_is_factored_in_parts(shape, size):
    B = size * np.random.default_rng(0).normal(size=shape)
    hessian = newton._ProximalHessian(np.vstack([B, np.ones((2, shape[1]))]), call_work=1)
    rows = np.arange(len(B) + 2)
    hessian.root(rows > 0, 3.0)
    R = hessian.root(rows < len(B), 1.0)
    assert_array_equal(R, np.triu(R))
    # Singular values show the identity even where B'B would swamp it.
    expected = np.linalg.svd(np.vstack([B, np.eye(shape[1])]), compute_uv=False)
    assert_allclose(np.linalg.svd(R, compute_uv=False), expected, rtol=1e-5)
