"""The kernel functions as a node of PyTorch's graph, which keeps its arguments and never K.

With U the gradient that reaches K (for ``K @ V`` it is ``G @ V.T``), and K a function of a dot
product or a distance, all gradients are sums over ``S = U * slope``, where the slope is that
function's. The backward pass is made of PyTorch's operations and of this same node, so it can
itself be differentiated.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends import is_sparse, require_memory
from ..backends.precision import safe_radius2
from ..backends.protocol import Kernel
from ..inputs.arrays import carries_gradient, is_foreign
from ..inputs.kinds import ArrayKind, kind_of
from ..inputs.matrix import InputMatrix
from ..training.gamma import median_rows, resolve_gamma

# Up to this many columns, a fused product for each side beats tiles of S on the CPU.
FUSED_COLUMNS = 130
DISTANCES = ("rbf", "laplacian", "chi2")

Scalar = Tensor | float
# Something for X's rows and for Y's, or None where it is not wanted.
Sides = list[Any]


@dataclass(frozen=True)
class _Call:
    """The arguments that have no gradient."""

    values: Callable[..., Tensor]  # the kernel function without gradients
    kernel: str
    degree: int
    device: str
    kind: ArrayKind  # of the result
    inner: bool = False  # a part of a backward pass


def _number(value: Scalar) -> float:
    return value.item() if isinstance(value, Tensor) else value


def _floats(X: Any, Y: Any) -> torch.dtype:
    """The dtype in which both are computed."""
    sizes = (A.dtype.itemsize if is_sparse(A) or A.is_floating_point() else 8 for A in (X, Y))
    return torch.float64 if max(sizes) == 8 else torch.float32


class _KernelFunction(torch.autograd.Function):
    """K, or ``K @ V`` unless V is None. X and Y may be sparse if only V has a gradient."""

    @staticmethod
    def forward(X: Any, Y: Any, V: Any, gamma: Scalar, coef0: Scalar, call: _Call) -> Tensor:
        if call.inner and V is not None and not V.isfinite().all():
            # Mixed-precision training overflows on purpose, and looks for that in the gradients.
            return V.new_full((X.shape[0], *V.shape[1:]), math.nan)
        arrays = (X, Y) if V is None else (X, Y, V)
        numbers = {"gamma": _number(gamma), "coef0": _number(coef0), "degree": call.degree}
        values = call.values(*arrays, kernel=call.kernel, device=call.device, **numbers)
        # Detached, since autograd forbids changing a view in place.
        return (values if isinstance(values, Tensor) else call.kind.restore(values)).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        def one(index: int) -> Tensor:
            pairs = zip(inputs, dims, strict=True)
            return _apply(*(x if dim is None else x.select(dim, index) for x, dim in pairs))

        return torch.stack([one(index) for index in range(info.batch_size)]), 0

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        X, Y, V, gamma, coef0, call = (other if x is None else x for x, other in pairs)
        call, wants, dtype = replace(call, inner=True), ctx.needs_input_grad, _floats(X, Y)
        X, Y = (A.astype(f"f{dtype.itemsize}") if is_sparse(A) else A.to(dtype) for A in (X, Y))
        dX = dY = dV = dgamma = dcoef0 = None
        with torch.autocast(G.device.type, enabled=False):
            if wants[2]:
                dV = _apply(Y, X, G, gamma, coef0, call)
            if any(wants[:2] + wants[3:]):
                if V is not None:
                    G, V = G.reshape(len(X), -1), V.reshape(len(Y), -1)
                sides = (wants[0] or not wants[1], wants[1])
                backward = _Backward(X, Y, V, G, gamma, coef0, call, sides, wants[3])
                dX, dY, dgamma, dcoef0 = backward.gradients()
        found = zip((dX, dY, dV, dgamma, dcoef0, None), wants, strict=True)
        return tuple(each if wanted else None for each, wanted in found)


_apply: Callable[..., Tensor] = _KernelFunction.apply


def _halves(kernel: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors whose product is each feature's term in the kernel's distance."""
    gap = x - y
    if kernel == "chi2":
        total = x + y
        return gap, gap / torch.where(total > 0, total, 1.0)
    return gap, gap.sign() if kernel == "laplacian" else gap


