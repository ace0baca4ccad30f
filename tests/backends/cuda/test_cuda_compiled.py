"""What the compiler makes of the kernels, and their shared-memory layouts. Needs no card."""

import re
import shutil
import subprocess
from collections import defaultdict

import numpy as np
import pytest
from cuda_compiler import compile_cuda

pytest.importorskip("cupy")
from gpusvm.backends.cuda.modules import SOURCES, compiler_options, source_text
from gpusvm.backends.cuda.operands import Engine, Method
from gpusvm.backends.cuda.tuning import Tuning
from gpusvm.backends.cuda.variants import WEIGHT_WIDTHS, Variant, formula_of, with_tiling
from gpusvm.backends.protocol import Kernel

SHARED_LIMITS = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
ARCHS = [75, 80, 90]
HALF_MMA = ["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "ldmatrix.sync.aligned.m8n8.x4"]
DOUBLE_MMA = {80: "mma.sync.aligned.m8n8k4.row.col.f64", 90: "mma.sync.aligned.m16n8k8.row.col.f64"}

# (kernel, method, dtype, columns of V, steps, wide)
TENSOR_CORES = [
    ("rbf", Method.SPLIT_HALVES, "f4", 1, 2, False),
    ("rbf", Method.SPLIT_HALVES, "f4", 10, 2, False),
    ("rbf", Method.SPLIT_HALVES, "f4", 0, 0, False),
    ("rbf", Method.SPLIT_HALVES, "f4", 1, 0, True),
    ("rbf", Method.SPLIT_HALVES, "f4", 10, 0, True),
    ("rbf", Method.SPLIT_HALVES, "f4", 32, 2, False),
    ("rbf", Method.SPLIT_HALVES, "f4", 16, 0, True),
    ("rbf", Method.DOUBLE_MMA, "f8", 1, 0, False),
    ("rbf", Method.DOUBLE_MMA, "f8", 1, 0, True),
]
PLAIN = [
    ("rbf", Method.DIFFERENCES, "f4", 1, 0, False),
    ("chi2", Method.DIFFERENCES, "f8", 0, 0, False),
    ("rbf", Method.SPARSE, "f8", 1, 0, False),
    ("precomputed", Method.LOOKUP, "f8", 1, 0, False),
]
CASES = [
    *[(arch, *case) for arch in (80, 90) for case in TENSOR_CORES],
    *[(arch, *case) for arch in ARCHS for case in PLAIN],
    *[(90, *case, True) for case in TENSOR_CORES if case[1] == Method.SPLIT_HALVES],
    (90, "poly", Method.SPLIT_HALVES, "f4", 1, 1, False),
    (90, "sigmoid", Method.SPLIT_HALVES, "f4", 1, 0, True),
    (75, "rbf", Method.PRODUCTS, "f4", 14, 0, False),
    (75, "sigmoid", Method.PRODUCTS, "f8", 1, 0, False),
]


def variant_of(arch, name, method, dtype, width, steps, wide, groups=False):
    engine, split = Engine(method, np.dtype(dtype)), width in WEIGHT_WIDTHS[True]
    variant = Variant(formula_of(Kernel(name), method), engine, engine.real, width, split, steps)
    return with_tiling(variant, wide, groups, Tuning(), SHARED_LIMITS[arch])


def compile_without_spills(source, macros, arch):
    compiled = compile_cuda(source, compiler_options(macros), arch)
    assert set(compiled.numbers(r"(\d+) bytes (?:spill|stack frame)")) == {0}, compiled.report
    return compiled


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_tile_kernel_has_its_instructions_and_no_spills(case):
    arch, variant = case[0], variant_of(*case)
    size_check = f"static_assert(sizeof(gpusvm::SharedMemory) == {variant.shared_bytes()});"
    compiled = compile_without_spills(source_text("tiles.cu") + size_check, variant.macros(), arch)

    method, ptx = variant.engine.method, compiled.ptx
    if variant.tiling.batches:
        assert "wgmma.mma_async" in ptx and "serialized" not in compiled.report
    elif method == Method.SPLIT_HALVES:
        assert all(instruction in ptx for instruction in HALF_MMA)
    if method == Method.DOUBLE_MMA:
        assert DOUBLE_MMA[arch] in ptx
    if method <= Method.DIFFERENCES:
        copy = r"cp\.async\.cg\.shared\.global .*, 16," if arch >= 80 else r"ld\.\S*(v4|v2\..64)"
        assert re.search(copy, ptx)
    assert not re.search(r"\b(atom|red)\.", ptx)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "file,real",
    [
        ("linear.cu", "float"),
        ("rows.cu", ""),
        ("summaries.cu", ""),
        ("tally.cu", ""),
        ("select.cu", ""),
        ("solve.cu", "float"),
        ("solve.cu", "double"),
    ],
)
def test_other_kernels_have_no_spills(arch, file, real):
    compile_without_spills(source_text(file), {"REAL": real}, arch)


