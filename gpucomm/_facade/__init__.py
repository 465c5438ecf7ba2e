"""The two ways in that wrap COMM_WORLD: `gpucomm.MPI`, and `gpucomm run`."""
