"""The methods that take a device buffer by making mpi4py's own call on a host copy of it."""
