"""The driver's virtual memory management: making, exporting and mapping pieces."""

from libc.errno cimport EMFILE, ESTALE, errno
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memset
from posix.unistd cimport close, pipe

from gpucomm._base.threads cimport atomic_load, atomic_store
from gpucomm._driver.context cimport enter, is_alive, leave, relax_capture, restore_capture
from gpucomm._driver.table cimport (
    GC_ACCESS_READ_WRITE, GC_ALLOCATION_PINNED, GC_HANDLE_DESCRIPTOR, GC_HANDLE_FABRIC,
    GC_INVALID_VALUE, GC_LOCATION_DEVICE, GC_NOT_SUPPORTED, GC_POINTER_BLOCK_ID,
    GC_POINTER_BUFFER_ID, GC_POINTER_HANDLE_TYPES, GC_POINTER_MAPPING_BASE, GC_SUCCESS, cu, failed,
    gc_access, gc_location, gc_result, gc_vmm_handle, gc_vmm_properties,
)
from gpucomm._driver.worker cimport (
    Job, assert_may_block, is_idle, is_inside_pass, poll_job, start_job,
)

cdef enum:
    ID_FIELDS = 4
    ALIGNMENT = 2 << 20
    REPLACEMENTS_TRIED = 4

cdef enum:
    UNCHECKED
    SOUND
    UNSOUND


cdef struct IdCheck:
    Job job
    Context *context


cdef int attributes[ID_FIELDS]
attributes[:] = [
    GC_POINTER_BUFFER_ID, GC_POINTER_BLOCK_ID, GC_POINTER_MAPPING_BASE, GC_POINTER_HANDLE_TYPES
]
cdef int64_t verdict = UNCHECKED  # atomic
cdef IdCheck passes_check  # only progress passes touch it


cdef int identify_piece(gc_address address, PieceId *id, Fault *fault) noexcept nogil:
    cdef void *slots[ID_FIELDS]
    slots[:] = [&id.buffer_id, &id.block_id, &id.mapping_base, &id.handle_types]
    memset(id, 0, sizeof(PieceId))
    cdef gc_result code = cu.pointer_attributes(ID_FIELDS, attributes, slots, address)
    if code != GC_INVALID_VALUE:
        return -failed(code, "cuPointerGetAttributes", fault)
    memset(id, 0, sizeof(PieceId))
    return 0


cdef void release_handle(gc_vmm_handle handle) noexcept nogil:
    # Nobody could act on an error here, so one more try is all that stands before a leak.
    if cu.vmm_release(handle) != GC_SUCCESS:
        cu.vmm_release(handle)


cdef bint is_out_of_descriptors() noexcept nogil:
    """The driver has no code for that."""
    cdef int ends[2]
    if pipe(ends) != 0:
        return errno == EMFILE
    close(ends[0])
    close(ends[1])
    return False


cdef int export_handle(
    gc_vmm_handle handle, uint64_t handle_types, Shareable *shareable, Fault *fault,
) noexcept nogil:
    """A descriptor is preferred, since importing a fabric handle needs the IMEX service."""
    cdef void *place = shareable.fabric_handle
    shareable.handle_type = GC_HANDLE_FABRIC
    if handle_types & GC_HANDLE_DESCRIPTOR:
        shareable.handle_type, place = GC_HANDLE_DESCRIPTOR, &shareable.descriptor
    cdef gc_result code = cu.vmm_export(place, handle, shareable.handle_type, 0)
    if code != GC_SUCCESS:
        shareable.descriptor = -1
        code = -EMFILE if is_out_of_descriptors() else code
    return -failed(code, "cuMemExportToShareableHandle", fault)


cdef int export_piece(
    gc_address base, const PieceId *id, Shareable *shareable, Fault *fault,
) noexcept nogil:
    cdef gc_vmm_handle handle = 0
    cdef PieceId found
    shareable.descriptor = -1
    if failed(cu.vmm_retain(&handle, <void *><size_t>base), "cuMemRetainAllocationHandle", fault):
        return -1
    # Asked after the handle is taken, so that it cannot be a newer piece's.
    cdef int result = identify_piece(base, &found, fault)
    if result == 0 and memcmp(&found, id, sizeof(PieceId)) != 0:
        result = -failed(-ESTALE, "cuMemRetainAllocationHandle", fault)
    if result == 0:
        result = export_handle(handle, id.handle_types, shareable, fault)
    release_handle(handle)
    return result


cdef int reserve(Reservation *reservation, size_t size, Fault *fault) noexcept nogil:
    cdef gc_address base = 0
    memset(reservation, 0, sizeof(Reservation))
    if failed(cu.vmm_reserve(&base, size, ALIGNMENT, 0, 0), "cuMemAddressReserve", fault):
        return -1
    reservation.base, reservation.size = base, size
    return 0


cdef int append_handle(
    Reservation *reservation, gc_vmm_handle handle, size_t size, Fault *fault,
) noexcept nogil:
    """It releases the handle, so that the mapping alone keeps the memory."""
    assert_may_block("cuMemMap")
    cdef gc_result code = cu.vmm_map(reservation.base + reservation.mapped, size, 0, handle, 0)
    release_handle(handle)
    reservation.mapped += size if code == GC_SUCCESS else 0
    return -failed(code, "cuMemMap", fault)


