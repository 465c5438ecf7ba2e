"""Checks the manual's links, and runs its Python blocks by the rules in its page on testing."""

import functools
import importlib.util
import re
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest

import gpucomm
from tests.support import cuda

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"(?:^ *<!-- test(?P<note>(?:(?!-->).)*)-->\s*)?^ *```python\n(?P<code>.*?)^ *```", re.M | re.S
)


def blocks():
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            header, _, setup = (block["note"] or "").partition("\n")
            line = text.count("\n", 0, block.start("code"))
            code = "\n" * line + textwrap.dedent(block["code"])  # so that tracebacks fit the page
            yield pytest.param(
                str(page),
                textwrap.dedent(setup),
                code,
                marks=list(marks_for(header.strip())),
                id=f"{page.name}:{line}",
            )


def marks_for(header):
    if header == "on the emulator":
        yield pytest.mark.emulator
    elif header.startswith("with "):
        framework = header.removeprefix("with ")
        yield pytest.mark.gpu
        yield pytest.mark.skipif(not importlib.util.find_spec(framework), reason=f"no {framework}")
    elif header.startswith("never: "):
        yield pytest.mark.skip(reason=header)
    else:
        assert not header, f"a note cannot begin with {header!r}"


def imitation_of_cupy():
    """Its constructors alone, which make a `DeviceArray`."""

    def make(constructor, *arguments, **options):
        return gpucomm.to_device(constructor(*arguments, **options))

    module = types.ModuleType("cupy")
    for name in ("arange", "array", "asarray", "empty", "full", "ones", "zeros"):
        setattr(module, name, functools.partial(make, getattr(np, name)))
    for name in ("float16", "float32", "float64", "int32", "int64", "uint8"):
        setattr(module, name, getattr(np, name))
    return module


@pytest.mark.mpi
@pytest.mark.parametrize(("page", "setup", "code"), list(blocks()))
def test_the_code_runs(comm, page, setup, code):
    from gpucomm import MPI

    names = {"__name__": "__main__", "np": np, "gpucomm": gpucomm, "MPI": MPI, "comm": comm}
    with pytest.MonkeyPatch.context() as patch:
        if cuda.EMULATED or not importlib.util.find_spec("cupy"):
            patch.setitem(sys.modules, "cupy", imitation_of_cupy())
        exec(setup, names)
        exec(compile(code, page, "exec"), names)


def test_no_block_is_missed():
    fences = sum(len(re.findall(r"^[ >]*``` *py", page.read_text(), re.M)) for page in PAGES)
    assert len(list(blocks())) == fences > 0


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}

    broken = []
    for page in [*PAGES, *ROOT.glob("CHANGELOG.md")]:
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken, "\n".join(broken)
