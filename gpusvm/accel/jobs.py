"""gpusvm's fits and predictions, from and to the arrays of scikit-learn's compiled modules.

scikit-learn has checked the parameters and rows by now, and has numbered the classes from zero. A
ValueError here hands the job back to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import sklearn

from ..backends.protocol import Backend, Kernel
from ..inputs.arrays import to_numpy
from ..inputs.checks import check_finite
from ..inputs.matrix import InputMatrix
from ..models.fitted import FittedModel, model_on_host
from ..models.kernel import KernelModel
from ..models.precision import Rule, Values
from ..solvers.smo import SmoSettings
from ..training.data import TrainingData
from ..training.forms import FORMS, SvmSettings
from ..training.svm import train_svm

Options = dict[str, Any]
_FORMS = list(FORMS)  # in the order of LIBSVM's `svm_type`


def _kernel(options: Options) -> Kernel:
    name, gamma = options["kernel"], float(options["gamma"])
    if name in ("linear", "precomputed"):
        return Kernel(name)
    if not 0 < gamma < np.inf:  # as "scale" gives if the rows' variance overflows
        raise ValueError("gamma is not a positive number.")
    return Kernel(name, gamma, int(options["degree"]), float(options["coef0"]))


def _training_data(
    rows: InputMatrix, y: np.ndarray, weight: np.ndarray, class_weight: np.ndarray
) -> TrainingData:
    """No `weight` means ones, and no `class_weight` that y holds targets."""
    if weight.ndim != 1 or not weight.max(initial=not len(weight)) > 0:
        raise ValueError("sample_weight is not a vector with a positive entry.")
    check_finite(weight, "sample_weight")
    check_finite(y, "y")
    data = TrainingData(rows, y, None if (weight == 1).all() else np.maximum(weight, 0.0))
    if not len(class_weight):
        return data
    factors = None if (class_weight == 1).all() else dict(enumerate(class_weight.tolist()))
    classes = np.arange(len(class_weight))
    return replace(data, y=y.astype(np.int64), classes=classes, class_weight=factors)


def _kernel_fit(X: Any, y: np.ndarray, options: Options, backend: Backend) -> tuple[Any, ...]:
    """The results in the order of the dense function."""
    form, kernel = _FORMS[options["svm_type"]], _kernel(options)
    rows = InputMatrix(X, training=True, kernel=kernel.name, backend=backend)
    if len(y) != rows.shape[0]:  # a kernel function may return any shape
        raise ValueError("The kernel matrix does not have a row for each sample.")
    data = replace(
        _training_data(rows, y, options["sample_weight"], options["class_weight"]),
        is_kernel_matrix=kernel.name == "precomputed",
    )
    if form == "nu_svc":  # scikit-learn's NuSVC ignores it
        data = replace(data, class_weight=None)
    elif form == "one_class":
        data = replace(data, y=None)
    smo = SmoSettings(
        max_iter=int(options["max_iter"]),
        shrinking=bool(options["shrinking"]),
        cache_bytes=int(min(options["cache_size"] * 2**20, 2**62)),
    )
    numbers: Any = {name: float(options[name]) for name in ("C", "nu", "epsilon", "tol")}
    seed = int(options["random_seed"]) if options["probability"] else None
    settings = SvmSettings(form, kernel, smo=smo, calibration_seed=seed, **numbers)
    # scikit-learn holds out whole rows. Weights taken as counts would put one in several folds.
    fitted = train_svm(data, settings._replace(weights_count_rows=False))

    model: Any = model_on_host(fitted.model)
    counts = [len(model.coef)] * 2 if model.segments is None else np.diff(model.segments)
    slopes, offsets = np.empty((2, 0)) if fitted.platt is None else fitted.platt
    return (
        model.indices.astype(np.int32),
        np.empty((0, 0)) if model.vectors is None else model.vectors,
        np.array(counts, np.int32),
        np.array(model.coef.T, np.float64, order="C"),
        np.array(model.intercept, np.float64),
        slopes.copy(),
        offsets.copy(),
        fitted.details["fit_status"],
        np.minimum(np.atleast_1d(fitted.details["n_iter"]), 2**31 - 1).astype(np.int32),
    )


def dense_fit(X: np.ndarray, y: np.ndarray, options: Options, backend: Backend) -> tuple[Any, ...]:
    support, vectors, *rest = _kernel_fit(X, y, options, backend)
    return support, X[support] if vectors.shape[1] else vectors, *rest


def sparse_fit(
    parts: Sequence[np.ndarray], n_features: int, y: np.ndarray, options: Options, backend: Backend
) -> tuple[Any, ...]:
    as_array = sklearn.get_config().get("sparse_interface") == "sparray"
    X = (scipy.sparse.csr_array if as_array else scipy.sparse.csr_matrix)(
        tuple(parts), shape=(len(y), n_features)
    )
    support, _, counts, coef, intercept, *rest = _kernel_fit(X, y, options, backend)
    vectors = X[support]
    vectors.sum_duplicates()
    return support, vectors, coef.ravel(), intercept, counts, *rest


def dense_answer(
    method: str, X: Any, model: Sequence[Any], options: Options, backend: Backend
) -> np.ndarray:
    support, vectors, counts, coef, intercept, slopes, offsets = model
    kernel, estimator = _kernel(options), FORMS[_FORMS[options["svm_type"]]]
    rows = InputMatrix(X, kernel=kernel.name, backend=backend)
    k, n_vectors, classifies = len(counts), len(support), options["svm_type"] < 2
    n_pairs = k * (k - 1) // 2
    # Users may have assigned any of these, and compiled code trusts their shapes.
    if kernel.name == "precomputed":
        vectors, fits = None, ((support >= 0) & (support < rows.shape[1])).all()
    else:
        fits = vectors.shape == (n_vectors, rows.shape[1])
    fits = fits and coef.shape == (k - 1, n_vectors) and intercept.shape == (n_pairs,)
    fits = fits and (not classifies or (counts.min() >= 0 and counts.sum() == n_vectors))
    if not fits or (method == "predict_proba" and not len(slopes) == len(offsets) == n_pairs):
        raise ValueError("The estimator's attributes do not fit each other.")

    segments = np.cumsum([0, *counts], dtype=np.int64) if classifies else None
    coef, support = np.ascontiguousarray(coef.T), support.astype(np.int64)
    fitted = FittedModel(
        estimator,
        KernelModel(kernel, vectors, coef, intercept, segments, support),
        np.arange(k) if classifies else None,
        platt=np.stack([slopes, offsets]) if method == "predict_proba" else None,
        couples_two=True,
    )
    labels = None
    rule: Rule = Values(flat=method == "predict")
    if method == "predict_proba":
        rule = fitted.probability_rule
    elif method == "predict" and fitted.labels is not None:
        labels, rule = fitted.labels.astype(np.float64), fitted.label_rule
    return rows.map(*fitted.answering(rule, backend, True, rows.shape[0]), labels)


def sparse_answer(
    method: str,
    X: Sequence[np.ndarray],
    vectors: Sequence[np.ndarray],
    model: Sequence[Any],
    options: Options,
    backend: Backend,
) -> np.ndarray:
    # The parts come without a width, and columns that are empty in both change no kernel value.
    width = 1 + int(max(X[1].max(initial=0), vectors[1].max(initial=0)))
    rows, stored = (
        scipy.sparse.csr_matrix(tuple(parts), shape=(len(parts[2]) - 1, width))
        for parts in (X, vectors)
    )
    if n_vectors := stored.shape[0]:
        stored = InputMatrix(stored).whole()  # checks and orders the indices
    coef, intercept, counts, *platt = model
    coef = coef.reshape(len(counts) - 1, n_vectors)
    dense_form = np.arange(n_vectors), stored, counts, coef, intercept, *platt
    return dense_answer(method, rows, dense_form, options, backend)


def linear_fit(backend: Backend, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
    from ..training.linear import LIBLINEAR_SOLVERS, train_linear

    X, y, _, solver_type, tol, bias, C, class_weight, max_iter, seed, epsilon, weight = arguments
    if epsilon < 0:
        raise ValueError("epsilon is negative.")
    settings = replace(
        LIBLINEAR_SOLVERS[solver_type],
        C=float(C),
        epsilon=float(epsilon),
        tol=float(tol),
        max_iter=int(max_iter),
        bias=max(float(bias), 0.0),
        seed=int(seed),
    )
    rows = InputMatrix(X, training=True, backend=backend)
    fitted = train_linear(_training_data(rows, y, weight, class_weight), settings)
    model: Any = fitted.model
    weights = to_numpy(model.weights)
    if bias > 0:
        weights = np.vstack([weights, to_numpy(model.intercept) / bias])
    if settings.loss == "crammer_singer" and len(class_weight) == 2:
        weights = weights * [-0.5, 0.5]  # scikit-learn takes the difference of two classes'
    # scikit-learn warns if and only if a count reaches `max_iter`.
    steps, converged = fitted.history["n_iter"], fitted.history["converged"]
    steps = np.where(converged, np.minimum(steps, max(max_iter - 1, 0)), max_iter)
    return np.asfortranarray(weights.T), steps.astype(np.int32)
