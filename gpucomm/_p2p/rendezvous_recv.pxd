from gpucomm._p2p.receive_state cimport Reception
from gpucomm._progress.operation cimport Progress


# Takes over a reception whose `envelope` is filled in. Needs the engine's lock.
cdef Progress open_envelope(Reception *reception) noexcept nogil
