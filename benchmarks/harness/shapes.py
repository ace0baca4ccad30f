"""Shapes drawn from ``SWEEP_SEED``, and data to fill them. A new seed is one no tuning has seen."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from .cases import Settings
from .datasets import Data

SEED = int(os.environ.get("SWEEP_SEED", "20"))
N_TEST = 2000


class Shape(NamedTuple):
    rows: int
    features: int
    classes: int  # 0 for regression
    sparse: bool
    dtype: str
    seed: int

    def __str__(self) -> str:
        classes = f"x{self.classes}" * (self.classes > 2)
        return f"{self.rows}x{self.features}{classes}{' sparse' * self.sparse} {self.dtype}"


def between(rng: np.random.Generator, low: float, high: float) -> float:
    """A value whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_cost(rng: np.random.Generator) -> float:
    return float(f"{between(rng, 0.01, 10_000):.0g}")


def draw_shape(
    rng: np.random.Generator, classifies: bool, most_rows: Callable[[int, int], float]
) -> Shape:
    """``most_rows(features, classes)`` bounds the rows, so that one job takes seconds at most."""
    features = round(between(rng, 2, 5000))
    classes = round(between(rng, 2, 100)) if classifies and rng.random() < 0.4 else 2
    rows = round(between(rng, 100, np.clip(most_rows(features, classes), 100, 200_000)))
    return Shape(
        rows,
        features,
        min(classes, rows // 20) * classifies,
        features > 50 and rng.random() < 0.4,
        str(rng.choice(["float32", "float64"])),
        int(rng.integers(2**31)),
    )


def generate(shape: Shape, settings: Settings) -> Data:
    """Clusters in a space of up to 12 dimensions, seen through a noisy linear map."""
    rng, n_rows = np.random.default_rng(shape.seed), settings.size(shape.rows)
    total, hidden = n_rows + settings.size(N_TEST), min(shape.features, 12)
    classes = min(shape.classes, max(n_rows // 20, 2))
    centres = 1.5 * rng.standard_normal((3 * max(classes, 2), hidden))
    cluster = np.arange(total) % len(centres)
    latent = centres[cluster] + rng.standard_normal((total, hidden))
    X = latent @ rng.standard_normal((hidden, shape.features)) / np.sqrt(3 * hidden)
    X += 0.5 * rng.standard_normal(X.shape)
    if shape.sparse:
        X = scipy.sparse.csr_matrix(np.where(np.quantile(X[:200], 0.95) < X, X, 0))
    X = X.astype(shape.dtype)
    if classes:
        y = np.where(rng.random(total) < 0.03, rng.integers(classes, size=total), cluster % classes)
    else:
        y = np.sin(latent[:, 0]) + latent[:, 1] / 3 + 0.2 * rng.standard_normal(total)
    return Data(X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:], held_out=True)
