"""On a node, no call on a stream communicator waits for a GPU, and its work is ordered even so."""

import gc
import weakref

import numpy as np
import pytest

import gpucomm
from tests.stream_comms.queued import NO_DELAY, SIZES, STALE, Queue
from tests.support import cuda
from tests.support.exporters import export
from tests.support.messages import KIB, MIB, eventually, held, routes_used, unintercepted

pytestmark = pytest.mark.needs("one node")


def exchanges(queue, sent, received):
    """Each way to send to the right and receive from the left."""
    from mpi4py import MPI

    comm, left, right = queue.comm, queue.left, queue.right
    persistent = [comm.Recv_init(received, left), comm.Send_init(sent, right)]

    def start(send=comm.Isend):
        return [comm.Irecv(received, left), send(sent, right)]

    def blocking():
        request = comm.Irecv(received, left)
        comm.Send(sent, right)
        request.Wait(MPI.Status())

    def probed():
        request = comm.Isend(sent, right)
        comm.Mprobe(left).Recv(received)
        request.Wait()

    def until_none_is_left(complete):
        requests = start()
        while any(requests):
            complete(requests)

    def restart():
        MPI.Prequest.Startall(persistent)
        MPI.Request.Waitall(persistent)

    def by_status():
        requests = start()
        eventually(lambda: all([request.Get_status() for request in requests]))
        MPI.Request.Waitall(requests, [])

    yield lambda: comm.Sendrecv(sent, right, 0, received, left)
    yield lambda: comm.Isendrecv(sent, right, 0, received, left).Wait()
    yield lambda: MPI.Request.Waitall(start())
    yield lambda: MPI.Request.Waitall(start(comm.Issend))
    yield from (blocking, probed, restart, restart, by_status)
    for name in ("Waitany", "Waitsome", "Testany", "Testsome", "Testall"):
        yield lambda name=name: until_none_is_left(getattr(MPI.Request, name))
    yield lambda: until_none_is_left(lambda requests: [each.Test() for each in requests])
    for request in persistent:
        request.Free()


@pytest.mark.compact
@pytest.mark.mpi(ranks=3)
@pytest.mark.parametrize(("kind", "step"), [("device", 1), ("device", 2), ("pool", 1), ("vmm", 1)])
def test_messages_return_while_every_stream_is_held(comm, kind, step):
    cuda.use_device(comm.rank % cuda.device_count())
    with Queue(comm) as queue:
        for size in SIZES:
            sent, received = queue.array(size, kind, step), queue.array(size, kind, step)
            if kind == "vmm":  # whose first use waits for the device
                queue.comm.Sendrecv(sent, queue.right, 0, received, queue.left)
            gpucomm.reset_stats()
            with queue.ahead():
                for number, exchange in enumerate(exchanges(queue, sent, received)):
                    queue.fill(sent, 10 * number + queue.rank)
                    exchange()
                    queue.fill(sent, STALE)
                    queue.expect(received, 10 * number + queue.left)
            assert set(routes_used()) == {"ipc"}


@pytest.mark.mpi(ranks=2)
@pytest.mark.parametrize("step", [1, 2])
def test_a_buffer_is_replaced_and_sent_to_its_own_rank(comm, step):
    with Queue(comm) as queue:
        for size in SIZES:
            both, other = queue.array(size, step=step), queue.array(size, step=step)
            with queue.ahead():
                for number in range(8):
                    queue.fill(both, 2 * number + queue.rank)
                    queue.comm.Sendrecv_replace(both, queue.right, 0, queue.left)
                    queue.comm.Sendrecv(both, queue.rank, 0, other, queue.rank)
                    queue.fill(both, STALE)
                    queue.expect(other, 2 * number + queue.left)


