# A piece is one handle's mapping. A VMM allocator lays pieces end to end in a reserved range.
from libc.stdint cimport uint64_t

from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport Fault, gc_address


# What the driver says of a piece. Where nothing is mapped it is all zero.
cdef struct PieceId:
    uint64_t buffer_id
    uint64_t block_id
    uint64_t mapping_base
    uint64_t handle_types


# An exported piece. Whoever has the descriptor closes it.
cdef struct Shareable:
    int handle_type
    int descriptor  # -1 unless that is the type
    char fabric_handle[64]


# A range that this process has reserved, with pieces from its start on.
cdef struct Reservation:
    gc_address base
    size_t size
    size_t mapped


# All are safe on any thread without the GIL, where the driver has the capability "vmm". They give
# -1 on a fault.

# One driver call, with no context.
cdef int identify_piece(gc_address address, PieceId *id, Fault *fault) noexcept nogil
# Whether an address's id changes when its piece is replaced, which no document promises. It is
# tried once, by a worker if this is a progress pass. 1 if so; after 0 it must be asked again.
cdef int check_piece_ids(Context *context, Fault *fault) noexcept nogil
cdef bint are_piece_ids_unsound() noexcept nogil
# Unmaps and frees, without waiting for the work that uses it.
cdef int free_reservation(Context *context, const Reservation *reservation) noexcept nogil

# These need a current context.

# It fails with ESTALE if the piece is no longer that one.
cdef int export_piece(
    gc_address base, const PieceId *id, Shareable *shareable, Fault *fault) noexcept nogil
cdef int reserve(Reservation *reservation, size_t size, Fault *fault) noexcept nogil
cdef int append_import(
    Reservation *reservation, const Shareable *shareable, size_t size, Fault *fault) noexcept nogil
cdef int allow_access(const Reservation *reservation, int device, Fault *fault) noexcept nogil
# New exportable memory, in pieces of at least `piece_size`. After a fault too it must be freed.
cdef int allocate_pieces(
    Reservation *reservation, int device, size_t size, size_t piece_size, Fault *fault
) noexcept nogil
