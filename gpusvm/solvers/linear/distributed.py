"""Smooth problems whose rows lie apart from the weights: on a Dask cluster, or on a device.

Newton's method uses the decision values Z only through linear combinations, and Z is linear in the
weights. So here the weights stand in for Z, and also for the curvature, which they determine. The
method runs unchanged, and nothing of the size of the rows ever leaves a worker or device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np

from ...backends import cpu_backend
from ...backends.linear import Design
from ...backends.linear_protocol import LossPoint, LossTerms
from ...backends.protocol import Array, Backend
from .losses import Loss


class BlockLoss:
    """The losses of one block of rows, as a single batch. Every result is a sum over the rows."""

    def __init__(self, losses: Sequence[Loss], rough: bool = False) -> None:
        """With `rough`, so are the Hessians that `evaluate` gives."""
        self._losses, self._design = losses, losses[0].design
        self._early_loss = losses[0].rough() if rough else losses[0]
        ends = np.cumsum([0] + [loss.target.shape[0] for loss in losses]).tolist()
        self._spans = list(map(slice, ends[:-1], ends[1:]))
        counts = zip(*(loss.balance() for loss in losses), strict=True)
        self._balance = [np.concatenate(each) for each in counts]
        self._last: tuple[Array, Array] | None = None  # weights, and the curvature there

    def evaluate(self, W: Array, with_hessian: bool) -> list[Any]:
        """The loss, its negative gradient, `Loss.balance`, and perhaps the Hessian."""
        design, values, descents, curvatures = self._design, [], [], []
        for loss, span in zip(self._losses, self._spans, strict=True):
            point = loss.at(design.forward(W[span, :]))
            values.append(point.value)
            descents.append(design.backward(point.duals))
            curvatures.append(point.curvature)
        self._last = W, self._joined(curvatures)
        hessian = self._early_loss.hessian(self._last[1]) if with_hessian else 0.0
        return [self._joined(values), self._joined(descents), *self._balance, hessian]

    def _joined(self, parts: list[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self._design.xp.concat(parts)

    def curved(self, method: str, W: Array, *arguments: Any) -> Any:
        """A method of `Loss` that takes the curvature, which is that at W."""
        # A worker that takes the block over has not seen these weights.
        if self._last is None or not self._design.xp.all(self._last[0] == W):
            self.evaluate(W, False)
        assert self._last is not None
        if method == "curvature_along":
            arguments = (self._design.forward(*arguments),)
        return getattr(self._losses[0], method)(self._last[1], *arguments)


class IdentityDesign(Design):
    """Stands in for X, so that the decision values are the weights."""

    def __init__(self, backend: Backend, n_features: int, bias: float) -> None:
        super().__init__(backend, np.empty((0, n_features)), bias)
        self.n_rows = self.width

    def forward(self, W: Array) -> Array:
        return W

    def backward(self, U: Array) -> Array:
        return U


@dataclass(frozen=True, eq=False)
class SummedLoss(Loss):
    """The sum of the blocks' losses. Its own `target` and `cost` have no rows."""

    total: Callable[..., Any]  # sums a method of `BlockLoss` over the blocks
    local: Loss  # a loss of the same kind
    early: bool  # the Hessian comes with every value of the loss
    early_is_rough: bool = False  # so that `hessian` must ask for another
    _last: list[Any] = field(default_factory=list)  # weights, and what the blocks made of them

    distributed: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in "coupled", "shift_invariant":
            object.__setattr__(self, name, getattr(self.local, name))

    @property
    def family(self) -> Literal["logistic", "quadratic", "non-smooth"]:
        return self.local.family

    @property
    def terms(self) -> LossTerms:
        return self.local.terms

    def _evaluated(self, W: Array) -> list[Any]:
        """One round trip for each W."""
        if not (self._last and np.array_equal(self._last[0], W)):
            self._last[:] = W, self.total("evaluate", W, self.early)
        return self._last[1]

    def formula(self, Z: Array) -> LossPoint:
        value, descent = self._evaluated(Z)[:2]
        return LossPoint(value, descent, Z)

    def balance(self) -> tuple[np.ndarray, np.ndarray]:
        zeros = self.design.zeros(self.target.shape[0], self.design.width)
        rows, surplus = self._evaluated(zeros)[2:4]
        return rows, surplus

    def rough(self) -> SummedLoss:
        return replace(self, early_is_rough=False)

    def hessian(self, curvature: Array) -> Array:
        if self.early and not self.early_is_rough:
            return self._evaluated(curvature)[4]
        return self.total("curved", "hessian", curvature)

    def hessian_times(self, curvature: Array, V: Array) -> Array:
        return self.total("curved", "hessian_times", curvature, V)

    def column_moments(self, curvature: Array, with_sums: bool) -> list[Array]:
        return self.total("curved", "column_moments", curvature, with_sums)

    def curvature_along(self, curvature: Array, shift: Array) -> Array:
        if self.early:
            steps = shift.reshape(self.count, -1)
            return np.einsum("ki,kij,kj->k", steps, self._evaluated(curvature)[4], steps)
        return self.total("curved", "curvature_along", curvature, shift)


def summed_on_host(loss: Loss, rough: bool) -> SummedLoss:
    """A device's loss as a function of weights on the host, with one wait for each value."""
    block, design, backend = BlockLoss([loss], rough), loss.design, loss.design.backend

    def total(method: str, *arguments: Any) -> Any:
        given = (backend.asarray(each) if type(each) is np.ndarray else each for each in arguments)
        found = getattr(block, method)(*given)
        parts = found if isinstance(found, list) else [found]
        remote = [k for k, each in enumerate(parts) if type(each) is not np.ndarray]
        joined = backend.to_host(design.xp.concat([parts[k] for k in remote], axis=None))
        for k in remote:
            size = math.prod(parts[k].shape)
            parts[k], joined = joined[:size].reshape(parts[k].shape), joined[size:]
        return parts if isinstance(found, list) else parts[0]

    no_rows = np.empty((loss.target.shape[0], 0))
    identity = IdentityDesign(cpu_backend(), design.n_features, design.bias)
    return SummedLoss(identity, no_rows, no_rows, total, loss, early=True, early_is_rough=rough)
