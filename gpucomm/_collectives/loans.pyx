"""Keeps many collectives in flight within the scratch pool's limit, by having them take turns."""

cimport cython

from gpucomm._memory.scratch cimport borrow, would_overdraw


@cython.final
cdef class Loan:
    pass


cdef Loan take_loan(object earlier, Context *context, size_t size):
    cdef Loan loan
    if earlier is not None and would_overdraw(size):
        for loan in list(earlier.values()):
            if loan.context == context and loan.scratch.size >= size:
                return loan
    loan = Loan.__new__(Loan)
    loan.scratch, loan.context = borrow(context, size), context
    return loan


cdef int pass_on(object earlier, Loan loan, Pending user) except -1:
    loan.last_user = user
    # To the end, so that the first is the one that has waited longest.
    earlier.pop(id(loan), None)
    earlier[id(loan)] = loan
    return 0
