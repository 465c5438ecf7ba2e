"""The spans of VMM memory that this process has offered to others.

An importer caches a span by its id. So an id stands for the very same pieces for good, and is given
out only after those under the buffer have been checked. A span holds no handle and no descriptor,
and so keeps no memory alive.
"""

from libc.errno cimport ESTALE, errno
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcmp, memmove, memset
from posix.unistd cimport close

from gpucomm._base.entropy cimport getentropy
from gpucomm._base.threads cimport (
    pthread_atfork, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
)
from gpucomm._driver.context cimport enter, leave, relax_capture, restore_capture
from gpucomm._driver.table cimport GC_INVALID_VALUE, GC_OUT_OF_MEMORY, cu, failed
from gpucomm._driver.vmm cimport PieceId, export_piece, identify_piece
from gpucomm._memory.ipc_handle cimport SECRET_SIZE, SPAN_BIT, process_identity


cdef enum:
    # For each span that is added, so that those which are gone cannot outgrow the rest.
    OLDER_SPANS_CHECKED = 2


cdef struct Piece:
    gc_address base
    size_t size
    PieceId id


cdef struct Span:
    IpcHandle handle
    Context *context
    Piece *pieces


cdef struct Table:
    # Guards the rest. It is held across pointer queries, which wait for nothing.
    pthread_mutex_t lock
    Span **spans  # by id, and so oldest first
    size_t count, capacity
    size_t next_to_check
    uint64_t spans_made


cdef Table table


cdef void free_span(Span *span) noexcept nogil:
    free(span.pieces)
    free(span)


cdef void remove_span(size_t index) noexcept nogil:
    free_span(table.spans[index])
    table.count -= 1
    memmove(&table.spans[index], &table.spans[index + 1], (table.count - index) * sizeof(Span *))


cdef Py_ssize_t index_of(uint64_t id) noexcept nogil:
    """-1 if there is none."""
    cdef size_t low = 0, high = table.count, middle
    while low < high:
        middle = (low + high) // 2
        if table.spans[middle].handle.buffer_id < id:
            low = middle + 1
        else:
            high = middle
    return <Py_ssize_t>low if low < table.count and table.spans[low].handle.buffer_id == id else -1


cdef int has_changed(
    const Span *span, gc_address start, gc_address end, Fault *fault,
) noexcept nogil:
    """Whether any of its pieces in that range has."""
    cdef const Piece *piece
    cdef PieceId found
    cdef Py_ssize_t index
    for index in range(span.handle.key.span.piece_count):
        piece = &span.pieces[index]
        if piece.base < end and start < piece.base + piece.size:
            if identify_piece(piece.base, &found, fault) < 0:
                return -1
            if memcmp(&found, &piece.id, sizeof(PieceId)) != 0:
                return True
    return False


cdef bint remove_if_changed(size_t index) noexcept nogil:
    cdef Fault fault
    cdef bint is_gone = has_changed(table.spans[index], 0, <gc_address>-1, &fault) > 0
    if is_gone:
        remove_span(index)
    return is_gone


cdef bint serves(const Span *span, gc_address start, gc_address end, bint is_exact) noexcept nogil:
    if start < span.handle.base or end > span.handle.base + span.handle.size:
        return False
    return not is_exact or (
        start < span.handle.base + span.pieces[0].size
        and end > span.pieces[span.handle.key.span.piece_count - 1].base
    )


cdef int find_span(
    gc_address start, gc_address end, bint is_exact, IpcHandle *ipc_handle, Fault *fault,
) noexcept nogil:
    """1 if there is one. It is the oldest, so that a repeat gets what its peer has mapped."""
    cdef size_t index = 0
    cdef int changed
    while index < table.count:
        if not serves(table.spans[index], start, end, is_exact):
            index += 1
        elif (changed := has_changed(table.spans[index], start, end, fault)) > 0:
            remove_span(index)
        else:
            ipc_handle[0] = table.spans[index].handle
            return -1 if changed < 0 else 1
    return 0


cdef int add_piece(Span *span, gc_address address, Fault *fault) noexcept nogil:
    cdef Py_ssize_t count = span.handle.key.span.piece_count
    cdef Piece *pieces = <Piece *>realloc(span.pieces, (count + 1) * sizeof(Piece))
    if pieces == NULL:
        return -failed(GC_OUT_OF_MEMORY, "realloc", fault)
    span.pieces = pieces
    cdef Piece *piece = &pieces[count]
    if (
        failed(cu.address_range(&piece.base, &piece.size, address), "cuMemGetAddressRange", fault)
        or identify_piece(piece.base, &piece.id, fault) < 0
    ):
        return -1
    if not piece.id.handle_types or address - piece.base >= (1 if count else piece.size):
        return -failed(GC_INVALID_VALUE, "cuMemExportToShareableHandle", fault)
    span.handle.key.span.piece_count += 1
    span.handle.base = pieces[0].base
    span.handle.size += piece.size
    return 0


