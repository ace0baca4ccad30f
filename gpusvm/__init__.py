"""Fast support vector machines for NumPy, CuPy and every array-API library."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .after_import import AfterImport as _AfterImport

if TYPE_CHECKING:  # what editors and type checkers see
    from . import plot as plot
    from .estimators.compression import compress as compress
    from .estimators.conversion import from_sklearn as from_sklearn
    from .estimators.conversion import to_sklearn as to_sklearn
    from .estimators.linear_svm import LinearSVC as LinearSVC
    from .estimators.linear_svm import LinearSVR as LinearSVR
    from .estimators.linear_svm import l1_min_c as l1_min_c
    from .estimators.logistic import LogisticRegression as LogisticRegression
    from .estimators.lssvm import LSSVMClassifier as LSSVMClassifier
    from .estimators.lssvm import LSSVMRegressor as LSSVMRegressor
    from .estimators.one_class import OneClassSVM as OneClassSVM
    from .estimators.pairwise import kernel_matmul as kernel_matmul
    from .estimators.pairwise import kernel_matrix as kernel_matrix
    from .estimators.persistence import load as load
    from .estimators.persistence import save as save
    from .estimators.svc import SVC as SVC
    from .estimators.svc import NuSVC as NuSVC
    from .estimators.svr import SVR as SVR
    from .estimators.svr import NuSVR as NuSVR
    from .formats.rows import load_data as load_data
    from .search.cv import SVMSearchCV as SVMSearchCV
    from .versions import show_versions as show_versions

    __version__: str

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


def _load(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name == "plot":
        return importlib.import_module(f"{__name__}.plot")
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_PUBLIC[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*_PUBLIC, "__version__"]


if not TYPE_CHECKING:  # a checker would take every misspelt name for Any
    __all__, __getattr__ = sorted(_PUBLIC), _load


def _join_threadpoolctl(_: object = None) -> None:
    importlib.import_module(f"{__name__}.thread_limit")


# A limit reaches only what is loaded, and may be set before any of the names above is.
if "threadpoolctl" in sys.modules:
    _join_threadpoolctl()
else:
    sys.meta_path.insert(0, _AfterImport({"threadpoolctl"}, _join_threadpoolctl))
