"""Sends and receives objects as mpi4py does: one message that holds a pickle."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AsString, PyBytes_Size
from cpython.number cimport PyIndex_Check

from gpucomm._driver.pointer cimport is_on_device
from gpucomm._driver.table cimport driver_loaded
from gpucomm._message.message cimport host_bytes, parse_message
from gpucomm._mpi.table cimport STANDARD, SYNCHRONOUS, SendMode, mpi
from gpucomm._p2p.api cimport Call, CommView, Match, announce_error, discard_message
from gpucomm._progress.api cimport link_pending, new_request, set_pending

import contextlib
import threading
import warnings

import mpi4py
import numpy as np
from mpi4py import MPI

from gpucomm._base.errors import GpucommError, UnsupportedError
from gpucomm._mpi import originals
from gpucomm._objects import pickled_objects, pickling

cdef object dumps = MPI.pickle.dumps
cdef object loads = MPI.pickle.loads
cdef object allocate = MPI.buffer.allocate
cdef object buffer_of = MPI.buffer
cdef object plain_irecv = originals.Comm.irecv
cdef object ndarray = np.ndarray
cdef frozenset HOLD_NO_ARRAYS = frozenset(
    (type(None), bool, int, float, complex, str, bytes, bytearray)
    + tuple([np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efdFD"])
)

cdef enum:
    OBJECTS_TO_INSPECT = 64

cdef object default_size = getattr(mpi4py.rc, "irecv_bufsz", None)
if type(default_size) is not int or default_size < 0:
    default_size = 32768  # as mpi4py, which has warned

cdef object silent_comm = None
cdef object silent_comm_lock = threading.Lock()


cdef bint cannot_hold_arrays(object obj, int *budget) except -1:
    """Saves small objects the cost of a pickler of our own. False if the budget runs out."""
    budget[0] -= 1
    if budget[0] < 0:
        return False
    if type(obj) is list or type(obj) is tuple:
        for item in obj:
            if not cannot_hold_arrays(item, budget):
                return False
        return True
    if type(obj) is dict:
        for key, item in (<dict>obj).items():
            if not (cannot_hold_arrays(key, budget) and cannot_hold_arrays(item, budget)):
                return False
        return True
    return type(obj) in HOLD_NO_ARRAYS or type(obj) is ndarray and not obj.dtype.hasobject


cpdef tuple serialise(object obj):
    """The pickle, and the device arrays that it leaves out."""
    cdef int budget = OBJECTS_TO_INSPECT
    if not driver_loaded or cannot_hold_arrays(obj, &budget):
        return dumps(obj), ()
    return pickling.dumps(obj)


cdef int discard_object(Message pickled) except -1:
    """Its sender holds copies of its arrays until it is unpickled, even if that fails."""
    if pickled is not None:
        with contextlib.suppress(Exception):
            loads(pickled.owner)
    return 0


cdef Message prepare_send(
    CommView comm_view, object obj, int dest, int tag, SendMode *mode, tuple receive=None,
):
    """Pickles the object, and starts sending the device arrays in it. `receive` is the source and
    tag of an exchange's other half."""
    cdef Call call
    if dest == mpi.proc_null:
        return None
    data, arrays = serialise(obj)
    if arrays:
        # Arrays cannot be called back, so whatever MPI would refuse must be found first.
        comm_view.plan_send(&call, host_bytes(None, NULL, 0), dest, tag, mode[0])
        try:
            data, must_wait = pickled_objects.dispatch(
                comm_view.state, dest, data, arrays, <size_t>comm_view.stream
            )
        except GpucommError as error:
            if announce_error(&call.args, error) and receive is not None:
                discard_object(discard_message(comm_view, receive[0], receive[1]))
            raise
        if must_wait and mode[0] == STANDARD:
            mode[0] = SYNCHRONOUS
    return host_bytes(data, PyBytes_AsString(data), PyBytes_Size(data))


def send(CommView comm_view not None, obj, int dest, int tag, SendMode mode) -> None:
    message = prepare_send(comm_view, obj, dest, tag, &mode)
    comm_view.send(message, dest, tag, mode)


cdef inline object start_send(
    CommView comm_view, Message message, int dest, int tag, SendMode mode,
):
    request = new_request()
    set_pending(request, comm_view.isend(request, message, dest, tag, mode))
    return request


cpdef object isend(CommView comm_view, object obj, int dest, int tag, SendMode mode):
    message = prepare_send(comm_view, obj, dest, tag, &mode)
    return start_send(comm_view, message, dest, tag, mode)


cdef Message new_room(object size):
    memory = allocate(size)
    return host_bytes(memory, <char *><size_t>memory.address, len(memory))


cdef Message room_in(object buf):
    """From the `buf` argument of a receive: a buffer, or a size."""
    if PyIndex_Check(buf) and getattr(buf, "ndim", 0) == 0:
        return new_room(buf)
    cdef Message room = parse_message((buf, MPI.BYTE), True, False)
    if is_on_device(&room.buffer.memory):
        raise UnsupportedError(
            "a pickle cannot be received into device memory: pass a size or a host buffer; "
            "the device arrays in an object need no room there"
        )
    return room


cdef Message room_for_blocking(object buf, int source):
    if buf is None:
        return None
    warnings.warn("the 'buf' argument is deprecated", UserWarning, stacklevel=2)
    return new_room(0) if source == mpi.proc_null else room_in(buf)


