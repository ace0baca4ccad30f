"""What the compiler makes of the kernels, and their shared-memory layouts. Needs no GPU."""

import dataclasses
import itertools
import re
import shutil
import subprocess
from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest
from cuda_compiler import TILING_FIELDS, compile_cuda

pytest.importorskip("cupy")
from gpusvm.backends.cuda.modules import SOURCES, compiler_options, source_text
from gpusvm.backends.cuda.operands import NUMBERS, Engine, Method
from gpusvm.backends.cuda.tuning import Tiling, Tuning
from gpusvm.backends.cuda.variants import WEIGHT_WIDTHS, GpuLimits, Variant, formula_of, with_tiling
from gpusvm.backends.protocol import Kernel

pytest_plugins = ["cuda_fixtures"]

# NVIDIA's figures: KB of shared memory for a multiprocessor, and the driver's share of each block.
SHARED_KB = {75: (64, 0), 80: (164, 1), 86: (100, 1), 89: (100, 1), 90: (228, 1)}
SHARED_KB |= {100: (228, 1), 120: (100, 1)}
HALVES, HIGH = Method.SPLIT_HALVES, Method.HIGH_HALVES

# (kernel, method, dtype, columns of V, steps, wide)
COMMON = [
    ("rbf", HALVES, "f4", 1, 2, False),
    ("rbf", HALVES, "f4", 1, 0, True),
    ("rbf", HALVES, "f4", 16, 0, True),
    ("rbf", Method.DOUBLE_MMA, "f8", 1, 0, True),
]
RARER = [
    ("rbf", HALVES, "f4", 10, 2, False),
    ("rbf", HALVES, "f4", 0, 0, False),
    ("rbf", HALVES, "f4", 10, 0, True),
    ("rbf", HALVES, "f4", 32, 2, False),
    ("rbf", Method.DOUBLE_MMA, "f8", 1, 0, False),
]
PLAIN = [
    ("rbf", Method.DIFFERENCES, "f4", 1, 0, False),
    ("chi2", Method.DIFFERENCES, "f8", 0, 0, False),
    ("rbf", Method.SPARSE, "f8", 1, 0, False),
    ("precomputed", Method.LOOKUP, "f8", 1, 0, False),
]
# Where float64 is slow. "c8" stands for pairs of floats.
WITHOUT_FLOAT64 = [
    ("rbf", Method.PRODUCTS, "c8", 1, 0, False),
    ("rbf", Method.PRODUCTS, "c8", 14, 0, False),
    ("rbf", Method.SPARSE, "c8", 1, 0, False),
    ("rbf", Method.SPARSE, "f4", 1, 0, False),
    ("precomputed", Method.LOOKUP, "f4", 1, 0, False),
    ("rbf", Method.PRODUCTS, "c8", 0, 0, False),
    ("rbf", Method.SPARSE, "c8", 0, 0, False),
]
ROUNDED = [
    ("rbf", HIGH, "f4", 2, 4, False),
    ("rbf", HIGH, "f4", 6, 0, False),
    ("rbf", HIGH, "f4", 16, 0, True),
]
CASES = [
    *[(arch, *case) for arch in (75, 89) for case in WITHOUT_FLOAT64],
    *[(arch, *case) for arch in (75, 89, 100) for case in ROUNDED],
    *[(90, *case, True) for case in ROUNDED],
    *[(arch, *case) for arch in SHARED_KB for case in COMMON],
    *[(arch, *case) for arch in (75, 90) for case in RARER],
    *[(arch, *case) for arch in (75, 90) for case in PLAIN],
    *[(90, *case, True) for case in COMMON + RARER if case[1] == HALVES],
    (90, "poly", HALVES, "f4", 1, 1, False),
    (90, "sigmoid", HALVES, "f4", 1, 0, True),
]


