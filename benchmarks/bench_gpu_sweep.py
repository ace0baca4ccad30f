"""Other tile shapes and work sizes beside the CUDA backend's defaults. A ratio under 1 beats them.

A candidate is ``field=value`` for a field of `Tuning`; a tile's value is written
``warps,columns,stages,blocks,batches,copy_warps,fused_exponent``, as in `Tiling`.
"""

import ast
import dataclasses
import functools

import numpy as np

from .harness import OURS, Case, Job, Unavailable, compare
from .harness.datasets import normal
from .harness.estimators import Fit, fit_job
from .harness.optimality import product_error

# docs/cuda.md says what each is meant to cure. The likeliest winner comes first.
TILES = {
    "halves_short": ["4,128,2,4,0,0,1", "4,64,2,4", "8,128,2,2"],
    "halves_narrow": ["4,96,1,2,0,0,1", "4,32,2,4", "8,64,2,2"],
    "halves_wide": ["4,96,1,2,0,0,1", "8,128,2,1", "8,64,3,2"],
    "group_short": ["8,256,3,1,4,4,1", "12,256,3,1,2,4,1", "4,256,2,2,4,0,1", "4,128,2,3,2,0,1"],
    "group_narrow": ["8,128,4,1,1,4,1", "4,64,4,2,2,0,1", "4,64,2,3,1,0,1"],
    "group_wide": ["8,128,4,1,1,4,1", "4,128,3,2,1,0,1", "8,128,4,1,1,0,1"],
    "double_narrow": ["8,64,4,1,0,4", "4,64,2,2", "4,16,2,4"],
    "double_wide": ["8,64,5,1,0,4", "8,64,5,1", "4,64,3,2", "8,32,3,2"],
}
# Each product's dtype, features and classes, and the shape of tile that serves it.
PRODUCTS = {
    ("float32", 32, 2): "short",
    ("float32", 128, 2): "wide",
    ("float32", 784, 2): "wide",
    ("float64", 784, 2): "wide",
    ("float32", 32, 10): "short",
    ("float32", 128, 10): "wide",
    ("float32", 64, 2): "narrow",
    ("float64", 32, 2): "narrow",
    ("float64", 128, 2): "wide",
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
    if settings.small:  # so that the tiles for large jobs are tried too
        tuning = dataclasses.replace(tuning, wide_entries=0, group_work=0)
    if candidate != OURS:
        field, text = candidate.split("=")
        value = ast.literal_eval(text)
        value = Tiling(*value) if isinstance(value, tuple) else value
        tuning = dataclasses.replace(tuning, **{field: value})
        on_hopper = field.startswith("group") or getattr(value, "copy_warps", 0) > 0
        if on_hopper and not backend.has_warpgroups:
            raise Unavailable("needs Hopper's warpgroups")
        if field.startswith("halves") and backend.has_warpgroups:
            raise Unavailable("serves only small jobs on Hopper")

    def run():
        backend.tuning = tuning
        try:
            return plain_run()
        finally:
            backend.tuning = default

    return dataclasses.replace(job, run=run)


def product_job(candidate, settings, n_features, n_classes):
    """The kernel product of a classifier's prediction, with its vectors already packed."""
    from gpusvm.backends import backend_of
    from gpusvm.backends.protocol import Kernel

    n_rows, n_vectors, gamma = settings.size(1 << 18, 260), settings.size(50_000), 1 / n_features
    shapes = (n_rows, n_features), (n_vectors, n_features), (n_vectors, n_classes - 1)
    X, Y, V = (normal(shape, settings, seed) for seed, shape in enumerate(shapes))
    segments = np.linspace(0, n_vectors, 1 + (n_classes if n_classes > 2 else 1), dtype=int)
    expansion = backend_of(X).expansion(Kernel("rbf", gamma), Y, V, segments)
    first = slice(segments[1])
    job = Job(
        functools.partial(expansion, X),
        lambda values: {"error": product_error(values[:, 0], X, Y[first], V[first, 0], gamma)},
        work=n_rows * n_vectors,
    )
    return tuned(job, candidate, settings)


def rounds_job(candidate, settings, fit):
    return tuned(fit_job(OURS, settings, fit), candidate, settings)


def case(name, setup, arguments, candidates, settings, dtype=None):
    candidates = tuple(candidates[: settings.size(len(candidates), 1)])
    return Case("sweep", name, setup, arguments, (), candidates, device="cuda", dtype=dtype)


def cases(settings):
    for (dtype, n_features, n_classes), shape in PRODUCTS.items():
        families = ["double"] if dtype == "float64" else ["group", "halves"]
        fields = [f"{family}_{shape}" for family in families]
        candidates = [f"{field}={tile}" for field in fields for tile in TILES[field]] + SPLITS
        name = f"{dtype} {n_features} features {n_classes} classes"
        yield case(name, product_job, (n_features, n_classes), candidates, settings, dtype)
    for fit in (Fit("SVC", "a9a"), Fit("SVC", "100000x54")):
        yield case(str(fit), rounds_job, (fit,), ROUNDS, settings)


test_sweep = compare(cases)
