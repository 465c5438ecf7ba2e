# The classes keep mpi4py's types, as they accept its objects. `gpucomm.Intracomm` is the type that
# has `on_stream`, `Dup_on_stream` and `nosync`.
from typing import Final

import gpucomm as _gpucomm

COMM_WORLD: Final[_gpucomm.Intracomm]
COMM_SELF: Final[_gpucomm.Intracomm]

# Last, because the first definition of a name counts.
from mpi4py.MPI import *  # type: ignore[assignment]  # noqa: E402, F403
