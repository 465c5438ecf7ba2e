"""Binds the MPI that mpi4py loaded, with no mpi.h: dlsym on mpi4py's extension finds it."""

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from libc.limits cimport INT_MAX
from posix.dlfcn cimport RTLD_NOW, dlopen, dlsym
from posix.unistd cimport usleep

from gpucomm._base.threads cimport GPUCOMM_ASSERTIONS
from gpucomm._driver.worker cimport assert_may_block

import os

from mpi4py import MPI

from gpucomm._base import log
from gpucomm._base.errors import GpucommError

cdef extern from "<dlfcn.h>":
    void *RTLD_DEFAULT

IS_TEST_BUILD = GPUCOMM_ASSERTIONS

ctypedef void *(*SlotGetter)(object) except NULL

# Index 0 takes an int count and index 1, where MPI 4 has it, a 64-bit one. The count travels
# in a register either way, so one signature serves both.
ctypedef int (*Send)(const void *, int64_t, Handle, int, int, Handle) noexcept nogil
ctypedef int (*Post)(const void *, int64_t, Handle, int, int, Handle, Handle *) noexcept nogil
ctypedef int (*PostMatched)(void *, int64_t, Handle, Handle *, Handle *) noexcept nogil
ctypedef int (*Pack)(const void *, int64_t, Handle, void *, int64_t, void *, Handle) noexcept nogil
ctypedef int (*Unpack)(
    const void *, int64_t, void *, void *, int64_t, Handle, Handle) noexcept nogil
cdef void *packs[2]
cdef void *unpacks[2]
cdef void *sends[3][2]
cdef void *isends[3][2]
cdef void *irecvs[2]
cdef void *imrecvs[2]

cdef object Request = MPI.Request, Message = MPI.Message, Op = MPI.Op, StatusClass = MPI.Status
cdef void *library = NULL
cdef Handle comm_self = MPI.COMM_SELF.handle
cdef Table unchecked
cdef SlotGetter get_comm, get_request, get_message, get_op, get_status


cdef void *optional(str symbol) except? NULL:
    """As the loader does for mpi4py: a handle alone would pass over a preloaded profiler."""
    cdef void *address = dlsym(RTLD_DEFAULT, symbol.encode())
    return dlsym(library, symbol.encode()) if address == NULL else address


cdef int bind(void *field, tuple symbols) except -1:
    for symbol in symbols:
        (<void **>field)[0] = optional(symbol)
        if (<void **>field)[0] != NULL:
            return 0
    raise GpucommError(f"this MPI lacks {symbols[0]}; gpucomm needs MPI 3.0 or later")


cdef int bind_counted(void **pair, str symbol) except -1:
    pair[1] = optional(f"{symbol}_c")
    return bind(&pair[0], (symbol,))


cdef int checked_wait(Handle *request, Status *status) noexcept nogil:
    assert_may_block("MPI_Wait")
    return unchecked.wait(request, status)


cdef int checked_wait_all(int count, void *requests, void *statuses) noexcept nogil:
    assert_may_block("MPI_Waitall")
    return unchecked.wait_all(count, requests, statuses)


