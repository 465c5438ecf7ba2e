"""The state that a communicator's views and operations share. state.pyx opens and closes it."""

from libc.stdlib cimport free
from libc.string cimport memcpy

from gpucomm._base.threads cimport atomic_add


cdef void keep_late_failure(Channel *channel, const char *text) noexcept nogil:
    if not atomic_load(&channel.has_late_failure):
        memcpy(channel.late_failure, text, TEXT_SIZE)
        atomic_add(&late_failures, 1)
        atomic_store(&channel.has_late_failure, 1)


cdef void release_channel(Channel *channel) noexcept nogil:
    cdef Withdrawal *withdrawal
    cdef Truncation *truncation
    cdef Probed *probed
    cdef Alarm *alarm
    if atomic_add(&channel.references, -1) > 0:
        return
    while channel.withdrawals != NULL:
        withdrawal, channel.withdrawals = channel.withdrawals, channel.withdrawals.next
        free(withdrawal)
    while channel.truncations != NULL:
        truncation, channel.truncations = channel.truncations, channel.truncations.next
        free(truncation)
    while channel.stash != NULL:
        probed, channel.stash = channel.stash, channel.stash.next
        free(probed)
    while channel.alarms != NULL:
        alarm, channel.alarms = channel.alarms, channel.alarms.next
        free(alarm)
    free(channel.team)
    free(channel.peers)
    free(channel)


cdef void set_largest_tag(int tag) noexcept:
    global largest_tag
    largest_tag = tag