@pytest.mark.parametrize("arch", SHARED_LIMITS)
def test_every_default_tiling_fits_the_card(arch):
    for method in Method if arch >= 80 else list(Method)[Method.PRODUCTS :]:
        for dtype in ["f4"] if method == Method.SPLIT_HALVES else ["f8"]:
            for width in (0, *WEIGHT_WIDTHS[False], *WEIGHT_WIDTHS[True] * (dtype == "f4")):
                for wide in (False, True):
                    variant = variant_of(arch, "rbf", method, dtype, width, 0, wide)
                    assert variant.shared_bytes() <= SHARED_LIMITS[arch]


def test_headers_are_written_into_the_source():
    text = source_text("tiles.cu")
    assert "#include" not in text
    assert text.count("enum KernelKind") == 1


def worst_conflict(offsets, size):
    """The most distinct words that one bank serves while a warp moves 128 bytes."""
    worst, lanes = 0, min(128 // size, 32)
    for first in range(0, 32, lanes):
        banks = defaultdict(set)
        for offset in offsets[first : first + lanes]:
            for word in range(offset // 4, (offset + size) // 4):
                banks[word % 32].add(word)
        worst = max(worst, *map(len, banks.values()))
    return worst


# Each access, for every v below a count, with its size in bytes.
ACCESSES = {
    "copy_offset(32 * v + lane)": (8, 16),
    "half_rows_offset(lane, 2 * v)": (4, 16),
    "half_columns_offset(lane, 2 * v)": (2, 16),
    "half_weights_offset(lane, 64 + 16 * v)": (2, 16),
    "double_offset(lane, v)": (4, 8),
    "plain_row_offset(lane, v)": (8, 16),
    "plain_column_offset(lane, v % 2, v / 2)": (16, 16),
}


@pytest.mark.skipif(shutil.which("c++") is None, reason="no C++ compiler")
def test_tiles_are_free_of_bank_conflicts(tmp_path):
    loops = "".join(
        f"for (int v = 0; v < {count}; ++v) for (int lane = 0; lane < 32; ++lane)"
        f' printf("%d ", gpusvm::{access});'
        for access, (count, _) in ACCESSES.items()
    )
    source = f'#include <cstdio>\n#include "cuda/layout.h"\nint main() {{ {loops} }}'
    command = ["c++", "-std=c++17", f"-I{SOURCES}", "-xc++", "-", "-o", tmp_path / "layout"]
    subprocess.run(command, input=source, text=True, check=True)
    printed = subprocess.run([tmp_path / "layout"], capture_output=True, check=True).stdout
    warps = iter(np.array(printed.split(), int).reshape(-1, 32).tolist())
    for access, (count, size) in ACCESSES.items():
        assert [worst_conflict(next(warps), size) for _ in range(count)] == [1] * count, access
    assert worst_conflict([128 * lane for lane in range(32)], 16) == 8  # rows without the swizzle


@pytest.mark.parametrize("itemsize", [4, 8])
@pytest.mark.parametrize("width", WEIGHT_WIDTHS[False])
def test_weights_are_free_of_bank_conflicts(itemsize, width):
    pair = 2 * width * itemsize
    assert worst_conflict([lane % 4 * pair for lane in range(32)], min(pair, 16)) == 1
