"""All of ``mpi4py.MPI``, with communicators that take device buffers.

Importing this starts MPI unless ``mpi4py.rc`` says otherwise, and is then collective.
"""

from importlib import import_module as _import_module

from gpucomm._mpi.loading import import_mpi as _import_mpi

# In this order: under `gpucomm run`, the first import makes the second itself.
_plain = _import_mpi()
_namespace = _import_module("gpucomm._facade.namespace")

globals().update(
    {name: value for name, value in vars(_plain).items() if not name.startswith("__")},
    **_namespace.REPLACEMENTS,
    # Programs open this file to reach the MPI library, and read the C API from this table.
    __file__=_plain.__file__,
    __pyx_capi__=_plain.__pyx_capi__,
)
