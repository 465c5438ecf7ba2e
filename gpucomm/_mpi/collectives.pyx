"""MPI's own collectives, behind one signature."""

from gpucomm._driver.worker cimport assert_may_block
from gpucomm._mpi.table cimport Status, bind, mpi

from mpi4py import MPI

from gpucomm._mpi import workarounds

cdef enum:
    MOST_ARGUMENTS = 10

# Every argument is an integer or a pointer, which take a register or a stack slot of 8 bytes each,
# and C lets a caller pass more than the function reads.
ctypedef int (*Function)(
    uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t,
    uintptr_t, uintptr_t) noexcept nogil


cdef struct Entry:
    const char *name
    Function functions[2]  # blocking, nonblocking
    int field_count
    int fields[<int>MOST_ARGUMENTS]


# The fields of Arguments, in order: address, count, displacements and type, in capitals for the
# send buffer; then operation and root.
cdef str FIELDS = "ACDTacdtor"
cdef dict SIGNATURES = {
    BCAST: (b"Bcast", "actr"),
    GATHER: (b"Gather", "ACTactr"),
    GATHERV: (b"Gatherv", "ACTacdtr"),
    SCATTER: (b"Scatter", "ACTactr"),
    SCATTERV: (b"Scatterv", "ACDTactr"),
    ALLGATHER: (b"Allgather", "ACTact"),
    ALLGATHERV: (b"Allgatherv", "ACTacdt"),
    ALLTOALL: (b"Alltoall", "ACTact"),
    ALLTOALLV: (b"Alltoallv", "ACDTacdt"),
    ALLTOALLW: (b"Alltoallw", "ACDTacdt"),
    REDUCE: (b"Reduce", "Aactor"),
    ALLREDUCE: (b"Allreduce", "Aacto"),
    REDUCE_SCATTER: (b"Reduce_scatter", "Aacto"),
    REDUCE_SCATTER_BLOCK: (b"Reduce_scatter_block", "Aacto"),
    SCAN: (b"Scan", "Aacto"),
    EXSCAN: (b"Exscan", "Aacto"),
    NEIGHBOR_ALLGATHER: (b"Neighbor_allgather", ""),
    NEIGHBOR_ALLGATHERV: (b"Neighbor_allgatherv", ""),
    NEIGHBOR_ALLTOALL: (b"Neighbor_alltoall", ""),
    NEIGHBOR_ALLTOALLV: (b"Neighbor_alltoallv", ""),
    NEIGHBOR_ALLTOALLW: (b"Neighbor_alltoallw", ""),
}
KINDS = {name.decode(): kind for kind, (name, _) in SIGNATURES.items()}

cdef Entry entries[<int>KIND_COUNT]
cdef Handle int64 = MPI.INT64_T.handle, maximum = MPI.MAX.handle
cdef bint reduce_in_place_crashes = workarounds.REDUCE_IN_PLACE_CRASHES
in_place_address = int(MPI.IN_PLACE) % 2**64


cdef int bind_entries() except -1:
    cdef Entry *entry
    for kind, (name, fields) in SIGNATURES.items():
        entry = &entries[<int>kind]
        entry.name = name
        entry.field_count = len(fields)
        for index, field in enumerate(fields):
            entry.fields[<int>index] = FIELDS.index(field)
        if fields:
            bind(&entry.functions[0], (f"MPI_{name.decode()}",))
            bind(&entry.functions[1], (f"MPI_I{name.decode().lower()}",))
    return 0


cdef const char *kind_name(Kind kind) noexcept nogil:
    return entries[<int>kind].name


cdef int start_and_wait(
    Kind kind, const CollectiveArguments *arguments, Handle comm,
) noexcept nogil:
    cdef Handle request = 0
    cdef Status status
    cdef int code = call_collective(kind, arguments, comm, &request)
    return mpi.wait(&request, &status) if code == 0 else code


cdef int call_collective(
    Kind kind, const CollectiveArguments *arguments, Handle comm, Handle *request,
) noexcept nogil:
    # The two forms do not match each other, and only the root knows whether it is in place.
    if reduce_in_place_crashes and kind == REDUCE and request == NULL and arguments.root != 0:
        return start_and_wait(kind, arguments, comm)
    cdef Entry *entry = &entries[<int>kind]
    cdef uintptr_t a[<int>MOST_ARGUMENTS]
    cdef int index
    if request == NULL:
        assert_may_block(entry.name)
    for index in range(<int>MOST_ARGUMENTS):
        a[index] = (<const uintptr_t *>arguments)[entry.fields[index]]
    a[entry.field_count], a[entry.field_count + 1] = comm, <uintptr_t>request
    return entry.functions[request != NULL](
        a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]
    )


cdef int find_maxima(int64_t *numbers, int count, Handle comm, Handle *request) noexcept nogil:
    cdef CollectiveArguments arguments = CollectiveArguments(
        Operand(in_place_address, 0, 0, 0), Operand(<uintptr_t>numbers, count, 0, int64), maximum, 0
    )
    return call_collective(ALLREDUCE, &arguments, comm, request)


cdef int broadcast_number(int64_t *number, int root, Handle comm, Handle *request) noexcept nogil:
    cdef CollectiveArguments arguments = CollectiveArguments(
        Operand(0, 0, 0, 0), Operand(<uintptr_t>number, 1, 0, int64), 0, root
    )
    return call_collective(BCAST, &arguments, comm, request)


bind_entries()
