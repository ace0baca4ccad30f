"""Measure the published cases, and rewrite the CPU figures of docs/performance.md."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import cpuinfo
import joblib
import threadpoolctl

from gpusvm.backends.diagnostics import describe_cpu

from .. import ROOT
from ..harness import Settings, Unavailable
from ..harness.programs import program
from ..harness.report import report
from ..harness.session import Session
from ..harness.worker import JobFailed
from . import page
from .results import Measured, Result, Table
from .tables import TABLES

PAGE, RESULTS = ROOT / "docs" / "performance.md", ROOT / ".benchmarks"
NAMES = [table.name for table in TABLES]
PACKAGES = {"numpy", "scikit-learn", "scikit-learn-intelex", "liblinear-official", "torch"}


def describe_machine() -> str:
    # The last commit that could change a figure, so that one of the page alone starts no new line.
    commit = program("git", "log", "-1", "--format=%h", "gpusvm", "kernels", "CMakeLists.txt")()
    simd = describe_cpu()["SIMD"].split()[0]
    blas = next(pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
    versions = {d.name: d.version for d in metadata.distributions() if d.name in PACKAGES}
    return (
        f"at commit {commit.strip()}, on {joblib.cpu_count()} cores of an "
        f"{cpuinfo.get_cpu_info()['brand_raw']} ({simd}; {blas['internal_api']} for "
        f"{blas.get('architecture', 'this processor')}), with "
        + ", ".join(f"{name} {versions[name]}" for name in sorted(versions))
    )


def measure(table: Table, settings: Settings) -> Measured:
    """Raises `Unavailable` or `JobFailed` unless gpusvm and a peer ran in every case."""
    with contextlib.closing(Session(settings, table.limits)) as session:
        session.expect(table.cases)
        for case in table.cases:
            for contender in case.contenders:
                try:
                    outcome = session.measure(case, contender)
                except (Unavailable, JobFailed) as error:
                    if contender not in case.peers:
                        raise type(error)(f"{case.key}: {error}") from None
                else:
                    outcome.seconds = outcome.seconds or outcome.rounds[0]  # for --small
            peers = [o for o in session.outcomes[case.key] if o.contender in case.peers]
            if peers and not any(peer.cost for peer in peers):
                raise Unavailable(f"{case.key}: no peer ran ({peers[0].note})")
    if not settings.small:
        text = "\n".join(report(session.outcomes.values())) + "\n"
        (RESULTS / f"{table.name}.txt").write_text(text, encoding="utf-8")
    return Measured(table, {key: Result(found) for key, found in session.outcomes.items()})


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", metavar="TABLE", help=f"only these, of: {', '.join(NAMES)}")
    add("--data", type=Path, help="a folder of LIBSVM-format files")
    add("--encoder", default="Xenova/all-MiniLM-L6-v2", help="a sentence model on Hugging Face")
    add("--page", type=Path, default=PAGE, help="a copy of the page to rewrite in its place")
    add("--small", action="store_true", help="try everything at tiny sizes, on a temporary copy")
    options = parser.parse_args()
    if unknown := [name for name in options.tables if name not in NAMES]:
        parser.error(f"there is no table {unknown[0]!r}; use {', '.join(NAMES)}")
    if options.data and not options.data.is_dir():
        parser.error(f"--data={options.data} is not a folder")
    try:
        page.read(options.page, NAMES)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return options


def main() -> None:
    options, machine, left = parse_options(), describe_machine(), []
    data = options.data and options.data.resolve()
    RESULTS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpusvm-benchmarks-") as folder:
        path = Path(shutil.copy(options.page, folder)) if options.small else options.page
        (path.parent / page.CHART).parent.mkdir(exist_ok=True)
        choices = {"small": options.small, "encoder": options.encoder, "peer_gaps": False}
        settings = Settings("cpu", "float64", data, (), Path(folder), **choices)
        for name in options.tables or NAMES:
            start = time.monotonic()
            try:
                measured = measure(TABLES[NAMES.index(name)], settings)
            except (Unavailable, JobFailed) as error:
                left.append(name)
                text = f"Left as it was. {error}"
            else:
                page.update(path, NAMES, measured, machine)
                text = "Ran." if options.small else measured.markdown()
            print(f"== {name}, {time.monotonic() - start:.0f} s\n{text}\n", flush=True)
    sys.exit(f"Not measured: {' '.join(left)}" if left else 0)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted. The page holds the tables that were finished.")
