"""The devices that can compute, behind the one protocol in `protocol.py`."""

from .arrays import is_sparse, numpy_dtype
from .dispatch import backend_of, cpu_backend, select_backend, times
from .memory import require_memory

__all__ = [
    "backend_of",
    "cpu_backend",
    "is_sparse",
    "numpy_dtype",
    "require_memory",
    "select_backend",
    "times",
]
