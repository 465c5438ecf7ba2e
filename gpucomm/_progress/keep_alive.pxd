from gpucomm._progress.operation cimport Operation


# Queues a finished operation's owner for release. Needs no GIL, and uses `operation.next`.
cdef void disown(Operation *operation) noexcept nogil
cdef void drop_finished_owners() noexcept

# The queue is dear. So whoever holds the operation's Pending, and the GIL, may take on the release,
# and must then call `settle_owner`. That releases the owner if the operation has finished. Else it
# leaves that to the queue again. A collective's owner can refer to its Pending, and so its settling
# must never be left to the Pending's destructor.
cdef void take_on_owner(Operation *operation) noexcept
cdef void settle_owner(Operation *operation) noexcept
