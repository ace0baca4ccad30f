"""LS-SVM training: rows, targets and weights in, a model out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..backends import backend_of, require_memory, times
from ..backends.csr import is_mostly_empty, with_empty_columns, without_empty_columns
from ..backends.protocol import Array, Kernel, Matrix
from ..inputs.matrix import InputMatrix
from ..models.arrays import take_rows
from ..models.kernel import KernelModel
from ..solvers.lssvm.bases import Centres
from ..solvers.lssvm.exact import (
    COSTLY_ENTRY,
    SMALL_TILES,
    Settings,
    Solution,
    solve_exactly,
    solve_if_easy,
)
from ..solvers.lssvm.path import Reduction
from ..solvers.lssvm.primal import is_factored, solve_primal
from ..solvers.lssvm.ridge import solve_on_centres
from ..solvers.lssvm.system import KernelMatrix, System, as_dtype
from ..solvers.lssvm.triangle import triangle_bytes
from .held_out import draw_folds
from .platt import N_FOLDS, fit_sigmoids

SOLVERS = ("auto", "cholesky", "cg", "stored_cg", "primal")
# One decomposition costs about as much as this many separate fits, and this many with their
# leave-one-out residuals.
PATH_FITS, PATH_LOO_FITS = 12, 6
# Held-out values beyond this many add little to a calibration.
ENOUGH_HELD_OUT = 20_000
# The least that any solver holds for each row and output: the targets, and copies while it works.
BYTES_PER_TARGET = 32


@dataclass(frozen=True)
class LssvmFit:
    """`dual_coef` has a row for each training row in `support`.

    The primal solver's model has the weights as its vectors, and no training rows.
    """

    model: KernelModel
    dual_coef: Array
    support: np.ndarray
    solver: str
    n_iter: int
    residual: float
    loo_residuals: np.ndarray | None  # on the host, for every training row
    solution: Solution  # for the solvers' targets


def one_vs_rest(codes: np.ndarray, n_classes: int) -> np.ndarray:
    """Targets of -1 and +1, with one column for each class, or for the second of two."""
    require_memory(
        backend_of(codes),
        BYTES_PER_TARGET * len(codes) * (n_classes if n_classes > 2 else 1),
        f"One-vs-rest training of {n_classes:,} classes on {len(codes):,} rows",
        "Use fewer classes or rows. If the target is a quantity, use LSSVMRegressor.",
    )
    classes = np.arange(n_classes) if n_classes > 2 else np.ones(1, int)
    return np.where(codes[:, None] == classes, 1.0, -1.0)


@dataclass
class Problem:
    """Everything about a fit but C. `targets` (rows, outputs) and `weight` are on the host.

    With `n_centers`, the rows are only ever read in chunks. A `function` then stands for a
    precomputed kernel: it gives the kernel values between two matrices of rows.
    """

    rows: InputMatrix
    targets: np.ndarray
    weight: np.ndarray
    kernel: Kernel
    settings: Settings = field(default_factory=Settings)
    n_centers: int | None = None
    seed: int = 0
    function: Callable[[Matrix, Matrix], Array] | None = None

    def __post_init__(self) -> None:
        solver = self.settings.solver
        if solver == "primal" and self.kernel.name != "linear":
            raise ValueError(
                f"solver='primal' needs the linear kernel, not {self.kernel.name!r}. "
                "Use solver='auto', or set n_centers."
            )
        if self.n_centers and solver != "auto":
            raise ValueError(
                f"solver={solver!r} solves the exact problem, and n_centers={self.n_centers} asks "
                "for an approximation, which has its own solver. Use solver='auto'."
            )
        if self.settings.leave_one_out == "exact" and solver in ("cg", "stored_cg"):
            raise ValueError(
                f"Leave-one-out residuals come from a factor, and solver={solver!r} makes none. "
                "Use solver='auto' or 'cholesky'."
            )
        self.backend = self.rows.backend
        self._used = np.flatnonzero(self.weight)
        self._all_used = len(self._used) == len(self.weight)
        if len(self._used) < (2 if self.settings.leave_one_out == "exact" else 1):
            raise ValueError(
                f"Too few rows have a positive weight: n_samples={len(self._used)}. A fit needs "
                "one, and leave-one-out residuals need two."
            )
        # Solvers get targets that are centred and of unit length.
        used = self.targets if self._all_used else self.targets[self._used]
        size = np.abs(used).max(axis=0)
        size[size == 0] = 1.0
        self._offset = size * (used / size).mean(axis=0)
        self._spread = size * np.linalg.norm((used - self._offset) / size, axis=0)
        self._length = np.where(self._spread > 0, self._spread, 1.0)

    @np.errstate(all="ignore")  # what overflows fails the check of the residual
    def fit(self, C: float, start: LssvmFit | None = None) -> LssvmFit:
        """Iterations begin at `start`, this problem's fit at another C."""
        if self.n_centers:
            return self._fit_centres(C, start)
        if self._is_primal():
            return self._fit_primal(C, start)
        return self._exact(solve_exactly(self._system(C, self._matrix, start), self.settings))

    @np.errstate(all="ignore")
    def path(self, Cs: Sequence[float]) -> list[LssvmFit]:
        """A fit for each C, in order, sharing the work that does not depend on it."""
        if self.n_centers or self._is_primal():
            return self._along(Cs, lambda index, start: self.fit(Cs[index], start))
        n, workspace = len(self._used), self.backend.linalg.workspace
        loo = bool(self.settings.leave_one_out)
        K = self._matrix
        if len(Cs) > 2 and K.entry_cost > COSTLY_ENTRY and 8 * n * n <= workspace:
            whole = K.block(slice(0, n), slice(0, n), self.backend.xp.float64)
            K = KernelMatrix(Kernel("precomputed"), whole, self.backend)
        for C in Cs:
            self._cost(C)  # refuses what is out of range before any work is shared
        # Iterations overtake the decomposition as the rows grow, but give no leave-one-out.
        pays = len(Cs) >= (PATH_LOO_FITS if loo else PATH_FITS * max(1, n / self._few_rows / 2))
        shared: list[Solution | None] = [None] * len(Cs)
        if pays and self.settings.solver in ("auto", "cholesky"):
            reduction = Reduction(self._system(1.0, K))
            shared = list(reduction.solutions(list(Cs), self.settings.tol, loo))

        def fit(index: int, start: LssvmFit | None) -> LssvmFit:
            solution = shared[index]
            if not (solution and solution.error <= self.settings.tol):
                solution = solve_exactly(self._system(Cs[index], K, start), self.settings)
            return self._exact(solution)

        return self._along(Cs, fit)

    def _along(
        self, Cs: Sequence[float], fit: Callable[[int, LssvmFit | None], LssvmFit]
    ) -> list[LssvmFit]:
        """Fits from the smallest C up, each given the one before it to start from."""
        fits, start = {}, None
        for index in np.argsort(Cs).tolist():
            fits[index] = last = fit(index, start)
            # A capped fit must stop where a fit on its own would.
            warm = self.settings.max_iter < 0 and last.residual <= self.settings.tol
            start = last if warm else None
        return [fits[index] for index in range(len(Cs))]

    def calibrate(self, C: float, fit: LssvmFit) -> np.ndarray:
        """Rows of slopes and offsets that turn a classifier's values into log-odds, by Platt."""
        rows, values = self._held_out_values(C, fit)
        positive, values = self.targets[rows].T > 0, np.nan_to_num(values.T, posinf=0, neginf=0)
        counts = np.stack([positive.sum(axis=1), (~positive).sum(axis=1)], axis=1)
        # A class that has no weight, or all of it, is certain.
        terms = np.stack([np.zeros(len(counts)), np.where(counts[:, 0], 50.0, -50.0)])
        if (mixed := counts.all(axis=1)).any():
            runs = np.take_along_axis(values, np.argsort(~positive, axis=1, kind="stable"), axis=1)
            terms[:, mixed] = np.negative(fit_sigmoids(runs[mixed].ravel(), counts[mixed].ravel()))
        return terms

    def _held_out_values(self, C: float, fit: LssvmFit) -> tuple[np.ndarray, np.ndarray]:
        """Rows, and their values when left out: alone if `fit` says, and otherwise with a fold."""
        if fit.loo_residuals is not None:
            return self._used, (self.targets - fit.loo_residuals)[self._used]
        codes = np.c_[np.zeros(len(self._used)), self.targets[self._used]].argmax(axis=1)
        folds = np.full(len(self.weight), -1)
        folds[self._used] = draw_folds(len(codes), min(N_FOLDS, len(codes)), self.seed, codes)
        settings = replace(self.settings, leave_one_out=None, tol=max(self.settings.tol, 1e-4))
        rows: list[np.ndarray] = []
        values = []
        for fold in np.unique(folds[self._used]):
            problem = replace(self, weight=self.weight * (folds != fold), settings=settings)
            rows.append(self._used[folds[self._used] == fold])
            values.append(self._values(problem.fit(C).model, rows[-1]))
            if sum(map(len, rows)) >= ENOUGH_HELD_OUT:
                break
        return np.concatenate(rows), np.concatenate(values)

    @property
    def _few_rows(self) -> int:
        return SMALL_TILES * self.backend.linalg.tile

    def _is_primal(self) -> bool:
        if self.kernel.name != "linear" or self.settings.solver != "auto":
            return self.settings.solver == "primal"
        if not self.rows.gathered:
            return True
        n_rows = len(self._used)
        iterates = self.rows.sparse and n_rows > self._few_rows
        if self.rows.shape[1] < n_rows or not iterates:
            return self.rows.shape[1] < n_rows
        # Where the primal solver would factor its matrix, the dual's is the smaller one.
        features = self._features[0]
        factored = is_factored(features, features.whole().nnz, self.settings)
        return features.shape[1] < n_rows if factored else True

    def _cost(self, C: float) -> np.ndarray:
        low, high = (
            float(C) * float(self.weight[self._used].min()),
            float(C) * float(self.weight.max()),
        )
        if not 1e-150 < low <= high < 1e150:
            raise ValueError(
                f"C times the positive weights ranges from {low:.3g} to {high:.3g}, beyond "
                "what float64 can solve for. Keep it between 1e-150 and 1e150."
            )
        return C * self.weight

    def _unit_targets(self, rows: np.ndarray | slice) -> Array:
        return self.backend.asarray((self.targets[rows] - self._offset) / self._length)

    def _submatrix(self, indices: np.ndarray) -> Matrix:
        """These rows; of a precomputed kernel, these columns too."""
        X = self.rows.take(indices)
        if self.function:
            return self.function(X, X)
        return self._columns(X, indices) if self.kernel.name == "precomputed" else X

    def _columns(self, K: Array, indices: np.ndarray) -> Array:
        return self.backend.xp.take(K, self.backend.asarray(indices), axis=1)

    @cached_property
    def _matrix(self) -> KernelMatrix:
        # The model keeps its vectors, so they must be a copy; it keeps no precomputed kernel.
        shared = self._all_used and self.kernel.name == "precomputed"
        X = self.rows.whole() if shared else self._submatrix(self._used)
        return KernelMatrix(self.kernel, X, self.backend)

    def _system(self, C: float, K: KernelMatrix, start: LssvmFit | None = None) -> System:
        guess = start.dual_coef / self.backend.asarray(self._length) if start else None
        ridge = self.backend.asarray(1 / self._cost(C)[self._used])
        return System(K, ridge, self._unit_targets(self._used), guess)

    def _exact(self, solution: Solution) -> LssvmFit:
        fit = self._result(solution, self._matrix, self._used)
        if fit.loo_residuals is None or self._all_used:
            return fit
        # A row without weight is left out already.
        residuals, unused = np.empty_like(self.targets), np.flatnonzero(self.weight == 0)
        residuals[self._used] = fit.loo_residuals
        residuals[unused] = self.targets[unused] - self._values(fit.model, unused)
        return replace(fit, loo_residuals=residuals)

    @cached_property
    def _centres(self) -> tuple[np.ndarray, Centres]:
        """Rows drawn evenly from those of positive weight, less any that the others span."""
        assert self.n_centers
        backend, count = self.backend, min(self.n_centers, len(self._used))
        require_memory(
            backend,
            2 * triangle_bytes(count, 8, backend),
            f"A fit with {count:,} centres",
            "Lower n_centers.",
        )
        indices = np.sort(np.random.default_rng(self.seed).choice(self._used, count, replace=False))
        basis = self._basis(indices)
        kept = basis.independent()
        return (
            (indices, basis) if len(kept) == count else (indices[kept], self._basis(indices[kept]))
        )

    def _basis(self, indices: np.ndarray) -> Centres:
        K = KernelMatrix(self.kernel, self._submatrix(indices), self.backend)
        if function := self.function:
            vectors = self.rows.take(indices)
            return Centres(K, lambda X: function(X, vectors))
        return Centres(K, (lambda X: self._columns(X, indices)) if K.given else None)

    def _fit_centres(self, C: float, start: LssvmFit | None) -> LssvmFit:
        indices, basis = self._centres
        targets, guess = self._unit_targets(slice(None)), start.solution if start else None
        solution = solve_on_centres(self.rows, basis, targets, self._cost(C), self.settings, guess)
        return self._result(solution, basis.K, indices)

    @cached_property
    def _features(self) -> tuple[InputMatrix, Array | None]:
        """The rows without their empty columns if those are most, and then the columns kept."""
        rows = self.rows
        if not (rows.sparse and rows.gathered and is_mostly_empty(rows.whole())):
            return rows, None
        X, columns = without_empty_columns(rows.whole())
        return InputMatrix(X, backend=self.backend), columns

    def _solve_primal(self, C: float, start: LssvmFit | None) -> tuple[Solution, Array]:
        """The weights of `_features`, and the dual coefficients of the rows in use."""
        (rows, _), settings, backend = self._features, self.settings, self.backend
        guess, spent = start.solution if start else None, 0
        wide = rows.sparse and rows.gathered and rows.shape[1] > len(self._used)
        if wide and not is_factored(rows, rows.whole().nnz, settings):
            X = rows.whole() if self._all_used else rows.take(self._used)
            K = KernelMatrix(self.kernel, X, backend)
            dual = solve_if_easy(self._system(C, K, start), settings)
            weights = replace(
                dual, coef=times(as_dtype(X, backend.xp.float64, backend).T, dual.coef)
            )
            spent = dual.n_iter
            if dual.error <= settings.tol or 0 <= settings.max_iter <= spent:
                return weights, dual.coef
            settings = replace(settings, max_iter=max(settings.max_iter - spent, -1))
        targets = self._unit_targets(slice(None))
        solution, duals = solve_primal(rows, targets, self._cost(C), settings, guess)
        duals = duals if self._all_used else take_rows(duals, self._used, backend)
        return replace(solution, n_iter=solution.n_iter + spent), duals

    def _fit_primal(self, C: float, start: LssvmFit | None) -> LssvmFit:
        backend, xp = self.backend, self.backend.xp
        solution, dual = self._solve_primal(C, start)
        fit = self._result(solution, None, self._used)
        weights = backend.linalg.copy(fit.dual_coef.T, xp.float64)
        identity = xp.eye(weights.shape[0], dtype=xp.float64, device=backend.device)
        if (columns := self._features[1]) is not None:
            weights = with_empty_columns(weights, columns, self.rows.whole())
        return replace(
            fit,
            model=replace(fit.model, vectors=weights, coef=identity, indices=None),
            dual_coef=dual * backend.asarray(self._length),
        )

    def _result(self, solution: Solution, K: KernelMatrix | None, support: np.ndarray) -> LssvmFit:
        """Undo the scaling of the targets."""
        backend, loo = self.backend, solution.loo_residuals
        length = backend.asarray(self._length)
        model = KernelModel(
            self.kernel,
            None if K is None or K.given else K.X,
            solution.coef * length,
            solution.intercept * length + backend.asarray(self._offset),
            indices=support,
            scale=float(self._length.min()) / len(self._used) ** 0.5,
        )
        loo = None if loo is None else backend.to_host(loo) * self._length
        progress = solution.solver, solution.n_iter, solution.error
        return LssvmFit(model, model.coef, support, *progress, loo, solution)

    def _values(self, model: KernelModel, indices: np.ndarray) -> np.ndarray:
        """A model's values for some of the training rows, on the host."""
        if not self.rows.gathered:
            return self.rows.map(lambda X, on: model.values(X, on, on.xp.float64))[indices]
        backend, parts = self.backend, []
        width = self.rows.shape[1] + (model.coef.shape[0] if self.function else 0)
        if self.function:
            assert model.indices is not None
            vectors, model = self.rows.take(model.indices), replace(model, indices=None)
        for part in np.array_split(indices, 1 + min(len(indices) - 1, len(indices) * width >> 22)):
            X = self.rows.take(part)
            X = self.function(X, vectors) if self.function else X
            parts.append(backend.to_host(model.values(X, backend, backend.xp.float64)))
        return np.concatenate(parts)
