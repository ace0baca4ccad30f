"""Imports run one way, and only `backends` knows which device it is on."""

import ast
import functools
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

import gpusvm

ROOT = Path(gpusvm.__file__).parent
DEPTH = {
    "accel": 0,
    "cli": 0,
    "plot": 0,
    "selftest": 1,
    "search": 2,
    "estimators": 3,
    "training": 4,
    "formats": 4,
    "solvers": 5,
    "models": 5,
    "after_import": 6,
    "thread_limit": 6,
    "versions": 6,
    "inputs": 6,
    "backends": 7,
}
BACKENDS = ("cpu", "cuda", "generic")


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


PATHS = {module_name(path): path for path in sorted(ROOT.rglob("*.py"))}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in PATHS.items()}


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def nodes_that_run(node):
    """Like `ast.walk`, which enters functions, but without what only a type checker reads."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


@functools.cache
def imports(module, walk=ast.walk):
    """The modules that this one imports, at its top or later."""
    package = module if PATHS[module].stem == "__init__" else module.rpartition(".")[0]
    found = set()
    for node in walk(TREES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{source}.{alias.name}" for alias in node.names)
            found |= {name if name in PATHS else source for name in names}
    return found


def importers(*targets, allowed):
    """Each import of one of `targets` by a module outside the `allowed` parts of gpusvm."""
    allowed = [f"gpusvm.{part}" for part in allowed]
    return [
        (module, name)
        for module in TREES
        for name in imports(module)
        if within(name, *targets) and not within(module, *allowed)
    ]


def test_every_part_has_a_layer():
    assert {name.split(".")[1] for name in PATHS if "." in name} == {*DEPTH, "__main__"}


@pytest.mark.parametrize("layer", DEPTH)
def test_a_layer_is_imported_only_from_above(layer):
    above = [other for other in DEPTH if DEPTH[other] < DEPTH[layer]]
    found = importers(f"gpusvm.{layer}", allowed=[layer, *above, "__main__"])
    assert not [pair for pair in found if pair[0] != "gpusvm"]


def test_no_imports_form_a_circle():
    graph = {module: imports(module, nodes_that_run) & set(PATHS) for module in TREES}
    assert "gpusvm.backends.cuda" in graph["gpusvm.backends.dispatch"]  # from inside a function
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the circle


def test_scikit_learn_stays_at_the_surface():
    assert not importers("sklearn", allowed=["accel", "estimators", "search", "plot", "selftest"])


def test_only_the_cuda_backend_imports_cupy():
    allowed = ["backends.cuda", "backends.diagnostics"]
    assert not importers("cupy", "cupyx", "cupy_backends", allowed=allowed)


@pytest.mark.parametrize("name", BACKENDS)
def test_only_dispatch_imports_a_particular_backend(name):
    own = f"backends.{name}"
    assert not importers(f"gpusvm.{own}", allowed=[own, "backends.dispatch"])


def test_the_backends_know_nothing_of_users_array_types():
    pattern = re.compile(r"torch|jax|pandas|polars|dask", re.IGNORECASE)
    texts = {name: ast.unparse(TREES[name]) for name in TREES if within(name, "gpusvm.backends")}
    assert not {name: found for name, text in texts.items() if (found := pattern.findall(text))}


def backend_tests(tree):
    """The expressions that tell backends apart by something other than the protocol."""
    in_messages = {node.value for node in ast.walk(tree) if isinstance(node, ast.FormattedValue)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in ("name", "loops"):
            of_backend = re.search(r"(backend|home)(_of)?(\(.*\))?$", ast.unparse(node.value))
            if node.attr == "loops" or (of_backend and node not in in_messages):
                yield ast.unparse(node)
        elif isinstance(node, ast.Compare):
            text, sides = ast.unparse(node), map(ast.unparse, [node.left, *node.comparators])
            if "cpu_backend()" in sides or re.search(r"\.name\b.*'(cpu|cuda|generic)'", text):
                yield text


@pytest.mark.parametrize(
    "code",
    [
        "COSTS[self.backend.name]",
        "backend_of(X).name.startswith('c')",
        "where.name in ('cpu', 'generic')",
        "rows.home is cpu_backend()",
        "if design.loops: pass",
    ],
)
def test_the_search_for_tests_of_a_backend_finds_them(code):
    assert list(backend_tests(ast.parse(code)))


def test_shared_code_never_asks_which_backend_it_has():
    own = [f"gpusvm.backends.{part}" for part in (*BACKENDS, "dispatch")]
    found = {name: list(backend_tests(TREES[name])) for name in TREES if not within(name, *own)}
    assert not {name: tests for name, tests in found.items() if tests}


def test_no_member_of_the_protocol_is_untyped():
    nodes = TREES["gpusvm.backends.protocol"].body + TREES["gpusvm.backends.smo_protocol"].body
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    names = {node.id for each in classes for node in ast.walk(each) if isinstance(node, ast.Name)}
    assert "Expansion" in names and "Any" not in names


@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend_subclasses_the_protocol_and_has_the_usual_files(name):
    package = f"gpusvm.backends.{name}"
    assert f"class {name.capitalize()}Backend(Backend):" in ast.unparse(TREES[package])
    assert {f"{package}.{job}" for job in ("expansion", "source", "votes")} <= set(PATHS)