cdef int bind_functions() except -1:
    for mode, name in {STANDARD: "send", SYNCHRONOUS: "ssend", BUFFERED: "bsend"}.items():
        bind_counted(sends[<int>mode], f"MPI_{name.capitalize()}")
        bind_counted(isends[<int>mode], f"MPI_I{name}")
    bind_counted(irecvs, "MPI_Irecv")
    bind_counted(imrecvs, "MPI_Imrecv")
    bind_counted(packs, "MPI_Pack")
    bind_counted(unpacks, "MPI_Unpack")
    bind(&mpi.test, ("MPI_Test",))
    bind(&mpi.wait, ("MPI_Wait",))
    bind(&mpi.wait_all, ("MPI_Waitall",))
    if GPUCOMM_ASSERTIONS:
        unchecked.wait, mpi.wait = mpi.wait, checked_wait
        unchecked.wait_all, mpi.wait_all = mpi.wait_all, checked_wait_all
    bind(&mpi.abort, ("MPI_Abort",))
    bind(&mpi.cancel, ("MPI_Cancel",))
    bind(&mpi.start, ("MPI_Start",))
    bind(&mpi.receive_init, ("MPI_Recv_init",))
    bind(&mpi.request_free, ("MPI_Request_free",))
    bind(&mpi.request_status, ("MPI_Request_get_status",))
    bind(&mpi.iprobe, ("MPI_Iprobe",))
    bind(&mpi.improbe, ("MPI_Improbe",))
    bind(&mpi.test_cancelled, ("MPI_Test_cancelled",))
    bind(&mpi.get_elements, ("MPI_Get_elements_x", "MPI_Get_elements_c"))
    bind(&mpi.set_cancelled, ("MPI_Status_set_cancelled",))
    bind(&mpi.set_elements, ("MPI_Status_set_elements_x", "MPI_Status_set_elements_c"))
    bind(&mpi.grequest_start, ("MPI_Grequest_start",))
    bind(&mpi.grequest_complete, ("MPI_Grequest_complete",))
    bind(&mpi.reduce_local, ("MPI_Reduce_local",))
    bind(&mpi.comm_idup, ("MPI_Comm_idup",))
    (<void **>&mpi.comm_idup_with_info)[0] = optional("MPI_Comm_idup_with_info")
    bind(&mpi.comm_name, ("MPI_Comm_get_name",))
    bind(&mpi.ibarrier, ("MPI_Ibarrier",))
    bind(&mpi.comm_free, ("MPI_Comm_free",))
    bind(&mpi.type_hindexed, ("MPI_Type_create_hindexed",))
    bind(&mpi.type_commit, ("MPI_Type_commit",))
    bind(&mpi.type_extent, ("MPI_Type_get_extent",))
    bind(&mpi.type_free, ("MPI_Type_free",))
    bind(&mpi.create_keyval, ("MPI_Comm_create_keyval",))
    bind(&mpi.set_attribute, ("MPI_Comm_set_attr",))
    bind(&mpi.get_attribute, ("MPI_Comm_get_attr",))
    # Behind an ABI translation layer, MPICH's extension would hand out handles of the wrong ABI.
    if mpi.request_size == sizeof(int) and optional("MPIX_Grequest_start") != NULL:
        bind(&mpi.polled_grequest_start, ("MPIX_Grequest_start",))
    if optional("opal_progress_register") != NULL:
        bind(&mpi.progress_register, ("opal_progress_register",))
        bind(&mpi.progress_unregister, ("opal_progress_unregister",))
    return 0


cdef SlotGetter slot_getter(str name) except NULL:
    capsule = MPI.__pyx_capi__[name]
    return <SlotGetter>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))


