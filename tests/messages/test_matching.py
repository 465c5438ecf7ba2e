"""MPI's rules hold for any mix of host and device ends."""

import itertools
import time

import numpy as np
import pytest

import gpucomm
from tests.support.environment import has
from tests.support.exporters import export
from tests.support.messages import (
    EACH_ROUTE,
    INLINE,
    KIB,
    MIB,
    NO_OVERRUN,
    RTS_SIZE,
    SIZES,
    SMALL_AND_LARGE,
    Buffer,
    pattern,
    routes_used,
    swap,
    truncate,
    unintercepted,
)

ENDS = list(itertools.product(("device", "host"), repeat=2))


def receive(comm, how, *arguments):
    from mpi4py import MPI

    status = MPI.Status()
    if how == "blocking":
        comm.Recv(*arguments, status=status)
    elif how == "Wait":
        comm.Irecv(*arguments).Wait(status)
    else:
        MPI.Request.Waitall([comm.Irecv(*arguments)], [status])
    return status


@pytest.mark.compact
@pytest.mark.mpi
def test_any_ends_wildcards_and_a_larger_receive(comm):
    cases = itertools.product(SIZES, ENDS)
    ways = itertools.cycle(("blocking", "Wait", "Waitall"))
    for tag, ((size, (source_kind, target_kind)), how) in enumerate(zip(cases, ways, strict=False)):
        if comm.rank == 0:
            comm.Send(Buffer(size, source_kind, seed=tag).array, 1, tag)
        else:
            buffer = Buffer(2 * size + 5, target_kind)
            status = receive(comm, how, buffer.array)
            assert (status.source, status.tag, status.count) == (0, tag, size)
            buffer.check(pattern(size, tag))


@pytest.mark.mpi(ranks=3)
def test_any_source_keeps_each_senders_order(comm):
    from mpi4py import MPI

    sizes = [MIB, 8, INLINE + 1, RTS_SIZE, 100]
    if comm.rank:
        buffers = [Buffer(size, seed=comm.rank) for size in sizes]
        MPI.Request.Waitall([comm.Isend(buffer.array, 0) for buffer in buffers])
        return
    buffers = [Buffer(MIB, ("device", "host")[i % 2]) for i in range(2 * len(sizes))]
    statuses = []
    MPI.Request.Waitall([comm.Irecv(buffer.array) for buffer in buffers], statuses)
    for source in (1, 2):
        assert [status.count for status in statuses if status.source == source] == sizes
    for buffer, status in zip(buffers, statuses, strict=True):
        buffer.check(pattern(status.count, status.source))


@pytest.mark.mpi
def test_the_count_reads_back_in_the_messages_datatype(comm):
    from mpi4py import MPI

    for count in (3, 100_000):
        values = np.arange(count, dtype=np.float64)
        if comm.rank == 0:
            comm.Send(gpucomm.to_device(values), 1)
            comm.Send([gpucomm.to_device(values), (count - 2, 1), MPI.DOUBLE], 1)
        else:
            array = gpucomm.to_device(np.zeros(count + 1))
            assert receive(comm, "blocking", array).Get_count(MPI.DOUBLE) == count
            assert (
                receive(comm, "Wait", [array, (count, 1), "d"]).Get_count(MPI.DOUBLE) == count - 2
            )
            assert array.to_numpy().tolist() == [*values, 0]


@pytest.mark.needs("no overruns")
@pytest.mark.compact
@pytest.mark.mpi(env=NO_OVERRUN)
def test_a_message_that_is_too_long_raises_err_truncate(comm):
    from mpi4py import MPI

    cases = [(100, 40), (INLINE, 16), (INLINE, 8000), (MIB, RTS_SIZE), (MIB, MIB - 1), (MIB, 16)]
    for (size, room), (source_kind, target_kind) in itertools.product(cases, ENDS):
        if (size, room, source_kind, target_kind) == (MIB, 16, "device", "host"):
            continue  # see test_a_receive_that_cannot_answer_fails_the_send
        if size == INLINE and not has("safe truncation"):
            continue
        for how in ("blocking", "Wait"):
            if comm.rank == 0:
                comm.Send(Buffer(size, source_kind, seed=1).array, 1)
                comm.Send(Buffer(500, seed=2).array, 1)
                continue
            short, following = Buffer(room, target_kind), Buffer(500)
            with pytest.raises(MPI.Exception) as caught:
                receive(comm, how, short.array, 0)
            assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
            short.read()
            comm.Recv(following.array, 0)
            following.check_seed(2)


