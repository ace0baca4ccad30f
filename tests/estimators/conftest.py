"""What scikit-learn 1.6, which Colab has, needs for the tests that run its own checks."""

import os
from fnmatch import fnmatchcase

import pytest
import sklearn

IS_OLD = sklearn.__version__.startswith("1.6.")
SKIPPED = {
    "*check_array_api_input*array_api_strict*": "it sets the array API to 2023.12, for all tests",
    "test_scikit_learns_own_svm_tests_pass": "the expected failures are those of newer releases",
}

if IS_OLD:  # beside array-api-compat, it cannot import its estimator checks without this
    os.environ.setdefault("SCIPY_ARRAY_API", "1")


def pytest_collection_modifyitems(items):
    for item in items if IS_OLD else ():
        for pattern, reason in SKIPPED.items():
            if fnmatchcase(item.name, pattern):
                item.add_marker(pytest.mark.skip(reason=f"scikit-learn 1.6: {reason}"))
