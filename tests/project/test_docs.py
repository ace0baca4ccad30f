"""The Python examples of the README and the manual run, and their links lead somewhere.

A page's blocks run in order, in one namespace and an empty folder. Pages under docs/ start with
`X`, `y` and `Z` defined. A block that mentions CuPy or a CUDA device runs only in the GPU test.
An HTML comment that begins with a line `<!-- setup` holds code that readers need not see, and
`<!-- not run: the reason -->` on the line above a block excuses it.
"""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import sklearn
from helpers import blobs, require_cuda

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {"dask", "distributed", "jax", "matplotlib", "onnx", "onnxruntime", "pandas", "torch"}
OPTIONAL |= {"skl2onnx", "skops"}

BLOCK = re.compile(
    r"^(?P<excuse> *<!-- not run: \S.*-->\n+)?"
    r"(?P<indent> *)(?:```py(?:thon)?|<!-- setup) *\n(?P<code>(?:.*\n)*?) *(?:```|-->) *$",
    re.MULTILINE,
)
NEEDS_CARD = re.compile(r"""^[^#\n]*(\bcupyx?\b|["']cuda(:\d+)?["'])""", re.MULTILINE)


class Example(NamedTuple):
    line: int
    code: str
    needs_card: bool


def examples(text):
    found = []
    for match in BLOCK.finditer(text):
        if not match["excuse"]:
            code = re.sub(f"(?m)^{match['indent']}", "", match["code"])
            line = text.count("\n", 0, match.start("code")) + 1
            found.append(Example(line, code, bool(NEEDS_CARD.search(code))))
    return found


def runs():
    for page in PAGES:
        needs = {example.needs_card for example in examples(page.read_text("utf-8"))}
        if False in needs:
            yield pytest.param(page, False, id=page.name)
        if True in needs:
            yield pytest.param(page, True, id=f"{page.name}-cupy", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "has_card"), list(runs()))
@pytest.mark.usefixtures("figures")
def test_examples_run(page, has_card, tmp_path, monkeypatch):
    if has_card:
        require_cuda()
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    if page.parent != ROOT:
        rows, labels = blobs(250)
        names |= {"X": rows[:200], "y": labels[:200], "Z": rows[200:]}
    chosen = [each for each in examples(page.read_text("utf-8")) if has_card or not each.needs_card]
    while has_card and not chosen[-1].needs_card:
        chosen.pop()
    # The context undoes a page's call of set_config.
    with sklearn.config_context():
        for line, code, _ in chosen:
            try:
                # The blank lines make a traceback point at the page's own line.
                exec(compile("\n" * (line - 1) + code, str(page), "exec"), names)
            except ModuleNotFoundError as error:
                if error.name not in OPTIONAL:
                    raise
                pytest.skip(f"{page.name}, from line {line}, needs {error.name}")


def test_blocks_are_found_and_sorted_by_need():
    page = (
        "```sh\nls\n```\n<!-- setup\na = 1\n-->\n- Item\n\n  ```python\n  import cupy\n  ```\n"
        "<!-- not run: a sketch -->\n```python\n...\n```\n```python\nb = 2  # or cupy\n```\n"
        "```python\nSVC(device='cuda:1')\n```\n"
    )
    assert examples(page) == [
        (5, "a = 1\n", False),
        (10, "import cupy\n", True),
        (17, "b = 2  # or cupy\n", False),
        (20, "SVC(device='cuda:1')\n", True),
    ]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(link)
        elif anchor and target.suffix == ".md":
            headings = re.findall(r"(?m)^#+ (.*)", prose(target).lower())
            if anchor not in [re.sub(r"[^\w\- ]", "", each).replace(" ", "-") for each in headings]:
                broken.append(link)
    assert broken == []
