"""The notebooks in examples/ hold no outputs, and run in Jupyter with and without a card."""

import re
from pathlib import Path

import pytest
from helpers import require_cuda

nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).resolve().parents[2] / "examples").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# Small enough for a slow device. It follows the cell that is tagged "parameters".
SMALL = "n_train, step = 200, 32"
HIDE_CUPY = """
import sys

class NoCupy:
    def find_spec(name, *rest):
        if name == "cupy":
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, NoCupy)
"""


@each_notebook
def test_notebook_is_valid_holds_no_outputs_and_links_to_files(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs") and cell.get("execution_count") is None
        if cell.cell_type == "markdown":
            links = re.findall(r"\]\(([^)#:]+)[)#]", cell.source)
            assert [link for link in links if not (path.parent / link).exists()] == []


@pytest.mark.slow
@each_notebook
@pytest.mark.parametrize("card", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_notebook_runs_without_warnings(path, card, tmp_path, monkeypatch):
    client_class = pytest.importorskip("nbclient").NotebookClient
    pytest.importorskip("ipykernel")
    pytest.importorskip("matplotlib")
    notebook, new_cell = nbformat.read(path, as_version=4), nbformat.v4.new_code_cell
    cells = notebook.cells
    if card:
        require_cuda()
        tagged = [index for index, cell in enumerate(cells) if cell.metadata.get("tags")]
        cells.insert(tagged[0] + 1, new_cell(SMALL))
    else:
        cells.insert(0, new_cell(HIDE_CUPY))
    cells.append(new_cell(f"assert has_gpu == {card}"))
    # The user's own kernels, profiles and choice of display stay out of it.
    for name in "JUPYTER_DATA_DIR", "IPYTHONDIR":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)

    client_class(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
