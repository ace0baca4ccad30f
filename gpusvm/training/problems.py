"""Dual problems of any sizes, end to end on the host, and their solution in padded batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import Array, Backend, Kernel, Matrix
from ..solvers.smo import DualBatch, DualSolutions, SmoSettings, solve_duals
from ..solvers.smo.plan import similar_batches


class RaggedBatch(NamedTuple):
    """`DualBatch` without padding. The first four arrays have an entry for each variable."""

    rows: np.ndarray
    bound: np.ndarray  # the bound that is not zero
    linear: np.ndarray
    start: np.ndarray | None
    sizes: np.ndarray
    gamma: np.ndarray
    tol: np.ndarray

    @property
    def counts(self) -> tuple[int, int]:
        """Of problems and of variables."""
        return len(self.sizes), len(self.rows)

    def part(self, problems: np.ndarray | slice, variables: np.ndarray | slice) -> RaggedBatch:
        return RaggedBatch._make(
            [None if each is None else each[variables] for each in self[:4]]
            + [each[problems] for each in self[4:]]
        )


Solver = Callable[[RaggedBatch], DualSolutions]


class WideningBounds:
    """Solves the same problems again and again, each time with bounds that are no narrower.

    A solution with no variable at its outer bound stays one, with the very same KKT gap.
    """

    def __init__(self) -> None:
        self._last: tuple[DualSolutions, np.ndarray] | None = None

    def solve(self, problems: RaggedBatch, solver: Solver) -> DualSolutions:
        sizes = problems.sizes
        if self._last is None:
            solved = solver(problems)
        else:
            earlier, unsolved = self._last
            variables = unsolved.repeat(sizes)
            found = vars(solver(problems.part(unsolved, variables)))
            solved = DualSolutions(**{name: each.copy() for name, each in vars(earlier).items()})
            solved.n_iter[:] = 0
            for name, values in vars(solved).items():
                values[variables if name == "coef" else unsolved] = found[name]
        at_bound = np.abs(solved.coef) >= np.abs(problems.bound)
        unsolved = np.logical_or.reduceat(at_bound, sizes.cumsum() - sizes) | ~solved.converged
        self._last = None if unsolved.all() else (solved, unsolved)
        return solved


def ragged_range(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, end to end."""
    shifts = (starts - lengths.cumsum() + lengths).repeat(lengths)
    shifts += np.arange(len(shifts))
    return shifts


def solve_in_batches(
    problems: RaggedBatch,
    per_sign: bool,
    kernel: Kernel,
    X: Matrix,
    backend: Backend,
    settings: SmoSettings,
) -> DualSolutions:
    """Solve in as few padded batches as pays. Coefficients return end to end, on the host."""
    sizes = problems.sizes
    solved: dict[str, np.ndarray] = {}
    offsets = sizes.cumsum() - sizes
    for chosen in similar_batches(sizes) if len(sizes) else ():  # a fold may have only one class
        whole = isinstance(chosen, slice)
        variables = chosen if whole else ragged_range(offsets[chosen], sizes[chosen])
        part = problems.part(chosen, variables)
        if not whole and settings.source is None:
            settings = replace(
                settings, source=backend.dual_source(kernel, X, settings.cache_bytes)
            )
        batch, used = _padded(part, per_sign, backend)
        found = vars(solve_duals(batch, kernel, X, backend, replace(settings, tol=part.tol)))
        found["coef"] = backend.to_host(found["coef"])[used].ravel()
        if whole:
            return DualSolutions(**found)
        settings = replace(settings, explain=None)  # the first batch's plan speaks for the rest
        for name, values in found.items():
            where, length = (variables, sizes.sum()) if name == "coef" else (chosen, len(sizes))
            solved.setdefault(name, np.empty(length, values.dtype))[where] = values
    empty = {each.name: np.empty(0) for each in fields(DualSolutions)}
    return DualSolutions(**empty | {"n_iter": np.empty(0, np.int64)} | solved)


def joined(groups: Sequence[RaggedBatch]) -> RaggedBatch:
    if len(groups) == 1:
        return groups[0]
    if any(group.start is not None for group in groups):
        groups = [
            group._replace(start=np.zeros(len(group.rows))) if group.start is None else group
            for group in groups
        ]
    columns = zip(*groups, strict=True)
    return RaggedBatch._make(
        None if parts[0] is None else np.concatenate(parts) for parts in columns
    )


def by_group(solved: DualSolutions, counts: Sequence[tuple[int, int]]) -> Iterator[DualSolutions]:
    """The solutions of `joined` problems, parted again into batches with these `counts`."""
    problem, variable = 0, 0
    for n_problems, n_variables in counts:
        own = {name: each[problem : problem + n_problems] for name, each in vars(solved).items()}
        own["coef"] = solved.coef[variable : variable + n_variables]
        yield DualSolutions(**own)
        problem, variable = problem + n_problems, variable + n_variables


def _padded(problems: RaggedBatch, per_sign: bool, backend: Backend) -> tuple[DualBatch, Any]:
    """The batch, and an index of the entries that are no padding."""
    sizes = problems.sizes
    shape = (len(sizes), int(sizes.max()))
    full = len(problems.rows) == shape[0] * shape[1]
    used: Any = ... if full else np.arange(shape[1]) < sizes[:, None]

    def put(values: np.ndarray) -> Array:
        if full:
            return backend.asarray(values.reshape(shape))
        table = np.zeros(shape, values.dtype)
        table[used] = values
        return backend.asarray(table)

    bound = put(problems.bound)
    batch = DualBatch(
        rows=put(problems.rows),
        lower=backend.xp.minimum(bound, 0.0),
        upper=backend.xp.maximum(bound, 0.0),
        linear=put(problems.linear),
        start=None if problems.start is None else put(problems.start),
        sizes=sizes,
        gamma=problems.gamma,
        per_sign=np.full(shape[0], per_sign),
    )
    return batch, used
