"""Smooth problems whose rows lie on a Dask cluster.

Newton's method uses the decision values Z only through linear combinations, and Z is linear in the
weights. So here the weights stand in for Z, and also for the curvature, which they determine. The
method runs unchanged, and nothing of the size of the rows ever leaves a worker.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backends.linear import Design
from ...backends.protocol import Array, Backend
from .hessian import Hessian
from .losses import Loss, Point
from .newton import solve_smooth
from .problem import Control, Problem, Solution

# A round trip costs more than most products, so the Hessian is stored whenever it is cheap to send.
STORED_ENTRIES = 1 << 21
# Up to this width it comes with each value of the loss, although the last one is never used.
EAGER_WIDTH = 128


class Part:
    """The batches of one block of rows, as a single batch. Every result is a sum over the rows."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self._problems, self._design = problems, problems[0].design
        ends = np.cumsum([problem.count for problem in problems]).tolist()
        self._spans = [
            slice(end - each.count, end) for each, end in zip(problems, ends, strict=True)
        ]
        counts = zip(*(problem.balance() for problem in problems), strict=True)
        self._balance = [np.concatenate(each) for each in counts]
        self._last: tuple[Array, Array] | None = None  # weights, and the curvature there

    def everything(self, W: Array, with_gram: bool) -> list[Any]:
        """`at`, the two counts of `Problem.balance`, and perhaps `gram`."""
        return [*self.at(W), *self._balance, self.gram(W) if with_gram else 0.0]

    def at(self, W: Array) -> tuple[Array, Array]:
        """The loss, and minus its gradient."""
        design, values, pulls, curvatures = self._design, [], [], []
        for problem, span in zip(self._problems, self._spans, strict=True):
            point = problem.loss.at(design.forward(W[span, :]))
            values.append(point.value)
            pulls.append(design.backward(point.pull))
            curvatures.append(point.curvature)
        self._last = W, design.xp.concat(curvatures)
        return design.xp.concat(values), design.xp.concat(pulls)

    def _curvature(self, W: Array) -> Array:
        # A worker that takes the block over has not seen these weights.
        if self._last is None or not self._design.xp.all(self._last[0] == W):
            self.at(W)
        assert self._last is not None
        return self._last[1]

    def bend(self, W: Array, step: Array) -> Array:
        shift = self._design.forward(step)
        return self._design.dots(self._curvature(W) * shift, shift)

    def gram(self, W: Array) -> Array:
        return self._design.gram(self._curvature(W))

    def normal(self, W: Array, V: Array) -> Array:
        return self._design.normal(self._curvature(W), V)

    def squares(self, W: Array) -> Array:
        return self._design.squares(self._curvature(W))


class _Weights(Design):
    """The identity in place of X, with the products that involve curvature summed over `parts`."""

    def __init__(self, backend: Backend, n_features: int, bias: float, parts: Any) -> None:
        super().__init__(backend, np.empty((0, n_features)), bias)
        self.n_rows, self.total = self.width, parts.total
        self._last: tuple[Array, list[Any]] | None = None

    def everything(self, W: Array) -> list[Any]:
        """`Part.everything`, in one round trip for each W."""
        if self._last is None or not np.array_equal(self._last[0], W):
            self._last = W, self.total("everything", W, self._eager(W))
        return self._last[1]

    def _eager(self, W: Array) -> bool:
        return self.width <= EAGER_WIDTH and W.size * self.width <= STORED_ENTRIES

    def forward(self, W: Array) -> Array:
        return W

    def backward(self, U: Array) -> Array:
        return U

    def normal(self, D: Array, V: Array) -> Array:
        return self.total("normal", D, V)

    def squares(self, D: Array) -> Array:
        return self.total("squares", D)

    def gram(self, D: Array) -> Array:
        return self.everything(D)[4] if self._eager(D) else self.total("gram", D)


@dataclass(frozen=True, eq=False)
class _SummedLoss(Loss):
    design: _Weights

    def _at(self, Z: Array) -> Point:
        value, pull = self.design.everything(Z)[:2]
        return Point(value, pull, Z)


@dataclass(frozen=True, eq=False)
class _SummedProblem(Problem):
    loss: _SummedLoss
    of_targets: bool = False

    @property
    def regression(self) -> bool:
        return self.of_targets

    def balance(self) -> tuple[np.ndarray, np.ndarray]:
        design = self.loss.design
        rows, surplus = design.everything(design.zeros(self.count, design.width))[2:4]
        return rows, surplus

    def bend(self, curvature: Array, shift: Array) -> np.ndarray:
        return self.loss.design.total("bend", curvature, shift)


class _SummedHessian(Hessian):
    def steps_worth(self, curvature: Array, running: np.ndarray) -> tuple[float, float]:
        return 0.0 if self.batch * self.order**2 <= STORED_ENTRIES else np.inf, np.inf

    def stored(self, curvature: Array, running: np.ndarray) -> Iterator[tuple[slice, Array, Array]]:
        gram = self.design.gram(curvature)
        yield slice(None), gram, 1e-14 * np.linalg.diagonal(gram)


def solve_spread(
    parts: Any,
    shape: tuple[int, int],
    bias: float,
    regression: bool,
    backend: Backend,
    control: Control,
) -> Solution:
    """`parts.total` sums a method of `Part` over the blocks; `shape` is (problems, features)."""
    no_rows = np.empty((shape[0], 0))
    loss = _SummedLoss(_Weights(backend, shape[1], bias, parts), no_rows, no_rows)
    problem = _SummedProblem(loss, of_targets=regression)
    budget = np.full(shape[0], control.max_iter)
    with np.errstate(all="ignore"):  # the solver looks for overflow itself
        return solve_smooth(problem, control, None, budget, _SummedHessian)
