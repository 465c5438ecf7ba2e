cimport cython

from gpucomm._driver.context cimport Context
from gpucomm._memory.scratch cimport Scratch
from gpucomm._p2p.legs cimport Pending


# Scratch that collectives of one communicator use one after another.
@cython.final
cdef class Loan:
    cdef Scratch scratch
    cdef Context *context
    cdef Pending last_user
    cdef object __weakref__


# `earlier` maps to the loans of collectives that every rank has started before this one, and may
# be None. The result's `last_user`, if it has one, must finish before the memory is used.
cdef Loan take_loan(object earlier, Context *context, size_t size)
# Makes it available to later collectives.
cdef int pass_on(object earlier, Loan loan, Pending user) except -1
