"""Imports and cimports point down the table in docs/contributing/architecture.md."""

import graphlib
import re
from pathlib import Path

import pytest

from gpucomm._base.route_table import ROUTES

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "gpucomm"
PAGE = (ROOT / "docs/contributing/architecture.md").read_text()
TOP_DOWN = re.findall(r"^\| `(_\w+)/` \|", PAGE, re.M)

SOURCES = {}
for _path in PACKAGE.rglob("*"):
    if _path.suffix in (".py", ".pyx", ".pxd"):
        _name = ".".join(_path.relative_to(ROOT).with_suffix("").parts)
        SOURCES.setdefault(_name, []).append(_path)

STATEMENT = re.compile(
    r"^ *(?:from (\.[\w.]*|gpucomm[\w.]*) c?import \(?\s*(\w+)|c?import (?:.*, *)?(gpucomm[\w.]*))"
    r"""|import_module\(\s*f?["'](gpucomm[\w.]*)""",
    re.M,
)


def layers_imported(source):
    """A name that is no layer belongs to the public package, or is a relative import."""
    for match in STATEMENT.finditer(source):
        module = ".".join(filter(None, match.groups()))
        yield module.removeprefix("gpucomm.").partition(".")[0]


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("from gpucomm._comm.request cimport (\n    Request,\n)", "_comm"),
        ("def late():\n    from gpucomm import _comm", "_comm"),
        ("import os, gpucomm._comm.request as request", "_comm"),
        ("import_module('gpucomm._comm.request')", "_comm"),
        ("from gpucomm import wrap", "wrap"),
        ("import gpucomm", "gpucomm"),
        ("from .._comm import request", ""),
    ],
)
def test_every_form_of_import_is_seen(source, layer):
    assert list(layers_imported(source)) == [layer]


def test_the_table_lists_every_folder():
    folders = {path.name for path in PACKAGE.iterdir() if path.is_dir()} - {"__pycache__"}
    assert folders == set(TOP_DOWN)


@pytest.mark.parametrize("layer", TOP_DOWN[1:])  # the command line may use anything
def test_imports_point_down(layer):
    allowed = set(TOP_DOWN[TOP_DOWN.index(layer) :]) - {"_emulator"}
    if layer == "_facade":
        allowed.add("MPI")  # the layer's public face
    upward = [
        f"{path.relative_to(ROOT)} imports {imported!r}"
        for path in (PACKAGE / layer).rglob("*")
        if path.suffix in (".py", ".pyi", ".pyx", ".pxd")
        for imported in layers_imported(path.read_text())
        if imported not in allowed
    ]
    assert not upward


def imports_of(path):
    """The modules of the package that a source file needs as it loads."""
    text = re.sub(r"^if TYPE_CHECKING:\n(?:(?:    .*)?\n)+", "", path.read_text(), flags=re.M)
    for module, names in re.findall(r"^from (gpucomm\S*) c?import (\([^)]*\)|.*)", text, re.M):
        inner = {f"{module}.{name}" for name in re.findall(r"\w+", names)} & SOURCES.keys()
        yield from inner or {module}


def test_a_folder_with_an_api_is_imported_through_that_alone():
    guarded = {f"gpucomm.{path.parent.name}" for path in PACKAGE.glob("_*/api.p*")}
    assert guarded >= {"gpucomm._p2p", "gpucomm._routes", "gpucomm._progress", "gpucomm._memory"}
    around = [
        f"{path.relative_to(ROOT)} imports {module}"
        for name, paths in SOURCES.items()
        if name.startswith("gpucomm._") and not name.startswith(("gpucomm._cli", "gpucomm.__"))
        for path in paths
        for module in imports_of(path)
        if (folder := ".".join(module.split(".")[:2])) in guarded
        and not name.startswith(f"{folder}.")
        and module != f"{folder}.api"
    ]
    assert not around


def test_no_modules_import_each_other_in_a_circle():
    needs = {
        name: {module for path in paths for module in imports_of(path)} - {name}
        for name, paths in SOURCES.items()
    }
    assert "gpucomm._sharing.view" in needs["gpucomm._sharing.lease"]
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= needs.keys()


def test_no_headers_include_each_other_in_a_circle():
    needs = {
        path.name: re.findall(r'#include ["<](?:\w+/)*(\w+\.h)', path.read_text())
        for path in (ROOT / "include").rglob("*.h")
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= needs.keys()


@pytest.mark.parametrize("end", ["send", "recv"])
def test_the_rendezvous_names_no_route(end):
    words = set(re.findall(r"[a-z]+", (PACKAGE / f"_p2p/rendezvous_{end}.pyx").read_text().lower()))
    assert not words & {row.name for row in ROUTES if row.carries == "large"}


def test_a_compiled_module_has_a_stub_only_and_always_for_python_names():
    exports = re.compile(r"^(def|class|cpdef [\w ]+|cdef class) [A-Za-z]|^[A-Z_]+ = ", re.M)
    assert [
        path.name
        for path in PACKAGE.rglob("*.pyx")
        if bool(exports.search(path.read_text())) != path.with_suffix(".pyi").exists()
    ] == []
