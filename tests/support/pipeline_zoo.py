"""Fitted Pipelines with every scaler and option, on columns of very different sizes."""

import functools

import numpy as np
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

import gpusvm

CLIPS = {"clip": True} if "clip" in MaxAbsScaler().get_params() else {}
HOSTILE_NAME = '*/ "}; #error é\n'


def _nested():
    inner = Pipeline([("robust", RobustScaler()), ("nothing", None)])
    tail = make_pipeline(MaxAbsScaler(), "passthrough", gpusvm.NuSVC(nu=0.3))
    return Pipeline([("skipped", "passthrough"), (HOSTILE_NAME, inner), ("tail", tail)])


PIPELINES = {
    "standard": lambda: make_pipeline(StandardScaler(), gpusvm.SVC()),
    "no-mean": lambda: make_pipeline(StandardScaler(with_mean=False), gpusvm.SVR()),
    "no-std": lambda: make_pipeline(StandardScaler(with_std=False), gpusvm.LSSVMClassifier()),
    "neither": lambda: make_pipeline(StandardScaler(with_mean=False, with_std=False), gpusvm.SVC()),
    "min-max": lambda: make_pipeline(MinMaxScaler((-1, 0.7)), gpusvm.SVC(probability=True)),
    "clipped": lambda: make_pipeline(MinMaxScaler(clip=True), gpusvm.SVC(kernel="chi2")),
    "max-abs": lambda: make_pipeline(MaxAbsScaler(**CLIPS), gpusvm.LogisticRegression()),
    "robust": lambda: make_pipeline(
        RobustScaler(quantile_range=(10, 80), unit_variance=True), gpusvm.OneClassSVM()
    ),
    "robust-halves": lambda: make_pipeline(
        RobustScaler(with_scaling=False), RobustScaler(with_centering=False), gpusvm.LinearSVC()
    ),
    "targets": lambda: make_pipeline(StandardScaler(), gpusvm.LSSVMRegressor()),
    "labels": lambda: make_pipeline(StandardScaler(), gpusvm.SVC()),
    "nested": _nested,
}


def raw_rows(dtype=np.float64):
    """Training rows, their classes, and other rows, some of them beyond the training range.

    One column is constant. Another holds timestamps, whose mean float32 rounds by a tenth of their
    spread, so an export agrees only if it rounds wherever scikit-learn does.
    """
    rng = np.random.default_rng(0)
    y = np.arange(150) % 3
    Z = rng.normal(size=(150, 3)) + 1.5 * np.eye(3)[y]
    Z[90:] *= 1.5
    X = np.column_stack([Z * [1e-3, 7, 500] + [0, -40, 1.7e9], np.full(150, 2.5)]).astype(dtype)
    return X[:90], y[:90], X[90:]


@functools.cache
def fitted_pipeline(name, dtype=np.float64):
    """The Pipeline, which must not be changed, and rows to predict."""
    X, y, Z = raw_rows(dtype)
    if name in ("targets", "labels"):
        y = np.column_stack([y == 0, y < 2]) * 1
    return PIPELINES[name]().fit(X, y), Z
