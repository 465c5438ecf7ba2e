"""Defaults that make a job on the emulator quick, on a machine with few cores."""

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
