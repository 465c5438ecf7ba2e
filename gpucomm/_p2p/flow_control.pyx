"""Keeps all but a few of the attachments for a peer out of MPI until that peer asks for them.

A network may buffer only so many unexpected messages, libfabric's tcp provider 64, and then
delivers nothing more from that sender. An object's pickle would be stuck behind its own arrays.
"""

from gpucomm._progress.active_queue cimport keep_in_view, make_urgent
from gpucomm._progress.communicator cimport Peer, attachment_tag

cdef enum:
    EAGER_ATTACHMENTS = 8
    MOST_ASKED = 1024
    BUCKETS = 1 << 14

cdef Credit *buckets[BUCKETS]


cdef inline Credit **bucket_of(int peer, int tag) noexcept nogil:
    return &buckets[(<unsigned>tag // 2 + 1031 * <unsigned>peer) % BUCKETS]


cdef void add_credit(Credit *credit) noexcept nogil:
    cdef Credit **bucket = bucket_of(credit.peer, credit.tag)
    credit.next, bucket[0] = bucket[0], credit


cdef void remove_credit(Credit *credit) noexcept nogil:
    cdef Credit **link = bucket_of(credit.peer, credit.tag)
    while link[0] != credit:
        link = &link[0].next
    link[0] = credit.next
    credit.holder.channel.peers[credit.peer].eager_attachments -= credit.is_eager


cdef bint grant_if_room(Credit *credit) noexcept nogil:
    cdef Peer *peer = &credit.holder.channel.peers[credit.peer]
    if credit.is_granted or peer.eager_attachments == EAGER_ATTACHMENTS:
        return False
    peer.eager_attachments += 1
    credit.is_granted = credit.is_eager = True
    keep_in_view(credit.send)
    return True


cdef void grant_asked(Channel *channel, int peer, int64_t ticket, int64_t count) noexcept nogil:
    cdef Credit *credit
    cdef int tag, index
    for index in range(min(count, <int64_t>MOST_ASKED)):
        tag = attachment_tag((ticket & 0x7fffffff) + index)
        credit = bucket_of(peer, tag)[0]
        while credit != NULL:
            if credit.holder.channel == channel and credit.peer == peer and credit.tag == tag:
                credit.is_granted = True
                make_urgent(credit.send)
                make_urgent(credit.holder)
            credit = credit.next
