"""The public `save` and `load`."""

from __future__ import annotations

import warnings
from typing import Any

from ..formats.files import File, FormatError, name_of
from ..formats.models import format_of, read_model, write_model
from ..models.fitted import with_n_features
from .lookup import fitted_of
from .pipelines import rebuilt, samplers, with_steps


def save(
    model: Any, path: File, format: str | None = None, *, dtype: Any = None, name: str | None = None
) -> None:
    """Write a fitted estimator or Pipeline to a file.

    Parameters
    ----------
    model : fitted estimator
        One of gpusvm's, one that `from_sklearn` converts, or a Pipeline that ends in either. Its
        other steps may be scikit-learn's ``StandardScaler``, ``MinMaxScaler``, ``MaxAbsScaler``
        and ``RobustScaler``. A search stands for its best estimator.
    path : path or file object
        A path is replaced only once the whole model is written. A suffix of ``.gz`` or ``.bz2``
        compresses it.
    format : {"native", "libsvm", "liblinear", "onnx", "c"}, optional
        "native" holds the whole estimator. "libsvm" and "liblinear" are the text files of those
        tools, which hold no scalers. "onnx" and "c" are for prediction elsewhere, and cannot be
        loaded back. By default a suffix of ``.libsvm``, ``.liblinear``, ``.onnx`` or ``.c``
        decides, and any other name is "native".
    dtype : {numpy.float64, numpy.float32}, optional
        For "onnx" and "c", the type of rows and scores. By default, "onnx" has that of the
        training rows, and "c" has float64.
    name : str, optional
        For "c", the prefix of the public names. The default is "model".

    Raises
    ------
    ValueError
        If the format cannot hold the model. The message names what does not fit.

    Examples
    --------
    >>> import io, gpusvm
    >>> model = gpusvm.SVC().fit([[0.0], [1.0]], ["no", "yes"])
    >>> file = io.BytesIO()
    >>> gpusvm.save(model, file)
    >>> gpusvm.load(io.BytesIO(file.getvalue())).predict([[0.9]]).tolist()
    ['yes']
    """
    from .conversion import own_last_step  # it imports sklearn.svm, which `load` does without

    format = format_of(path) or "native" if format is None else format
    fitted = with_steps(fitted_of(own_last_step(model)), model)
    if format == "native" and (names := samplers(model)):
        warnings.warn(
            f"The file cannot hold the samplers {names}, and has 'passthrough' in their place. "
            "Predictions are the same, but a refit of the loaded Pipeline would not resample.",
            stacklevel=2,
        )
    write_model(fitted, path, format, dtype=dtype, name=name)


def load(path: File, *, n_features: int | None = None) -> Any:
    """Read a native, LIBSVM or LIBLINEAR model file as a fitted estimator.

    The file's content decides its format. Nothing in it is run as code.

    Parameters
    ----------
    path : path or file object
        A path that ends in ``.gz`` or ``.bz2`` is decompressed.
    n_features : int, optional
        LIBSVM and LIBLINEAR models take rows of any width, with absent features as zero. Give a
        count to have the width checked, and for `save` to export a model of that width.

    Returns
    -------
    estimator
        A Pipeline, if one was saved.

    Raises
    ------
    ValueError
        If the file is not a model, or is damaged. The message names the file and the cause.

    Examples
    --------
    >>> import io, gpusvm
    >>> text = "solver_type L2R_LR\\nnr_class 2\\nlabel 1 0\\nnr_feature 1\\nbias -1\\nw\\n2.5\\n"
    >>> gpusvm.load(io.StringIO(text)).predict([[1.0], [-1.0]]).tolist()
    [1, 0]
    """
    fitted, _ = read_model(path)
    if n_features is not None:
        fitted = with_n_features(fitted, n_features)
    try:
        return rebuilt(fitted)
    except ValueError as error:
        raise FormatError(str(error), name_of(path)) from error