def collectives(queue, one, other, many, more):
    """Names, arguments and what each leaves, where every input holds its rank plus one."""
    from mpi4py import MPI

    ranks = [rank + 1 for rank in range(queue.size)]
    root, own = queue.size - 1, queue.rank + 1
    is_root, counts = queue.rank == root, [one.span // one.step] * queue.size
    yield "Allreduce", (one, other), other, [sum(ranks)]
    yield "Allreduce", (MPI.IN_PLACE, one), one, [sum(ranks)]
    yield "Reduce", (one, other, MPI.MAX, root), *((other, [root + 1]) if is_root else (one, [own]))
    yield "Reduce_scatter_block", (many, other), other, [sum(ranks)]
    yield "Bcast", (one, root), one, [root + 1]
    yield "Allgather", (one, more), more, ranks
    yield "Allgatherv", (one, [more, counts]), more, ranks
    yield "Alltoall", (many, more), more, ranks
    yield "Alltoall", (MPI.IN_PLACE, many), many, ranks
    yield "Gather", (one, more, root), *((more, ranks) if is_root else (one, [own]))
    yield "Scatter", (many, other, root), other, [root + 1]


def call_in_form(comm, name, form, arguments):
    if form == "blocking":
        getattr(comm, name)(*arguments)
    elif form == "nonblocking":
        getattr(comm, f"I{name.lower()}")(*arguments).Wait()
    else:
        request = getattr(comm, f"{name}_init")(*arguments)
        request.Start()
        request.Wait()
        request.Free()


@pytest.mark.compact
@pytest.mark.parametrize(("kind", "step"), [("device", 1), ("device", 2), ("pool", 1)])
@pytest.mark.parametrize(
    "gpus",
    [
        pytest.param(1, marks=pytest.mark.mpi(ranks=1)),
        pytest.param(1, marks=pytest.mark.mpi(ranks=2)),
        pytest.param(3, marks=pytest.mark.mpi(ranks=3)),
    ],
)
def test_collectives_return_while_every_stream_is_held(comm, gpus, kind, step):
    cuda.use_device(comm.rank % min(gpus, cuda.device_count()))
    with Queue(comm) as queue:
        for size in (*SIZES[:2], MIB // step // comm.size):
            arrays = [queue.array(n * size, kind, step) for n in (1, 1, comm.size, comm.size)]
            gpucomm.reset_stats()
            calls = 0
            with queue.ahead():
                for form in ("blocking", "nonblocking", "persistent"):
                    for name, arguments, result, blocks in collectives(queue, *arrays):
                        for source in arrays[::2]:
                            queue.fill(source, queue.rank + 1)
                        call_in_form(queue.comm, name, form, arguments)
                        queue.expect(result, *blocks)
                        for source in arrays[::2]:
                            queue.fill(source, STALE)
                        calls += 1
            assert gpucomm.stats()["collectives"]["direct"] == calls


@pytest.mark.mpi(ranks=3, env={"GPUCOMM_SEGMENT_SIZE": "64K"})
def test_a_long_strided_vector_is_reduced_in_portions(comm):
    with Queue(comm) as queue:
        sent, received = queue.array(MIB, step=2), queue.array(MIB, step=2)
        with queue.ahead():
            queue.fill(sent, queue.rank + 1)
            queue.comm.Allreduce(sent, received)
            queue.expect(received, 6)


@pytest.mark.mpi(ranks=3)
@pytest.mark.parametrize("step", [1, 2])
def test_it_keeps_a_topology_whose_collectives_are_queued_too(comm, step):
    from mpi4py import MPI

    grid = comm.Create_cart([comm.size], periods=[True])
    with Queue(grid) as queue:
        assert isinstance(queue.comm, MPI.Cartcomm)
        assert queue.comm.Shift(0, 1) == (queue.left, queue.right)
        for size in SIZES:
            sent, received = queue.array(2 * size, step=step), queue.array(2 * size, step=step)
            with queue.ahead():
                for number, form in enumerate(("blocking", "nonblocking", "persistent")):
                    queue.fill(sent, 10 * number + queue.rank)
                    call_in_form(queue.comm, "Neighbor_alltoall", form, (sent, received))
                    queue.fill(sent, STALE)
                    queue.expect(received, 10 * number + queue.left, 10 * number + queue.right)
    grid.Free()


def solver_step(queue, edge, halo, total):
    from mpi4py import MPI

    comm = queue.comm
    MPI.Request.Waitall([comm.Irecv(halo, queue.left), comm.Isend(edge, queue.right)])
    comm.Allreduce(MPI.IN_PLACE, total)


@pytest.mark.mpi
@pytest.mark.parametrize("size", SIZES[:2])
def test_a_hundred_solver_steps_queue_up(comm, size):
    with Queue(comm) as queue:
        edge, halo, total = queue.array(size), queue.array(size), queue.array(8)
        with queue.ahead():
            for step in range(100):
                queue.fill(edge, 2 * step + queue.rank)
                queue.fill(total, step)
                solver_step(queue, edge, halo, total)
                queue.expect(halo, 2 * step + queue.left)
                queue.expect(total, 2 * step)


@pytest.mark.mpi(env=NO_DELAY, timeout=120)
@pytest.mark.emulator  # a real driver holds the host back once its own queue is full
@pytest.mark.parametrize("size", [8, 70_000])
@pytest.mark.needs("a progress thread")
def test_more_messages_at_once_than_there_are_interprocess_events(comm, size):
    from mpi4py import MPI

    with Queue(comm) as queue:
        array = queue.array(size)
        with queue.ahead():
            queue.fill(array, 1 + queue.rank)
            start = queue.comm.Irecv if queue.rank else queue.comm.Isend
            requests = [start(array, queue.left) for _ in range(1500)]
            MPI.Request.Waitall(requests)
            queue.expect(array, 1)
        assert not gpucomm.stats()["fallbacks"]


@pytest.mark.mpi(env=NO_DELAY, fresh=True)
def test_a_ring_that_larger_sends_have_divided_serves_smaller_ones(comm):
    with Queue(comm) as queue:
        large, small = queue.array(64 * KIB), queue.array(8)
        call = queue.comm.Recv if queue.rank else queue.comm.Send
        for _ in range(0 if queue.rank else 256):
            call(large, queue.left, 1)
        comm.Barrier()
        for _ in range(255 if queue.rank else 0):
            call(large, queue.left, 1)
        queue.stream.synchronize()
        queue.comm.Ssend(small, 1, 3) if queue.rank == 0 else call(small, 0, 3)  # after the slots
        with queue.ahead():
            queue.fill(small, 1 + queue.rank)
            call(small, queue.left, 2)
            queue.expect(small, 1)
        if queue.rank:
            call(large, queue.left, 1)


def holdings():
    from tests.faults.sweep import active_operations

    counters, stats = cuda.counters(), gpucomm.stats()
    held = {name: counters[name] for name in ("events", "streams", "device_bytes", "open_mappings")}
    return held | {"operations": active_operations().value, "scratch": stats["scratch"]["growths"]}


@pytest.mark.emulator  # a real driver holds the host back once its own queue is full
@pytest.mark.mpi(env=NO_DELAY, timeout=240)
def test_ten_thousand_steps_ahead_hold_no_more_than_a_thousand(comm):
    with Queue(comm) as queue:
        small = [queue.array(8) for _ in range(3)]
        large = [queue.array(65 * KIB, step=2) for _ in range(2)]
        seen = []
        with queue.stream.hold(200) as latch:
            for step in range(10_000):
                solver_step(queue, *small)
                if step % 10 == 0:
                    queue.comm.Sendrecv(large[0], queue.right, 0, large[1], queue.left)
                if step in (1000, 9999):
                    unintercepted(comm).Barrier()
                    seen.append(holdings() | {"objects": len(gc.get_objects())})
            unintercepted(comm).Barrier()
            assert not latch.timed_out
        early, late = seen
        assert late["events"] < 200
        assert late["operations"] < 10
        assert late["objects"] < early["objects"] + 100
        for name in ("device_bytes", "open_mappings", "scratch"):
            assert late[name] == early[name], name
        assert late["streams"] <= early["streams"] + 4


@pytest.mark.mpi
def test_arrays_are_kept_until_the_stream_has_passed(comm):
    with Queue(comm) as queue:
        memory = [queue.array(MIB) for _ in range(4)]
        with queue.ahead():
            arrays = [export("cai", each.start, MIB, "u1") for each in memory]
            queue.comm.Sendrecv(arrays[0], queue.right, 0, arrays[1], queue.left)
            queue.comm.Iallreduce(gpucomm.bundle([arrays[2]]), arrays[3]).Wait()
            references = [weakref.ref(each) for each in arrays]
            del arrays
            gc.collect()
            assert all(reference() is not None for reference in references)
        eventually(lambda: all(reference() is None for reference in references))


@pytest.mark.mpi(ranks=1, env=NO_DELAY)
def test_a_loop_over_ever_new_arrays_waits_before_it_holds_too_many(comm):
    with Queue(comm) as queue:
        memory, references = queue.array(9000), []
        queue.stream.delay(1)
        for offset in range(9000):
            references.append(weakref.ref(array := export("cai", memory.start + offset, 1, "u1")))
            queue.comm.Bcast(array)
            if offset % 500 == 0:
                assert sum(reference() is not None for reference in references) < 2 * 4100
        assert sum(reference() is not None for reference in references) < 2 * 4100


@pytest.mark.mpi
@pytest.mark.parametrize("size", SIZES)
def test_work_between_a_start_and_its_wait_does_not_hold_the_transfer_up(comm, size):
    from mpi4py import MPI

    with Queue(comm) as queue:
        sent, received, total = (queue.array(size) for _ in range(3))
        queue.stream.delay(0.01)
        queue.fill(sent, 1 + queue.rank)
        requests = [
            queue.comm.Irecv(received, queue.left),
            queue.comm.Isend(sent, queue.right),
            queue.comm.Iallreduce(sent, total),
        ]
        with held(queue.stream):
            MPI.Request.Waitall(requests)
            eventually(lambda: (cuda.read(received.start, size) == 1 + queue.left).all())
            eventually(lambda: (cuda.read(total.start, size) == 3).all())
            unintercepted(comm).Barrier()


@pytest.mark.mpi(ranks=3)
@pytest.mark.needs("a progress thread")
def test_one_peers_held_stream_holds_up_nothing_else(comm):
    with Queue(comm) as queue, Queue(comm) as other:
        late, prompt, total = (queue.array(MIB) for _ in range(3))
        with held(queue.stream if queue.rank == 2 else cuda.Stream()):
            if queue.rank == 0:
                request = queue.comm.Irecv(late, 2)
                unintercepted(comm).Barrier()
                queue.comm.Recv(prompt, 1)
                queue.expect(prompt, 1)
                queue.check()
            else:
                queue.fill(late, queue.rank)
                if queue.rank == 2:
                    queue.comm.Send(late, 0)
                unintercepted(comm).Barrier()
                if queue.rank == 1:
                    queue.comm.Send(late, 0)
            other.fill(total, 5)
            other.comm.Bcast(total, 2)
            other.expect(total, 5)
            other.check()
            unintercepted(comm).Barrier()
        if queue.rank == 0:
            request.Wait()
            queue.expect(late, 2)


@pytest.mark.mpi
@pytest.mark.parametrize("size", SIZES)
def test_a_wait_in_c_waits_for_the_data(comm, size):
    from gpucomm._mpi import originals

    with Queue(comm) as queue:
        sent, received, total = (queue.array(size) for _ in range(3))
        queue.stream.delay(0.05)
        queue.fill(sent, 1 + queue.rank)
        request = queue.comm.Iallreduce(sent, total)
        requests = [queue.comm.Irecv(received, queue.left), queue.comm.Isend(sent, queue.right)]
        originals.Request.Waitall([request, *requests])
        cuda.write(sent.start, np.zeros(size, np.uint8))
        assert (cuda.read(received.start, size) == 1 + queue.left).all()
        assert (cuda.read(total.start, size) == 3).all()


@pytest.mark.mpi
@pytest.mark.parametrize("stream", [cuda.legacy_stream, cuda.per_thread_stream])
def test_default_streams_and_views(comm, stream):
    cuda.use_device(0)
    with Queue(comm, stream()) as queue, Queue(comm) as other:
        sent, received = queue.array(MIB), queue.array(MIB)
        for view, ordered in (
            (queue.comm, queue),
            (queue.comm.nosync(), queue),
            (queue.comm.on_stream(other.stream.handle), other),
        ):
            with ordered.ahead():
                ordered.fill(sent, 1 + queue.rank)
                view.Sendrecv(sent, queue.right, 0, received, queue.left)
                view.Allreduce(received, sent)
                ordered.expect(sent, 3)
