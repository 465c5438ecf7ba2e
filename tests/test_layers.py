"""Imports and cimports point down the table in docs/architecture.md."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "gpucomm"
TOP_DOWN = re.findall(r"^\| `(_\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)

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
