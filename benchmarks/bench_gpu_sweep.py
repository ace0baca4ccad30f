"""Other tile shapes and work sizes beside the CUDA backend's defaults. A ratio under 1 beats them.

A candidate is ``field=value`` for a field of `Tuning`; a tile's value is written
``warps,columns,stages,blocks,batches``.
"""

import ast
import dataclasses
import functools

from .harness import OURS, Case, Job, compare
from .harness.datasets import normal
from .harness.estimators import Fit, fit_job
from .harness.optimality import product_error

TILES = {
    "halves_short": ["4,64,2,4", "4,128,3,3", "8,128,2,2"],
    "halves_narrow": ["4,32,2,4", "4,128,2,2", "8,64,2,2"],
    "halves_wide": ["8,128,3,1", "8,64,3,2", "4,128,3,2"],
    "group_short": ["4,128,2,4,1", "4,64,3,3,2", "4,256,2,2,2"],
    "group_narrow": ["4,64,4,2,2", "4,128,2,2,2", "8,128,4,1,2"],
    "group_wide": ["8,128,4,1,1", "4,128,3,2,2", "4,64,4,2,2"],
    "double_narrow": ["4,64,2,2", "8,32,2,2", "4,16,2,4"],
    "double_wide": ["8,64,3,1", "8,32,3,2", "4,64,3,2"],
}
# The shape of tile that serves each dtype and number of features.
SHAPES = {
    "float32": {32: "short", 64: "narrow", 128: "wide", 784: "wide"},
    "float64": {32: "narrow", 128: "wide", 784: "wide"},
}
SPLITS = ["waves=4", "waves=64"]
ROUNDS = [
    *("working_set=512", "working_set=2048"),
    *("round_shrink=0.1", "round_shrink=0.5"),
    *("rounds_per_check=4", "rounds_per_check=16"),
]


def tuned(job, candidate, settings):
    """The job, with one setting of the backend replaced while it runs."""
    from gpusvm.backends import backend_of
    from gpusvm.backends.cuda.tuning import Tiling

    backend, plain_run = backend_of(settings.xp.zeros((1, 1))), job.run
    default = tuning = backend.tuning
    if settings.small:  # so that the wide tiles are tried too
        tuning = dataclasses.replace(tuning, wide_entries=0)
    if candidate != OURS:
        field, text = candidate.split("=")
        value = ast.literal_eval(text)
        value = Tiling(*value) if isinstance(value, tuple) else value
        tuning = dataclasses.replace(tuning, **{field: value})
        if field.startswith("halves"):  # or Hopper's warpgroups would take their place
            tuning = dataclasses.replace(tuning, group_work=1 << 62)

    def run():
        backend.tuning = tuning
        try:
            return plain_run()
        finally:
            backend.tuning = default

    return dataclasses.replace(job, run=run)


def product_job(candidate, settings, n_features):
    import gpusvm

    n_rows, n_vectors, gamma = settings.size(1 << 18, 260), settings.size(50_000), 1 / n_features
    shapes = (n_rows, n_features), (n_vectors, n_features), (n_vectors, 1)
    X, Y, V = (normal(shape, settings, seed) for seed, shape in enumerate(shapes))
    job = Job(
        functools.partial(gpusvm.kernel_matmul, X, Y, V, gamma=gamma),
        lambda values: {"error": product_error(values, X, Y, V[:, 0], gamma)},
        work=n_rows * n_vectors,
    )
    return tuned(job, candidate, settings)


def rounds_job(candidate, settings, fit):
    return tuned(fit_job(OURS, settings, fit), candidate, settings)


def case(name, setup, argument, candidates, settings, dtype=None):
    candidates = tuple(candidates[: settings.size(len(candidates), 1)])
    return Case("sweep", name, setup, (argument,), (), candidates, device="cuda", dtype=dtype)


def cases(settings):
    for dtype, shapes in SHAPES.items():
        for n_features, shape in shapes.items():
            families = ["double"] if dtype == "float64" else ["halves", "group"]
            fields = [f"{family}_{shape}" for family in families]
            candidates = [f"{field}={tile}" for field in fields for tile in TILES[field]] + SPLITS
            yield case(
                f"{dtype} {n_features}", product_job, n_features, candidates, settings, dtype
            )
    for fit in (Fit("SVC", "a9a"), Fit("SVC", "100000x54")):
        yield case(str(fit), rounds_job, fit, ROUNDS, settings)


test_sweep = compare(cases)
