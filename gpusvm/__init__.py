"""Fast support vector machines for NumPy, CuPy and every array-API library."""

from __future__ import annotations

import importlib
from typing import Any

# Each public name and its module. They load on first use, so importing the package is cheap.
_PUBLIC = {
    "SVC": "estimators.svc",
    "NuSVC": "estimators.svc",
    "SVMSearchCV": "search.cv",
    "SVR": "estimators.svr",
    "NuSVR": "estimators.svr",
    "OneClassSVM": "estimators.one_class",
    "LSSVMClassifier": "estimators.lssvm",
    "LSSVMRegressor": "estimators.lssvm",
    "load_data": "formats.rows",
    "load": "estimators.persistence",
    "save": "estimators.persistence",
    "from_sklearn": "estimators.conversion",
    "to_sklearn": "estimators.conversion",
    "compress": "estimators.compression",
    "LinearSVC": "estimators.linear_svm",
    "LinearSVR": "estimators.linear_svm",
    "LogisticRegression": "estimators.logistic",
    "l1_min_c": "estimators.linear_svm",
    "kernel_matmul": "estimators.pairwise",
    "kernel_matrix": "estimators.pairwise",
    "show_versions": "versions",
}

__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_PUBLIC[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
