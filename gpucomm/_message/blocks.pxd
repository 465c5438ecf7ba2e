cimport cython
from libc.stdint cimport int64_t

from gpucomm._arrays.api cimport Description
from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport gc_stream
from gpucomm._kernels.layout cimport LayoutData
from gpucomm._message.buffer cimport Arrangement
from gpucomm._message.datatypes cimport Facts
from gpucomm._mpi.collectives cimport Operand
from gpucomm._mpi.table cimport Handle


cdef enum Form:
    FORM_EQUAL  # blocks of one size, end to end
    FORM_V
    FORM_W


# Part of a collective's buffer.
cdef struct Block:
    char *address
    int64_t size
    Memory memory
    # Where the bytes are not one run: they are `size` of this layout's, from `offset` on.
    const LayoutData *layout
    int64_t offset
    # On the host, for a derived type or one with gaps, which only MPI packs. Else the count is 0.
    int64_t count
    Handle datatype
    Arrangement packing
    bint is_mirrored  # then `address` is that of a packed copy
    char *origin


# A collective's send or receive buffer.
cdef struct Side:
    Form form
    int block_count
    Block *blocks  # FORM_EQUAL has one, which holds them all
    int64_t block_size  # FORM_EQUAL only
    Operand operand
    bint suits_mpi  # it is host memory that `operand` describes
    bint is_scattered  # some block has a layout
    Memory memory  # of its blocks on a device, if there are any
    gc_stream stream  # the work to come after; NULL if there is none


@cython.final
@cython.no_gc
cdef class Argument:
    cdef Side side
    cdef Block only_block
    cdef void *arrays
    cdef Description array  # None for None and BOTTOM
    cdef int purpose
    cdef const int *peers
    cdef bint names_null_type
    cdef Facts facts  # None in the w form, as `datatype` is
    cdef object datatype  # as the program named it; None if it was inferred
    cdef list derived_types
    cdef list kept

    # Keeps the datatypes valid, since the program may free them once a transfer has started.
    cdef int hold_datatypes(self) except -1
    # Whether its datatype is one that mpi4py would not have found or accepted.
    cdef bint has_stand_in_type(self) except -1
    cdef bint is_bundle(self) noexcept


# Parses any of mpi4py's forms for a buffer of `block_count` blocks. `purpose` is `read_array`'s.
# With `peers`, one for each block, every block is stored apart, and is empty for PROC_NULL.
cdef Argument parse_blocks(object spec, Form form, int block_count, const int *peers, int purpose)
cdef int read_integers(object sequence, int length, int64_t *numbers) except -1


cdef inline int stored_blocks(const Side *side) noexcept nogil:
    if side == NULL:
        return 0
    return 1 if side.form == FORM_EQUAL else side.block_count
