"""Solvers for linear models: a batch of problems over one design matrix."""

from .problem import Control, Problem, Solution
from .solve import solve_linear

__all__ = ["Control", "Problem", "Solution", "solve_linear"]
