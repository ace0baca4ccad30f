"""Kernel matrices and their products, for arrays of any library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from ..backends import is_sparse, require_memory
from ..backends.protocol import KERNEL_NAMES, Array, Kernel, Matrix
from ..inputs.arrays import carries_gradient, detached, is_foreign
from ..inputs.matrix import InputMatrix
from ..training.gamma import resolve_gamma
from .parameters import DEVICE, GAMMA, Integer, Number, Options, check_parameters

_CONSTRAINTS = {
    "kernel": [Options(*(name for name in KERNEL_NAMES if name != "precomputed"))],
    "gamma": GAMMA,
    "degree": [Integer(0, 2**31 - 1)],
    "coef0": [Number()],
    "device": DEVICE,
}


def _operands(X: Any, Y: Any, kernel: str, device: str) -> tuple[InputMatrix, InputMatrix]:
    left = InputMatrix(X, device, kernel=kernel)
    if Y is None or Y is X:
        return left, left
    right = InputMatrix(Y, name="Y", kernel=kernel, backend=left.backend)
    if left.shape[1] != right.shape[1]:
        raise ValueError(
            f"X has {left.shape[1]} features and Y has {right.shape[1]}. A kernel compares rows "
            "of the same length."
        )
    return left, right


def _matrix(left: InputMatrix, right: InputMatrix, resolve: Callable[[Matrix], Kernel]) -> Array:
    backend, n, m = left.backend, left.shape[0], right.shape[0]
    require_memory(
        left.home,
        n * m * left.dtype.itemsize,
        f"A kernel matrix of {n:,} x {m:,} {left.dtype} values",
        "Use kernel_matmul, which never stores it, or pass fewer rows at a time.",
    )
    with left.kind.computing(backend):
        columns = right.whole()
        kernel, dtype = resolve(columns), getattr(backend.xp, left.dtype.name)
        if backend is left.home:
            return left.kind.restore(backend.kernel_block(kernel, left.whole(), columns, dtype))
        return left.map(lambda rows, _: backend.kernel_block(kernel, rows, columns, dtype), m)


def _product(
    left: InputMatrix, right: InputMatrix, V: Any, resolve: Callable[[Matrix], Kernel]
) -> Array:
    backend = left.backend
    V = detached(V) if is_sparse(V) or is_foreign(V) else np.asanyarray(V)
    is_vector = V.ndim == 1
    if V.ndim not in (1, 2) or V.shape[0] != right.shape[0]:
        raise ValueError(
            f"V has shape {tuple(V.shape)}, but needs an entry or a row for each of Y's "
            f"{right.shape[0]} rows."
        )
    with left.kind.computing(backend):
        if is_sparse(V):
            V = V.toarray()
        if is_vector:
            V = V[:, None]
        weights = InputMatrix(V, name="V", backend=backend).whole()
        columns = right.whole()
        expansion = backend.expansion(resolve(columns), columns, weights)
        if is_vector:
            return left.map(lambda rows, _: expansion(rows)[:, 0], 1)
        return left.map(lambda rows, _: expansion(rows), weights.shape[1])


def _values(
    X: Any, Y: Any, *V: Any, kernel: str, gamma: Any, degree: int, coef0: float, device: str
) -> Array:
    """K, or ``K @ V`` if there is a V, with no gradient."""
    left, right = _operands(X, Y, kernel, device)

    def resolve(columns: Matrix) -> Kernel:
        number = resolve_gamma(gamma, kernel, columns, left.backend)
        return Kernel(kernel, number, int(degree), float(coef0))

    return _product(left, right, V[0], resolve) if V else _matrix(left, right, resolve)


def _compute(owner: str, *arrays: Any, **parameters: Any) -> Array:
    tensors = {name: x for name in ("gamma", "coef0") if is_torch_array(x := parameters[name])}
    # A tensor of several values is left for the check to refuse.
    numbers = {name: x.item() for name, x in tensors.items() if x.numel() == 1}
    check_parameters(owner, parameters | numbers, _CONSTRAINTS)
    if not (tensors or any(map(carries_gradient, arrays))):
        return _values(*arrays, **parameters)
    from .gradients import differentiable  # it imports PyTorch

    return differentiable(_values, *arrays, **parameters)


def kernel_matrix(
    X: Any,
    Y: Any = None,
    *,
    kernel: str = "rbf",
    gamma: float | str | Array = "auto",
    degree: int = 3,
    coef0: float | Array = 0.0,
    device: str = "auto",
) -> Array:
    """Compute the kernel between every row of X and every row of Y.

    PyTorch's gradients flow to X, Y, `gamma` and `coef0`. The last two may be tensors of one value.

    Parameters
    ----------
    X : array, sparse matrix or data frame of shape (n, n_features)
    Y : array, sparse matrix or data frame of shape (m, n_features), optional
        X by default. It is moved to the device that computes.
    kernel : {"rbf", "linear", "poly", "sigmoid", "laplacian", "chi2"}, default="rbf"
        ``exp(-gamma |x - y|^2)``, ``x.y``, ``(gamma x.y + coef0)^degree``,
        ``tanh(gamma x.y + coef0)``, ``exp(-gamma sum |x - y|)`` and
        ``exp(-gamma sum (x - y)^2 / (x + y))``. The last takes no negative values.
    gamma : float or {"auto", "scale", "median"}, default="auto"
        "auto" is ``1 / n_features``. The other two are derived from Y, as `SVC` derives them from
        its training rows.
    degree : int, default=3
    coef0 : float, default=0.0
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        Where to compute; by default, where X lies.

    Returns
    -------
    array of shape (n, m)
        Dense, with X's array type, device and floating dtype; a tensor if it has a gradient.

    See Also
    --------
    kernel_matmul : The product of this matrix with another, without storing it.

    Examples
    --------
    >>> from gpusvm import kernel_matrix
    >>> kernel_matrix([[1.0, 2.0]], [[3.0, 4.0], [0.0, 1.0]], kernel="linear")
    array([[11.,  2.]])
    """
    parameters = {"kernel": kernel, "gamma": gamma, "degree": degree, "coef0": coef0}
    return _compute("kernel_matrix", X, Y, **parameters, device=device)


def kernel_matmul(
    X: Any,
    Y: Any,
    V: Any,
    *,
    kernel: str = "rbf",
    gamma: float | str | Array = "auto",
    degree: int = 3,
    coef0: float | Array = 0.0,
    device: str = "auto",
) -> Array:
    """Compute ``kernel_matrix(X, Y) @ V`` without ever storing the kernel matrix.

    PyTorch's gradients flow to X, Y, V, `gamma` and `coef0`, and do not store it either.

    Parameters
    ----------
    X : array, sparse matrix or data frame of shape (n, n_features)
        It is read in chunks, so it may be a memory map larger than memory.
    Y : array, sparse matrix or data frame of shape (m, n_features), or None for X
    V : array of shape (m,) or (m, k)
    kernel, gamma, degree, coef0, device
        As for `kernel_matrix`.

    Returns
    -------
    array of shape (n,) or (n, k)
        With X's array type, device and floating dtype; a tensor if it has a gradient. The error is
        at most 1e-9 (float64) or 1e-5 (float32) of ``sum |V| * max K``.

    Examples
    --------
    >>> from gpusvm import kernel_matmul
    >>> kernel_matmul([[1.0, 2.0]], [[3.0, 4.0], [0.0, 1.0]], [1.0, -1.0], kernel="linear")
    array([9.])
    """
    parameters = {"kernel": kernel, "gamma": gamma, "degree": degree, "coef0": coef0}
    return _compute("kernel_matmul", X, Y, V, **parameters, device=device)
