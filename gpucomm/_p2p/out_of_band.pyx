"""Sends the arrays of an object, and asks for them. Their receiver learns of them from the pickle,
and would wait for ever for one whose send has failed; an empty message therefore goes in its place.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from gpucomm._base.log cimport LOG_ERROR, log
from gpucomm._base.threads cimport assert_held, atomic_add, atomic_load
from gpucomm._memory.api cimport capacity_for
from gpucomm._mpi.table cimport SYNCHRONOUS, Handle, Status, mpi, post_send, tag_of
from gpucomm._p2p.arguments cimport Arguments
from gpucomm._p2p.calls cimport start_call
from gpucomm._p2p.receive cimport post_prepared_receive, prepare_discarding_receive
from gpucomm._progress.api cimport (
    CONTROL_FETCH, FINISHED, MOVED, WAITING, Control, Peer, Progress, advance_now, fail_mpi,
    has_failed, is_out_of_band_tag, mark_recent, new_operation, notify, out_of_band_tag,
    poll_every_pass, progress_lock, release_operation, request_is_over, run_as_pass,
    set_control_handler, start_listening, stop_listening, submit, submit_later,
    wake_progress_thread,
)

from gpucomm._base import settings

cdef enum:
    LEAST_COST = 16 << 10  # so that tiny arrays cannot pile up on the host

cdef int64_t scratch_limit = settings.SCRATCH_LIMIT
cdef int64_t unfetched_bytes = 0  # atomic


cdef struct OutOfBandSend:
    Operation operation
    Credit credit
    int64_t cost
    Handle stand_in


cdef struct Asking:
    Communicator *comm
    int source
    int first
    int count


cdef void ignore(Operation *_operation, const Control *_control) noexcept nogil:
    pass


cdef Progress begin(Operation *operation) noexcept nogil:
    cdef OutOfBandSend *outgoing = <OutOfBandSend *>operation
    add_credit(&outgoing.credit)
    operation.advance, operation.on_control = await_send, ignore
    if start_listening(operation) < 0:
        outgoing.credit.is_granted = True
    return FINISHED if await_send(operation) == FINISHED else MOVED


cdef Progress await_send(Operation *operation) noexcept nogil:
    cdef OutOfBandSend *outgoing = <OutOfBandSend *>operation
    cdef Operation *send = outgoing.credit.send
    if not atomic_load(&send.finished):
        return MOVED if grant_if_room(&outgoing.credit) else WAITING
    cdef bint was_sent = send.was_sent or not has_failed(send)
    operation.failure, operation.parts[0] = send.failure, NULL
    stop_listening(operation)
    remove_credit(&outgoing.credit)
    release_operation(send)
    atomic_add(&unfetched_bytes, -outgoing.cost)
    if was_sent:
        return FINISHED
    cdef int code = post_send(
        SYNCHRONOUS, NULL, 0, mpi.byte, outgoing.credit.peer, outgoing.credit.tag,
        operation.comm.private_comm, &outgoing.stand_in,
    )
    if code != 0:
        fail_mpi(operation, code)
        return FINISHED
    operation.advance = await_stand_in
    return MOVED


cdef Progress await_stand_in(Operation *operation) noexcept nogil:
    cdef Handle *request = &(<OutOfBandSend *>operation).stand_in
    return FINISHED if request_is_over(operation, request, &operation.status) else WAITING


cdef inline int64_t cost_of(size_t size) noexcept:
    return max(capacity_for(size), <size_t>LEAST_COST)


def has_room_for_snapshots(sizes: list[int]) -> bool:
    """Whether copies of these sizes, and those that are not fetched yet, are within the limit."""
    return atomic_load(&unfetched_bytes) + sum([cost_of(size) for size in sizes]) <= scratch_limit


cdef Pending start_out_of_band(Call *call, Message message, size_t size):
    cdef Pending whole = Pending.__new__(Pending)
    whole.operation = new_operation(sizeof(OutOfBandSend), begin, call.args.comm)
    if whole.operation == NULL:
        raise MemoryError
    cdef OutOfBandSend *outgoing = <OutOfBandSend *>whole.operation
    call.args.may_post = &outgoing.credit.is_granted
    cdef Pending send = start_call(None, call, message, NULL, None)
    outgoing.credit.holder, outgoing.credit.send = &outgoing.operation, send.operation
    outgoing.credit.peer, outgoing.credit.tag = call.args.peer, call.args.tag
    atomic_add(&send.operation.references, 1)
    outgoing.cost = cost_of(size)
    atomic_add(&unfetched_bytes, outgoing.cost)
    outgoing.operation.parts[0], outgoing.operation.polls_lazily = send.operation, True
    with nogil:
        submit(&outgoing.operation)
        advance_now(send.operation)
        wake_progress_thread()
    return whole


cdef void send_fetch_control(void *argument) noexcept nogil:
    cdef Asking *it = <Asking *>argument
    notify(it.comm, it.source, CONTROL_FETCH, 0, it.first, it.count)


cdef void ask_for_out_of_band(Communicator *comm, int source, int first, int count) noexcept:
    cdef Asking asking = Asking(comm, source, first, count)
    with nogil:
        run_as_pass(send_fetch_control, &asking)
        wake_progress_thread()


# Keeps all but a few of the out-of-band buffers for a peer out of MPI until that peer asks for
# them.
#
# A network may buffer only so many unexpected messages, libfabric's tcp provider 64, and then
# delivers nothing more from that sender. An object's pickle would be stuck behind its own arrays.

cdef enum:
    EAGER_BUFFERS = 8
    MOST_ASKED = 1024
    BUCKETS = 1 << 14

cdef Credit *buckets[BUCKETS]


cdef inline Credit **bucket_of(int peer, int tag) noexcept nogil:
    return &buckets[(<unsigned>tag // 2 + 1031 * <unsigned>peer) % BUCKETS]


cdef void add_credit(Credit *credit) noexcept nogil:
    assert_held(&progress_lock)
    cdef Credit **bucket = bucket_of(credit.peer, credit.tag)
    credit.next, bucket[0] = bucket[0], credit


cdef void remove_credit(Credit *credit) noexcept nogil:
    assert_held(&progress_lock)
    cdef Credit **link = bucket_of(credit.peer, credit.tag)
    while link[0] != credit:
        link = &link[0].next
    link[0] = credit.next
    credit.holder.comm.peers[credit.peer].eager_out_of_band -= credit.is_eager


cdef bint grant_if_room(Credit *credit) noexcept nogil:
    """True if that has granted it."""
    assert_held(&progress_lock)
    cdef Peer *peer = &credit.holder.comm.peers[credit.peer]
    if credit.is_granted or peer.eager_out_of_band == EAGER_BUFFERS:
        return False
    peer.eager_out_of_band += 1
    credit.is_granted = credit.is_eager = True
    mark_recent(credit.send)
    return True


cdef void grant_asked(
    Communicator *comm, int peer, const Control *fetch,
) noexcept nogil:
    cdef Credit *credit
    cdef int tag, index
    for index in range(min(fetch.extra, <int64_t>MOST_ASKED)):
        tag = out_of_band_tag((fetch.number & 0x7fffffff) + index)
        credit = bucket_of(peer, tag)[0]
        while credit != NULL:
            if credit.holder.comm == comm and credit.peer == peer and credit.tag == tag:
                credit.is_granted = True
                poll_every_pass(credit.send)
                poll_every_pass(credit.holder)
            credit = credit.next


set_control_handler(CONTROL_FETCH, grant_asked)


# Takes the arrays of objects that nobody will unpickle, so that their senders can free them.

cdef struct Discard:
    Operation operation
    int source
    int sequence_number


cdef int post_discard(Communicator *comm, int source, int tag) noexcept nogil:
    cdef Arguments args
    memset(&args, 0, sizeof(Arguments))
    args.comm, args.mpi_comm, args.peer, args.tag = comm, comm.private_comm, source, tag
    args.buffer.datatype = mpi.byte
    cdef Operation *receive = prepare_discarding_receive(&args)
    if receive == NULL:
        return -1
    if not has_failed(receive):
        post_prepared_receive(receive, NULL)
    cdef bint is_posted = not has_failed(receive)
    receive.polls_lazily = True
    submit_later(receive)
    release_operation(receive)
    return 0 if is_posted else -1


cdef Progress begin_discarding(Operation *operation) noexcept nogil:
    cdef Discard *it = <Discard *>operation
    if post_discard(operation.comm, it.source, out_of_band_tag(it.sequence_number)) == 0:
        notify(operation.comm, it.source, CONTROL_FETCH, 0, it.sequence_number, 1)
    atomic_add(&operation.comm.queued_discards, -1)
    return FINISHED


cdef void discard_later(Communicator *comm, int source, int sequence_number) noexcept nogil:
    # A destructor may run after Finalize, so only the engine calls MPI.
    cdef Operation *operation = new_operation(sizeof(Discard), begin_discarding, comm)
    if operation == NULL:
        log(LOG_ERROR, "out of host memory: rank %d keeps a copy of an object's array", source)
        return
    (<Discard *>operation).source, (<Discard *>operation).sequence_number = source, sequence_number
    atomic_add(&comm.queued_discards, 1)
    submit_later(operation)
    release_operation(operation)
    wake_progress_thread()


cdef void discard_out_of_band_from(Communicator *comm, int source) noexcept nogil:
    assert_held(&progress_lock)
    # Any other message at the head of the queue has a receive to come, and the next look gets past.
    cdef Status status
    cdef int arrived = 0
    while mpi.iprobe(source, mpi.any_tag, comm.private_comm, &arrived, &status) == 0 and arrived:
        if not is_out_of_band_tag(tag_of(&status)[0]):
            break
        if post_discard(comm, source, tag_of(&status)[0]) < 0:
            break