@pytest.mark.needs("no overruns")
@pytest.mark.mpi
def test_an_overlong_host_message_damages_no_other(comm):
    """With Open MPI's overrun left on."""
    from mpi4py import MPI

    if comm.rank == 0:
        comm.Barrier()
        for tag in (0, 1, 3, 4):
            comm.Send(pattern(1000, tag), 1, tag)
        comm.Send(pattern(4 * MIB), 1, 2)
        return
    buffers = [Buffer(1000) for _ in range(5)]
    requests = [comm.Irecv(buffer.array, 0, tag) for tag, buffer in enumerate(buffers)]
    comm.Barrier()
    with pytest.raises(MPI.Exception) as caught:
        requests[2].Wait()
    assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
    MPI.Request.Waitall(requests)
    for tag in (0, 1, 3, 4):
        buffers[tag].check_seed(tag)


@pytest.mark.needs("safe truncation")
@pytest.mark.mpi
def test_a_short_host_receive_fails_the_send_and_does_not_end_the_job(comm):
    from mpi4py import MPI

    def started():
        request = comm.Recv_init(room, 0)
        request.Start()
        return request

    room, gaps = np.zeros(64, np.uint8), MPI.BYTE.Create_vector(16, 1, 2).Commit()
    posts = [
        lambda: comm.Irecv(room, 0),
        lambda: comm.Irecv(room[:0], 0, 0),
        lambda: comm.Irecv([room, 1, gaps], 0),
        lambda: comm.Isendrecv(b"", MPI.PROC_NULL, 0, room, 0),
        lambda: comm.irecv(100, 0),
        started,
    ]
    cases = list(itertools.product(posts, (False, True)))
    if comm.rank == 0:
        sent = Buffer(MIB, seed=1)
        for _ in range(1 + len(cases)):
            with pytest.raises(gpucomm.TransferError, match=r"rank 1 matched.*truncated it"):
                comm.Send(sent.array, 1)
            comm.Barrier()
        comm.Send(sent.array, 1)
        return
    time.sleep(0.1)  # so that it has arrived
    truncate(comm, MPI.ANY_SOURCE)
    comm.Barrier()
    for post, completes_late in cases:
        request = post()
        if completes_late:
            comm.Barrier()
        with pytest.raises(MPI.Exception) as caught:
            request.Wait()
        assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
        request.free()
        room[:] = 0
        del request, caught
        if not completes_late:
            comm.Barrier()
    # A send that is merely unmatched may wait for any time.
    time.sleep(1)
    received = Buffer(MIB)
    comm.Recv(received.array, 0)
    received.check_seed(1)


@pytest.mark.mpi
def test_host_receives_of_derived_types_take_device_messages(comm):
    from mpi4py import MPI

    record = np.dtype([("flag", "i1"), ("value", "f8")], align=True)
    for count in (10, 420, 50_000):
        values = np.arange(count, dtype=np.float64)
        packed = np.zeros(count, [("flag", "i1"), ("value", "f8")])
        packed["flag"], packed["value"] = 7, values
        for make, how in itertools.product((gpucomm.to_device, np.array), ("blocking", "freed")):
            if comm.rank == 0:
                comm.Barrier()
                comm.Send(make(values), 1)
                comm.Send(make(packed.view(np.uint8)), 1)
                continue
            strided, records = np.full(2 * count + 8, -1.0), np.zeros(count + 1, record)
            column = MPI.DOUBLE.Create_vector(count + 4, 1, 2).Commit()
            struct = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.INT8_T, MPI.DOUBLE]).Commit()
            specs = ([strided, 1, column], [records, count + 1, struct])
            if how == "blocking":
                comm.Barrier()
                for spec in specs:
                    comm.Recv(spec, 0)
            else:
                requests = [comm.Irecv(spec, 0) for spec in specs]
                column.Free()
                struct.Free()
                comm.Barrier()
                MPI.Request.Waitall(requests)
            assert strided[::2].tolist() == [*values, -1, -1, -1, -1]
            assert (strided[1::2] == -1).all()
            assert records.tolist() == [*packed.tolist(), (0, 0)]


@pytest.mark.mpi
def test_odd_but_legal_arrays_arrive_whole(comm):
    from mpi4py import MPI

    def arrays(buffer):
        address = buffer.address
        return [
            (export("cai", 0, (0, 3), np.float64), 0),
            (export("dlpack", address, (), np.float64), 8),
            (export("cai", address, (1, 6, 1), np.float64, strides=(999, 8, -3)), 48),
            (export("dlpack", address, (2, 3), np.float64, strides=(8, 16)), 48),
        ]

    sent, received = Buffer(48, seed=3), Buffer(48)
    status, peer = MPI.Status(), 1 - comm.rank
    for (source, size), (target, _) in zip(arrays(sent), arrays(received), strict=True):
        received.write(Buffer(48, "host").array)
        comm.Sendrecv(source, peer, 0, target, peer, 0, status)
        assert status.count == size
        received.check(pattern(48, 3)[:size])
    routes_used()
    source, target = Buffer(48, "host", seed=4), Buffer(48, "host")
    claims = [export("cai", buffer.address, 48, np.uint8) for buffer in (source, target)]
    comm.Sendrecv(claims[0], peer, 0, claims[1], peer, 0)
    target.check_seed(4)
    assert routes_used() == {"host": 2}


