"""Data sets by name: files of the data folder, Fashion-MNIST, iris and generated ones."""

from __future__ import annotations

import gzip
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import scipy.sparse
import sklearn.datasets
from sklearn.preprocessing import scale

from . import synthetic
from .cases import Settings, Unavailable

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
SUFFIXES = ("", ".bz2", ".gz")
HELD_OUT = 10_000  # generated rows for testing
MOST_CLASSES = 26  # a file with more distinct targets is for regression
INFORMATIVE, REDUNDANT = 16, 2


class Data(NamedTuple):
    """Arrays on the run's device. Without a test part, `Z` and `t` are training rows, shuffled."""

    X: Any
    y: Any
    Z: Any
    t: Any
    held_out: bool


def load(name: str, settings: Settings) -> Data:
    """A data set in the run's dtype.

    ``NAME``            the data folder's file, dense; ``NAME.t`` is its test part
    ``NAME:sparse``     the same as CSR
    ``NAME:scaled``     the same with features, and a regression's target, standardised
    ``NAME:split``      the same with a fifth of the rows held out
    ``fashion10:ROWS``  Fashion-MNIST's first rows, in [0, 1]; ``fashion2``: odd against even labels
    ``ROWSxFEATURES``   generated; ``ROWSxFEATURES:CLASSES`` for more than two classes
    ``KIND-ROWSxFEATURES[:CLASSES]``  by `synthetic.KIND`; without classes, for regression
    ``iris``
    """
    stem, _, variant = name.partition(":")
    rows, _, features = stem.partition("x")
    if rows.isdigit() and features.isdigit():
        return _generate(int(rows), int(features), int(variant or 2), settings)
    if made := re.fullmatch(r"(embeddings|overlap|table|text)-(\d+)x(\d+)", stem):
        shape = settings.size(int(made[2])), settings.size(int(made[3]), 70)
        X, y = getattr(synthetic, made[1])(*shape, settings.size(int(variant or 0), 4), settings)
        X, y = _place(X, settings), settings.xp.asarray(y)
        return Data(X, y, X, y, held_out=False)
    if stem in ("fashion10", "fashion2"):
        X, y, Z, t = _fashion(settings.size(int(variant)), int(stem.removeprefix("fashion")))
    elif stem == "iris":
        (X, y), Z, t = sklearn.datasets.load_iris(return_X_y=True), None, None
    else:
        X, y, Z, t = _from_folder(stem, variant, settings)
    held_out = Z is not None
    if not held_out:
        order = np.random.default_rng(0).permutation(len(y))
        Z, t = X[order], y[order]
    if settings.small:
        labels = np.unique(y)
        if len(labels) <= MOST_CLASSES:
            labels = labels[:4]  # so that each class keeps several rows
        (X, y), (Z, t) = _few_rows(X, y, labels, settings), _few_rows(Z, t, labels, settings)
    xp = settings.xp
    return Data(_place(X, settings), xp.asarray(y), _place(Z, settings), xp.asarray(t), held_out)


def find(name: str, settings: Settings) -> Path | None:
    paths = [settings.data / (name + suffix) for suffix in SUFFIXES] if settings.data else []
    return next((path for path in paths if path.is_file()), None)


def to_host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else array


def normal(shape: tuple[int, ...], settings: Settings, seed: int = 0) -> Any:
    """Standard normal values, drawn on the run's device."""
    return settings.xp.random.default_rng(seed).standard_normal(shape, dtype=settings.dtype)


def _few_rows(X: Any, y: np.ndarray, labels: np.ndarray, settings: Settings) -> tuple[Any, Any]:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(y, labels)))
    rows = rows[: settings.size(len(rows))]
    return X[rows], y[rows]


def _place(X: Any, settings: Settings) -> Any:
    if not scipy.sparse.issparse(X):
        return settings.xp.asarray(X, dtype=settings.dtype)
    parts = X.data.astype(settings.dtype), X.indices.astype("int32"), X.indptr.astype("int32")
    X = scipy.sparse.csr_matrix(parts, shape=X.shape)
    if settings.device == "cpu":
        return X
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse.csr_matrix(X)


def _from_folder(stem: str, variant: str, settings: Settings) -> tuple[Any, ...]:
    training, test = find(stem, settings), find(f"{stem}.t", settings)
    if not training:
        raise Unavailable(f"no {stem} in the --data folder")
    read = joblib.Memory(settings.scratch, verbose=0).cache(sklearn.datasets.load_svmlight_files)
    X, y, Z, t = (*read([training, test] if test else [training]), None, None)[:4]
    if variant != "sparse":
        X, Z = X.toarray(), None if Z is None else Z.toarray()
    if variant == "scaled":
        X, y, Z, t = scale(X), scale(y) if len(np.unique(y)) > MOST_CLASSES else y, None, None
    if variant == "split":
        test = np.arange(len(y)) % 5 == 0
        X, y, Z, t = X[~test], y[~test], X[test], y[test]
    return X, y, Z, t


def _fashion(n_rows: int, n_classes: int) -> tuple[Any, ...]:
    def read(name: str, header: int, count: int) -> np.ndarray:
        if not (FASHION / name).exists():
            raise Unavailable(
                "no Fashion-MNIST: install dataset-fashion-mnist or set FASHION_MNIST"
            )
        with gzip.open(FASHION / name) as file:
            return np.frombuffer(file.read(header + count), np.uint8, offset=header)

    parts = []
    for part, count in (("train", n_rows), ("t10k", min(n_rows, 10_000))):
        parts.append(read(f"{part}-images-idx3-ubyte.gz", 16, count * 784).reshape(-1, 784) / 255)
        parts.append(read(f"{part}-labels-idx1-ubyte.gz", 8, count).astype(int) % n_classes)
    return tuple(parts)


def _generate(n_rows: int, n_features: int, n_classes: int, settings: Settings) -> Data:
    """Standardised `make_classification`, its noise columns drawn on the device to save time."""
    n_rows, xp = settings.size(n_rows), settings.xp
    total = n_rows + settings.size(HELD_OUT)
    make = joblib.Memory(settings.scratch, verbose=0).cache(sklearn.datasets.make_classification)
    signal, y = make(
        total,
        INFORMATIVE + REDUNDANT,
        n_informative=INFORMATIVE,
        n_redundant=REDUNDANT,
        n_classes=n_classes,
        n_clusters_per_class=8,
        flip_y=0.03,
        random_state=0,
    )
    X, y = normal((total, n_features), settings), xp.asarray(y)
    signal = xp.asarray(signal[:, :n_features])
    X[:, : signal.shape[1]] = (signal - signal.mean(axis=0)) / signal.std(axis=0)
    return Data(X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:], held_out=True)
