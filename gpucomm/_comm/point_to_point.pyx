"""The point-to-point calls on buffers, with mpi4py's signatures."""

from gpucomm._comm.handles cimport endpoint_of
from gpucomm._comm.request cimport new_request, set_pending
from gpucomm._mpi.table cimport BUFFERED, STANDARD, SYNCHRONOUS, SendMode

from mpi4py import MPI

from gpucomm._comm.matched import matched_probe
from gpucomm._comm.persistent import persistent_request


cdef object isend(comm, buf, int dest, int tag, SendMode mode):
    request = new_request()
    set_pending(request, endpoint_of(comm).isend(request, buf, dest, tag, mode))
    return request


cdef object persistent(comm, buf, int peer, int tag, mode):
    return persistent_request(comm, endpoint_of(comm), buf, peer, tag, mode)


class PointToPoint:
    # A standard send is a correct ready send, and stays correct when it has to wait for a stream.

    def Send(self, buf, int dest, int tag=0):
        """Blocking send."""
        endpoint_of(self).send(buf, dest, tag, STANDARD)

    def Bsend(self, buf, int dest, int tag=0):
        """Blocking send in buffered mode."""
        endpoint_of(self).send(buf, dest, tag, BUFFERED)

    def Ssend(self, buf, int dest, int tag=0):
        """Blocking send in synchronous mode."""
        endpoint_of(self).send(buf, dest, tag, SYNCHRONOUS)

    def Rsend(self, buf, int dest, int tag=0):
        """Blocking send in ready mode."""
        endpoint_of(self).send(buf, dest, tag, STANDARD)

    def Recv(self, buf, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Blocking receive."""
        endpoint_of(self).receive(buf, source, tag, status)

    def Isend(self, buf, int dest, int tag=0):
        """Nonblocking send."""
        return isend(self, buf, dest, tag, STANDARD)

    def Ibsend(self, buf, int dest, int tag=0):
        """Nonblocking send in buffered mode."""
        return isend(self, buf, dest, tag, BUFFERED)

    def Issend(self, buf, int dest, int tag=0):
        """Nonblocking send in synchronous mode."""
        return isend(self, buf, dest, tag, SYNCHRONOUS)

    def Irsend(self, buf, int dest, int tag=0):
        """Nonblocking send in ready mode."""
        return isend(self, buf, dest, tag, STANDARD)

    def Irecv(self, buf, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG):
        """Nonblocking receive."""
        request = new_request()
        set_pending(request, endpoint_of(self).ireceive(request, buf, source, tag))
        return request

    def Probe(self, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Blocking test for a message."""
        return endpoint_of(self).probe(source, tag, status, True, False)

    def Iprobe(self, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Nonblocking test for a message."""
        return endpoint_of(self).probe(source, tag, status, False, False)

    def Mprobe(self, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Blocking test for a matched message."""
        return matched_probe(endpoint_of(self), source, tag, status, True)

    def Improbe(self, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG, status=None):
        """Nonblocking test for a matched message."""
        return matched_probe(endpoint_of(self), source, tag, status, False)

    def Send_init(self, buf, int dest, int tag=0):
        """Create a persistent request for a standard send."""
        return persistent(self, buf, dest, tag, <int>STANDARD)

    def Bsend_init(self, buf, int dest, int tag=0):
        """Create a persistent request for a send in buffered mode."""
        return persistent(self, buf, dest, tag, <int>BUFFERED)

    def Ssend_init(self, buf, int dest, int tag=0):
        """Create a persistent request for a send in synchronous mode."""
        return persistent(self, buf, dest, tag, <int>SYNCHRONOUS)

    def Rsend_init(self, buf, int dest, int tag=0):
        """Create a persistent request for a send in ready mode."""
        return persistent(self, buf, dest, tag, <int>STANDARD)

    def Recv_init(self, buf, int source=MPI.ANY_SOURCE, int tag=MPI.ANY_TAG):
        """Create a persistent request for a receive."""
        return persistent(self, buf, source, tag, None)