@pytest.mark.mpi(ranks=1)
def test_proc_null(comm):
    from mpi4py import MPI

    buffer, status = Buffer(MIB), MPI.Status()
    comm.Send(buffer.array, MPI.PROC_NULL)
    comm.Isend(buffer.array, MPI.PROC_NULL).Wait()
    comm.Irecv(buffer.array, MPI.PROC_NULL).Wait()
    comm.Isendrecv(buffer.array, MPI.PROC_NULL, 0, buffer.array, MPI.PROC_NULL).Wait()
    comm.Mprobe(MPI.PROC_NULL).Recv(buffer.array)
    comm.Sendrecv(buffer.array, MPI.PROC_NULL, 0, buffer.array, MPI.PROC_NULL, 0, status)
    assert (status.source, status.tag, status.count) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)
    buffer.check([])
    assert routes_used() == {}


@pytest.mark.mpi
def test_host_messages_match_plain_mpi4py(comm):

    mine = comm if comm.rank == 0 else unintercepted(comm)
    for size in SIZES:
        received = Buffer(size, "host")
        swap(mine, Buffer(size, "host", seed=comm.rank), received)
        received.check_seed(1 - comm.rank)
    assert routes_used() == ({"host": 2 * len(SIZES)} if comm.rank == 0 else {})


TINY_POOLS = {"GPUCOMM_PINNED_LIMIT": "64K", "GPUCOMM_BOUNCE_SIZE": "64K"}


@pytest.mark.compact
@pytest.mark.mpi(env=TINY_POOLS)
@pytest.mark.parametrize(
    "env", [{"GPUCOMM_ROUTES": route} for route in ("bounce", "staged")], ids=["bounce", "staged"]
)
def test_many_messages_both_ways_through_tiny_pools(comm, env):
    from mpi4py import MPI

    peer, size = 1 - comm.rank, 100 * KIB + 1
    sent = [Buffer(size, seed=16 * comm.rank + i) for i in range(16)]
    received = [Buffer(size) for _ in sent]
    requests = [comm.Isend(buffer.array, peer) for buffer in sent]
    requests += [comm.Irecv(buffer.array, peer) for buffer in received]
    MPI.Request.Waitall(requests)
    for i, buffer in enumerate(received):
        buffer.check_seed(16 * peer + i)
    assert gpucomm.stats()["pinned"]["bytes"] <= 64 * KIB
    assert routes_used() == {env["GPUCOMM_ROUTES"]: 32}


@pytest.mark.mpi
@pytest.mark.parametrize(
    "env",
    [{"GPUCOMM_ROUTES": "inline,staged", "GPUCOMM_PINNED_LIMIT": limit} for limit in ("1M", "0")],
    ids=["small", "none"],
)
def test_more_unmatched_sends_than_slots(comm, env):
    from mpi4py import MPI

    sizes = [(INLINE, 3 * INLINE)[tag % 2] for tag in range(24)]
    if comm.rank == 0:
        buffers = [Buffer(size, seed=tag) for tag, size in enumerate(sizes)]
        requests = [comm.Isend(buffer.array, 1, tag) for tag, buffer in enumerate(buffers)]
        comm.Barrier()
        MPI.Request.Waitall(requests)
        assert any("pageable" in reason for reason in gpucomm.stats()["fallbacks"])
    else:
        comm.Barrier()
        for tag, size in reversed(list(enumerate(sizes))):
            buffer = Buffer(size)
            comm.Recv(buffer.array, 0, tag)
            buffer.check_seed(tag)
    assert gpucomm.stats()["pinned"]["bytes"] <= (MIB if env["GPUCOMM_PINNED_LIMIT"] == "1M" else 0)


@pytest.mark.compact
@pytest.mark.mpi
@pytest.mark.parametrize("env", EACH_ROUTE)
@pytest.mark.needs("a progress thread")
def test_transfers_progress_while_a_rank_is_elsewhere(comm, env):

    peer = 1 - comm.rank
    for size in SMALL_AND_LARGE:
        sent, received = Buffer(size, seed=comm.rank), Buffer(size)
        request = comm.Irecv(received.array, peer)
        if comm.rank == 0:
            comm.Send(sent.array, peer)
            unintercepted(comm).Barrier()
        else:
            unintercepted(comm).Barrier()
            comm.Isend(sent.array, peer).wait()
        request.wait()
        received.check_seed(peer)

        # Sends waited before receives.
        received = Buffer(size)
        request = comm.Irecv(received.array, peer)
        comm.Isend(sent.array, peer).wait()
        request.wait()
        received.check_seed(peer)
