"""Ends a job whose ranks give a collective counts on both sides of the limit for small ones.

They are then in different calls of MPI's, which neither can leave. A rank that waits for long to
agree tells the next rank, and some such rank's next is one that took the call for small.
"""

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._mpi.table cimport abort_job


cdef void abort_if_it_was_small(Channel *channel, int rank, CallSize call) noexcept nogil:
    cdef CallSize own = read_record(&channel.small_calls[<size_t>call.number % RECENT_CALLS])
    if own.number == 0 or own.number != call.number:
        return
    log(
        LOG_ERROR,
        "the ranks' counts must match in a collective, but rank %d passed %lld bytes and rank %d "
        "passed %lld; neither can go on", channel.rank, <long long>own.size, rank,
        <long long>call.size,
    )
    abort_job(channel.private_comm)
