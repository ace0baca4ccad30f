"""The card's own limits, to read the other results against."""

from pathlib import Path

import numpy as np

from .harness import Case, Job, compare
from .harness.baselines import gemm_job

GEMMS = {"half-gemm": "float16", "sgemm": "float32", "dgemm": "float64"}


def arithmetic_job(contender, settings):
    if contender in GEMMS:
        return gemm_job(settings, GEMMS[contender])
    cupy = settings.xp
    source = Path(__file__).with_name("exponentials.cu").read_text(encoding="utf-8")
    kernel = cupy.RawKernel(source, "exponentials")
    blocks, steps = settings.size(1 << 14, 2), settings.size(4096, 4)
    out = cupy.empty(blocks * 256, dtype="float32")
    return Job(lambda: kernel((blocks,), (256,), (out, np.int32(steps))), work=out.size * steps * 4)


def copy_job(contender, settings, n_bytes=1 << 30):
    """Work is in bytes moved; a copy within the device counts those read and those written."""
    import cupyx

    cupy, n_bytes = settings.xp, settings.size(n_bytes, 4096)
    target = cupy.empty(n_bytes, dtype="uint8")
    if contender == "device":
        source = cupy.ones_like(target)
        return Job(lambda: cupy.copyto(target, source), work=2 * n_bytes)
    source = (cupyx.empty_pinned if contender == "pinned" else np.empty)(n_bytes, dtype="uint8")
    source[:] = 1
    return Job(lambda: target.set(source), work=n_bytes)


def latency_job(contender, settings):
    x = settings.xp.ones(1, dtype="float32")
    return Job(lambda: (x + x).get())


def ceiling(name, setup, *ceilings):
    options = {"device": "cuda", "ours": False, "allowance": 0.6 * len(ceilings)}
    return Case("ceilings", name, setup, ceilings=ceilings, **options)


test_ceilings = compare(
    [
        ceiling("operations", arithmetic_job, *GEMMS, "exp2"),
        ceiling("bytes", copy_job, "device", "pinned", "pageable"),
        ceiling("latency", latency_job, "launch-and-read"),
    ]
)
