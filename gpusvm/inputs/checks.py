"""Refuses shapes, dtypes and values that no model can take, and names the cause."""

from __future__ import annotations

import math

import numpy as np

from ..backends import backend_of
from ..backends.protocol import Array
from ..backends.values import blocks


def check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"Expected 2D array for {name}, got {'1D' if shape else 'scalar'} array instead, of "
            f"shape {shape}. Reshape your data with reshape(-1, 1) if it has a single feature, or "
            "reshape(1, -1) if it is a single row."
        )
    if len(shape) > 2:
        raise ValueError(
            f"Found array with dim {len(shape)} for {name} (shape={shape}), while dim <= 2 is "
            "required. Flatten each sample into one row."
        )
    if 0 in shape:
        what = "feature(s)" if shape[0] else "sample(s)"
        raise ValueError(
            f"Found array with 0 {what} (shape={shape}) while a minimum of 1 is required. "
            f"{name} must not be empty."
        )


def check_finite(values: Array, name: str) -> None:
    """Refuse NaN and infinity in a contiguous float32 or float64 array of any backend."""
    backend = backend_of(values)
    if not backend.all_finite(values):
        xp = backend.xp
        with backend.activated():
            has_nan = any(xp.any(xp.isnan(block)) for block in blocks(values, xp))
        raise ValueError(
            f"Input {name} contains {'NaN' if has_nan else 'infinity or a value too large'}. "
            "Every value must be finite: impute or drop the rows concerned."
        )


def check_not_negative(values: Array, name: str) -> None:
    backend = backend_of(values)
    with backend.activated():
        lowest = float(backend.xp.min(values)) if math.prod(values.shape) else 0.0
    if lowest < 0:
        raise ValueError(
            f"Negative values in data passed as {name} (down to {lowest:g}): the chi2 kernel is "
            "defined only for values of 0 and above, such as counts. Rescale, or change kernel."
        )


def check_real(dtype: np.dtype, name: str) -> None:
    if dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported: {name} has dtype {dtype}. Pass its real and imaginary "
            "parts as separate columns."
        )
    if dtype.kind in "mM" or dtype.type is np.void:
        raise TypeError(
            f"{name} has dtype {dtype}, which holds no plain numbers. Convert it to float."
        )


def host_floats(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """A C-contiguous, aligned array of `dtype`; `values` itself if it is one."""
    try:
        with np.errstate(over="ignore"):
            return np.require(values, dtype, ["C", "A", "E"])
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must hold only numbers, but: {error}") from None
