"""What a file of cases needs."""

from .cases import OURS, Case, Job, Settings, Unavailable, compare

__all__ = ["OURS", "Case", "Job", "Settings", "Unavailable", "compare"]
