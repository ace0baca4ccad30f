"""Build, test, sanitise, benchmark and profile on a GPU machine with no network."""

import argparse
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from . import CARRIED, ROOT
from .stages import Command, Result, Runner, Stage

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-p", "no:cacheprovider"]
LARGE_TESTS = "tests/backends/cuda/test_gpu_large.py"
ESSENTIAL = ("wheels", "build")
SHORTEST_STAGE = 10  # seconds; with less left, a stage does not start
# The suite skips its tests of PyTorch and JAX where these fail, so the summary shows them.
ON_GPU = {
    "torch": "import torch; print(torch.__version__, torch.ones(1, device='cuda').device)",
    "jax": "import jax; print(jax.__version__, jax.devices('gpu'))",
}
# In CuPy's pool, a write past the end of one array can land in another, unseen by memcheck.
SELFTEST_WITHOUT_POOL = (
    "import sys, cupy, gpusvm.cli; cupy.cuda.set_allocator(None); "
    "sys.exit(gpusvm.cli.main(['selftest', '--no-timing']))"
)


def plan(work, small):
    """The stages, the most valuable first."""
    size = ["--small"] * small
    install = [PYTHON, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    install += ["--upgrade", f"--target={work / 'site'}"]
    wheels = map(str, sorted(CARRIED.glob("wheels/*.whl")))
    selftest = [PYTHON, "-m", "gpusvm", "selftest", *["--no-timing"] * small]
    tests = [*PYTEST, "-q", "-rfEs", "-m", "gpu", "--continue-on-collection-errors"]
    tests += [f"-n{min(6, max(1, os.cpu_count() // 4))}", f"--ignore={LARGE_TESTS}"]
    kernel_tests = [*tests, "tests/backends", "--ignore=tests/backends/cuda/test_cuda_compiled.py"]
    profiler = ["ncu", "--clock-control=none", "--kernel-name=kernel_tiles", "--set=detailed"]

    def stage(name, seconds, *commands):
        return Stage(name, seconds, lambda _: list(commands))

    def one(name, seconds, *arguments):
        return stage(name, seconds, Command(name, list(arguments)))

    def sanitized(name, tool, *arguments):
        # CuPy probes the driver with calls that may fail, which is no fault of a kernel.
        options = ["--error-exitcode=9", "--report-api-errors=no", "--target-processes=all"]
        return Command(name, ["compute-sanitizer", f"--tool={tool}", *options, *arguments])

    def benchmarks(name, seconds, *chosen):
        def commands(left):
            arguments = [*PYTEST, *chosen, *size, f"--budget={left - 6:.0f}", "--repeat-for=.3"]
            arguments += ["--cap=90", "--lead=6", f"--report={work / name}.txt"]
            arguments += [f"--benchmark-json={work / name}.json"]
            arguments += [f"--data={CARRIED / 'data'}"] * (CARRIED / "data").is_dir()
            return [Command(name, arguments)]

        return Stage(name, seconds, commands)

    gpu, sweep = "--device=cuda", "benchmarks/bench_gpu_sweep.py"
    fits = [gpu, "benchmarks/bench_gpu_jobs.py", "-k", "fits"]
    return [
        one("wheels", 15, *install, *wheels),
        one("build", 90, *install, "--no-build-isolation", "."),
        one("selftest", 65, *selftest),
        stage(
            "tests",
            120,
            Command("tests", tests),
            Command("stream", [*tests, "-p", "benchmarks.offline.side_stream"]),
            *(Command(name, [PYTHON, "-c", code], optional=True) for name, code in ON_GPU.items()),
        ),
        stage(
            "sanitizers",
            100,
            sanitized("memcheck", "memcheck", *kernel_tests),
            sanitized("no-pool", "memcheck", PYTHON, "-c", SELFTEST_WITHOUT_POOL),
            sanitized("racecheck", "racecheck", *kernel_tests),
        ),
        one("large", 40, *PYTEST, "-q", "-rfEs", LARGE_TESTS),
        benchmarks("gpu", 480, gpu, "benchmarks", f"--ignore={sweep}"),
        benchmarks("cores", 120, "benchmarks/bench_cores.py"),
        benchmarks("sweep", 90, gpu, sweep),
        one("ncu", 30, *profiler, PYTHON, "-m", "benchmarks.profile_kernels", *size),
        benchmarks("profile", 120, *fits, "--profile", "--peers=none"),
    ]


def lay_out(work):
    """Copy the checkout, with the data sets beside it where the tests look for them."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    shutil.copytree(ROOT, work / "checkout", ignore=ignored)
    (work / "shared").mkdir()
    (work / "shared" / "data").symlink_to(CARRIED / "data")
    path = [str(work / "site"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, path)),
        "PATH": os.pathsep.join([str(work / "site" / "bin"), os.environ["PATH"]]),
        "PYTHONUNBUFFERED": "1",
        "FASHION_MNIST": str(CARRIED / "fashion-mnist"),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes most of the card
    }


def summarise(work, out, results):
    """Write what is known so far, as the machine may be taken away before the end."""
    for record in work.glob("*.json"):
        shutil.copy(record, out)
    tables = [work / f"{result.name}.txt" for result in results]
    tables = [path.read_text(encoding="utf-8") for path in tables if path.exists()]
    # Every table starts with the same description of the machine: keep the first.
    lines = tables[:1] + [table[table.index("\ngpusvm on ") :] for table in tables[1:]]
    lines += ["\n== stages\n"]
    lines += [f"{r.name:11}{r.state:12}{r.seconds:5.0f} s  {r.last_words}\n" for r in results]
    (out / "summary.txt").write_text("".join(lines), encoding="utf-8")


def run_stages(stages, runner, budget):
    """Yield each command's result. A stage passes the time that it leaves on to the next.

    A short budget cuts the last stages, and a long one lengthens them all.
    """
    allowed = time.monotonic()
    deadline, stretch = allowed + budget, max(budget / sum(stage.seconds for stage in stages), 1)
    for stage in stages:
        now = time.monotonic()
        allowed = max(allowed, now) + stage.seconds * stretch
        seconds = (deadline if stage.name in ESSENTIAL else min(allowed, deadline)) - now
        if seconds < SHORTEST_STAGE:
            yield Result(stage.name, "NOT REACHED", 0.0, f"run again with --only {stage.name}")
            continue
        print(f"{stage.name}: up to {seconds:.0f} s", flush=True)
        results = runner.run(stage, seconds)
        yield from results
        if stage.name in ESSENTIAL and results[-1].state != "passed":
            return


def parse_options(names):
    parser = argparse.ArgumentParser("python -m benchmarks.offline", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for results and logs")
    parser.add_argument("--budget", type=float, default=1270, help="seconds for everything")
    parser.add_argument("--only", nargs="+", choices=names, help="run just these after the build")
    parser.add_argument("--small", action="store_true", help="tiny sizes, with nothing timed")
    options = parser.parse_args()
    if not any(CARRIED.glob("wheels/*.whl")):
        parser.error(f"{CARRIED} has no wheels: first run python -m benchmarks.offline.prepare")
    if not 0 < options.budget < math.inf:
        parser.error(f"--budget={options.budget} is not a positive number of seconds")
    return options


def main():
    options = parse_options([s.name for s in plan(Path(), False) if s.name not in ESSENTIAL])
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpusvm-") as folder:
        work, results = Path(folder), []
        runner = Runner(work / "checkout", options.out, lay_out(work))
        stages = plan(work, options.small)
        stages = [s for s in stages if not options.only or s.name in (*ESSENTIAL, *options.only)]
        for result in run_stages(stages, runner, options.budget):
            results.append(result)
            summarise(work, options.out, results)
    print((options.out / "summary.txt").read_text(encoding="utf-8"))
    sys.exit(any(result.state not in ("passed", "skipped") for result in results))


if __name__ == "__main__":
    main()
