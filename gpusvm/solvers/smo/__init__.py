"""The solver of every kernel SVM: two-level SMO on a batch of dual problems."""

from .duals import DualBatch, DualSolutions, SmoSettings
from .solve import solve_duals

__all__ = ["DualBatch", "DualSolutions", "SmoSettings", "solve_duals"]
