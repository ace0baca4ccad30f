"""Options, the `measure` fixture and the closing table."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

import pytest

from .harness import OURS, Case, Settings, Unavailable
from .harness.report import LEGEND, report
from .harness.session import Limits, Session, turn
from .harness.worker import JobFailed

SESSION = pytest.StashKey[Session]()
LIMITS = {
    "cap": "stop any one call after this many seconds",
    "behind": "stop a peer at this multiple of the fastest peer's time",
    "lead": "stop a peer at this multiple of gpusvm's time",
    "least_lead": "let a peer run past --cap, up to this multiple of gpusvm's time",
    "repeat_for": "repeat each call for about this many seconds",
    "budget": "skip whatever is left after this many seconds",
    "first_budget": "the seconds for our part of the GPU cases that run first",
}


class Clock:
    """pytest-benchmark's timer: it moves by the times that workers report, so not by the pipe's."""

    __name__ = "worker clock"

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now

    def advance(self, seconds: float) -> None:
        self.now += seconds


CLOCK = Clock()


def pytest_addoption(parser):
    add = parser.getgroup("gpusvm benchmarks").addoption
    add("--data", type=Path, help="a folder of LIBSVM-format files (write --data=FOLDER)")
    add("--sets", help="more data sets for SVC, by name, separated by commas")
    add("--encoder", help="a sentence model on Hugging Face, such as Xenova/all-MiniLM-L6-v2")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="which cases to run")
    add("--dtype", choices=["float32", "float64"], help="default: float64 on cpu, else float32")
    add("--peers", help="only these peers, separated by commas; 'none' for gpusvm alone")
    add("--small", action="store_true", help="try the cases at tiny sizes, timing nothing")
    add("--profile", action="store_true", help="list each GPU case's longest kernels, by PyTorch")
    add("--report", type=Path, help="also write the table to this file")
    for name, text in LIMITS.items():
        add(f"--{name.replace('_', '-')}", type=float, default=getattr(Limits, name), help=text)


def pytest_configure(config):
    option = config.option
    if option.data and not option.data.is_dir():
        raise pytest.UsageError(f"--data={option.data} is not a folder")
    if getattr(option, "numprocesses", None):
        raise pytest.UsageError("benchmarks run one at a time: leave out -n")
    if option.device == "cuda" and not option.small:
        import cupy

        if b"simulated" in cupy.cuda.runtime.getDeviceProperties(0)["name"]:
            raise pytest.UsageError("a simulated device's times mean nothing: pass --small")
    settings = Settings(
        device=option.device,
        dtype=option.dtype or {"cpu": "float64", "cuda": "float32"}[option.device],
        data=option.data and option.data.resolve(),
        sets=tuple(option.sets.split(",")) if option.sets else (),
        scratch=Path(tempfile.mkdtemp(prefix="gpusvm-benchmarks-")),
        small=option.small,
        profile=option.profile,
        encoder=option.encoder,
    )
    session = Session(settings, Limits(**{name: getattr(option, name) for name in LIMITS}))
    config.stash[SESSION] = session
    config.add_cleanup(lambda: shutil.rmtree(settings.scratch))
    config.add_cleanup(session.close)


def pytest_generate_tests(metafunc):
    entries = [
        pytest.param(case, contender, id=f"{case.key}-{contender}")
        for case in metafunc.function.cases(metafunc.config.stash[SESSION].settings)
        for contender in case.contenders
    ]
    metafunc.parametrize(("case", "contender"), entries)


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if isinstance(item.callspec.params["case"], Case)]
    entries = [item.callspec.params for item in items]
    known = {"none"}.union(*(entry["case"].peers for entry in entries))
    chosen = set(config.option.peers.split(",")) if config.option.peers else known
    if chosen - known:
        raise pytest.UsageError(f"--peers has {sorted(chosen - known)}; use {sorted(known)}")
    items[:] = [
        item
        for item, entry in zip(items, entries, strict=True)
        if entry["case"].device == config.option.device
        and (entry["contender"] in chosen or entry["contender"] not in entry["case"].peers)
    ]
    if config.option.device == "cuda":
        items.sort(key=lambda item: turn(**item.callspec.params))
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=CLOCK))


def pytest_collection_finish(session):
    session.config.stash[SESSION].expect(item.callspec.params["case"] for item in session.items)


@pytest.fixture
def measure(request, benchmark):
    def measure(case, contender):
        try:
            outcome = request.config.stash[SESSION].measure(case, contender)
        except Unavailable as error:
            pytest.skip(str(error))
        except JobFailed as error:
            if contender in case.peers:
                pytest.skip(f"{contender} failed: {error}")
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if outcome.seconds and not outcome.stopped:
            times, benchmark.group = iter(outcome.rounds), case.key
            benchmark.pedantic(lambda: CLOCK.advance(next(times)), rounds=len(outcome.rounds))
        benchmark.extra_info.update(outcome.figures, work=outcome.work)

    return measure


def pytest_terminal_summary(terminalreporter, config):
    session = config.stash[SESSION]
    if not session.outcomes:
        return
    from gpusvm.versions import describe_versions

    settings = session.settings
    mode = "tiny sizes, nothing timed" if settings.small else LEGEND
    lines = [describe_versions(), f"\n{OURS} on {settings.device}, {settings.dtype}; {mode}"]
    text = "\n".join([*lines, *report(session.outcomes.values())]) + "\n"
    terminalreporter.write(text)
    if config.option.report:
        config.option.report.write_text(text, encoding="utf-8")
