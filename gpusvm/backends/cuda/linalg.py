"""cuBLAS and cuSOLVER steps that work in place."""

from __future__ import annotations

from typing import Any

import cupy
from cupy import cublas
from cupy_backends.cuda.libs import cusolver
from cupy_backends.cuda.libs.cublas import CUBLAS_FILL_MODE_LOWER
from cupyx.scipy.linalg import solve_triangular

from ..linalg import DenseCosts, Linalg


class CudaLinalg(Linalg):
    def __init__(self, device: cupy.cuda.Device) -> None:
        super().__init__(cupy)
        # `kernel_cost` is an estimate: kernels run on tensor cores, and float32 products do not.
        self.costs = DenseCosts(tile=2048, workspace=device.mem_info[1] // 4, kernel_cost=0.25)

    def copy(self, A: cupy.ndarray, dtype: Any) -> cupy.ndarray:
        return A.astype(dtype, order="C")

    def multiply(self, A: cupy.ndarray, B: cupy.ndarray) -> cupy.ndarray:
        out = cupy.zeros((A.shape[0], B.shape[1]), A.dtype)
        self.accumulate(out, A, B)
        return out

    def accumulate(
        self, out: cupy.ndarray, A: cupy.ndarray, B: cupy.ndarray, scale: float = 1.0
    ) -> None:
        if A.size and B.size:
            cublas.gemm("N", "N", A, B, out=out, alpha=scale, beta=1.0)

    def inverse_cholesky(self, A: cupy.ndarray) -> cupy.ndarray | None:
        # `cupy.linalg.cholesky` would not report a failure.
        potrf, work_size = (
            (cusolver.spotrf, cusolver.spotrf_bufferSize)
            if A.dtype == cupy.float32
            else (cusolver.dpotrf, cusolver.dpotrf_bufferSize)
        )
        size, factor = A.shape[0], A.copy(order="F")
        handle = cupy.cuda.device.get_cusolver_handle()
        problem = (handle, CUBLAS_FILL_MODE_LOWER, size, factor.data.ptr, size)
        work = cupy.empty(work_size(*problem), A.dtype)
        status = cupy.empty(1, cupy.int32)
        potrf(*problem, work.data.ptr, work.size, status.data.ptr)
        if int(status[0]):
            return None
        return solve_triangular(factor, cupy.eye(size, dtype=A.dtype), lower=True)
