"""Moved to `gpusvm.solvers.smo`."""

from .smo import DualBatch, DualSolutions, SmoSettings

__all__ = ["DualBatch", "DualSolutions", "SmoSettings"]