cdef int read_constants() except -1:
    mpi.byte = MPI.BYTE.handle
    mpi.any_source = MPI.ANY_SOURCE
    mpi.any_tag = MPI.ANY_TAG
    mpi.proc_null = MPI.PROC_NULL
    mpi.err_arg = MPI.ERR_ARG
    mpi.err_no_memory = MPI.ERR_NO_MEM
    mpi.err_other = MPI.ERR_OTHER
    mpi.err_truncate = MPI.ERR_TRUNCATE
    mpi.comm_size = MPI._sizeof(MPI.Comm)
    mpi.request_size = MPI._sizeof(MPI.Request)
    mpi.message_size = MPI._sizeof(MPI.Message)
    mpi.datatype_size = MPI._sizeof(MPI.Datatype)
    mpi.op_size = MPI._sizeof(MPI.Op)
    mpi.status_size = MPI._sizeof(MPI.Status)
    if mpi.status_size > sizeof(Status):
        raise GpucommError(f"this MPI's status of {mpi.status_size} bytes is too large")

    status = MPI.Status()
    cdef int *fields = <int *>get_status(status)
    memcpy(&mpi.empty_status, fields, mpi.status_size)
    cdef int index
    for index in range(<int>(mpi.status_size // sizeof(int))):
        fields[index] = index
    mpi.source_index, mpi.tag_index, mpi.error_index = status.source, status.tag, status.error
    return 0


cdef void *request_slot(object request) except NULL:
    return get_request(require(request, Request))


cdef void *comm_slot(object comm) except NULL:
    return get_comm(require(comm, MPI.Comm))


cdef void *message_slot(object message) except NULL:
    return get_message(require(message, Message))


cdef Status *status_slot(object status) except NULL:
    return <Status *>get_status(require(status, StatusClass))


cdef void *op_slot(object op) except NULL:
    return get_op(require(op, Op))


cdef inline object require(object value, object kind):
    if not isinstance(value, kind):
        raise TypeError(f"expected an MPI.{kind.__name__}, got {type(value).__name__}")
    return value


cdef void abort_job(Handle comm) noexcept nogil:
    usleep(200000)  # an abort discards output that the launcher has not yet forwarded
    mpi.abort(comm, 1)


cdef int send_now(
    SendMode mode, const void *address, int64_t count, Handle datatype, int dest, int tag,
    Handle comm,
) noexcept nogil:
    cdef Send send = <Send>sends[<int>mode][count > INT_MAX]
    assert_may_block("MPI_Send")
    return mpi.err_arg if send == NULL else send(address, count, datatype, dest, tag, comm)


cdef int post_send(
    SendMode mode, const void *address, int64_t count, Handle datatype, int dest, int tag,
    Handle comm, Handle *request,
) noexcept nogil:
    cdef Post post = <Post>isends[<int>mode][count > INT_MAX]
    return mpi.err_arg if post == NULL else post(address, count, datatype, dest, tag, comm, request)


cdef int post_receive(
    void *address, int64_t count, Handle datatype, int source, int tag, Handle comm,
    Handle *request,
) noexcept nogil:
    cdef Post post = <Post>irecvs[count > INT_MAX]
    if post == NULL:
        return mpi.err_arg
    return post(address, count, datatype, source, tag, comm, request)


cdef int post_matched_receive(
    void *address, int64_t count, Handle datatype, Handle *message, Handle *request,
) noexcept nogil:
    cdef PostMatched post = <PostMatched>imrecvs[count > INT_MAX]
    return mpi.err_arg if post == NULL else post(address, count, datatype, message, request)


cdef int pack_items(
    const void *items, int64_t count, Handle datatype, void *packed, int64_t size,
) noexcept nogil:
    cdef Pack pack = <Pack>packs[size > INT_MAX]
    cdef int64_t position = 0
    if pack == NULL:
        return mpi.err_arg
    return pack(items, count, datatype, packed, size, &position, comm_self)


cdef int unpack_items(
    const void *packed, int64_t size, void *items, int64_t count, Handle datatype,
) noexcept nogil:
    cdef Unpack unpack = <Unpack>unpacks[size > INT_MAX]
    cdef int64_t position = 0
    if unpack == NULL:
        return mpi.err_arg
    return unpack(packed, size, &position, items, count, datatype, comm_self)


def forget_poll_hook() -> None:
    """Leave the table as an MPI with no hook would. Only before the first `wrap`."""
    mpi.polled_grequest_start = NULL
    mpi.progress_register = mpi.progress_unregister = NULL


def supports_cuda() -> bool:
    """Whether the running MPI says that it is CUDA-aware."""
    cdef int cuda_kind = 0, answer = 0
    cdef void *query = optional("MPIX_Query_cuda_support")
    if query != NULL:
        return (<int (*)() noexcept>query)() != 0
    query = optional("MPIX_GPU_query_support")  # all that some kin of MPICH have
    if query == NULL or (<int (*)(int, int *) noexcept>query)(cuda_kind, &answer) != 0:
        return False
    return answer != 0


def capabilities() -> dict[str, bool]:
    return {
        "large_counts": irecvs[1] != NULL,
        "poll_hook": mpi.polled_grequest_start != NULL or mpi.progress_register != NULL,
    }


library = dlopen(os.fsencode(MPI.__file__), RTLD_NOW)
if library == NULL:
    raise GpucommError(f"cannot find the MPI library behind {MPI.__file__}")
get_comm = slot_getter("PyMPIComm_Get")
get_request = slot_getter("PyMPIRequest_Get")
get_message = slot_getter("PyMPIMessage_Get")
get_op = slot_getter("PyMPIOp_Get")
get_status = slot_getter("PyMPIStatus_Get")
read_constants()
bind_functions()
log.debug(f"MPI: bound through {MPI.__file__}, with {capabilities()}")