cdef int append_import(
    Reservation *reservation, const Shareable *shareable, size_t size, Fault *fault,
) noexcept nogil:
    cdef gc_vmm_handle handle = 0
    cdef void *name = <void *>shareable.fabric_handle
    if shareable.handle_type == GC_HANDLE_DESCRIPTOR:
        name = <void *><Py_ssize_t>shareable.descriptor
    cdef gc_result code = cu.vmm_import(&handle, name, shareable.handle_type)
    if code != GC_SUCCESS:
        code = -EMFILE if is_out_of_descriptors() else code
        return -failed(code, "cuMemImportFromShareableHandle", fault)
    return append_handle(reservation, handle, size, fault)


cdef int allow_access(const Reservation *reservation, int device, Fault *fault) noexcept nogil:
    cdef gc_access access = gc_access(gc_location(GC_LOCATION_DEVICE, device), GC_ACCESS_READ_WRITE)
    return -failed(
        cu.vmm_set_access(reservation.base, reservation.mapped, &access, 1), "cuMemSetAccess", fault
    )


cdef int free_reservation(Context *context, const Reservation *reservation) noexcept nogil:
    """The memory belongs to no context, and so outlives this one."""
    cdef Fault fault
    cdef bint is_mapped = reservation.mapped != 0, is_reserved = reservation.size != 0
    assert_may_block("cuMemUnmap")
    cdef int mode = relax_capture()
    cdef int entered = enter(context, &fault) if is_alive(context) else -1
    for _ in range(2):
        if is_mapped:
            is_mapped = cu.vmm_unmap(reservation.base, reservation.mapped) != GC_SUCCESS
        if is_reserved and not is_mapped:
            is_reserved = cu.vmm_unreserve(reservation.base, reservation.size) != GC_SUCCESS
    leave(entered)
    restore_capture(mode)
    return -is_reserved


cdef gc_vmm_properties exportable_on(int device) noexcept nogil:
    cdef gc_vmm_properties properties
    memset(&properties, 0, sizeof(properties))
    properties.type, properties.handle_types = GC_ALLOCATION_PINNED, GC_HANDLE_DESCRIPTOR
    properties.location = gc_location(GC_LOCATION_DEVICE, device)
    return properties


cdef int append_new(Reservation *reservation, int device, size_t size, Fault *fault) noexcept nogil:
    cdef gc_vmm_properties properties = exportable_on(device)
    cdef gc_vmm_handle handle = 0
    if failed(cu.vmm_create(&handle, size, &properties, 0), "cuMemCreate", fault):
        return -1
    return append_handle(reservation, handle, size, fault)


cdef inline size_t rounded_up(size_t size, size_t unit) noexcept nogil:
    return (size + unit - 1) // unit * unit


cdef int allocate_pieces(
    Reservation *reservation, int device, size_t size, size_t piece_size, Fault *fault,
) noexcept nogil:
    cdef gc_vmm_properties properties = exportable_on(device)
    cdef size_t granularity = 0
    memset(reservation, 0, sizeof(Reservation))
    if failed(
        cu.vmm_granularity(&granularity, &properties, 0), "cuMemGetAllocationGranularity", fault
    ):
        return -1
    piece_size = rounded_up(piece_size, granularity)
    if reserve(reservation, rounded_up(size, piece_size), fault) < 0:
        return -1
    while reservation.mapped < reservation.size:
        if append_new(reservation, device, piece_size, fault) < 0:
            return -1
    return allow_access(reservation, device, fault)


cdef int replace_and_compare(Reservation *reservation, int device, Fault *fault) noexcept nogil:
    """Each piece is freed before the next is made, which invites the driver to reuse its id. The
    one before it stays, as in PyTorch's segments, in case ids are those of whole reservations."""
    cdef PieceId seen[REPLACEMENTS_TRIED]
    cdef size_t size = reservation.size // 2
    cdef int latest, earlier
    for latest in range(REPLACEMENTS_TRIED):
        if latest:
            if failed(cu.vmm_unmap(reservation.base + size, size), "cuMemUnmap", fault):
                return -1
            reservation.mapped = size
            if (
                append_new(reservation, device, size, fault) < 0
                or allow_access(reservation, device, fault) < 0
            ):
                return -1
        if identify_piece(reservation.base + size, &seen[latest], fault) < 0:
            return -1
        for earlier in range(latest):
            if memcmp(&seen[earlier], &seen[latest], sizeof(PieceId)) == 0:
                return UNSOUND
    return SOUND


cdef int run_id_check(Job *job, Fault *fault) noexcept nogil:
    cdef Context *context = (<IdCheck *>job).context
    cdef Reservation reservation
    cdef int mode = relax_capture(), entered = enter(context, fault), result = -1
    if entered >= 0:
        if allocate_pieces(&reservation, context.device, 2 * ALIGNMENT, ALIGNMENT, fault) == 0:
            result = replace_and_compare(&reservation, context.device, fault)
        free_reservation(context, &reservation)
    leave(entered)
    restore_capture(mode)
    if result >= 0 and not are_piece_ids_unsound():
        atomic_store(&verdict, result)
    return min(result, 0)


cdef int check_piece_ids(Context *context, Fault *fault) noexcept nogil:
    cdef IdCheck own
    if atomic_load(&verdict) == UNCHECKED:
        if not is_inside_pass():
            own.context = context
            if run_id_check(&own.job, fault) < 0:
                return -1
        elif is_idle(&passes_check.job):
            passes_check.context = context
            start_job(&passes_check.job, run_id_check)
            return 0
        else:
            return min(poll_job(&passes_check.job, fault), 0)
    if are_piece_ids_unsound():
        return -failed(GC_NOT_SUPPORTED, "cuPointerGetAttributes", fault)
    return 1


cdef bint are_piece_ids_unsound() noexcept nogil:
    return atomic_load(&verdict) == UNSOUND
