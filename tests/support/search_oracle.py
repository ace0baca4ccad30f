"""GridSearchCV as the oracle of SVMSearchCV."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV

from gpusvm import SVMSearchCV


def assert_same_search(estimator, grid, X, y, params=None, put=None, atol=1e-4, **options):
    options, params = {"cv": 3} | options, params or {}
    theirs = GridSearchCV(estimator, grid, **options).fit(X, y, **params)
    given = (X, y) if put is None else (put(X), put(y))
    ours = SVMSearchCV(estimator, grid, **options).fit(*given, **params)

    assert list(ours.cv_results_) == list(theirs.cv_results_)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for key, expected in theirs.cv_results_.items():
        if key.startswith("param_"):
            assert_array_equal(ours.cv_results_[key].mask, expected.mask)
            assert ours.cv_results_[key].dtype == expected.dtype
        elif not key.startswith(("params", "rank")) and not key.endswith("time"):
            assert_allclose(ours.cv_results_[key], expected, atol=atol, err_msg=key)
    assert (ours.n_splits_, ours.multimetric_) == (theirs.n_splits_, theirs.multimetric_)
    assert getattr(ours, "best_params_", None) == getattr(theirs, "best_params_", None)
    if ours.refit:
        assert ours.score(*given) == pytest.approx(theirs.score(X, y), abs=atol)
    return ours
