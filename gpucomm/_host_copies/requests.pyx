"""A request that completes once MPI's own has, and what that wrote has reached the device.

So a wait in C waits for the data too, and the copies outlive a request that is freed.
"""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from gpucomm._base.threads cimport atomic_store
from gpucomm._driver.table cimport Fault
from gpucomm._driver.worker cimport Job, poll_job, start_job
from gpucomm._host_copies.copies cimport Copying, HostCopy, copy_blocks, repack
from gpucomm._mpi.internals cimport copy_handle
from gpucomm._mpi.table cimport Handle, bytes_in, mpi, request_slot
from gpucomm._p2p.api cimport start_p2p
from gpucomm._progress.api cimport (
    FINISHED, FROM_INSIDE_MPI, WAITING, Operation, Pending, Progress, attach_grequest,
    cancellable_is_over, check_result, current_caller, has_failed, new_operation, request_is_over,
    submit_idle, thread_is_wanted, wake_progress_thread, was_cancelled,
)

from mpi4py import MPI

from gpucomm._mpi import originals, workarounds


cdef struct Upload:
    Job job
    const Copying *copying  # NULL if MPI writes to no copy
    int64_t size


cdef struct Watch:
    Operation operation
    Handle request
    Upload upload
    bint is_receive
    bint avoids_callbacks


cdef int run_upload(Job *job, Fault *fault) noexcept nogil:
    return copy_blocks((<Upload *>job).copying, True, (<Upload *>job).size, fault)


cdef Progress await_upload(Operation *operation) noexcept nogil:
    cdef Fault fault
    cdef int result = poll_job(&(<Watch *>operation).upload.job, &fault)
    return FINISHED if check_result(operation, result, &fault) != 0 else WAITING


cdef Progress await_mpi(Operation *operation) noexcept nogil:
    cdef Watch *watched = <Watch *>operation
    cdef Upload *upload = &watched.upload
    cdef Fault fault
    if watched.avoids_callbacks and current_caller == FROM_INSIDE_MPI:
        atomic_store(&thread_is_wanted, 1)
        return WAITING
    if not (
        cancellable_is_over(operation, &watched.request) if watched.is_receive
        else request_is_over(operation, &watched.request, &operation.status)
    ):
        return WAITING
    if has_failed(operation) or watched.is_receive and was_cancelled(operation):
        return FINISHED
    if watched.is_receive:
        upload.size = min(upload.size, bytes_in(&operation.status))
    if upload.size == 0 or check_result(
        operation, repack(upload.copying, upload.size, &fault), &fault
    ) < 0:
        return FINISHED
    start_job(&upload.job, run_upload)
    operation.advance = await_upload
    return WAITING


def watch(
    request: MPI.Request, own: MPI.Request, list copies, *, bint is_receive, bint is_of_file
) -> Pending:
    """Gives `request` a handle, and takes over MPI's `own`, unless that is persistent. MPI may
    write to one of the copies; of a receive's, only as much as its status says."""
    cdef Pending pending = Pending.__new__(Pending)
    cdef Operation *operation = new_operation(sizeof(Watch), await_mpi, NULL)
    cdef Watch *watched = <Watch *>operation
    cdef HostCopy copy
    if operation == NULL:
        raise MemoryError
    pending.operation = operation
    start_p2p()
    for copy in copies:
        if copy.written:
            watched.upload.copying = &copy.copying
            watched.upload.size = min(copy.written, copy.copying.size)
    watched.is_receive = is_receive
    # A test of one runs the file layer, which may hold its own lock further up the stack. Open
    # MPI's holds none, and there the progress thread is paused.
    watched.avoids_callbacks = (
        is_of_file and MPI.Query_thread() == MPI.THREAD_MULTIPLE
        and not workarounds.PROGRESS_BREAKS_FILES
    )
    operation.polls_lazily = not watched.avoids_callbacks
    memcpy(&watched.request, request_slot(own), mpi.request_size)
    if (code := attach_grequest(operation)) != 0:
        originals.Request.Wait(own)  # before the copies go
        raise MPI.Exception(code)
    if not isinstance(own, MPI.Prequest):
        copy_handle(own, MPI.REQUEST_NULL)
    memcpy(request_slot(request), &operation.grequest, mpi.request_size)
    kept = (own, copies)
    Py_INCREF(kept)
    operation.keep_alive = <PyObject *>kept
    with nogil:
        submit_idle(operation)
        wake_progress_thread()
    return pending
