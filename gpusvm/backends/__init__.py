"""The devices that can compute, and which of them serves an array."""

from .arrays import is_sparse, numpy_dtype, to_numpy
from .dispatch import backend_of, select_backend
from .memory import require_memory, using

__all__ = [
    "backend_of",
    "is_sparse",
    "numpy_dtype",
    "require_memory",
    "select_backend",
    "to_numpy",
    "using",
]
