"""The public `from_sklearn` and `to_sklearn`.

scikit-learn has no public way to read the gamma that a fit used, or to build a fitted SVM. This is
the one module that touches its private attributes, and tests compare predictions both ways.
"""

from __future__ import annotations

import copy
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import sklearn.linear_model
import sklearn.svm
from sklearn.utils.validation import check_is_fitted

from ..backends import is_sparse
from ..backends.protocol import Kernel
from ..formats.libsvm import KERNELS
from ..inputs.arrays import fetched
from ..models.fitted import RULES, FittedModel, with_default_ties
from ..models.kernel import KernelModel
from ..models.linear import LinearModel
from .base import DETAILS
from .lookup import estimator_of, fitted_of, public_class
from .pipelines import last_step, with_last_step

COUNTERPARTS = {name: getattr(sklearn.svm, name) for name in RULES if hasattr(sklearn.svm, name)}
COUNTERPARTS["LogisticRegression"] = sklearn.linear_model.LogisticRegression
TRAINING_ROWS = "_BaseLibSVM__Xfit"
# With multi_class="multinomial", scikit-learn before 1.8 gives two classes the softmax of a value
# and its negative. That is the sigmoid of twice the value: this slope and offset.
TWO_CLASS_SOFTMAX = np.array([[2.0], [0.0]])


def _shared_parameters(parameters: dict[str, Any], kind: Any) -> dict[str, Any]:
    known = kind().get_params()
    return {
        key: value if callable(value) else copy.deepcopy(value)
        for key, value in parameters.items()
        if key in known and not (isinstance(value, str) and value == "deprecated")
    }


def _dense(values: Any) -> np.ndarray:
    return np.array(values.toarray() if is_sparse(values) else values, np.float64)


def from_sklearn(estimator: Any) -> Any:
    """Return a gpusvm estimator that predicts as a fitted scikit-learn one does.

    Parameters
    ----------
    estimator : fitted estimator
        Any estimator of ``sklearn.svm``, a ``LogisticRegression``, or a Pipeline that ends in one.
        A search stands for its best estimator. It is not changed, and the result shares no array
        with it.

    Returns
    -------
    estimator
        Of the gpusvm class of the same name, or a copy of the Pipeline that ends in it.

    Examples
    --------
    >>> import gpusvm, sklearn.svm
    >>> theirs = sklearn.svm.SVC().fit([[0.0], [1.0]], ["no", "yes"])
    >>> gpusvm.from_sklearn(theirs).predict([[0.9]]).tolist()
    ['yes']
    """
    return with_last_step(estimator, _converted(last_step(estimator)))


def _is_counterpart(estimator: Any) -> bool:
    """A subclass is none, as it may predict in some other way."""
    return type(estimator) is COUNTERPARTS.get(type(estimator).__name__)


def own_last_step(model: Any) -> Any:
    """The last step, converted if it is one of scikit-learn's."""
    return _converted(last) if _is_counterpart(last := last_step(model)) else last


def _converted(estimator: Any) -> Any:
    name = type(estimator).__name__
    if not _is_counterpart(estimator):
        raise TypeError(
            f"Cannot convert a {type(estimator).__module__}.{name}. Pass one of scikit-learn's own "
            f"{', '.join(COUNTERPARTS)}, or a Pipeline or a search that ends in one."
        )
    check_is_fitted(estimator)
    state = vars(estimator)
    parameters = _shared_parameters(estimator.get_params(), public_class(name))
    classes = estimator.classes_.copy() if "classes_" in state else None
    found: dict[str, Any] = {}
    if "support_" in state:
        model: Any = _kernel_model(estimator, classes)
        if classes is not None and len(estimator._probA):
            found["platt"] = np.stack([estimator._probA, estimator._probB])
    else:
        weights = np.atleast_2d(_dense(estimator.coef_)).T
        model = LinearModel(weights, estimator.intercept_ + np.zeros(weights.shape[1]))
    if name == "LogisticRegression":
        multi_class = state.get("multi_class")
        found["multinomial"] = multi_class != "ovr" and estimator.solver != "liblinear"
        if multi_class == "multinomial" and model.n_outputs == 1:
            found["sigmoids"] = TWO_CLASS_SOFTMAX.copy()
        if "C" not in parameters:
            parameters["C"] = 1 / estimator.alpha if estimator.alpha else np.inf
    names = state.get("feature_names_in_")
    fitted = FittedModel(
        name,
        model,
        classes,
        couples_two=True,
        n_features=state.get("n_features_in_"),
        feature_names=None if names is None else list(names),
        parameters=parameters,
        details={key: copy.copy(state[f"{key}_"]) for key in DETAILS if f"{key}_" in state},
        **found,
    )
    converted = estimator_of(fitted)
    if TRAINING_ROWS in state:
        converted._keep_kernel(state[TRAINING_ROWS])
    return converted


