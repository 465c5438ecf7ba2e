"""``mpi4py.MPI`` itself, with COMM_WORLD and COMM_SELF wrapped.

Importing this starts MPI unless ``mpi4py.rc`` says otherwise, and is then collective.
"""

import importlib
import sys

from gpucomm._mpi.loading import import_mpi

_module = import_mpi()  # first: under `gpucomm run`, it makes the next import itself
importlib.import_module("gpucomm._facade.world")
sys.modules[__name__] = _module
