"""Lets threadpoolctl limit the compiled loops' threads."""

from __future__ import annotations

import threadpoolctl
from gpusvm_native import processor


class _ThreadController(threadpoolctl.LibController):
    """Our pool is not OpenMP's, but it obeys the limits that users and libraries set for that."""

    user_api, internal_api = "openmp", "gpusvm"
    filename_prefixes, check_symbols = ("processor",), ("gpusvm_thread_limit",)

    def get_num_threads(self) -> int:
        return processor.thread_limit()

    def set_num_threads(self, num_threads: int) -> None:
        processor.set_thread_limit(num_threads)

    def get_version(self) -> None:
        return None


threadpoolctl.register(_ThreadController)