def _kernel_model(estimator: Any, classes: np.ndarray | None) -> KernelModel:
    name = "precomputed" if callable(estimator.kernel) else estimator.kernel
    kernel = Kernel(name, float(estimator._gamma), int(estimator.degree), float(estimator.coef0))
    n_vectors, segments = len(estimator.support_), None
    if classes is not None:
        segments = np.cumsum([0, *estimator.n_support_], dtype=np.int64)
        if len(segments) != len(classes) + 1:
            raise ValueError(
                "A class of this estimator had no weight, and scikit-learn's predictions from such "
                "a fit do not match its classes_. Refit it without that class's rows."
            )
    columns = 1 if classes is None else len(classes) - 1
    coef = _dense(estimator._dual_coef_).reshape(columns, n_vectors).T.copy()
    vectors = None
    if name != "precomputed" and not n_vectors:
        vectors = np.empty((0, estimator.n_features_in_))
        vectors = scipy.sparse.csr_matrix(vectors) if estimator._sparse else vectors
    elif name != "precomputed":
        vectors = estimator.support_vectors_.copy()
        if is_sparse(vectors):
            vectors.check_format()
            vectors.sum_duplicates()
        if vectors.shape != (n_vectors, estimator.n_features_in_):
            raise ValueError("support_vectors_ does not fit the rest: the estimator was altered.")
    rows = estimator.support_.astype(np.int64)
    return KernelModel(kernel, vectors, coef, _dense(estimator._intercept_), segments, rows)


def to_sklearn(
    model: Any, *, allow_other_ties: bool = False, allow_rough_probabilities: bool = False
) -> Any:
    """Return a scikit-learn estimator that predicts as a fitted gpusvm one does.

    Parameters
    ----------
    model : fitted estimator
        One with a counterpart in ``sklearn.svm``, a `LogisticRegression`, or a Pipeline that ends
        in one. A search stands for its best estimator. It is not changed, and the result shares no
        array with it.
    allow_other_ties : bool, default=False
        A model from a LIBSVM or LIBLINEAR file gives a tie to the class that the file lists first,
        and scikit-learn to the lowest. Where those differ, the model is refused unless this is set.
    allow_rough_probabilities : bool, default=False
        For two classes gpusvm and LIBSVM evaluate Platt's sigmoid, and scikit-learn iterates to
        within 0.005 of it. Such a model is refused unless this is set, or it came from there.
        A model with a temperature is converted to pairwise coupling, and warns unless this is set.

    Returns
    -------
    estimator
        Of the scikit-learn class of the same name, or a copy of the Pipeline that ends in it.

    Raises
    ------
    ValueError
        If labels, decision values or probabilities would change.

    Examples
    --------
    >>> import gpusvm
    >>> ours = gpusvm.SVC().fit([[0.0], [1.0]], ["no", "yes"])
    >>> gpusvm.to_sklearn(ours).predict([[0.9]]).tolist()
    ['yes']
    """
    if _is_counterpart(last := last_step(model)):
        check_is_fitted(last)
        return with_last_step(model, copy.deepcopy(last))
    fitted = with_default_ties(fitted_of(last, allow_callable=True))
    _check_convertible(fitted, allow_other_ties, allow_rough_probabilities)
    kind = COUNTERPARTS[fitted.estimator]
    parameters = _shared_parameters(fitted.parameters, kind)
    state = {f"{k}_": copy.copy(v) for k, v in fitted.details.items() if k in DETAILS[:4]}
    function = getattr(last, "_function", None)
    if function is None:
        state["n_features_in_"] = fitted.width
    if fitted.classes is not None:
        state["classes_"] = fitted.classes.copy()
    if fitted.feature_names is not None:
        state["feature_names_in_"] = np.array(fitted.feature_names, dtype=object)
    plain = fitted.model
    if isinstance(plain, LinearModel):
        state["coef_"] = _dense(plain.weights.T if "classes_" in state else plain.weights[:, 0])
        has_intercept = parameters["fit_intercept"] or plain.intercept.any()
        if fitted.estimator == "LogisticRegression":
            parameters = _logistic_parameters(fitted)
            has_intercept |= parameters.get("solver") != "liblinear"
        state["intercept_"] = _dense(plain.intercept) if has_intercept else 0.0
    else:
        assert isinstance(plain, KernelModel)
        if function is not None:
            state[TRAINING_ROWS] = copy.deepcopy(fetched(last._training_rows))
            fitted = replace(fitted, n_features=fitted.details["shape_fit"][0])
        state = _libsvm_state(fitted, plain) | state
        kernel = plain.kernel
        parameters |= {"kernel": function or kernel.name, "degree": kernel.degree}
        parameters["coef0"] = kernel.coef0
        if parameters["gamma"] == "median":
            parameters["gamma"] = kernel.gamma
        if not parameters.get("probability", True):
            del parameters["probability"]
    converted = kind(**parameters)
    vars(converted).update(state)
    return with_last_step(model, converted)


