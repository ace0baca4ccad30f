"""A pytest plugin that runs scikit-learn's own SVM tests on gpusvm's estimators.

    pytest -p sklearn_suite --pyargs sklearn.svm.tests     (with this folder on PYTHONPATH)

Tests listed in EXCEPTIONS are expected to fail, each for a private name, a deprecation warning, or
a difference that docs/scikit-learn.md lists.
"""

from fnmatch import fnmatchcase

import pytest
import sklearn.svm

import gpusvm

SWAPPED = [name for name in sklearn.svm.__all__ if name in gpusvm.__all__]

# Patterns over "module::test[parameters]"; brackets in a pattern match themselves.
EXCEPTIONS = {
    "test_svm::test_probability_raises_futurewarning[*": "deprecation warning",
    "test_svm::test_svc_nusvc_probA_probB_deprecated[*": "deprecation warning",
    "test_svm::test_bad_input[*": "difference: a dense fit predicts sparse rows",
    "test_svm::test_svr_errors": "difference: fit refuses a kernel matrix of the wrong shape",
    "test_svm::test_linear_svm_convergence_warnings[*": "difference: two steps solve its problem",
    "test_svm::test_tweak_params": "private name: _dual_coef_",
    "test_svm::test_svc_raises_error_internal_representation": "private name: _n_support",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "thread_unsafe: used by scikit-learn's tests")
    for name in SWAPPED:
        setattr(sklearn.svm, name, getattr(gpusvm, name))


def pytest_collection_modifyitems(items):
    for item in items:
        name = f"{item.path.stem}::{item.name}"
        for pattern, reason in EXCEPTIONS.items():
            if fnmatchcase(name, pattern.replace("[", "[[]")):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
