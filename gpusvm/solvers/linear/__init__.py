"""Solvers for linear models: a batch of problems over one design matrix."""

from .one_class import solve_one_class
from .problem import Control, Problem, Solution
from .solve import solve_linear

__all__ = ["Control", "Problem", "Solution", "solve_linear", "solve_one_class"]
