"""Fitted models as plain arrays: decision values, votes and probabilities on any backend."""

from .kernel import KernelModel
from .linear import LinearModel
from .probability import Platt
from .voting import OneVsOne

__all__ = ["KernelModel", "LinearModel", "OneVsOne", "Platt"]
