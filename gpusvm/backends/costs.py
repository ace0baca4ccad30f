"""What the dual solver's shortcuts are worth on each backend. Where unmeasured, none is taken."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .precision import depth_in_runs
from .protocol import Backend


class SolverCosts(NamedTuple):
    # The length of a plain sum that errs as much as a dot product of so many features.
    depth: Callable[[int], int] = int
    # The multiply-adds from which a check in float64 is worth cutting short. For that, the
    # backend's dual sources need a method `row_norms`.
    dear_check: float = math.inf
    # Up to this rank, Newton's method on the host costs only a few pair steps a variable.
    cheap_rank: int = 0
    # Past this many dense features, a dual source reads the entries that it has stored.
    features_to_store: float = math.inf
    # Float32 pays, with its checks and further rounds, while one coefficient's estimated error is
    # at most this share of the linear term.
    float32_error: float = 0.02


_MEASURED = {"cpu": SolverCosts(depth_in_runs, 1e7, 200, 128, 0.2)}
_UNMEASURED = SolverCosts()


def solver_costs(backend: Backend) -> SolverCosts:
    return _MEASURED.get(backend.name, _UNMEASURED)