def _logistic_parameters(fitted: FittedModel) -> dict[str, Any]:
    """Logistic regression's options, as the installed scikit-learn spells them."""
    ours = public_class(fitted.estimator)().get_params() | fitted.parameters
    kind = COUNTERPARTS[fitted.estimator]
    parameters, theirs = _shared_parameters(ours, kind), kind().get_params()
    parameters.pop("penalty", None)
    parameters["dual"] = ours["dual"] != "auto" and ours["dual"]
    C = np.inf if ours["penalty"] is None else ours["C"]
    ratio = 0.0 if np.isinf(C) else {"l1": 1.0, "l2": 0.0}.get(ours["penalty"], ours["l1_ratio"])
    if theirs.get("penalty") == "l2":  # before 1.8
        penalty = "l2" if not ratio else "l1" if ratio == 1 else "elasticnet"
        parameters |= {"penalty": None, "C": 1.0} if np.isinf(C) else {"penalty": penalty}
        parameters["l1_ratio"] = ratio if penalty == "elasticnet" else None
    else:
        parameters |= {"C": C, "l1_ratio": ratio or 0.0}
    if "alpha" in theirs:  # since 1.10, which deprecates LIBLINEAR and its options
        parameters["alpha"] = 1 / C
        for name in "C", "dual", "intercept_scaling":
            parameters.pop(name, None)
    if parameters["solver"] != "liblinear" or fitted.multinomial or "alpha" in theirs:
        # Of scikit-learn's other solvers, only saga has an L1 penalty.
        parameters["solver"] = "saga" if ratio else ours["solver"].replace("liblinear", "lbfgs")

    is_one_vs_rest = fitted.model.n_outputs > 1 and not fitted.multinomial
    if is_one_vs_rest or fitted.sigmoids is not None:
        if "multi_class" not in theirs:
            what = "one-vs-rest" if is_one_vs_rest else "two-class multinomial"
            raise ValueError(
                f"scikit-learn {sklearn.__version__} has no {what} LogisticRegression, so the "
                "probabilities would change. Refit the model with the default solver."
            )
        parameters["multi_class"] = "ovr" if is_one_vs_rest else "multinomial"
    return parameters