cdef int describe_span(Span *span, gc_address start, gc_address end, Fault *fault) noexcept nogil:
    cdef Shareable trial
    while start < end:
        if add_piece(span, start, fault) < 0:
            return -1
        start = span.handle.base + span.handle.size
    if getentropy(span.handle.key.span.secret, SECRET_SIZE) != 0:
        return -failed(-errno, "getentropy", fault)
    # A refusal that only the importer met would cost it every other span of this process's too.
    if export_piece(span.pieces[0].base, &span.pieces[0].id, &trial, fault) < 0:
        return -1
    if trial.descriptor >= 0:
        close(trial.descriptor)
    return 0


cdef int add_span(Span *span, Fault *fault) noexcept nogil:
    cdef Span **spans
    for _ in range(OLDER_SPANS_CHECKED):
        if table.count:
            table.next_to_check %= table.count
            table.next_to_check += not remove_if_changed(table.next_to_check)
    if table.count == table.capacity:
        spans = <Span **>realloc(table.spans, (2 * table.count + 16) * sizeof(Span *))
        if spans == NULL:
            return -failed(GC_OUT_OF_MEMORY, "realloc", fault)
        table.spans, table.capacity = spans, 2 * table.count + 16
    table.spans_made += 1
    span.handle.process = process_identity()
    span.handle.buffer_id = 1ULL << SPAN_BIT | table.spans_made
    table.spans[table.count] = span
    table.count += 1
    return 0


cdef Span *new_span(
    Context *context, gc_address start, gc_address end, Fault *fault,
) noexcept nogil:
    cdef Span *span = <Span *>calloc(1, sizeof(Span))
    if span == NULL:
        failed(GC_OUT_OF_MEMORY, "calloc", fault)
        return NULL
    span.context = context
    cdef int mode = relax_capture(), entered = enter(context, fault)
    if entered < 0 or describe_span(span, start, end, fault) < 0:
        free_span(span)
        span = NULL
    leave(entered)
    restore_capture(mode)
    return span


cdef int export_span(
    Context *context, gc_address address, size_t size, bint is_exact, IpcHandle *ipc_handle,
    Fault *fault,
) noexcept nogil:
    pthread_mutex_lock(&table.lock)
    cdef int result = find_span(address, address + size, is_exact, ipc_handle, fault)
    pthread_mutex_unlock(&table.lock)
    if result != 0:
        return min(result, 0)
    cdef Span *span = new_span(context, address, address + size, fault)
    if span == NULL:
        return -1
    pthread_mutex_lock(&table.lock)
    result = add_span(span, fault)
    ipc_handle[0] = span.handle
    pthread_mutex_unlock(&table.lock)
    if result < 0:
        free_span(span)
    return result


cdef bint is_span_gone(uint64_t id) noexcept nogil:
    pthread_mutex_lock(&table.lock)
    cdef Py_ssize_t index = index_of(id)
    cdef bint is_gone = index < 0 or remove_if_changed(index)
    pthread_mutex_unlock(&table.lock)
    return is_gone


cdef bint has_secret(const Span *span, const char *secret) noexcept nogil:
    """It takes as long wherever they differ."""
    cdef int index, difference = 0
    for index in range(SECRET_SIZE):
        difference |= span.handle.key.span.secret[index] ^ secret[index]
    return difference == 0


cdef Context *look_up(
    uint64_t id, const char *secret, uint64_t offset, Piece *found,
) noexcept nogil:
    cdef Py_ssize_t index = index_of(id)
    cdef const Span *span = NULL if index < 0 else table.spans[index]
    if span != NULL and has_secret(span, secret):
        for index in range(span.handle.key.span.piece_count):
            if span.pieces[index].base - span.handle.base == offset:
                found[0] = span.pieces[index]
                return <Context *>span.context
    return NULL


cdef int export_piece_of(
    uint64_t id, const char *secret, uint64_t offset, uint64_t *size, Shareable *shareable,
    Fault *fault,
) noexcept nogil:
    cdef Piece piece = Piece(0, 0, PieceId(0, 0, 0, 0))
    cdef int result = -failed(-ESTALE, "cuMemRetainAllocationHandle", fault)
    shareable.descriptor = -1
    pthread_mutex_lock(&table.lock)
    cdef Context *context = look_up(id, secret, offset, &piece)
    pthread_mutex_unlock(&table.lock)
    if context == NULL:
        return -1
    cdef int mode = relax_capture(), entered = enter(context, fault)
    if entered >= 0:
        result = export_piece(piece.base, &piece.id, shareable, fault)
    leave(entered)
    restore_capture(mode)
    size[0] = piece.size
    if result < 0 and is_span_gone(id):
        fault.code = -ESTALE
    return result


cdef void after_fork_in_child() noexcept nogil:
    memset(&table, 0, sizeof(table))


pthread_atfork(NULL, NULL, after_fork_in_child)
