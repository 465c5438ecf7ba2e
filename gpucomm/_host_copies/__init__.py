"""Copies of device buffers on the host, on which mpi4py's own calls are made."""