def variant_of(arch, name, method, dtype, width, steps, wide, groups=False, **tilings):
    method = Method.PRODUCTS if (arch, method) == (75, Method.DOUBLE_MMA) else method
    engine, split = Engine(method, np.dtype(dtype)), width in WEIGHT_WIDTHS[True]
    stored = np.dtype(f"f{engine.real.itemsize}")
    variant = Variant(formula_of(Kernel(name), method), engine, stored, width, split, steps)
    total, reserved = SHARED_KB[arch]
    gpu = GpuLimits(arch, (total - reserved) << 10)
    return with_tiling(variant, wide, groups, Tuning(**tilings), gpu)


def resident_warps(arch, variant, registers):
    """The warps that one multiprocessor holds, as CUDA's occupancy calculator finds them."""
    (total, reserved), tiling = SHARED_KB[arch], variant.tiling
    warps = tiling.warps + tiling.copy_warps
    by_shared = (total << 10) // (-(-variant.shared_bytes() // 256) * 256 + (reserved << 10))
    by_registers = 4 * (16384 // (32 * -(-registers // 8) * 8)) // warps
    return warps * min(by_shared, by_registers)


def compile_without_spills(source, macros, arch):
    compiled = compile_cuda(source, compiler_options(macros), arch)
    assert set(compiled.numbers(r"(\d+) bytes (?:spill|stack frame)")) == {0}, compiled.report
    return compiled


def compile_tiles(arch, variant):
    """The PTX and the register count of a variant that has no spills and at least eight warps."""
    size_check = f"static_assert(sizeof(gpusvm::SharedMemory) == {variant.shared_bytes()});"
    compiled = compile_without_spills(source_text("tiles.cu") + size_check, variant.macros(), arch)
    (registers,) = compiled.numbers(r"Used (\d+) registers")
    assert resident_warps(arch, variant, registers) >= 8
    assert not re.search("serialized|ignored", compiled.report), compiled.report
    return compiled.ptx, registers


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_tile_kernel_has_its_instructions_eight_warps_and_no_spills(case):
    arch, variant = case[0], variant_of(*case)
    method, (ptx, _) = variant.engine.method, compile_tiles(arch, variant)

    if variant.tiling.batches:
        assert "wgmma.mma_async" in ptx
    elif method.on_halves:
        assert f"mma.sync.aligned.m16n8k{16 if arch >= 80 else 8}.row.col.f32.f16" in ptx
        assert "ldmatrix.sync.aligned.m8n8.x4" in ptx
    if method == Method.DOUBLE_MMA:
        assert f"mma.sync.aligned.{'m16n8k8' if arch >= 90 else 'm8n8k4'}.row.col.f64" in ptx
    if method <= Method.DIFFERENCES:
        copy = r"cp\.async\.cg\.shared\.global .*, 16," if arch >= 80 else r"ld\.\S*(v4|v2\..64)"
        assert re.search(copy, ptx)
    assert not re.search(r"\b(atom|red)\.", ptx)


def test_turing_multiplies_features_on_its_tensor_cores_alone():
    variant = variant_of(75, "rbf", HALVES, "f4", 1, 0, False)
    ptx, entries = compile_tiles(75, variant)[0], variant.tiling.columns  # of each thread
    # For 32 features, three products of four steps, each of which serves four entries.
    assert ptx.count("mma.sync") == 3 * entries
    # What is left does not grow with the features: the exponent and the weight.
    assert ptx.count("fma.rn.ftz.f32") <= 3 * entries + 4


@pytest.mark.parametrize("arch,groups", [*((arch, False) for arch in SHARED_KB), (90, True)])
def test_high_halves_take_a_third_of_the_tensor_instructions(arch, groups):
    counts = {}
    for method, width in (HALVES, 1), (HIGH, 2):
        variant = variant_of(arch, "rbf", method, "f4", width, 0, True, groups)
        ptx, features = compile_tiles(arch, variant)[0], 128 // variant.engine.feature_bytes
        found = ptx.count("wgmma.mma_async" if groups else "mma.sync")  # in the loop over chunks
        counts[method] = Fraction(found, variant.tiling.columns * features)
    assert 0 < 3 * counts[HIGH] == counts[HALVES]


@pytest.mark.parametrize("case", [WITHOUT_FLOAT64[i] for i in (0, 3, 4)], ids=str)
def test_floats_and_pairs_use_float64_only_for_gamma_and_the_sums_of_runs(case):
    ptx, _ = compile_tiles(89, variant_of(89, *case))
    assert len(re.findall(r"\b(?:fma|add|sub|mul|cvt)\S*\.f64", ptx)) <= 16


def test_the_fused_exponent_saves_a_product_and_a_minimum_for_each_entry():
    fused = dataclasses.replace(Tuning().halves_short, fused_exponent=True)
    counts = []
    for tilings in ({}, {"halves_short": fused}):
        ptx, _ = compile_tiles(80, variant_of(80, "rbf", HALVES, "f4", 1, 2, False, **tilings))
        counts.append(len(re.findall(r"(fma|mul|min)\S*\.f32", ptx)) / ptx.count("ex2.approx"))
    assert counts[1] < counts[0] - 1.5


@pytest.mark.parametrize("field", TILING_FIELDS)
def test_swept_tilings_have_no_spills(swept, field):
    family, shape = field.split("_")
    method, dtype = (Method.DOUBLE_MMA, "f8") if family == "double" else (HALVES, "f4")
    arch, steps = 89 if family == "halves" else 90, 2 * (shape == "short")
    for tiling, width in itertools.product(swept[field], [1] if dtype == "f8" else [1, 16]):
        job = "rbf", method, dtype, width, steps, shape == "wide", family != "halves"
        variant = variant_of(arch, *job, **{field: tiling})
        ptx, registers = compile_tiles(arch, variant)
        if tiling.copy_warps:  # asking for registers that the block lacks would wait for ever
            fewer, more = (
                int(re.search(rf"setmaxnreg.{way}\S* (\d+)", ptx)[1]) for way in ("dec", "inc")
            )
            warps = variant.tiling.warps
            assert 4 * fewer + warps * more <= (4 + warps) * registers


@pytest.mark.parametrize("arch", [75, 90, 100, 120])
@pytest.mark.parametrize(
    "file,real",
    [
        ("interior.cu", ""),
        ("linear.cu", "float"),
        ("rows.cu", ""),
        ("sigmoids.cu", "float"),
        ("summaries.cu", ""),
        ("votes.cu", ""),
        ("select.cu", ""),
        ("solve.cu", "float"),
        ("solve.cu", "double"),
    ],
)
def test_other_kernels_have_no_spills(arch, file, real):
    compile_without_spills(source_text(file), {"REAL": real}, arch)


@pytest.mark.parametrize("arch", SHARED_KB)
def test_every_default_tiling_leaves_room_for_eight_warps(arch):
    for method, dtype in itertools.product(Method, NUMBERS):
        if (halves := method.on_halves) and dtype != np.float32:
            continue
        widths = (0, *WEIGHT_WIDTHS[False], *WEIGHT_WIDTHS[True] * halves)
        for job in itertools.product(widths, range(1 + 2 * halves), (False, True)):
            variant = variant_of(arch, "rbf", method, dtype, *job)
            assert resident_warps(arch, variant, registers=255) >= 8, variant


def test_hopper_keeps_the_tilings_that_were_timed():
    timed = {
        ("f4", 1, 2, False): Tiling(4, 128, 2, 3, 2),
        ("f4", 16, 2, False): Tiling(4, 128, 2, 3, 2),
        ("f4", 1, 0, True): Tiling(8, 128, 4, 1, 1),
        ("f8", 1, 0, False): Tiling(4, 32, 2, 3),
        ("f8", 1, 0, True): Tiling(8, 64, 4, 1),
    }
    for job, tiling in timed.items():
        method = HALVES if job[0] == "f4" else Method.DOUBLE_MMA
        assert variant_of(90, "rbf", method, *job, groups=True).tiling == tiling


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
