"""Where a GPU job's time goes, by PyTorch's profiler, which also sees CuPy's kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def longest_kernels(run: Callable[[], Any]) -> dict[str, Any]:
    """The seconds that the GPU was busy during `run`, and those of its three longest kernels."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        run()
    on_gpu = [event for event in trace.key_averages() if event.device_type.name == "CUDA"]
    spent = sorted(((event.device_time_total / 1e6, event.key) for event in on_gpu), reverse=True)
    longest = {name[:24]: seconds for seconds, name in spent[:3]}
    return {"busy s": float(sum(seconds for seconds, _ in spent)), **longest}
