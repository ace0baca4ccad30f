"""Every public name has a numpydoc docstring that matches its code, and whose examples run."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import numpy
import pytest
from helpers import blobs

import gpusvm
from gpusvm import accel

docscrape = pytest.importorskip("numpydoc.docscrape")
pytest.importorskip("matplotlib")

PUBLIC = {name: getattr(gpusvm, name) for name in gpusvm.__all__}
plot = importlib.import_module("gpusvm.plot")
PUBLIC |= {f"plot.{name}": getattr(plot, name) for name in plot.__all__}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}


def own_methods():
    """The public methods that gpusvm writes, each once, under the first class that has it."""
    found = {}
    for owner, kind in CLASSES.items():
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            method = inspect.unwrap(method)
            if not name.startswith("_") and method.__module__.startswith("gpusvm."):
                found.setdefault(method, f"{owner}.{name}")
    return {name: method for method, name in found.items()}


EVERYTHING = PUBLIC | own_methods()


def sections(value):
    assert value.__doc__, "There is no docstring."
    return docscrape.NumpyDocString(inspect.cleandoc(value.__doc__))


def named(entries):
    """The names in a section, where one entry may list several."""
    # numpydoc reads a line without a colon as a name, or in some sections as a type.
    lists = (entry.name or entry.type for entry in entries)
    return [name.strip(" *\\") for each in lists for name in each.split(",")]


@pytest.mark.parametrize("name", EVERYTHING)
def test_docstring_describes_each_parameter_and_the_result(name):
    value = EVERYTHING[name]
    parsed, signature = sections(value), inspect.signature(value)

    assert parsed["Summary"] and parsed["Summary"][-1].endswith(".")
    assert not re.search(r"(?m)^\s*\{[\w ]+\}$", value.__doc__), "A placeholder was not filled."
    described = named(parsed["Parameters"] + parsed["Other Parameters"])
    assert sorted(described) == sorted(set(signature.parameters) - {"self"})
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        assert parsed["Returns"] or parsed["Yields"]


@pytest.mark.parametrize("name", EVERYTHING)
def test_stated_defaults_are_the_real_ones(name):
    parameters = inspect.signature(EVERYTHING[name]).parameters
    for entry in sections(EVERYTHING[name])["Parameters"]:
        stated = re.search(r"default=(.*)", entry.type)
        if stated and entry.name in parameters:
            default = parameters[entry.name].default
            expected = eval(stated[1], {"nan": numpy.nan, "numpy": numpy})
            assert default == expected or repr(default) == repr(expected), entry.name


@pytest.mark.parametrize("name", CLASSES)
def test_docstring_lists_what_fit_sets(name):
    kind = CLASSES[name]
    model = kind(gpusvm.SVC(), {"C": [1.0]}) if name == "SVMSearchCV" else kind()
    fitted = {key for key in vars(model.fit(*blobs())) if key.endswith("_") and key[0] != "_"}
    assert fitted and fitted - set(named(sections(kind)["Attributes"])) == set()


@pytest.mark.parametrize("name", [key for key, x in EVERYTHING.items() if ">>>" in str(x.__doc__)])
@pytest.mark.usefixtures("figures")
def test_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(EVERYTHING[name].__doc__, {}, name, None, 0)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    assert runner.run(test, out=report.append).failed == 0, "".join(report)


def test_the_api_reference_lists_every_public_name():
    page = (Path(__file__).resolve().parents[2] / "docs/api.rst").read_text("utf-8")
    names = [*PUBLIC, *(f"accel.{name}" for name in accel.__all__)]
    assert sorted(re.findall(r"(?m)^   ([\w.]+)$", page)) == sorted(names)
