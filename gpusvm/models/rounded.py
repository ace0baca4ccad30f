"""An RBF model's values from rounded points, with a rigorous bound on each row's error.

The backend rounds the centred vectors y to points y' = y - e, and a row x to x'. The model's
``f = sum a_j k(., y_j)`` is then taken as ``g(x') = sum b_j k(x', y'_j)``, where
``b_j = a_j exp(gamma (|y'_j|^2 - |y_j|^2))``. Three things differ:

1. The row. In the kernel's own space, ``|f(x) - f(x')| <= ||f|| sqrt(2 gamma) |x - x'|``.
2. The vectors. ``f(x') - g(x') = sum b_j k_j (exp(2 gamma x'.e_j) - 1)``. For weights
   ``w_j >= |b_j|``, Cauchy-Schwarz over j bounds its first order by
   ``2 gamma |x'| sqrt(sum w_j k_j^2) ||diag(sqrt(w)) E||``. That is a spectral norm, and as
   roundings point every way, it is far below the sum of their lengths.
3. The pass's own arithmetic, a share of ``sum w_j k_j <= sqrt(sum w_j) sqrt(sum w_j k_j^2)``.

The vectors' part could be ``||f - g||``, but that takes three float64 predictions of the vectors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ..backends.precision import EPS32, squared_spectral_norm
from ..backends.protocol import Array, Backend, Matrix, RoundedSums, RoundedVectors
from ..backends.votes import slot_pairs
from ..inputs.arrays import to_numpy
from .arrays import cast, is_sparse
from .kernel import KernelModel

# Covers the rounding of the bound itself and of what the backend reports for it.
MARGIN = 1.03
ENTRY_FLOOR = 1e-11  # see `RoundedExpansion`
PART_ENTRIES = 1 << 21  # in one temporary array of the set-up
# Up to this many multiply-adds, in units of `Backend.float32_from`, the bound costs a call more
# than the pass saves. A panel needs some rows too.
LEAST_WORK, LEAST_ROWS = 200, 48
# The pass is set up once it would have saved this many times what that costs.
REPAYMENT = 1.5
PROBE_ROWS = 48  # of the model's vectors, which show whether the pass would settle most rows


class RoundedPass:
    """`scored` gives float32 values, and a bound for each row, which `worst` takes as its unit."""

    worst = 1.0

    def __init__(self, model: KernelModel, vectors: RoundedVectors, backend: Backend) -> None:
        self.model, self.backend = model, backend
        self._gamma, xp = float(model.kernel.gamma), backend.xp
        self.n_features = vectors.centre.shape[0]
        self._is_wide = self.n_features > backend.narrow_features
        segments = model.segments if model.sums_by_class else None
        self.offsets = [0, model.coef.shape[0]] if segments is None else segments.tolist()
        # For each segment, the sums of w and of w |y'|^4, and the square of the spectral norm.
        sums, self._longest_rest, parts = np.zeros((3, len(self.offsets) - 1)), 0.0, []
        for segment, start, stop in self._parts(self.n_features):
            coef, found = self._measure(vectors, start, stop)
            sums[:, segment] += found
            parts.append(coef)
        self.expansion = vectors.expansion(xp.concat(parts, axis=0), segments)
        constant, slope = self.expansion.error
        mass, fourth, spectral = np.sqrt(sums)
        factors = (constant + 3 * EPS32) * mass + slope * fourth, slope * mass
        self._factors = backend.asarray(np.array([*factors, 2 * self._gamma * spectral]), "float32")
        self._floors = backend.asarray(ENTRY_FLOOR**2 * sums[0], "float32")
        self._terms = 2 if model.sums_by_class else 1  # the segments in an output
        intercept = float(np.abs(to_numpy(model.intercept)).max())
        self._least = self._terms * ENTRY_FLOOR * float(sums[0].max()) + 3 * EPS32 * intercept

        # A bound on the largest ||f||. The plain one will do where rows barely move.
        self.norm = float(model.output_sums(np.abs(to_numpy(model.coef))).max())
        if self._is_wide:
            self.norm = min(self.norm, self._measured_norm())

    def _parts(self, width: int) -> Iterator[tuple[int, int, int]]:
        """The segment, start and stop of runs of vectors."""
        for segment, (first, end) in enumerate(pairwise(self.offsets)):
            count = math.ceil((end - first) / max(PART_ENTRIES // width, 1))
            edges = [first + (end - first) * i // max(count, 1) for i in range(count + 1)]
            yield from ((segment, start, stop) for start, stop in pairwise(edges))

    def _vectors(self, start: int, stop: int) -> Matrix:
        return self.model.vectors[start:stop, :]  # type: ignore[index]

    def _measure(self, vectors: RoundedVectors, start: int, stop: int) -> tuple[Array, list[float]]:
        """The coefficients b of these vectors, and their share of their segment's three sums."""
        xp, Y, points = self.backend.xp, self._vectors(start, stop), vectors.points(start, stop)
        rests = (Y.toarray() if is_sparse(Y) else Y) - vectors.centre
        rests -= points
        lengths = xp.vecdot(rests, rests)
        growth = 2 * xp.vecdot(points, rests) + lengths
        coef = self.model.coef[start:stop, :] * xp.exp(-self._gamma * growth)[:, None]
        weights = xp.max(xp.abs(coef), axis=1)
        self._longest_rest = max(self._longest_rest, float(xp.max(lengths)) ** 0.5)
        spectral = float(xp.sum(weights * lengths))  # so far, the Frobenius norm
        if spectral and self._is_wide:
            rests *= xp.sqrt(weights / spectral)[:, None]
            spectral *= squared_spectral_norm(cast(rests, xp.float32, self.backend), xp)
        fourth = xp.sum(weights * xp.vecdot(points, points) ** 2)
        return coef, [float(xp.sum(weights)), float(fourth), spectral]

    def _parts_of_error(self, found: RoundedSums) -> tuple[Array, Array]:
        """For each row, A and B such that its error is at most ``A + ||f|| B``."""
        xp, norms, (constant, slope, spectral) = (
            self.backend.xp,
            found.norms[:, None],
            self._factors,
        )
        orders = xp.exp(2 * self._gamma * self._longest_rest * norms)
        errors = xp.sqrt(found.squares + self._floors)
        errors *= constant + norms * (slope * norms + spectral * orders)
        fixed = self._terms * xp.max(errors, axis=1) if self._terms > 1 else errors[:, 0]
        return MARGIN * (fixed + self._least), MARGIN * math.sqrt(2 * self._gamma) * found.moved

    def errors(self, found: RoundedSums) -> Array:
        fixed, moved = self._parts_of_error(found)
        return fixed + self.norm * moved

    def scored(self, X: Matrix) -> tuple[Array, Array]:
        found = self.expansion(X)
        return self.model.joined(found.sums, self.backend), self.errors(found)[:, None]

    def _measured_norm(self) -> float:
        """From ``||f||^2 = sum a_j f(y_j)``, by a pass over the vectors themselves."""
        model, coef = self.model, to_numpy(self.model.coef)
        intercept, k = to_numpy(model.intercept), len(self.offsets) - 1
        outputs = slot_pairs(k) if model.sums_by_class else np.arange(coef.shape[1])[None]
        known, unknown = np.empty_like(coef), np.empty_like(coef)
        for segment, start, stop in self._parts(outputs.size + self.n_features):
            found = self.expansion(self._vectors(start, stop))
            values = to_numpy(model.joined(found.sums, self.backend))
            fixed, moved = map(to_numpy, self._parts_of_error(found))
            own, a = outputs[segment], coef[start:stop]
            known[start:stop] = a * (values[:, own] - intercept[own]) + np.abs(a) * fixed[:, None]
            unknown[start:stop] = np.abs(a) * moved[:, None]
        # ||f||^2 <= known + ||f|| unknown
        half = model.output_sums(unknown) / 2
        return float(np.max(half + (half**2 + model.output_sums(known)) ** 0.5))


