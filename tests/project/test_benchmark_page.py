"""The performance page: its means, and that one table is rewritten and the rest is left."""

import shutil
import sys

import pytest
from helpers import ROOT

if sys.platform != "linux":
    pytest.skip("the benchmarks need Linux", allow_module_level=True)
pytest.importorskip("matplotlib")
harness = pytest.importorskip("benchmarks.harness", reason="run python -m pytest from the root")
cases = pytest.importorskip("benchmarks.harness.cases")
session = pytest.importorskip("benchmarks.harness.session")
page = pytest.importorskip("benchmarks.publish.page")
results = pytest.importorskip("benchmarks.publish.results")

NAMES = ["first", "second"]
BLANK = (
    "<!-- summary -->\n<!-- /summary -->\nBefore.\n<!-- first -->\n<!-- /first -->\nBetween.\n"
    "<!-- second -->\n<!-- /second -->\n<!-- record\n{}\n-->\n"
)


def outcome(case, contender, seconds, **figures):
    """Negative seconds stand for a stopped call."""
    return cases.Outcome(case, contender, abs(seconds), seconds < 0, figures=figures)


def measured(name, rows, worst=0):
    """Each row gives our seconds and a peer's, whose accuracy is 0.002 higher."""
    chosen = {label: harness.Case(name, label, print, peers=("peer",)) for label in rows}
    found = {
        case.key: results.Result(
            [
                outcome(case, "gpusvm", rows[label][0], accuracy=0.9),
                outcome(case, "peer", rows[label][1], accuracy=0.902),
            ]
        )
        for label, case in chosen.items()
    }
    columns, cells = [results.Column("Time", job=f"{name} job")], {k: [chosen[k]] for k in rows}
    table = results.Table(name, "Case", columns, cells, session.Limits(cap=2), worst)
    return results.Measured(table, found)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "page.md").write_text(BLANK)
    return tmp_path / "page.md"


@pytest.mark.parametrize(
    ("other", "cell", "summary"),
    [
        ((0.25, 2.0), "250 ms, 8.0x", "Mean **4.0x**, worst **2.0x**."),
        ((0.25, -2.0), "250 ms, >8.0x", "Mean **>4.0x**, worst **2.0x**."),
        ((-2.0, 1.0), ">2 s, <0.5x", "Mean **<1.0x**, worst **<0.5x**."),
        ((-2.0, -2.0), ">2 s", "In 1 more, no library finished within 2 s."),
    ],
)
def test_a_stopped_call_gives_a_bound_and_never_hides(other, cell, summary):
    text = measured("first", {"a": (0.5, 1.0), "b": other}).markdown()

    assert f"| b | {cell} |" in text and summary in text
    assert "Our scores trail by at most 0.002." in text


def test_a_table_of_worst_cases_counts_those_that_it_does_not_show():
    rows = {"quick": (0.01, 0.01), "good": (0.1, 3.2), "bad": (0.1, 0.2)}

    text = measured("first", rows, worst=1).markdown()

    assert [label for label in rows if f"| {label} |" in text] == ["bad"]
    assert "Mean of all 3: **4.0x**, worst **1.0x** (quick)" in text


def test_one_table_is_rewritten_and_the_other_keeps_its_figures_and_machine(path):
    page.update(path, NAMES, measured("first", {"a": (1.0, -7.0)}), "on old")
    page.update(path, NAMES, measured("second", {"a": (1.0, 3.0)}), "on old")
    before = path.read_text()

    page.update(path, NAMES, measured("second", {"a": (1.0, 5.0)}), "on new")

    text, chart = path.read_text(), (path.parent / page.CHART).read_text()
    start, end = "Before.", "<!-- second -->"
    assert text[text.index(start) : text.index(end)] in before
    assert "Measured on old." in text and "(second): on new." in text
    assert "5.0x" in text and "3.0x" not in text
    assert "&gt;7.0x" in chart and "5.0x" in chart and "3.0x" not in chart


def test_a_failure_leaves_the_page_as_it_was(path):
    shutil.rmtree(path.parent / "images")

    with pytest.raises(FileNotFoundError):
        page.update(path, NAMES, measured("first", {"a": (1.0, 2.0)}), "here")
    with pytest.raises(ValueError, match="markers for each of: third"):
        page.update(path, [*NAMES, "third"], measured("first", {"a": (1.0, 2.0)}), "here")

    assert [each.name for each in path.parent.iterdir()] == [path.name]
    assert path.read_text() == BLANK


def test_the_page_has_a_place_for_every_published_table():
    names = [table.name for table in pytest.importorskip("benchmarks.publish.tables").TABLES]

    record = page.read(ROOT / "docs" / "performance.md", names)[1]

    assert {name for tables in record.values() for name in tables} <= set(names)


@pytest.mark.parametrize(
    ("ours", "first_peer", "cap"),
    [(0.01, None, 1), (0.1, None, 3), (0.2, None, 4), (1, None, 8), (-4, None, 4), (1, 2, 3)],
)
def test_a_peer_runs_long_enough_to_show_the_least_lead(ours, first_peer, cap):
    case = harness.Case("fit", "a", print, peers=("first", "second"))
    run = session.Session(None, session.Limits(cap=4, lead=30, least_lead=8, behind=1.5))
    run.outcomes[case.key] = [outcome(case, "gpusvm", ours)]
    run.outcomes[case.key] += [outcome(case, "first", first_peer)] if first_peer else []

    assert run._cap(cases.Outcome(case, "second")) == pytest.approx(cap)
