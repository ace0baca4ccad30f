"""What a build does on another processor than its own."""

import pytest

from gpusvm.backends import native

LEVELS = ["baseline", "avx2", "avx512"]


@pytest.fixture
def level_for(monkeypatch, tmp_path):
    """The level that is chosen, given those that are built and the widest that runs."""
    monkeypatch.delenv("GPUSVM_SIMD", raising=False)
    monkeypatch.setattr(native.processor, "__file__", str(tmp_path / "processor.so"))

    def choose(built, widest):
        for level in built:
            (tmp_path / f"cpu_{level}.py").touch()
        running = LEVELS[: LEVELS.index(widest) + 1]
        monkeypatch.setattr(native.processor, "simd_levels", lambda: running)
        return native.simd_level.__wrapped__()

    return choose


@pytest.mark.parametrize(
    ("built", "widest", "chosen"),
    [
        (LEVELS, "avx512", "avx512"),
        (LEVELS, "avx2", "avx2"),
        (["avx2"], "avx512", "avx2"),
        (["baseline", "avx512"], "avx2", "baseline"),
    ],
)
def test_the_widest_level_that_is_built_and_runs_is_used(level_for, built, widest, chosen):
    assert level_for(built, widest) == chosen


def test_a_build_on_an_older_processor_says_how_to_rebuild(level_for):
    with pytest.raises(ImportError, match=r"for avx512.*only baseline, avx2.*GPUSVM_LEVELS=all"):
        level_for(["avx512"], "avx2")


def test_asking_for_a_level_that_is_not_built_says_how_to_build_it(level_for, monkeypatch):
    monkeypatch.setenv("GPUSVM_SIMD", "avx2")
    with pytest.raises(ValueError, match=r"built only for \['avx512'\].*GPUSVM_LEVELS=all"):
        level_for(["avx512"], "avx512")