class _Account:
    """What the pass would have saved a model so far, against what it costs to set up.

    Both are in the multiply-adds of a float32 prediction.
    """

    def __init__(self, model: KernelModel, backend: Backend) -> None:
        vectors: Matrix = model.vectors
        (m, columns), d, work = model.coef.shape, vectors.shape[1], model.work_per_row
        segments = columns + 1 if model.sums_by_class else 1
        self.cost, self._rows = backend.rounded_cost(vectors, columns), 0
        bound_work = (5 + 2 * segments + model.n_outputs / 4) * backend.array_cost
        self._saving, side = work * (1 - self.cost) - bound_work, min(d, m / segments)
        self._set_up = (100 * segments + 1500) * backend.float32_from + 2 * PROBE_ROWS * work
        self._set_up += 12 * m * (d + columns + 8) * backend.array_cost
        if d > backend.narrow_features:  # the spectral norms, and ||f||
            self._set_up += side * (m * d + 2 * segments * side**2) + m * work * self.cost

    def is_repaid(self, n_rows: int, job_rows: int) -> bool:
        self._rows += n_rows
        return max(self._rows, job_rows) * self._saving > REPAYMENT * self._set_up


def is_repaid(model: object, n_rows: int, job_rows: int, backend: Backend) -> bool:
    """Count a chunk of a job; say whether that job or the chunks so far repay setting a pass up."""
    if n_rows < LEAST_ROWS or not isinstance(model, KernelModel) or model.kernel.name != "rbf":
        return False
    if n_rows * model.work_per_row <= LEAST_WORK * backend.float32_from or not backend.has_float64:
        return False
    return _account(model, backend).is_repaid(n_rows, job_rows)


def cost_of(model: KernelModel, backend: Backend) -> float:
    """The pass's time over that of float32."""
    return _account(model, backend).cost


def _account(model: KernelModel, backend: Backend) -> _Account:
    return model.cached(("account", backend), _Account, model.merged(backend), backend)


def rounded_pass(model: KernelModel, backend: Backend) -> RoundedPass | None:
    """The model's pass, unless its numbers are out of range."""
    return model.cached(("rounded", backend), _set_up, model.merged(backend), backend)


def _set_up(model: KernelModel, backend: Backend) -> RoundedPass | None:
    if not 1e-8 < float(backend.xp.max(backend.xp.abs(model.coef))) < 1e8:
        return None
    vectors = backend.rounded(float(model.kernel.gamma), model.vectors)
    return None if vectors is None else RoundedPass(model, vectors, backend)
