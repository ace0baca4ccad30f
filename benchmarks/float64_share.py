"""Counts operations by precision, and estimates float64's share of the time on an L4.

    PYTHONPATH=CUDASIM_FOLDER CUDASIM_ARCH=89 python -m benchmarks.float64_share DATA_FOLDER [ROWS]

It runs on the simulator, and counts from the shapes of launches and array operations. A launch is
taken to last as long as its arithmetic or its memory traffic, whichever is longer, at the published
peak rates. Nothing here is a measurement. Float64 work counts in the share even where memory
traffic hides it; the unhidden share is what float64 at float32's rate would save.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cupy
import cupyx.scipy.sparse
import numpy as np
from cupy._operation import Operation
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import maxabs_scale, scale

import gpusvm
from gpusvm.backends import select_backend
from gpusvm.backends.cuda.linalg import CudaLinalg
from gpusvm.backends.cuda.modules import Module
from gpusvm.backends.cuda.operands import FLOAT32, FLOAT64, NUMBERS, PAIR, Method
from gpusvm.backends.cuda.rounds import PROBLEM
from gpusvm.backends.cuda.tiles import Tiles
from gpusvm.backends.protocol import KERNEL_NAMES

# An L4: operations a second, where a multiply-add is one; bytes a second; seconds for a launch.
RATES = {"float64": 0.237e12, "float32": 15.15e12, "tensor": 60.5e12}
BANDWIDTH, LAUNCH = 300e9, 5e-6
FUNCTION = 19  # operations in an exponential, a logarithm or the like
# From the machine code for sm_89. Integer instructions take float32's issue slots, so count as it.
FORMULA = {FLOAT32: 8, FLOAT64: FUNCTION, PAIR: 110}  # an entry's, from its product or distance
MULTIPLY_ADD = {FLOAT32: 1, FLOAT64: 1, PAIR: 7.5}
MERGE_STEP, MERGE_INTEGERS = {FLOAT32: 5, FLOAT64: 2, PAIR: 26}, 45  # for each entry of either row
STEP_FLOAT64 = 23 * 32  # one thread moves a pair of coefficients, but occupies a whole warp
TARGET = 0.25

CLASSIFIERS = ("SVC", "LSSVMClassifier", "LinearSVC", "LogisticRegression")
JOBS = {
    "a9a": CLASSIFIERS,
    "segment": CLASSIFIERS,
    "sms-spam": CLASSIFIERS,  # stays sparse
    "cadata": ("SVR", "LSSVMRegressor", "LinearSVR"),
}


class Ledger:
    def __init__(self) -> None:
        self.operations: Counter[str] = Counter()
        self.float64_seconds: Counter[str] = Counter()  # by kernel or array function
        self.seconds, self.launches = 0.0, 0
        self.least_seconds = 0.0  # were float64 as quick as float32

    def add(self, name: str, n_bytes: float, **operations: float) -> None:
        self.operations.update(operations)
        self.float64_seconds[name] += operations.get("float64", 0) / RATES["float64"]
        arithmetic = sum(count / RATES[kind] for kind, count in operations.items())
        self.seconds += max(arithmetic, n_bytes / BANDWIDTH)
        narrow = sum(
            count / max(RATES[kind], RATES["float32"]) for kind, count in operations.items()
        )
        self.least_seconds += max(narrow, n_bytes / BANDWIDTH)
        self.launches += 1

    def share(self, launch: float = 0.0) -> float:
        return self.float64_seconds.total() / (self.seconds + launch * self.launches)


def words(struct: np.ndarray) -> list[int]:
    return struct.view(np.int64).tolist()


def counts_of(selection: np.ndarray, problems: int) -> np.ndarray:
    """The rows of each problem in a `RowSelection`. The simulator's addresses are the host's."""
    size, address, stride = words(selection)[:3]
    read = ctypes.c_int64.from_address
    return np.array(
        [read(address + 8 * stride * p).value if address else size for p in range(problems)]
    )


def count_tiles(ledger: Ledger, tiles: Tiles, x: Any, rows: Any, columns: Any, n: int) -> None:
    heights, widths = counts_of(rows.struct, n), counts_of(columns.struct, n)
    entries, (method, real), depth = int(heights @ widths), x.engine, x.n_features
    work: Counter[str] = Counter()
    kind, each = "float64" if real == FLOAT64 else "float32", MULTIPLY_ADD[real]
    if method == Method.SPARSE:
        steps = sum(side.data.size / (side._arrays[0].size - 1) for side in (x, tiles._y))
        is_distance = KERNEL_NAMES[tiles._variant.formula[0]] in ("rbf", "laplacian", "chi2")
        work[kind] += entries * steps * (MERGE_STEP[real] - (not is_distance))  # no subtraction
        work["float32"] += entries * steps * MERGE_INTEGERS
    elif method.on_halves:
        products = 3 if method == Method.SPLIT_HALVES else 1
        work["tensor"] = entries * products * 16 * math.ceil(depth / 16)
    else:
        work[kind] += entries * depth * each * (1 + (method == Method.DIFFERENCES))
    work[kind] += entries * (FORMULA[real] * (method != Method.LOOKUP) + each * tiles._n_weights)
    # Runs of 4 x 128 terms end in float64, and so does each block's last.
    runs = entries / 512 + int(heights @ np.ceil(widths / tiles._slab))
    work["float64"] += (4 if real == PAIR else 2) * runs * tiles._width * tiles._passes
    work["float64"] += 3 * entries * (real == PAIR and not tiles._n_weights)  # stored as float64
    moves_entries = method == Method.LOOKUP or not tiles._n_weights
    n_bytes = entries * real.itemsize * moves_entries
    if method <= Method.DIFFERENCES:
        n_bytes += int((heights + widths) @ (heights * widths > 0)) * x.stride
    ledger.add(
        f"tiles, {method.name.lower()}, {'pairs' if real == PAIR else real}", n_bytes, **work
    )


def count_launch(ledger: Ledger, name: str, threads: int, args: tuple[Any, ...]) -> None:
    arrays = [each for each in args if isinstance(each, cupy.ndarray)]
    n_bytes = sum(each.nbytes for each in arrays)
    if name == "pack_rows":
        _, is_double, n_rows, width, indptr, _ = words(args[0])
        stored = ctypes.c_int64.from_address(indptr + 8 * n_rows).value if indptr else 0
        n_rows, real = int(counts_of(args[1], 1)[0]), NUMBERS[args[6]]
        values, passes, centring = (
            stored or n_rows * width,
            1 + (args[7] is not None),
            args[2] is not None,
        )
        if real == FLOAT32:  # float64 rows are centred, then narrowed
            each = passes * is_double * (centring + 1)
        else:  # widened and centred, squared once, and perhaps split
            each = passes * ((not is_double) + centring) + 1 + 4 * (real == PAIR)
        each_row = 8 * (2 if real == FLOAT32 else 3)  # for the norm, in each of its eight lanes
        n_bytes += values * (4 << is_double)
        ledger.add(name, n_bytes, float64=values * each + n_rows * each_row, float32=12 * values)
    elif name.endswith("_product"):  # the linear models' own: an array of entries comes first
        problems = args[6] if name == "csr_product" else args[4]
        ledger.add(name, n_bytes, float64=args[0].size * problems * (1 + (args[0].itemsize == 4)))
    elif name in ("screen_values", "check_columns", "fill_dense"):
        ledger.add(name, n_bytes)
    elif name == "interior_point":  # about twenty steps
        ledger.add(name, 20 * n_bytes, float64=20 * args[3].size * (args[2] ** 2 + 300 * args[5]))
    elif name == "find_moments":
        ledger.add(name, n_bytes, float64=5 * args[2])
    else:  # a few float64 operations on a few numbers in each thread
        ledger.add(name, max(n_bytes, 16 * threads), float64=4 * threads)


def count_steps(ledger: Ledger, table: np.ndarray, before: np.ndarray, real: np.dtype) -> None:
    """A step of SMO looks at each variable. Coefficients are read, moved and written in float64."""
    steps = table["steps"] - before
    visits, setup = int(steps @ table["working"]), 12 * int(table["working"].sum())
    work = Counter({real.name: 12 * visits}) + Counter(
        float64=STEP_FLOAT64 * int(steps.sum()) + setup
    )
    ledger.add("solve", 2 * visits * real.itemsize, **work)


def count_array_operation(ledger: Ledger, operation: Operation, result: Any) -> None:
    if operation.only_views(result):
        return
    name = getattr(operation.function, "__name__", "operator")
    arrays = [each for each in (*operation.args, result) if isinstance(each, np.ndarray)]
    if not arrays:
        return
    count = max(each.size for each in arrays)
    if name in ("matmul", "__matmul__", "dot", "compute"):  # the last is cuBLAS's gemm
        name, count = "matmul", arrays[2 % len(arrays)].size * arrays[0].shape[-1]
    elif name in ("exp", "log", "log1p", "logaddexp", "tanh", "sqrt"):
        count *= FUNCTION
    floats = {each.dtype.name for each in arrays if each.dtype.kind == "f"}
    moves = any(word in name for word in ("take", "item", "copy", "concat", "where", "array"))
    work = {max(floats): count} if floats and not (moves and len(floats) == 1) else {}
    ledger.add(name, sum(each.nbytes for each in arrays), **work)


@contextlib.contextmanager
def counting() -> Iterator[Ledger]:
    ledger = Ledger()
    bind, launch, operate = Tiles.bind, Module.launch, Operation.__call__
    factor = CudaLinalg.inverse_cholesky

    def bound(self: Tiles, *args: Any, **options: Any) -> Callable[[], None]:
        queue = bind(self, *args, **options)
        return lambda: count_tiles(ledger, self, *args) or queue()

    def launched(self: Module, name: str, grid: Any, block: int, *args: Any, **more: Any) -> None:
        before = args[1].get().view(PROBLEM)["steps"][:, 0] if name == "solve" else None
        launch(self, name, grid, block, *args, **more)
        if before is not None:
            count_steps(ledger, args[1].get().view(PROBLEM)[:, 0], before, args[3].dtype)
        elif name != "kernel_tiles":
            count_launch(ledger, name, int(np.prod(grid)) * block, args)

    def operated(self: Operation) -> Any:
        count_array_operation(ledger, self, result := operate(self))
        return result

    def factored(self: CudaLinalg, A: Any) -> Any:
        ledger.add("cholesky", 4 * A.nbytes, **{A.dtype.name: len(A) ** 3 * 2 / 3})
        return factor(self, A)

    with (
        mock.patch.object(Tiles, "bind", bound),
        mock.patch.object(Module, "launch", launched),
        mock.patch.object(Operation, "__call__", operated),
        mock.patch.object(CudaLinalg, "inverse_cholesky", factored),
    ):
        yield ledger


def report(job: str, ledger: Ledger) -> None:
    counts = " | ".join(f"{ledger.operations[kind]:.1e}" for kind in RATES)
    share, (largest, _) = ledger.share(), ledger.float64_seconds.most_common(1)[0]
    shown = f"{share:.0%}" if share <= TARGET else f"**{share:.0%}**"
    others = f"{ledger.share(LAUNCH):.0%} | {1 - ledger.least_seconds / ledger.seconds:.0%}"
    print(
        f"| {job} | {counts} | {ledger.seconds * 1e6:.0f} | {shown} | {others} | {largest} |",
        flush=True,
    )


def main(folder: str, n_rows: int | str = 1500) -> None:
    warnings.simplefilter("ignore")
    select_backend("cuda").float32_from = 0.0  # predict as for a large batch
    titles = "Job", *RATES, "µs", "Share", "With launches", "Unhidden", "Most float64 in"
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, estimators in JOBS.items():
        X, y = load_svmlight_file(Path(folder, f"{name}.bz2"))
        rows = np.random.default_rng(0).permutation(len(y))[: int(n_rows)]
        X, y = maxabs_scale(X[rows]), scale(y[rows]) if name == "cadata" else y[rows]
        for estimator in estimators:
            for dtype in "float64", "float32":
                Z = X.astype(dtype)
                Z = (
                    cupyx.scipy.sparse.csr_matrix(Z)
                    if name == "sms-spam"
                    else cupy.asarray(Z.toarray())
                )
                with counting() as ledger:
                    model = getattr(gpusvm, estimator)().fit(Z, y)
                report(f"{name}, {estimator}.fit, {dtype}", ledger)
                model.predict(Z)  # packs the model for each pass
                with counting() as ledger:
                    model.predict(Z)
                report(f"{name}, {estimator}.predict, {dtype}", ledger)


if __name__ == "__main__":
    main(*sys.argv[1:])
