"""Solvers for linear models: a batch of problems over one design matrix. Start at `plan.py`."""

from .one_class import one_class_problem
from .plan import LinearPlan, plan_linear
from .problem import LinearControl, LinearProblem, LinearSolution
from .solve import solve_linear

__all__ = [
    "LinearControl",
    "LinearPlan",
    "LinearProblem",
    "LinearSolution",
    "one_class_problem",
    "plan_linear",
    "solve_linear",
]
