from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from gpucomm._driver.table cimport Fault

# A handle is an int in MPICH and a pointer in Open MPI. On 64-bit little-endian Linux a
# pointer-sized integer carries either, as an argument and as an output slot.
ctypedef uintptr_t Handle


# Larger than any MPI's status. The accessors below know where the public fields are.
cdef struct Status:
    int64_t storage[8]


cdef enum SendMode:
    STANDARD
    SYNCHRONOUS
    BUFFERED


ctypedef int (*QueryCallback)(void *state, Status *status) noexcept nogil
ctypedef int (*FreeCallback)(void *state) noexcept nogil
ctypedef int (*CancelCallback)(void *state, int complete) noexcept nogil
ctypedef int (*WaitCallback)(
    int count, void **states, double timeout, Status *status) noexcept nogil
ctypedef int (*ProgressCallback)() noexcept nogil
ctypedef int (*DeleteCallback)(Handle comm, int key, void *value, void *state) noexcept nogil


cdef struct Table:
    # The calls that take counts are reached through the functions at the end of this file.
    int (*test)(Handle *request, int *done, Status *status) noexcept nogil
    int (*wait)(Handle *request, Status *status) noexcept nogil
    int (*wait_all)(int count, void *requests, void *statuses) noexcept nogil  # in MPI's sizes
    int (*abort)(Handle comm, int code) noexcept nogil
    int (*cancel)(Handle *request) noexcept nogil
    int (*start)(Handle *request) noexcept nogil
    int (*receive_init)(
        void *address, int count, Handle datatype, int source, int tag, Handle comm,
        Handle *request) noexcept nogil
    int (*request_free)(Handle *request) noexcept nogil
    # Not for a persistent request, which MPICH would deactivate.
    int (*request_status)(Handle request, int *done, Status *status) noexcept nogil
    int (*iprobe)(int source, int tag, Handle comm, int *found, Status *status) noexcept nogil
    int (*improbe)(
        int source, int tag, Handle comm, int *found, Handle *message, Status *status
    ) noexcept nogil
    int (*test_cancelled)(const Status *status, int *cancelled) noexcept nogil
    int (*get_elements)(const Status *status, Handle datatype, int64_t *count) noexcept nogil
    int (*set_cancelled)(Status *status, int is_cancelled) noexcept nogil
    int (*set_elements)(Status *status, Handle datatype, int64_t count) noexcept nogil
    int (*grequest_start)(
        QueryCallback, FreeCallback, CancelCallback, void *state, Handle *request) noexcept nogil
    int (*grequest_complete)(Handle request) noexcept nogil
    int (*reduce_local)(
        const void *left, void *right, int count, Handle datatype, Handle op) noexcept nogil
    int (*comm_idup)(Handle comm, Handle *duplicate, Handle *request) noexcept nogil
    int (*comm_idup_with_info)(  # optional
        Handle comm, Handle info, Handle *duplicate, Handle *request) noexcept nogil
    int (*comm_name)(Handle comm, char *name, int *length) noexcept nogil
    int (*ibarrier)(Handle comm, Handle *request) noexcept nogil
    int (*comm_free)(Handle *comm) noexcept nogil
    int (*type_hindexed)(
        int count, const int *lengths, const int64_t *offsets, Handle item, Handle *datatype
    ) noexcept nogil
    int (*type_commit)(Handle *datatype) noexcept nogil
    int (*type_extent)(Handle datatype, int64_t *lower_bound, int64_t *extent) noexcept nogil
    int (*type_free)(Handle *datatype) noexcept nogil
    int (*create_keyval)(void *copy, DeleteCallback, int *key, void *state) noexcept nogil
    int (*set_attribute)(Handle comm, int key, void *value) noexcept nogil
    int (*get_attribute)(Handle comm, int key, void **value, int *found) noexcept nogil

    # Optional: the two ways to be called from inside MPI's own waits.
    int (*polled_grequest_start)(
        QueryCallback, FreeCallback, CancelCallback, QueryCallback poll, WaitCallback,
        void *state, Handle *request) noexcept nogil
    int (*progress_register)(ProgressCallback) noexcept nogil
    int (*progress_unregister)(ProgressCallback) noexcept nogil

    Handle byte
    int any_source
    int any_tag
    int proc_null
    int largest_tag  # set when the first communicator is wrapped
    int err_arg
    int err_no_memory
    int err_other
    int err_truncate
    size_t comm_size
    size_t request_size
    size_t message_size
    size_t datatype_size
    size_t op_size
    size_t status_size
    int source_index
    int tag_index
    int error_index
    Status empty_status


# Filled at import and constant afterwards.
cdef Table mpi

# Where mpi4py's objects keep their C values. These raise TypeError for any other object.
cdef void *request_slot(object request) except NULL
cdef void *comm_slot(object comm) except NULL
cdef void *message_slot(object message) except NULL
cdef Status *status_slot(object status) except NULL
cdef void *op_slot(object op) except NULL
# Stores the first of the symbols that this MPI has.
cdef int bind(void *field, tuple symbols) except -1

# Once the cause has been logged.
cdef void abort_job(Handle comm) noexcept nogil

# These return MPI's error code. Counts above 2**31 - 1 need MPI 4, as they do in mpi4py.
cdef int send_now(
    SendMode mode, const void *address, int64_t count, Handle datatype, int dest, int tag,
    Handle comm) noexcept nogil
cdef int post_send(
    SendMode mode, const void *address, int64_t count, Handle datatype, int dest, int tag,
    Handle comm, Handle *request) noexcept nogil
cdef int post_receive(
    void *address, int64_t count, Handle datatype, int source, int tag, Handle comm,
    Handle *request) noexcept nogil
cdef int post_matched_receive(
    void *address, int64_t count, Handle datatype, Handle *message, Handle *request
) noexcept nogil
# These are local, and make no progress. `size` is that of `count` items.
cdef int pack_items(
    const void *items, int64_t count, Handle datatype, void *packed, int64_t size) noexcept nogil
cdef int unpack_items(
    const void *packed, int64_t size, void *items, int64_t count, Handle datatype) noexcept nogil


cdef inline int mpi_result(int code, Fault *fault) noexcept nogil:
    """0, or -1 with MPI's error code in `fault`."""
    if code == 0:
        return 0
    fault[0] = Fault(NULL, code)
    return -1


cdef inline int *source_of(Status *status) noexcept nogil:
    return <int *>status + mpi.source_index


cdef inline int *tag_of(Status *status) noexcept nogil:
    return <int *>status + mpi.tag_index


cdef inline int *error_of(Status *status) noexcept nogil:
    return <int *>status + mpi.error_index


cdef inline int64_t bytes_in(const Status *status) noexcept nogil:
    cdef int64_t size = 0
    mpi.get_elements(status, mpi.byte, &size)
    return size


cdef inline void mend_null_status(int source, Status *status) noexcept nogil:
    """MPICH 4.0 says that a nonblocking receive from PROC_NULL came from rank 0."""
    if source == mpi.proc_null:
        source_of(status)[0], tag_of(status)[0] = mpi.proc_null, mpi.any_tag


cdef inline void copy_status(Status *target, Status *source) noexcept nogil:
    # As in MPI, a call that returns one status leaves its error field alone.
    if target != NULL:
        error_of(source)[0] = error_of(target)[0]
        memcpy(target, source, mpi.status_size)
