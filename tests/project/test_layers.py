"""Imports run one way, and scikit-learn stays at the surface."""

import ast
import importlib.util
from pathlib import Path

import pytest

import gpusvm

ROOT = Path(gpusvm.__file__).parent
DEPTH = {
    "cli": 0,
    "plot": 0,
    "search": 1,
    "estimators": 2,
    "training": 3,
    "formats": 3,
    "solvers": 4,
    "models": 4,
    "inputs": 5,
    "backends": 6,
}


def imported_names(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", DEPTH)
def test_a_layer_imports_only_deeper_ones(layer):
    paths = sorted((ROOT / layer).rglob("*.py"))
    assert paths
    wrong = []
    for path in paths:
        for name in imported_names(path):
            top, other, *_ = [*name.split("."), ""]
            upward = top == "gpusvm" and other != layer and DEPTH.get(other, 9) <= DEPTH[layer]
            surface = top == "sklearn" and layer not in ("estimators", "search", "plot")
            device = top in ("cupy", "cupyx") and layer not in ("backends", "inputs")
            wrong += [(str(path.relative_to(ROOT)), name)] * (upward or surface or device)
    assert not wrong
