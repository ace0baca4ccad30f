"""Fits on centres for many values of C at once.

Divided by C, the normal equations of every C differ only in the penalty's factor, ``1 / C``. So
each C's outputs become further columns of one system, and every pass over the rows serves them all.
One eigendecomposition of the whitened equations gives each C's inverse and leverages.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...backends.protocol import Array
from ...inputs.matrix import InputMatrix
from .bases import Centres
from .normal_equations import NormalEquations, solve_on_centres
from .panels import LowerPanels, spans
from .plan import Attempt, LssvmPlan, LssvmSettings
from .system import LssvmSolution

# Up to this ratio of the equations' size to the least penalty, leverages keep five digits.
_MOST_CONDITION = 1e11


class _ShiftedInverses:
    """As a `TiledFactor` of ``A + ridge I``, for each column's own ridge."""

    def __init__(self, A: LowerPanels, ridge: Array) -> None:
        xp, self._linalg = A.backend.xp, A.backend.linalg
        values, self._vectors = self._linalg.eigh(A.unpacked())
        self._inverses = 1 / (xp.clip(values, 0.0, None)[:, None] + ridge)

    def solve(self, B: Array, signed: bool) -> Array:
        """A single column stands for the largest C."""
        rotated = self._linalg.multiply(self._vectors.T, B) * self._inverses[:, -B.shape[1] :]
        return self._linalg.multiply(self._vectors, rotated)

    def inverse_forms(self, B: Array) -> Array:
        rotated = self._linalg.multiply(B.T, self._vectors)
        rotated *= rotated
        return self._linalg.multiply(rotated, self._inverses)


class _PathEquations(NormalEquations):
    ridge: Array  # 1 / C for each column

    def _factorize(self, gram: LowerPanels, attempt: Attempt) -> None:
        self._scale = self.xp.ones_like(self._mean)
        self._factor = _ShiftedInverses(gram, self.ridge)  # type: ignore[assignment]

    def _penalty(self, coef: Array) -> Array:
        return self.basis.penalty(coef) * self.ridge


def solve_path_on_centres(
    rows: InputMatrix,
    basis: Centres,
    targets: Array,
    weight: np.ndarray,
    Cs: Sequence[float],
    plan: LssvmPlan,
    settings: LssvmSettings,
) -> dict[float, LssvmSolution]:
    """Solutions within `tol` for those of the ascending `Cs` that can share the work."""
    backend, xp, width = rows.backend, rows.backend.xp, targets.shape[1]
    Cs = [C for C in Cs if C * float(weight.sum()) * basis.K.largest < _MOST_CONDITION]
    if len(Cs) < 2 or not bool(xp.all(basis.signs > 0)):
        return {}
    # The largest C sets the scale, so that the rules on float32's range see its costs.
    repeated = xp.concat([targets] * len(Cs), axis=1)
    equations = _PathEquations(rows, basis, repeated, Cs[-1] * weight, plan, settings)
    equations.ridge = backend.asarray(np.repeat(Cs[-1] / np.array(Cs), width))
    whole = solve_on_centres(equations, plan.attempts, None)
    if not whole.error <= settings.tol:
        return {}
    loo = whole.loo_residuals
    return {
        C: replace(
            whole,
            coef=whole.coef[:, span],
            intercept=whole.intercept[span],
            loo_residuals=None if loo is None else loo[:, span],
        )
        for C, span in zip(Cs, spans(repeated.shape[1], width), strict=True)
    }
