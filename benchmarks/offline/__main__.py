"""Build, test, sanitise, benchmark and profile on a GPU machine with no network."""

import argparse
import json
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from . import CARRIED, ROOT
from .stages import Command, Runner, Stage

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-p", "no:cacheprovider"]
LARGE_TESTS = "tests/backends/cuda/test_gpu_large.py"
# Each benchmark stage's share of the budget, and its files.
BENCHMARKS = {
    "predict": (100, ["bench_gpu_ceilings.py", "bench_gpu_predict.py"]),
    "fit": (60, ["bench_gpu_fit.py"]),
    "lssvm": (80, ["bench_lssvm.py"]),
    "sweep": (40, ["bench_gpu_sweep.py"]),
}


def plan(work, small):
    """The stages, in order. Shares are the seconds they get of the default budget."""
    size = ["--small"] if small else []
    install = [PYTHON, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    install += ["--upgrade", f"--target={work / 'site'}"]
    kernel_tests = sorted(
        str(path.relative_to(ROOT)) for path in ROOT.glob("tests/backends/cuda/test_cuda*.py")
    )
    kernel_tests = [*PYTEST, "-q", "-m", "gpu", *kernel_tests, "tests/backends/test_kernels.py"]

    def one(name, share, log, *arguments):
        return Stage(name, share, lambda seconds: [Command(name, log, list(arguments))])

    def checks(seconds):
        workers = f"-n{min(6, max(1, os.cpu_count() // 4))}"
        tests = [*PYTEST, "-q", "-rfEs", "-m", "gpu", workers, f"--ignore={LARGE_TESTS}"]
        commands = [
            Command("tests", "tests.log", tests),
            Command("stream", "stream.log", [*tests, "-p", "benchmarks.offline.side_stream"]),
        ]
        for tool in ("memcheck", "racecheck"):
            # CuPy probes the driver with calls that may fail, which is no fault of a kernel.
            sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
            sanitizer += ["--report-api-errors=no", "--target-processes=all"]
            commands.append(Command(tool, f"{tool}.log", [*sanitizer, *kernel_tests, workers]))
        return commands

    def benchmark(name, share, files):
        def commands(seconds):
            arguments = [*PYTEST, *(f"benchmarks/{file}" for file in files), *size, "--device=cuda"]
            arguments += [f"--budget={seconds - 6:.0f}", "--cap=90", "--lead=15", "--repeat-for=.3"]
            arguments += [f"--report={work / name}.txt", f"--benchmark-json={work / name}.json"]
            arguments += [f"--data={CARRIED / 'data'}"] * (CARRIED / "data").is_dir()
            return [Command(name, "benchmarks.log", arguments)]

        return Stage(name, share, commands)

    profiler = ["ncu", "--clock-control=none", "--kernel-name=kernel_tiles", "--set=detailed"]
    profiled = [PYTHON, "-m", "benchmarks.profile_kernels", *size]
    return [
        one("wheels", 10, "build.log", *install, *map(str, sorted(CARRIED.glob("wheels/*.whl")))),
        one("build", 60, "build.log", *install, "--no-build-isolation", "."),
        Stage("checks", 80, checks),
        one("large", 25, "tests.log", *PYTEST, "-q", "-rfEs", LARGE_TESTS),
        *(benchmark(name, *details) for name, details in BENCHMARKS.items()),
        one("profile", 15, "benchmarks.log", *profiler, *profiled),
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
    records = [path.read_text(encoding="utf-8") for path in sorted(work.glob("*.json"))]
    merged = [entry for text in filter(None, records) for entry in json.loads(text)["benchmarks"]]
    (out / "benchmarks.json").write_text(json.dumps(merged, indent=1), encoding="utf-8")
    # Every table starts with the same description of the machine: keep the first.
    tables = [work / f"{name}.txt" for name in BENCHMARKS]
    tables = [path.read_text(encoding="utf-8") for path in tables if path.exists()]
    lines = tables[:1] + ["".join(table.partition("\n== ")[1:]) for table in tables[1:]]
    lines += ["\n== stages\n"]
    lines += [f"{r.name:10}{r.state:12}{r.seconds:5.0f} s  {r.last_words}\n" for r in results]
    (out / "summary.txt").write_text("".join(lines), encoding="utf-8")
    print("".join(lines))


def parse_options(names):
    parser = argparse.ArgumentParser("python -m benchmarks.offline", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for results and logs")
    parser.add_argument("--budget", type=float, default=470, help="seconds for everything")
    parser.add_argument("--only", nargs="+", choices=names, help="run just these after the build")
    parser.add_argument("--small", action="store_true", help="tiny sizes, with nothing timed")
    options = parser.parse_args()
    if not any(CARRIED.glob("wheels/*.whl")):
        parser.error(f"{CARRIED} has no wheels: first run python -m benchmarks.offline.prepare")
    if not 0 < options.budget < math.inf:
        parser.error(f"--budget={options.budget} is not a positive number of seconds")
    return options


def main():
    options = parse_options(["checks", "large", *BENCHMARKS, "profile"])
    deadline, results, essential = time.monotonic() + options.budget, [], ("wheels", "build")
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpusvm-") as folder:
        work = Path(folder)
        runner = Runner(work / "checkout", options.out, lay_out(work))
        stages = plan(work, options.small)
        stages = [s for s in stages if not options.only or s.name in (*essential, *options.only)]
        for index, stage in enumerate(stages):
            # Time that a stage leaves goes to those after it. The build may take all it needs.
            seconds = deadline - time.monotonic()
            if stage.name not in essential:
                seconds *= stage.share / sum(later.share for later in stages[index:])
            print(f"{stage.name}: up to {seconds:.0f} s", flush=True)
            results += runner.run(stage, seconds)
            if stage.name in essential and results[-1].state != "passed":
                break
        summarise(work, options.out, results)
    sys.exit(any(result.state not in ("passed", "skipped") for result in results))


if __name__ == "__main__":
    main()
