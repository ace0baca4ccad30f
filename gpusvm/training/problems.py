"""Dual problems of any sizes, end to end on the host, and their solution in padded batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np

from ..backends.protocol import Backend, Kernel, Matrix
from ..solvers.duals import DualBatch, DualSolutions, SmoSettings
from ..solvers.smo import solve_duals

# Padded variables in one batch; with the solver's own arrays, each takes about 100 bytes.
BATCH_VARIABLES = 1 << 23
# Padding beyond this multiple of a problem's size costs more than another batch does.
MAX_PADDING = 3
SMALL_BATCH = 1 << 16


class Problems(NamedTuple):
    """`DualBatch` without padding. The first four arrays have an entry for each variable."""

    rows: np.ndarray
    bound: np.ndarray  # the bound that is not zero
    linear: np.ndarray
    start: np.ndarray | None
    sizes: np.ndarray
    gamma: np.ndarray
    tol: np.ndarray


def ragged_range(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, end to end."""
    shifts = (starts - lengths.cumsum() + lengths).repeat(lengths)
    shifts += np.arange(len(shifts))
    return shifts


def solve_together(
    groups: Sequence[Problems],
    per_sign: bool,
    kernel: Kernel,
    X: Matrix,
    backend: Backend,
    settings: SmoSettings,
) -> list[DualSolutions]:
    """Solve all groups' problems in as few batches as pays. Coefficients return end to end."""
    if len(groups) == 1:
        return [_solve(groups[0], per_sign, kernel, X, backend, settings)]
    if any(group.start is not None for group in groups):
        groups = [
            group._replace(start=np.zeros(len(group.rows))) if group.start is None else group
            for group in groups
        ]
    joined = (
        None if parts[0] is None else np.concatenate(parts) for parts in zip(*groups, strict=True)
    )
    solved = vars(_solve(Problems._make(joined), per_sign, kernel, X, backend, settings))
    solutions, problem, variable = [], 0, 0
    for group in groups:
        own = {name: each[problem : problem + len(group.sizes)] for name, each in solved.items()}
        own["coef"] = solved["coef"][variable : variable + len(group.rows)]
        solutions.append(DualSolutions(**own))
        problem, variable = problem + len(group.sizes), variable + len(group.rows)
    return solutions


def _solve(
    problems: Problems,
    per_sign: bool,
    kernel: Kernel,
    X: Matrix,
    backend: Backend,
    settings: SmoSettings,
) -> DualSolutions:
    sizes = problems.sizes
    if not len(sizes):  # folds that are each left with one class
        return DualSolutions(*(np.empty(0) for _ in fields(DualSolutions)))
    width, total = int(sizes.max()), len(problems.rows)
    if len(sizes) == 1 or len(sizes) * width <= min(2 * total + SMALL_BATCH, BATCH_VARIABLES):
        return _solve_batch(problems, width, per_sign, kernel, X, backend, settings)

    offsets = sizes.cumsum() - sizes
    solved: dict[str, np.ndarray] = {}
    for chosen in _similar_sizes(sizes):
        variables = ragged_range(offsets[chosen], sizes[chosen])
        part = Problems._make(
            [None if each is None else each[variables] for each in problems[:4]]
            + [each[chosen] for each in problems[4:]]
        )
        width = int(part.sizes[0])
        solutions = _solve_batch(part, width, per_sign, kernel, X, backend, settings)
        for name, values in vars(solutions).items():
            where, length = (variables, total) if name == "coef" else (chosen, len(sizes))
            solved.setdefault(name, np.empty(length, values.dtype))[where] = values
    return DualSolutions(**solved)


def _similar_sizes(sizes: np.ndarray) -> Iterator[np.ndarray]:
    """The problems of each batch, largest first."""
    order = np.argsort(-sizes, kind="stable")
    while len(order):
        width = sizes[order[0]]
        similar = np.count_nonzero(sizes[order] * MAX_PADDING >= width)
        count = max(min(max(similar, SMALL_BATCH // width), BATCH_VARIABLES // width), 1)
        yield order[:count]
        order = order[count:]


def _solve_batch(
    problems: Problems,
    width: int,
    per_sign: bool,
    kernel: Kernel,
    X: Matrix,
    backend: Backend,
    settings: SmoSettings,
) -> DualSolutions:
    sizes = problems.sizes
    shape = (len(sizes), width)
    used = None if len(problems.rows) == shape[0] * width else np.arange(width) < sizes[:, None]

    def padded(values: np.ndarray) -> np.ndarray:
        if used is None:
            return values.reshape(shape)
        table = np.zeros(shape, values.dtype)
        table[used] = values
        return table

    put, xp = backend.asarray, backend.xp
    bound = put(padded(problems.bound))
    batch = DualBatch(
        rows=put(padded(problems.rows)),
        lower=xp.minimum(bound, 0.0),
        upper=xp.maximum(bound, 0.0),
        linear=put(padded(problems.linear)),
        start=None if problems.start is None else put(padded(problems.start)),
        sizes=sizes,
        gamma=problems.gamma,
        per_sign=np.full(shape[0], per_sign),
    )
    solutions = solve_duals(batch, kernel, X, backend, replace(settings, tol=problems.tol))
    coef = backend.to_host(solutions.coef)
    return DualSolutions(**vars(solutions) | {"coef": coef.ravel() if used is None else coef[used]})
