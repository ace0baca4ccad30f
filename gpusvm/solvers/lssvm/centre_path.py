"""Fits on centres for many values of C at once.

Divided by C, the normal equations of every C differ only in the penalty's factor, ``1 / C``. So
each C's outputs become further columns of one system, and every pass over the rows serves them all.
One band reduction of the whitened equations gives each C's factor and leverages.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...backends.protocol import Array
from ...inputs.matrix import InputMatrix
from .band import Band
from .bases import Centres
from .normal_equations import NormalEquations, solve_on_centres
from .panels import LowerPanels, panel_width, spans
from .plan import Attempt, LssvmPlan, LssvmSettings
from .system import LssvmSolution

# Up to this ratio of the equations' size to the least penalty, leverages keep five digits.
_MOST_CONDITION = 1e11


class _ShiftedFactors:
    """As a `TiledFactor` of ``A + I / C``, for each C's own `width` columns."""

    def __init__(self, band: Band, Cs: Sequence[float], width: int) -> None:
        self.band, self.width, self.factors = band, width, [band.factor(1 / C) for C in Cs]

    def solve(self, B: Array, signed: bool) -> Array:
        """A single column stands for the largest C."""
        band, backend = self.band, self.band.backend
        rotated = band.reflect(backend.linalg.copy(B, B.dtype), True)
        own = zip(self.factors[-B.shape[1] :], spans(B.shape[1], self.width), strict=False)
        parts = [factor.solve(rotated[:, span], signed) for factor, span in own]
        return band.reflect(backend.linalg.copy(backend.xp.concat(parts, axis=1), B.dtype), False)

    def inverse_forms(self, B: Array) -> Array:
        backend, rotated = self.band.backend, self.band.reflect(B, True)
        forms = [each.inverse_forms(backend.linalg.copy(rotated, B.dtype)) for each in self.factors]
        return backend.xp.stack([each for each in forms for _ in range(self.width)], axis=1)


class _PathEquations(NormalEquations):
    Cs: Sequence[float]
    ridge: Array  # 1 / C for each column

    def _factorize(self, gram: LowerPanels, attempt: Attempt) -> None:
        tile, size = self.plan.tile, self.basis.size
        band = Band(gram.narrowed(math.gcd(panel_width(size, tile), tile // 8)))
        self._scale = self.xp.ones_like(self._mean)
        self._factor = _ShiftedFactors(band, self.Cs, self.targets.shape[1] // len(self.Cs))  # type: ignore[assignment]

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
    equations.Cs = [C / Cs[-1] for C in Cs]
    equations.ridge = backend.asarray(np.repeat(1 / np.array(equations.Cs), width))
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
