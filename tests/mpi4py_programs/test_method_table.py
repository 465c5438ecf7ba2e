"""The table of methods is complete and true, and the docs show it."""

import inspect
import subprocess
import sys

import pytest

import gpucomm
from gpucomm._comm import methods
from tests.mpi4py_programs.conftest import ROOT


def families():
    """Each table, with every one of mpi4py's classes that it answers for."""
    from mpi4py import MPI

    kinds = [value for value in vars(MPI).values() if isinstance(value, type)]
    tables = {
        MPI.Comm: methods.COMMUNICATOR,
        MPI.Request: methods.REQUEST,
        MPI.Message: methods.MESSAGE,
    }
    return [(table, [k for k in kinds if issubclass(k, base)]) for base, table in tables.items()]


def method_names(kind):
    return {name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))}


def parameters(method):
    return [(each.name, each.default) for each in inspect.signature(method).parameters.values()]


@pytest.mark.mpi(ranks=1)
def test_the_table_classifies_every_method():
    for table, kinds in families():
        names = set().union(*map(method_names, kinds))
        assert names <= set(table), f"classify {names - set(table)} in gpucomm/_comm/methods.py"
        assert set(table) - names <= {"toint", "fromint", "tohandle"}  # from 4.1 and 4.2


@pytest.mark.mpi(ranks=1)
def test_our_methods_have_mpi4pys_parameters():
    for table, kinds in families():
        for plain in kinds:
            ours = getattr(gpucomm, plain.__name__, plain)
            for name in method_names(plain):
                method = getattr(ours, name)
                assert parameters(method) == parameters(getattr(plain, name)), (plain, name)
                if ours is gpucomm.Intracomm and table[name] in (
                    methods.Policy.DEVICE,
                    methods.Policy.OBJECTS,
                ):
                    host_only = getattr(gpucomm.Intercomm, name, getattr(plain, name))
                    assert method is not host_only, f"{name} is host only"


@pytest.mark.skipif(not (ROOT / "ci").exists(), reason="this copy of the source has no ci/")
def test_the_support_table_in_the_docs_is_current():
    command = [sys.executable, ROOT / "ci" / "support_table.py", "--check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
