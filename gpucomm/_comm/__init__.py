"""The methods that replace mpi4py's, and the state of its handles."""
