"""Solves a batch of dual problems, and checks the result before calling it converged."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...backends.costs import solver_costs
from ...backends.directions import fetch
from ...backends.protocol import Array, Backend, Duals, Kernel, Matrix
from .duals import DualBatch, DualSolutions, SmoSettings
from .kkt import Subset, Violation, only, used
from .rounding import Rounding
from .shrinking import SAMPLED_FROM, Descent, add_products, overflow_error, products

# A backend solves a problem of up to this many variables as one working set.
_LARGE = 2048


def solve_duals(
    batch: DualBatch, kernel: Kernel, X: Matrix, backend: Backend, settings: SmoSettings
) -> DualSolutions:
    """Minimise ``c'Kc/2 + linear'c`` over a box, with the sums fixed, for every problem at once.

    Each round optimises each problem's worst violators and freezes the rest (Joachims, 1999).
    A problem counts as converged only when its KKT gap is at most twice `tol` with the rounding
    of the gradient allowed for. One that SMO is slow on gets Newton steps, and one that neither
    helps is given up.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        return _Solver(batch, kernel, X, backend, settings).solve()


def _is_lopsided(K: Matrix, backend: Backend) -> bool:
    """Whether a matrix is so far from symmetric that SMO has no objective to lower, and cycles."""
    step = 1 + K.shape[0] // 512
    sample = np.asarray(backend.to_host(K[::step, ::step]), np.float64)
    return bool((sample - sample.T).std() > 0.01 * sample.std())


