"""The environment of the tests' jobs."""

import os

# Unless they are told, MPIs use the machine's outer interface. Open MPI 5's launcher refuses to be
# told, but on one node it talks to its ranks over loopback.
LOOPBACK = {
    "FI_TCP_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "HYDRA_IFACE": "lo",
}

# Defaults that make a job on the emulator quick, on a machine with few cores.
EMULATOR_JOB = {
    # Open MPI would spend a second of every job on looking for fabrics, and then choose these.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^ofi,openib,uct",
    "OMPI_MCA_osc": "^ucx",
    # The emulator's stream threads need the cores that waiting ranks spin on.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    # Its threads spin as each process starts.
    "OPENBLAS_NUM_THREADS": "1",
}

# MPICH uses its network only between nodes, so for that it takes each rank for a node.
RANKS_ARE_APART = os.environ.get("MPIR_CVAR_NOLOCAL") == "1"

_OVER_OFI_MTL = os.environ.get("OMPI_MCA_mtl") == "ofi"  # noqa: SIM112
_OVER_UCX = os.environ.get("OMPI_MCA_pml") == "ucx"  # noqa: SIM112
LACKS_THREADS = os.environ.get("MPI4PY_RC_THREAD_LEVEL") == "funneled"
_ON_INTEL = "I_MPI_ROOT" in os.environ
_ON_MPICH_4_0 = "debian-mpich" in os.environ.get("MPI4PY_LIBMPI", "")
_ON_OPEN_MPI_4 = "debian-openmpi" in os.environ.get("MPI4PY_LIBMPI", "")
# What a test may need, and whether the MPI or transport in use lacks it, even without gpucomm.
_LACKS = {
    "one node": RANKS_ARE_APART,
    "a progress thread": LACKS_THREADS,
    "a poll hook": "NO_POLL_HOOK" in os.environ,
    "failures of writes": _ON_OPEN_MPI_4,
    "eager sends": "UCX_RNDV_THRESH" in os.environ,
    "no overruns": "tcp" in os.environ.get("OMPI_MCA_btl", ""),  # noqa: SIM112
    "spawn": _OVER_UCX or _ON_INTEL,
    # It gets darrays wrong, and some types in external32. It never commits a huge one.
    "sound datatypes": _ON_INTEL,
    "derived types in files": _ON_INTEL or _ON_MPICH_4_0,
    "structs in Sendrecv_replace": _ON_MPICH_4_0,
    "Rget into derived types": _ON_MPICH_4_0,  # its request completes too soon
    "arithmetic on float16": _ON_MPICH_4_0 or _ON_OPEN_MPI_4,
    "Ireduce between groups": _ON_MPICH_4_0,
    "sound persistent collectives": _ON_INTEL,
    "an end to a broadcast whose counts differ": _ON_INTEL,
    "synchronous sends to a freed communicator": _ON_INTEL,
    "no count after a cancel": _OVER_OFI_MTL or _OVER_UCX,
    "safe truncation": _OVER_OFI_MTL,  # it can crash, and leaves a synchronous send unanswered
    "ordered wildcards": _OVER_OFI_MTL,  # a later receive can overtake one from any source
}


def has(feature):
    return not _LACKS[feature]


# Only MPICH can pretend this. It deals the ranks out in turn.
TWO_NODES = {"MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_NOLOCAL": "0"}


def route_taken_for(route):
    """In a job that the test launches itself, where each rank may be a node of its own."""
    return "staged" if route in ("ipc", "bounce") and RANKS_ARE_APART else route


if __name__ == "__main__":
    print(*(f"{name}={value}" for name, value in LOOPBACK.items()))
