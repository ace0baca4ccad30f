"""The solver of every kernel SVM: two-level SMO on a batch of dual problems.

Read `solve` first. `plan` chooses the methods, `shrinking` runs the backend's rounds, `rounding`
proves the result, `newton` takes over where SMO is slow, and `margins` lowers nu-SVC's tolerance.
"""

from .duals import DualBatch, DualSolutions, Ending, SmoSettings
from .plan import SmoPlan, SmoShape, plan_smo
from .solve import solve_duals

__all__ = [
    "DualBatch",
    "DualSolutions",
    "Ending",
    "SmoPlan",
    "SmoSettings",
    "SmoShape",
    "plan_smo",
    "solve_duals",
]