class _Solver:
    """The state of one solve. Masks and counts are host arrays with an entry for each problem."""

    def __init__(
        self, batch: DualBatch, kernel: Kernel, X: Matrix, backend: Backend, settings: SmoSettings
    ) -> None:
        self.batch, self.backend, self.settings = batch, backend, settings
        self.source = settings.source or backend.dual_source(kernel, X, settings.cache_bytes)
        xp, count = backend.xp, len(batch.sizes)
        self.tol = self.target = np.full(count, settings.tol, np.float64)
        self.rounding = Rounding(batch, kernel, X, self.source.radius2, self.tol, backend)
        self.kernel, self.X = kernel, X
        self.precise = self.rounding.needs_float64.copy()
        self.n_iter, self.checks, self.idle = np.zeros((3, count), np.int64)
        self.best = np.full((2, count), np.inf)  # objective and gap

        coef = (
            xp.zeros_like(batch.linear)
            if batch.start is None
            else xp.asarray(batch.start, copy=True)
        )
        self.duals = Duals(
            batch.rows, batch.lower, batch.upper, coef, xp.asarray(batch.linear, copy=True),
            batch.sizes, batch.gamma, batch.per_sign,
        )  # fmt: skip
        if batch.start is not None:
            self.rounding.observe(coef)
            for precise, among in self.by_precision(np.ones(count, bool)):
                add_products(self.source, backend, self.duals, self.variables(among), coef, precise)

    def solve(self) -> DualSolutions:
        sizes, max_iter = self.batch.sizes, self.settings.max_iter
        patience = self.source.patience
        limit = np.maximum(200 * sizes, 50 * patience) if max_iter < 0 else min(max_iter, 2**61)
        allowance = self.first_allowance()
        running, converged = np.ones(len(sizes), bool), np.zeros(len(sizes), bool)
        large = self.duals.rows.shape[1] > SAMPLED_FROM
        sampled = large and self.batch.start is None and self.settings.shrinking
        while True:
            for precise, among in self.by_precision(running):
                budget = among * np.minimum(allowance, limit - self.n_iter)
                descent = Descent(self.source, self.backend, self.settings, precise)
                if sampled:
                    steps = descent.start_from_sample(
                        self.duals, self.target, budget * (self.n_iter == 0)
                    )
                    self.n_iter += steps
                    budget -= steps
                steps, found = descent.run(self.duals, self.target, budget)
                self.n_iter += steps
            self.rounding.observe(self.duals.coef)
            self.target = np.maximum(self.tol, self.rounding.floor())
            reached = running & (found.gap <= self.target)
            found = self.verify(found, reached)
            certain = np.minimum(1.5 * self.tol, 2 * self.tol - self.rounding.doubt())
            converged |= reached & (found.gap <= certain)
            finished = reached & (found.gap <= 1.5 * self.target)
            running &= ~finished & (self.n_iter < limit) & (self.checks < 8)
            if np.count_nonzero(slow := running & ~reached):
                running &= ~self.stalled(slow, found)
                self.take_newton_steps(slow & running)
                allowance = np.where(slow, np.minimum(2 * allowance, limit), allowance)
            if not np.count_nonzero(running):
                return self.solutions(self.honest(found, ~converged), converged)

    def honest(self, found: Violation, unfinished: np.ndarray) -> Violation:
        """The gaps, from float64 gradients where an unchecked one may be mostly rounding."""
        if not np.count_nonzero(unfinished):
            return found
        error = self.rounding.gradient_error(self.n_iter / self.batch.sizes)
        if not (unsure := unfinished & (found.gap < 64 * error)).any():
            return found
        self.recompute(self.variables(unsure))
        return Violation.of(self.duals, self.backend)

    def first_allowance(self) -> np.ndarray:
        """The steps that SMO gets before Newton's method is tried."""
        sizes, rank = self.batch.sizes, self.kernel.max_rank(self.X.shape[1])
        usual = np.maximum(30 * sizes, self.source.patience)
        if rank > solver_costs(self.backend).cheap_rank or self.duals.rows.shape[1] <= _LARGE:
            return usual
        # A factor of low rank solves a large problem in the time of a few steps a variable.
        brief = np.minimum(usual, int(rank + 20) * sizes // 16 + self.source.patience // 16)
        return np.where(sizes > _LARGE, brief, usual)

    def by_precision(self, among: np.ndarray) -> Iterator[tuple[bool, np.ndarray]]:
        for precise in (False, True):
            if np.count_nonzero(chosen := among & (self.precise == precise)):
                yield precise, chosen

    def variables(self, among: np.ndarray) -> Array:
        return only(among, used(self.duals, self.backend), self.backend)

    def verify(self, found: Violation, reached: np.ndarray) -> Violation:
        """Recompute in float64 each gradient whose rounding could hide a gap of twice `tol`."""
        backend, rounding = self.backend, self.rounding
        sweeps = self.n_iter / self.batch.sizes
        error = rounding.gradient_error(sweeps)
        doubted = reached & (2 * error > self.tol)
        if not np.count_nonzero(doubted):
            return found
        chosen = found.unsettled(backend, 4 * error, doubted)
        if (sample := rounding.sample(self.duals, self.source, chosen, doubted)) is not None:
            before = backend.xp.asarray(self.duals.gradient, copy=True)
            self.recompute(sample > 0)
            error = rounding.measured(error, sample, self.duals.gradient - before, self.duals.coef)
            doubted &= 2 * error > self.tol
            chosen = found.unsettled(backend, 4 * error, doubted)
        self.recompute(rounding.still_doubtful(chosen, self.duals.coef, sweeps, doubted))
        self.checks += doubted
        self.precise |= self.checks > 2
        return Violation.of(self.duals, backend)

    def recompute(self, chosen: Array) -> None:
        duals, rows = self.duals, Subset(chosen, self.backend)
        if len(rows.problems):
            exact = products(self.source, self.backend, duals, rows, duals.coef, True)
            duals.gradient = rows.put(duals.gradient, exact + rows.take(self.batch.linear))

    def objective(self) -> np.ndarray:
        duals = self.duals
        twice = self.backend.xp.vecdot(duals.coef, duals.gradient + self.batch.linear)
        return fetch([twice], self.backend)[0] / 2

    def stalled(self, slow: np.ndarray, found: Violation) -> np.ndarray:
        """Which problems have lowered neither their objective nor their gap in three tries."""
        if self.kernel.name == "precomputed" and _is_lopsided(self.X, self.backend):
            return slow
        now = np.stack([self.objective(), found.gap])
        better = (now + np.abs(now) * [[1e-9], [0.1]] < self.best).any(axis=0)
        self.best = np.where(slow, np.minimum(self.best, now), self.best)
        self.idle = np.where(slow & better, 0, self.idle + slow)
        self.precise |= self.idle > 0
        return self.idle >= 3

    def take_newton_steps(self, slow: np.ndarray) -> None:
        if not slow.any():
            return
        from .newton import improve

        self.recompute(self.variables(slow))
        effort = self.n_iter / self.source.patience
        for problem in np.flatnonzero(slow).tolist():
            tol = float(self.target[problem])
            self.precise[problem] |= improve(
                self.duals,
                problem,
                self.source,
                self.backend,
                tol,
                effort[problem],
                self.kernel,
                self.X,
            )

    def solutions(self, found: Violation, converged: np.ndarray) -> DualSolutions:
        levels = found.multipliers()
        first, last = levels[0], np.where(self.batch.per_sign, levels[-1], levels[0])
        intercept, margin, objective = -(first + last) / 2, (first - last) / 2, self.objective()
        if not np.isfinite(intercept).all():
            raise overflow_error()
        gap = np.maximum(found.gap, 0)
        return DualSolutions(
            self.duals.coef, intercept, margin, objective, gap, self.n_iter, converged
        )