cdef object take_matched(CommView comm_view, Match match, object status):
    cdef Message room = new_room(match.size)
    comm_view.receive(room, mpi.any_source, mpi.any_tag, status, match)
    return room.owner


cdef object take(CommView comm_view, Message room, int source, int tag, object status):
    """The next pickle. Without `room`, it may have any size."""
    if room is None:
        return take_matched(comm_view, comm_view.probe(source, tag, status, True, True), status)
    if status is None:
        status = MPI.Status()
    buffer = new_pickle_buffer(comm_view, room)
    comm_view.receive(room, source, tag, status)
    return buffer_of(buffer)[:status.Get_count()]


cdef object unpickle(object data):
    return loads(data) if len(data) else None


def receive(CommView comm_view not None, buf, int source, int tag, status) -> object:
    return unpickle(take(comm_view, room_for_blocking(buf, source), source, tag, status))


def receive_matched(CommView comm_view not None, Match match not None, status=None) -> object:
    return unpickle(take_matched(comm_view, match, status))


def exchange(
    CommView comm_view not None, obj, int dest, int send_tag, buf, int source, int tag, status
) -> object:
    room = room_for_blocking(buf, source)
    if status is not None and not isinstance(status, MPI.Status):
        raise TypeError(f"expected an MPI.Status, got {type(status).__name__}")
    comm_view.probe(source, tag, None, False, False)  # refuses a bad receive before any send
    cdef SendMode mode = STANDARD
    message = prepare_send(comm_view, obj, dest, send_tag, &mode, (source, tag))
    request = start_send(comm_view, message, dest, send_tag, mode)
    try:
        data = take(comm_view, room, source, tag, status)
    finally:
        request.Wait()
    return unpickle(data)


cdef object request_that_unpickles(PickleBuffer buffer):
    """A request with no transfer yet, for which mpi4py's own `wait` returns the buffer's object.

    Only mpi4py's irecv can tell a request of such a buffer, and a copy of it knows too. So one is
    posted where nothing is ever sent, and cancelled.
    """
    global silent_comm
    if silent_comm is None:
        with silent_comm_lock:
            if silent_comm is None:
                silent_comm = originals.Comm.Split(MPI.COMM_SELF)
    carrier = plain_irecv(silent_comm, buffer, 0, 0)
    request = MPI.Request(carrier)
    originals.Request.Cancel(carrier)
    originals.Request.Wait(carrier)
    return request


cdef object start_receive(CommView comm_view, Message room, int source, int tag, Match match):
    if match is None:
        comm_view.check_open()
    cdef PickleBuffer buffer = new_pickle_buffer(comm_view, room)
    request = request_that_unpickles(buffer)
    pending = comm_view.ireceive(request, room, source, tag, match)
    buffer.pending = link_pending(request, pending)
    return request


def ireceive(CommView comm_view not None, buf, int source, int tag) -> MPI.Request:
    if buf is None or source == mpi.proc_null:
        buf = default_size
    return start_receive(comm_view, room_in(buf), source, tag, None)


def ireceive_matched(CommView comm_view not None, Match match not None) -> MPI.Request:
    return start_receive(comm_view, new_room(match.size), mpi.any_source, mpi.any_tag, match)


# The buffer that a received object is unpickled from. mpi4py lets go of it as the receive ends.
#
# If that was without unpickling, as by `Wait` or by truncation, the object's arrays are given up.

cdef extern from "<string.h>":
    void *memmem(const void *text, size_t text_size, const void *word, size_t word_size)

cdef enum:
    IDENTITY_SIZE = 16
    HEAD_SIZE = 256  # of a pickled object's pickle, which has its label

cdef Py_ssize_t label_size = pickled_objects.LABEL_SIZE
cdef object abandon = pickled_objects.abandon
# By the room's address, with no reference: each removes itself.
cdef dict unsettled = {}


cdef bytes label_in(Message room, const char *identity):
    cdef const char *head = room.buffer.address
    cdef Py_ssize_t size = min(room.buffer.size, <Py_ssize_t>HEAD_SIZE)
    cdef const char *label = <const char *>memmem(head, size, identity, IDENTITY_SIZE)
    return None if label == NULL or label + label_size > head + size else label[:label_size]


@cython.final
@cython.no_gc_clear
cdef class PickleBuffer:
    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.room.buffer.address, self.room.buffer.size, 0, flags)

    cdef int settle(self) except -1:
        if self.identity == NULL:
            return 0
        label, self.identity = label_in(self.room, self.identity), NULL
        unsettled.pop(<size_t>self.room.buffer.address, None)
        if label is not None and label != self.label_before:
            abandon(self.state, label)
        return 0

    def __dealloc__(self):
        self.settle()


cdef PickleBuffer new_pickle_buffer(CommView comm_view, Message room):
    """Call before the receive into `room` is posted."""
    cdef PickleBuffer buffer = PickleBuffer.__new__(PickleBuffer)
    buffer.room = room
    if not comm_view.comm.has_devices:
        return buffer
    buffer.state, buffer.hold = comm_view.state, comm_view.state.hold()
    if room.buffer.size < label_size:
        return buffer
    # A request may outlive its receive, and must not then answer for the next message in its room.
    earlier = unsettled.get(<size_t>room.buffer.address)
    if earlier is not None:
        (<PickleBuffer><void *><size_t>earlier).settle()
    buffer.identity = comm_view.comm.secret
    buffer.label_before = label_in(room, buffer.identity)
    unsettled[<size_t>room.buffer.address] = <size_t><void *>buffer
    return buffer
