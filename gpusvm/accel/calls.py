"""Stand-ins for the compiled modules that ``sklearn.svm._base`` calls.

Each function takes the arguments of the one that it replaces, sizes the job and hands it to the
router. This runs for the smallest jobs too, so all conversion waits for `jobs`.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

from . import plan
from .ledger import ESTIMATORS  # the first five are in the order of LIBSVM's `svm_type`
from .router import Router

KERNELS = ("linear", "poly", "rbf", "sigmoid", "precomputed")
# The sparse functions take by position what the dense ones take by these names.
_KERNEL_OPTIONS = ("svm_type", "kernel", "degree", "gamma", "coef0")
_FIT_OPTIONS = (
    *(*_KERNEL_OPTIONS, "tol", "C", "class_weight", "sample_weight", "nu", "cache_size"),
    *("epsilon", "shrinking", "probability", "max_iter", "random_seed"),
)
_STATUS = -2  # the place of `fit_status` in what a fit returns
# By LIBLINEAR's solver type. The others are LogisticRegression's.
_LINEAR_ESTIMATORS = dict.fromkeys(range(1, 6), "LinearSVC") | dict.fromkeys(
    range(11, 14), "LinearSVR"
)


def stand_ins(base: Any, router: Router) -> dict[str, Any]:
    """What to put in the module ``sklearn.svm._base``, by name."""
    dense, sparse = dict(vars(base.libsvm)), dict(vars(base.libsvm_sparse))
    dense["fit"] = partial(_dense_fit, router, dense["fit"])
    name = "libsvm_sparse_train"
    sparse[name] = partial(_sparse_fit, router, sparse[name])
    for method in "predict", "decision_function", "predict_proba":
        dense[method] = partial(_dense_answer, router, dense[method], method)
        name = f"libsvm_sparse_{method}"
        sparse[name] = partial(_sparse_answer, router, sparse[name], method)
    linear = dict(vars(base.liblinear))
    linear["train_wrap"] = partial(_linear_fit, router, linear["train_wrap"])
    modules = {"libsvm": dense, "libsvm_sparse": sparse, "liblinear": linear}
    return {name: SimpleNamespace(**members) for name, members in modules.items()} | {
        "check_is_fitted": partial(_check_is_fitted, base.check_is_fitted),
        "column_or_1d": partial(_column_or_1d, base.column_or_1d, base.np.ndarray),
    }


# Sizing and counting add a few microseconds to a call, which a loop of tiny jobs would notice.
# These two win more than that back, by passing over checks whose answer is plain.


def _check_is_fitted(original: Any, estimator: Any, *more: Any, **options: Any) -> None:
    asks_more = more or options or hasattr(estimator, "__sklearn_is_fitted__")
    if asks_more or "support_" not in vars(estimator):
        original(estimator, *more, **options)


def _column_or_1d(original: Any, array_type: Any, y: Any, **options: Any) -> Any:
    is_ready = type(y) is array_type and y.ndim == 1 and y.flags.c_contiguous
    only_warns = options.keys() <= {"warn"}
    return y if is_ready and only_warns and y.dtype.kind in "biufU" else original(y, **options)


def _kernel_fit(
    router: Router, n_rows: int, width: float, options: dict[str, Any], ours: Any, theirs: Any
) -> Any:
    """`theirs` takes a limit of steps."""

    def briefly() -> Any:
        result = theirs(plan.SMALL_FIT_STEPS)
        return None if result[_STATUS] else result

    limit, size = options["max_iter"], plan.kernel_fit(n_rows, width)
    attempt = None if 0 <= limit <= plan.SMALL_FIT_STEPS else briefly
    estimator = ESTIMATORS[options["svm_type"]]
    return router.run(estimator, "fit", n_rows, size, ours, partial(theirs, limit), attempt)


def _dense_fit(router: Router, original: Any, X: Any, y: Any, **options: Any) -> Any:
    return _kernel_fit(
        router,
        len(X),
        0 if options["kernel"] == "precomputed" else X.shape[1],
        options,
        lambda jobs, backend: jobs.dense_fit(X, y, options, backend),
        lambda steps: original(X, y, **options | {"max_iter": steps}),
    )


def _sparse_fit(router: Router, original: Any, *arguments: Any) -> Any:
    n_features, *X, y = arguments[:5]
    options = dict(zip(_FIT_OPTIONS, arguments[5:], strict=True))
    options["kernel"] = KERNELS[options["kernel"]]
    return _kernel_fit(
        router,
        len(y),
        len(X[0]) / len(y),
        options,
        lambda jobs, backend: jobs.sparse_fit(X, n_features, y, options, backend),
        lambda steps: original(*arguments[:-2], steps, arguments[-1]),
    )


def _dense_answer(
    router: Router, original: Any, method: str, X: Any, *model: Any, **options: Any
) -> Any:
    n_vectors, width = len(model[0]), model[1].shape[-1]
    return router.run(
        ESTIMATORS[options["svm_type"]],
        method,
        len(X),
        plan.prediction(len(X), n_vectors, width, options["kernel"] in ("linear", "precomputed")),
        lambda jobs, backend: jobs.dense_answer(method, X, model, options, backend),
        lambda: original(X, *model, **options),
    )


def _sparse_answer(router: Router, original: Any, method: str, *arguments: Any) -> Any:
    X, vectors, model = arguments[:3], arguments[3:6], (*arguments[6:8], *arguments[-3:])
    options = dict(zip(_KERNEL_OPTIONS, arguments[8:13], strict=True))
    options["kernel"] = KERNELS[options["kernel"]]
    n_rows, n_vectors = len(X[2]) - 1, len(vectors[2]) - 1
    width = len(vectors[0]) / max(n_vectors, 1)
    return router.run(
        ESTIMATORS[options["svm_type"]],
        method,
        n_rows,
        plan.prediction(n_rows, n_vectors, width, options["kernel"] == "linear"),
        lambda jobs, backend: jobs.sparse_answer(method, X, vectors, model, options, backend),
        lambda: original(*arguments),
    )


def _linear_fit(router: Router, original: Any, *arguments: Any) -> Any:
    X, _, _, solver_type, _, _, C, class_weight = arguments[:8]
    if solver_type not in _LINEAR_ESTIMATORS:
        return original(*arguments)
    n_outputs = len(class_weight) if len(class_weight) > 2 else 1
    return router.run(
        _LINEAR_ESTIMATORS[solver_type],
        "fit",
        X.shape[0],
        plan.linear_fit(solver_type, C, X.shape, X.size, n_outputs),
        lambda jobs, backend: jobs.linear_fit(backend, *arguments),
        lambda: original(*arguments),
    )
