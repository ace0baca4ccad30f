"""What a file of cases needs."""

from .cases import OUR_CPU, OURS, Case, Job, Settings, Unavailable, compare

__all__ = ["OURS", "OUR_CPU", "Case", "Job", "Settings", "Unavailable", "compare"]
