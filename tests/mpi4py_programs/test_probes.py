"""Probes and matched messages: true counts, in MPI's order."""

import itertools

import pytest

import gpucomm
from tests.mpi4py_programs.checks import KINDS, mpi_error, summary
from tests.support.messages import INLINE, MIB, NO_OVERRUN, RTS_SIZE, Buffer, eventually

SIZES = (0, RTS_SIZE - 1, RTS_SIZE, RTS_SIZE + 1, INLINE, INLINE + 1, MIB)


def until_found(probe, *arguments):
    while not (found := probe(*arguments)):
        pass
    return found


@pytest.mark.mpi
def test_every_probe_gives_the_true_count(comm):
    from mpi4py import MPI

    peer, probed, final = 1 - comm.rank, MPI.Status(), MPI.Status()
    probes = [comm.Probe, comm.Iprobe, comm.Mprobe, comm.Improbe]
    probes += [
        lambda *a: gpucomm.Message.Probe(comm, *a),
        lambda *a: gpucomm.Message.Iprobe(comm, *a),
    ]
    assert (comm.Iprobe(), comm.Improbe()) == (False, None)
    comm.Barrier()
    for size, source_kind in itertools.product(SIZES, KINDS):
        sent = Buffer(size, source_kind, seed=1)
        for tag, (probe, target_kind) in enumerate(itertools.product(probes, KINDS)):
            request = comm.Isend(sent.array, peer, tag)
            wanted = (peer, tag) if tag % 3 else (MPI.ANY_SOURCE, MPI.ANY_TAG)
            found = until_found(probe, *wanted, probed)
            received = Buffer(probed.Get_count(MPI.BYTE), target_kind)
            if found is True:
                assert comm.Iprobe(*wanted), "a probe took the message"
                comm.Recv(received.array, *wanted, final)
            else:
                assert isinstance(found, MPI.Message)
                assert found != MPI.MESSAGE_NULL and found != MPI.MESSAGE_NO_PROC
                assert not comm.Iprobe(peer, tag)
                if tag % 4 in (0, 3):
                    found.Recv(received.array, final)
                else:
                    MPI.Request.Wait(found.Irecv(received.array), final)
                assert not found and found == MPI.MESSAGE_NULL
            assert summary(probed) == summary(final) == (peer, tag, size)
            received.check_seed(1)
            received.free()
            request.Wait()


@pytest.mark.mpi
def test_probing_a_later_message_keeps_the_order(comm):
    from mpi4py import MPI

    peer, status = 1 - comm.rank, MPI.Status()
    queue = [(8, "host"), (MIB, "device"), (RTS_SIZE, "host"), (9, "device"), (MIB + 1, "host")]
    queue += [(RTS_SIZE, "device"), (INLINE + 1, "device"), (10, "host")]
    sent = [Buffer(size, kind, seed=tag) for tag, (size, kind) in enumerate(queue)]

    def by_persistent_request(array, source, tag, status):
        request = comm.Recv_init(array, source, tag)
        request.Start()
        request.Wait(status)
        request.Free()

    receivers = itertools.cycle(
        [
            comm.Recv,
            by_persistent_request,
            lambda array, source, tag, status: comm.Irecv(array, source, tag).Wait(status),
            lambda array, source, tag, status: comm.Mprobe(source, tag).Recv(array, status),
            lambda array, *rest: comm.Sendrecv(None, MPI.PROC_NULL, 0, array, *rest),
        ]
    )
    for probed, kind, takes in itertools.product(range(len(sent)), KINDS, (False, True)):
        requests = [comm.Isend(buffer.array, peer, tag) for tag, buffer in enumerate(sent)]
        message = (comm.Mprobe if takes else comm.Probe)(peer, probed, status)
        assert summary(status) == (peer, probed, sent[probed].size)
        order = [tag for tag in range(len(sent)) if not (takes and tag == probed)]
        for tag in [*order, probed] if takes else order:
            received = Buffer(sent[tag].size, kind)
            if takes and tag == probed:
                message.Recv(received.array, status)
            else:
                next(receivers)(received.array, MPI.ANY_SOURCE, MPI.ANY_TAG, status)
            assert summary(status) == (peer, tag, received.size)
            received.check_seed(tag)
            received.free()
        MPI.Request.Waitall(requests)
        comm.Barrier()


@pytest.mark.mpi(env=NO_OVERRUN, fresh=True)
def test_matched_messages_at_the_edges(comm):
    from mpi4py import MPI

    peer, status = 1 - comm.rank, MPI.Status()
    for probe in (comm.Mprobe, comm.Improbe):
        message, untouched = probe(MPI.PROC_NULL, status=status), Buffer(8)
        assert message == MPI.MESSAGE_NO_PROC
        assert summary(status) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)
        message.Recv(untouched.array, status)
        assert summary(status) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)
        assert not message
        untouched.check([])
    assert comm.Probe(MPI.PROC_NULL) and comm.Iprobe(MPI.PROC_NULL)

    for size in (100, RTS_SIZE, MIB):
        requests = [comm.Isend(Buffer(size, seed=1).array, peer) for _ in range(2)]
        message, received = comm.Mprobe(peer), Buffer(size)
        with pytest.raises(gpucomm.BufferAccessError):
            message.Recv(b"read-only")
        message.Recv(received.array)
        received.check_seed(1)
        with mpi_error(MPI.ERR_TRUNCATE):
            comm.Mprobe(peer).Recv(Buffer(size - 1).array)
        MPI.Request.Waitall(requests)

    # A matched message outlives its communicator.
    made = comm.Dup()
    requests = [made.Isend(Buffer(size, seed=2).array, peer) for size in (100, MIB)]
    messages = {size: made.Mprobe(peer) for size in (100, MIB)}
    made.Free()
    for size, message in messages.items():
        received = Buffer(size)
        message.Recv(received.array)
        received.check_seed(2)
    MPI.Request.Waitall(requests)
    eventually(lambda: gpucomm.stats()["communicators"] == {"open": 1, "closing": 0})
