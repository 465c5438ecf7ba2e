"""Messages in gpucomm's own host memory, which serve even when the driver has failed."""

from gpucomm._message.message cimport LAYOUT_BYTES
from gpucomm._mpi.table cimport mpi

from mpi4py import MPI


cdef Message host_bytes(object owner, char *address, Py_ssize_t size):
    cdef Message message = Message.__new__(Message)
    message.owner = owner
    message.buffer.address = address
    message.buffer.count = message.buffer.size = size
    message.buffer.datatype = mpi.byte
    message.buffer.layout = LAYOUT_BYTES
    return message


def scrap(Py_ssize_t size) -> object:
    """A host buffer for bytes that nobody will read."""
    memory = MPI.buffer.allocate(size)
    return host_bytes(memory, <char *><size_t>memory.address, size)