def _check_convertible(fitted: FittedModel, allow_other_ties: bool, allow_rough: bool) -> None:
    model, name = fitted.model, fitted.estimator
    if name not in COUNTERPARTS:
        raise ValueError(f"scikit-learn has no {name}. Use save(..., format='onnx').")
    if fitted.other_rule or (fitted.rule == "regression" and model.n_outputs > 1):
        kind = fitted.other_rule or "multi-target"
        raise ValueError(
            f"scikit-learn's {name} cannot hold a {kind} model. Use save(..., format='onnx'), or "
            "fit each output alone and convert those."
        )
    if not isinstance(model, KernelModel | LinearModel):
        raise ValueError(
            "scikit-learn cannot hold Fourier features or a table. Use method='prune'."
        )
    if isinstance(model, KernelModel) and model.kernel.name not in KERNELS.values():
        raise ValueError(f"scikit-learn's {name} has no {model.kernel.name} kernel.")
    if fitted.classes is not None and len(fitted.classes) == 1:
        raise ValueError("scikit-learn cannot hold a classifier with one class.")
    if fitted.order is not None and not allow_other_ties:
        assert fitted.classes is not None
        raise ValueError(
            f"The model breaks ties in the order {fitted.classes[fitted.order].tolist()} and "
            "scikit-learn in ascending order, so some predictions would change. To accept that, "
            "pass allow_other_ties=True."
        )
    if fitted.temperature is not None and not allow_rough:
        warnings.warn(
            "scikit-learn's SVC has no temperature scaling, so the result gives the probabilities "
            "of calibration='coupling'. To accept that, pass allow_rough_probabilities=True.",
            stacklevel=3,
        )
    exact_sigmoid = fitted.platt is not None and not fitted.couples_two
    if exact_sigmoid and model.n_outputs == 1 and not allow_rough:
        raise ValueError(
            "scikit-learn approximates the probabilities of two classes, so they would move by up "
            "to 0.005. Labels and decision values stay the same. To accept that, pass "
            "allow_rough_probabilities=True."
        )


def _libsvm_state(fitted: FittedModel, model: KernelModel) -> dict[str, Any]:
    """The attributes that scikit-learn's own fit leaves."""
    n_vectors, n_columns = model.coef.shape
    # Dense vectors would refuse sparse rows, which a model from a text file is likely to get.
    from_text = fitted.n_features is None and model.vectors is not None
    sparse = is_sparse(model.vectors) or from_text
    coef: Any = np.array(model.coef.T, np.float64, order="C")
    if sparse:
        source = scipy.sparse.csr_matrix(model.vectors)
        vectors = _csr(source.data, source.indices, source.indptr, source.shape)
        # LIBSVM reads the entries as a dense table, so zeros are stored too.
        starts = np.arange(n_columns + 1) * n_vectors
        coef = _csr(coef.ravel(), np.tile(np.arange(n_vectors), n_columns), starts, coef.shape)
    else:
        vectors = np.empty((0, 0)) if model.vectors is None else _dense(model.vectors).copy("C")
    counts = [n_vectors] * 2 if model.segments is None else np.diff(model.segments)
    sign = -1.0 if model.segments is not None and len(counts) == 2 else 1.0
    rows = np.arange(n_vectors) if model.indices is None else model.indices
    slope, offset = np.empty((2, 0)) if fitted.platt is None else fitted.platt
    n_rows = fitted.width if model.vectors is None else int(rows.max(initial=0)) + 1
    state = {
        "_sparse": sparse,
        "_gamma": model.kernel.gamma,
        "_dual_coef_": coef,
        "_intercept_": _dense(model.intercept),
        "_n_support": np.array(counts, np.int32),
        "_probA": slope.copy(),
        "_probB": offset.copy(),
        "_effective_probability": fitted.platt is not None,
        "support_": rows.astype(np.int32),
        "support_vectors_": vectors,
        "dual_coef_": coef * sign,
        "intercept_": _dense(model.intercept) * sign,
        "fit_status_": 0,
        "shape_fit_": (n_rows, fitted.width),
    }
    if fitted.classes is not None:
        state["class_weight_"] = np.ones(len(counts))
    if fitted.rule == "one-class":
        state["offset_"] = -state["_intercept_"]
    return state


def _csr(values: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> Any:
    arrays = values.astype(np.float64), indices.astype(np.int32), indptr.astype(np.int32)
    return scipy.sparse.csr_matrix(arrays, shape=shape)
