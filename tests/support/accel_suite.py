"""A pytest plugin that runs scikit-learn's own tests under `gpusvm.accel`.

    pytest -p accel_suite --pyargs sklearn.tests.test_multiclass    (this folder on PYTHONPATH)

Their data is small, so `--accel-device` is "cpu" by default: "auto" would leave most of it alone.
"""

from fnmatch import fnmatchcase

import pytest

import gpusvm.accel

# Patterns over "module::test[parameters]"; brackets in a pattern match themselves.
EXCEPTIONS = {
    "test_svm::test_linear_svm_convergence_warnings*": "two of our steps solve its problem",
}


def pytest_addoption(parser):
    parser.addoption("--accel-device", default="cpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "thread_unsafe: used by scikit-learn's tests")
    gpusvm.accel.install(config.option.accel_device)


def pytest_collection_modifyitems(config, items):
    for item in items if config.option.accel_device != "auto" else ():
        name = f"{item.path.stem}::{item.name}"
        for pattern, reason in EXCEPTIONS.items():
            if fnmatchcase(name, pattern.replace("[", "[[]")):
                item.add_marker(pytest.mark.xfail(reason=reason))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(str(gpusvm.accel.report()))
