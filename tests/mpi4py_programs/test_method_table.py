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
def test_every_method_that_takes_a_buffer_has_a_row():
    from mpi4py import MPI

    from gpucomm._comm.interception import own_methods, takes_buffer

    tables = {kind: table for table, kinds in families() for kind in kinds}
    tables |= {getattr(MPI, name): table for name, table in methods.OTHER_CLASSES.items()}
    tables |= {MPI: methods.FUNCTIONS}
    no_mpi_call = (MPI.buffer, MPI.Pickle)
    found = {
        (owner, name)
        for owner in (MPI, *(kind for kind in vars(MPI).values() if isinstance(kind, type)))
        for name, method in own_methods(owner)
        if takes_buffer(method) and owner not in no_mpi_call
    }
    assert {(MPI.File, "Iwrite_at"), (MPI.Win, "Create"), (MPI.Op, "Reduce_local")} <= found
    assert not {(owner, name) for owner, name in found if name not in tables.get(owner, ())}
    for name, table in methods.OTHER_CLASSES.items():
        assert set(table) <= method_names(getattr(MPI, name))


def descriptions():
    from mpi4py import MPI

    return {
        (kind, name): (parameters(method := getattr(kind, name)), method.__doc__, method.__name__)
        for kind in (*(kind for _, kinds in families() for kind in kinds), MPI.File, MPI.Win)
        for name in method_names(kind)
    }


@pytest.mark.mpi(ranks=1)
def test_the_methods_keep_mpi4pys_parameters_and_documentation():
    from mpi4py import MPI

    before, send = descriptions(), MPI.Comm.Send
    gpucomm.wrap(MPI.COMM_WORLD)
    after = descriptions()
    assert MPI.Comm.Send is not send
    assert {key: after[key] for key in before} == before
    added = {name for _, name in set(after) - set(before)}
    assert added == {"plain", "nosync", "on_stream", "Dup_on_stream"}


@pytest.mark.skipif(not (ROOT / "ci").exists(), reason="this copy of the source has no ci/")
def test_the_support_table_in_the_docs_is_current():
    command = [sys.executable, ROOT / "ci" / "support_table.py", "--check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