@dataclass(frozen=True)
class _Backward:
    """The gradients of X, Y, gamma and coef0. V, and with it G, has two dimensions."""

    X: Tensor
    Y: Tensor
    V: Tensor | None
    G: Tensor
    gamma: Scalar
    coef0: Scalar
    call: _Call
    sides: tuple[bool, bool]  # whose sums to take; either gives the last two gradients
    wants_gamma: bool

    def gradients(self) -> tuple[Any, ...]:
        kernel = self.call.kernel
        other = _Backward._by_differences if kernel in DISTANCES else _Backward._of_dots
        method, dtype = self._rbf_method() if kernel == "rbf" else (other, self.X.dtype)
        X, Y, V, G = (x if x is None else x.to(dtype) for x in (self.X, self.Y, self.V, self.G))
        found = method(replace(self, X=X, Y=Y, V=V, G=G))  # type: ignore[arg-type]
        factor = 1.0 if kernel == "linear" else self.gamma
        dX, dY = (side and factor * side[0] for side in found)
        return dX, dY, *(found[0] or found[1])[1:]

    def _rbf_method(self) -> tuple[Callable[[_Backward], Sides], torch.dtype]:
        """Products are quickest, but cancel where rows lie many kernel widths from their centre."""
        X, Y, kernel = self.X.detach(), self.Y.detach(), Kernel("rbf", _number(self.gamma))
        centre = Y.mean(0)
        radius2 = max((A - centre).square().sum(1).max().item() for A in (X, Y))
        widest = torch.float64 if self.call.kind.home.has_float64 else torch.float32
        for dtype in (X.dtype, widest):
            if radius2 < safe_radius2(kernel, 1, dtype == torch.float32):
                return _Backward._by_products, dtype
        return _Backward._by_differences, widest

    # Each method gives, for each side, the rows' gradient over gamma, and those of gamma and coef0.

    def _of_dots(self) -> Sides:
        def finish(rows: Tensor, sums: Tensor) -> tuple[Tensor, ...]:
            totals = (rows * sums[:, :-1]).sum(), sums[:, -1].sum()
            unused = self.call.kernel == "linear"
            return sums[:, :-1], *(torch.zeros_like(x) if unused else x for x in totals)

        rows = self.X, self.Y
        found = self._sums(*(torch.cat([A, torch.ones_like(A[:, :1])], 1) for A in rows))
        return [x if x is None else finish(A, x) for A, x in zip(rows, found, strict=True)]

    def _by_products(self) -> Sides:
        def extended(A: Tensor) -> Tensor:
            norms = [A.square().sum(1, keepdim=True)] if self.wants_gamma else []
            return torch.cat([A, torch.ones_like(A[:, :1]), *norms], 1)

        def finish(rows: Tensor, sums: Tensor) -> tuple[Any, ...]:
            others, total, norms = sums[:, :width], sums[:, width, None], sums[:, width + 1 :]
            toward = others - total * rows
            dgamma = (rows * (toward + others)).sum() - norms.sum() if self.wants_gamma else None
            return 2 * toward, dgamma, sums.new_zeros(())

        centre, width = self.Y.detach().mean(0), self.Y.shape[1]
        rows = self.X - centre, self.Y - centre
        found = self._sums(*map(extended, rows))
        return [x if x is None else finish(A, x) for A, x in zip(rows, found, strict=True)]

    def _by_differences(self) -> Sides:
        kernel, (left, right) = self.call.kernel, (A.T.contiguous() for A in (self.X, self.Y))

        def sums(S: Tensor, rows: slice, columns: slice) -> Sides:
            gap, other = _halves(kernel, left[:, rows, None], right[:, None, columns])
            # By x and by y, a term's derivatives are +-sign(gap), +-2 gap, or +-2 q - q^2 for chi2.
            odd = S * other
            even = odd * other if kernel == "chi2" else None
            distances = (odd * gap).sum(0, keepdim=True) if self.wants_gamma else None

            def side(axis: int, sign: int) -> Tensor:
                part = odd.sum(axis) * (sign if kernel == "laplacian" else 2 * sign)
                part = part if even is None else part + even.sum(axis)
                return (part if distances is None else torch.cat([part, -distances.sum(axis)])).T

            return [side(2, -1) if self.sides[0] else None, side(1, 1) if self.sides[1] else None]

        width = len(left)
        return [
            x if x is None else (x[:, :width], x[:, width:].sum(), x.new_zeros(()))
            for x in self._in_tiles(sums, 4 * width)
        ]

    def _slope(self, X: Tensor, Y: Tensor, V: Tensor | None = None) -> Tensor:
        """Its matrix, or that times V, which is not for the sigmoid. For a distance, it is K."""
        call = self.call
        if call.kernel == "poly":
            lower = replace(call, degree=max(call.degree - 1, 0))
            return call.degree * _apply(X, Y, V, self.gamma, self.coef0, lower)
        values = _apply(X, Y, V, self.gamma, self.coef0, call)
        return 1 - values * values if call.kernel == "sigmoid" else values

    def _sums(self, left: Tensor, right: Tensor) -> Sides:
        """``S @ right`` and ``S.T @ left``."""
        X, Y, V, G, kernel = self.X, self.Y, self.V, self.G, self.call.kernel

        def both(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> Sides:
            return [first() if self.sides[0] else None, second() if self.sides[1] else None]

        def fused(X: Tensor, Y: Tensor, G: Tensor, V: Tensor, Z: Tensor) -> Tensor:
            sums = self._slope(X, Y, (V[:, :, None] * Z[:, None, :]).flatten(1))
            return (G[:, :, None] * sums.reshape(len(X), V.shape[1], -1)).sum(1)

        def sums(S: Tensor, rows: slice, columns: slice) -> Sides:
            return both(lambda: S @ right[columns], lambda: S.T @ left[rows])

        if kernel == "linear":
            if V is None:
                return sums(G, slice(None), slice(None))
            return both(lambda: G @ (V.T @ right), lambda: V @ (G.T @ left))
        if V is None or kernel == "sigmoid" or V.shape[1] * left.shape[1] > FUSED_COLUMNS:
            return self._in_tiles(sums, 1)
        return both(lambda: fused(X, Y, G, V, right), lambda: fused(Y, X, V, G, left))

    def _in_tiles(self, sums: Callable[[Tensor, slice, slice], Sides], depth: int) -> Sides:
        """The totals of `sums` over all tiles of S, for each of whose entries it holds `depth`."""
        X, Y, V, G = self.X, self.Y, self.V, self.G
        entries = max(self.call.kind.home.chunk_bytes // (16 * depth), 1)
        width = min(len(Y), max(math.isqrt(entries), entries // len(X)))
        height = entries // width
        totals: tuple[dict[int, Tensor], ...] = {}, {}
        for top in range(0, len(X), height):
            for start in range(0, len(Y), width):
                rows, columns = slice(top, top + height), slice(start, start + width)
                U = G[rows, columns] if V is None else G[rows] @ V[columns].T
                parts = sums(self._slope(X[rows], Y[columns]) * U, rows, columns)
                for total, at, part in zip(totals, (top, start), parts, strict=True):
                    if part is not None:
                        total[at] = total[at].add_(part) if at in total else part
        return [torch.cat(list(total.values())) if total else None for total in totals]


def _named_gamma(rule: str, Y: Any, call: _Call) -> Scalar:
    """The rule's own number, with the gradient of the variance or distance that it inverts."""
    if rule == "auto" and Y.ndim == 2 and Y.shape[1]:
        return 1.0 / Y.shape[1]

    def resolved(Y: Any, *_: Any, **__: Any) -> Tensor:
        rows = InputMatrix(Y, call.device, name="Y", kernel=call.kernel)
        with rows.kind.computing(rows.backend):
            number = resolve_gamma(rule, call.kernel, rows.whole(), rows.backend)
        return torch.tensor(number, dtype=torch.float64, device="cpu")

    # Through the node, as nothing else can read Y within torch.func.
    constant = Y.detach() if isinstance(Y, Tensor) else Y
    gamma = _apply(constant, None, None, 0.0, 0.0, replace(call, values=resolved)).item()
    if call.kernel == "linear" or not carries_gradient(Y):
        return gamma
    Y = Y.to(torch.float64 if call.kind.home.has_float64 else torch.float32)
    size = _median_distance(Y, gamma, call) if rule == "median" and len(Y) > 1 else None
    size = size or (Y - Y[0, 0]).var(correction=0)  # exactly zero for equal values
    return gamma * (size.detach() / size) if size else gamma


def _median_distance(Y: Tensor, gamma: float, call: _Call) -> Tensor:
    call = replace(call, kernel=call.kernel if call.kernel in DISTANCES else "rbf")
    sample = Y[torch.as_tensor(median_rows(len(Y)), device=Y.device)]
    first, second = torch.triu_indices(len(sample), len(sample), 1, device=Y.device)
    K = _apply(sample.detach(), sample.detach(), None, gamma, 0.0, call)[first, second]
    middle = torch.stack(
        [K.kthvalue(rank).indices for rank in ((len(K) + 1) // 2, len(K) // 2 + 1)]
    )
    gap, other = _halves(call.kernel, sample[first[middle]], sample[second[middle]])
    return (gap * other).sum()


def _copied(values: Any, name: str, kind: ArrayKind, dense: bool) -> Any:
    """A tensor or a sparse matrix of its own: PyTorch would not notice a change to the original."""
    matrix = InputMatrix(values, name=name, backend=kind.home).whole()
    if not is_sparse(matrix):
        return kind.restore(matrix).clone()
    if not dense:
        return matrix.copy()
    require_memory(
        kind.home,
        math.prod(matrix.shape) * matrix.dtype.itemsize,
        f"The dense copy of {name} that these gradients need, of shape {matrix.shape},",
        "Pass fewer rows, or differentiate by V alone.",
    )
    return kind.restore(matrix.toarray())


def differentiable(
    values: Callable[..., Tensor], X: Any, Y: Any, *V: Any, gamma: Any, coef0: Any, **options: Any
) -> Tensor:
    """`values` of these arguments, on the device of the first tensor among them."""
    first = next(x for x in (X, Y, *V, gamma, coef0) if isinstance(x, Tensor))
    device, kind = first.device, kind_of(first)
    call = _Call(values, kind=kind, **options)
    dense = any(map(carries_gradient, (X, Y, gamma, coef0)))

    def placed(A: Any, name: str) -> Any:
        if isinstance(A, Tensor):
            return A.to(device)
        if name == "V":
            A = A if is_sparse(A) or is_foreign(A) else np.asanyarray(A)
            if A.ndim not in (1, 2):
                return A  # for `values` to refuse
            if A.ndim == 1:
                return placed((A.toarray() if is_sparse(A) else A)[:, None], name)[:, 0]
        return _copied(A, name, kind, dense or name == "V")

    with kind.computing(kind.home):
        left = placed(X, "X")
        right = left if Y is None or Y is X else placed(Y, "Y")
        weights = placed(V[0], "V") if V else None
    gamma = _named_gamma(gamma, right, call) if isinstance(gamma, str) else gamma
    scalars = (
        x.to(device).reshape(()) if isinstance(x, Tensor) else float(x) for x in (gamma, coef0)
    )
    return _apply(left, right, weights, *scalars, call)
