"""What a careful user would write without gpusvm, and the machine's own matrix-product rate."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import joblib
import numpy as np
from array_api_compat import array_namespace
from threadpoolctl import threadpool_limits

from .cases import Job, Settings, Unavailable
from .datasets import normal, to_host

DEVICE_TILE_ROWS = 4096


class TiledRbf:
    """``exp(-gamma |x - y|^2) @ V`` by BLAS or cuBLAS: a product, `exp` in place, a product."""

    def __init__(self, Y: Any, V: Any, gamma: float) -> None:
        self.xp, self.gamma, self.V = array_namespace(Y), gamma, V
        self.right = self._augmented(Y, 1.0, norm_first=False)

    def __call__(self, X: Any) -> Any:
        left = self._augmented(X, 2 * self.gamma, norm_first=True)
        if not isinstance(X, np.ndarray):
            starts = range(0, len(left), DEVICE_TILE_ROWS)
            strips = [self._strip(left[s : s + DEVICE_TILE_ROWS], 1 << 16) for s in starts]
            return self.xp.concat(strips)
        # Tiles that stay in a core's cache, and a strip of them for each thread.
        with threadpool_limits(1), ThreadPoolExecutor(joblib.cpu_count()) as pool:
            strips = pool.map(lambda s: self._strip(left[s : s + 256], 256), range(0, len(X), 256))
            return np.concatenate(list(strips))

    def _strip(self, rows: Any, width: int) -> Any:
        total = self.xp.zeros((len(rows), self.V.shape[1]), dtype=rows.dtype)
        for first in range(0, len(self.right), width):
            K = rows @ self.right[first : first + width].T
            total += self.xp.exp(K, out=K) @ self.V[first : first + width]
        return total

    def _augmented(self, A: Any, scale: float, norm_first: bool) -> Any:
        """With two more columns one product gives the whole exponent; zeros keep rows aligned."""
        xp = self.xp
        norms = -self.gamma * xp.sum(A * A, axis=1, keepdims=True)
        extra = [norms, xp.ones_like(norms)][:: 1 if norm_first else -1]
        zeros = xp.zeros((len(A), -(A.shape[1] + 2) % 4), dtype=A.dtype)
        return xp.concat([A * scale, *extra, zeros], axis=1)


def compiled_rbf(Y: Any, v: Any, gamma: float) -> Callable[[Any], Any]:
    """The same for tensors and one column: cuBLAS, then one kernel fused by `torch.compile`."""
    import torch

    finish, y_norms = torch.compile(_rbf_sum, dynamic=False), (Y * Y).sum(1)
    # As a tensor, gamma does not cause a recompilation for each case.
    gamma = torch.tensor(gamma, dtype=Y.dtype, device=Y.device)

    def call(X: Any) -> Any:
        tiles = X.split(DEVICE_TILE_ROWS)
        return torch.cat([finish(x @ Y.T, (x * x).sum(1), y_norms, v, gamma) for x in tiles])

    return call


def _rbf_sum(products: Any, x_norms: Any, y_norms: Any, v: Any, gamma: Any) -> Any:
    return ((gamma * (2 * products - x_norms[:, None] - y_norms)).exp() * v).sum(1)


def keops_rbf(Y: Any, v: Any, gamma: float) -> Callable[[Any], Any]:
    from pykeops.torch import LazyTensor

    return lambda X: (-gamma * LazyTensor(X[:, None]).sqdist(LazyTensor(Y[None]))).exp() @ v


def to_torch(array: Any, settings: Settings) -> Any:
    import torch

    if settings.device == "cpu" or torch.cuda.is_available():
        return torch.from_dlpack(array)
    if not settings.small:
        raise Unavailable("PyTorch has no CUDA")
    return torch.from_numpy(to_host(array))  # nothing is timed, so the host can try the code out


def gemm_job(settings: Settings, dtype: str | None = None) -> Job:
    """A large square matrix product; its work is in floating-point operations."""
    size = settings.size(8192 if settings.device == "cuda" else 3000)
    A, B = (normal((size, size), settings, seed).astype(dtype or settings.dtype) for seed in (0, 1))
    out = settings.xp.empty_like(A)
    return Job(lambda: A.dot(B, out=out), work=2 * size**3)
