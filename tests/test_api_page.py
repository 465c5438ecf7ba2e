"""docs/api.md names all that is public, and nothing else."""

import pkgutil
import re
from pathlib import Path

import pytest

import gpucomm

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
FIRST_CELLS = " ".join(re.findall(r"^\| (`.*?) \|", PAGE, re.M))
DOCUMENTED = set(re.findall(r"`([\w.]+)", FIRST_CELLS))


def public(names):
    return {name for name in names if not name.startswith("_")}


def own_members(kind):
    """Those of a class that are not its outside bases'."""
    if kind.__module__ == "mpi4py.MPI":  # whose classes get gpucomm's methods too
        from gpucomm._mpi import originals

        names = public(dir(kind)) - set(vars(originals.Comm))
        homes = {name: getattr(getattr(kind, name), "__module__", "") for name in names}
        return {name for name, home in homes.items() if str(home).startswith("gpucomm")}
    outside = [base for base in kind.__mro__ if not base.__module__.startswith("gpucomm")]
    return public(dir(kind)).difference(*map(dir, outside))


@pytest.mark.mpi(ranks=1)  # asking for the communicator classes starts MPI
def test_the_page_has_exactly_the_public_names(comm):
    modules = public(module.name for module in pkgutil.iter_modules(gpucomm.__path__))
    names = public([*vars(gpucomm), *gpucomm.__all__, *gpucomm._NEEDING_MPI]) | modules
    objects = {f"gpucomm.{name}": getattr(gpucomm, name, None) for name in names}
    objects |= {
        f"gpucomm.cuda.{name}": getattr(gpucomm.cuda, name) for name in public(vars(gpucomm.cuda))
    }
    classes = [kind for kind in objects.values() if isinstance(kind, type)]
    members = {
        f"{kind.__name__}.{member}"
        for kind in classes
        for member in own_members(kind)
        if not any(hasattr(base, member) for base in kind.__mro__[1:] if base in classes)
    }
    assert {*objects, *members} == DOCUMENTED
