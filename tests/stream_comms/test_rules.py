"""MPI's rules hold on a stream communicator. Where the host must wait, the result is the same."""

import concurrent.futures

import numpy as np
import pytest

import gpucomm
from tests.stream_comms.queued import NO_DELAY, SIZES, STALE, Queue
from tests.stream_comms.test_running_ahead import call_in_form, collectives, exchanges
from tests.support import cuda
from tests.support.environment import TWO_NODES, has
from tests.support.exporters import export
from tests.support.messages import KIB, MIB, NO_OVERRUN, RTS_SIZE, Buffer, held, pattern

NOT_SUPPORTED, INVALID_VALUE = 801, 1


@pytest.mark.compact
@pytest.mark.mpi(env={"FI_TCP_MAX_SAVED": "4096"})  # libfabric's tcp stalls at 64 unexpected ones
def test_host_and_device_messages_of_any_size_keep_their_order(comm):
    from mpi4py import MPI

    random = np.random.default_rng(18)
    sizes = random.choice([0, 1, 8, RTS_SIZE - 1, RTS_SIZE, 16 * KIB, 100 * KIB], 80).tolist()
    kinds = random.choice(["host", "device", "pool"], (80, 2)).tolist()
    source = MPI.ANY_SOURCE if has("one node") else 0  # MPICH can lose a message between nodes
    with Queue(comm) as queue:
        buffers = [
            Buffer(size + 5 * comm.rank, kind[comm.rank], seed=None if comm.rank else seed)
            for seed, (size, kind) in enumerate(zip(sizes, kinds, strict=True))
        ]
        queue.stream.delay(0.02)
        if comm.rank == 0:
            MPI.Request.Waitall(
                [queue.comm.Isend(b.array, 1, tag) for tag, b in enumerate(buffers)]
            )
        for tag, buffer in enumerate(buffers if comm.rank else []):
            status = MPI.Status()
            if tag % 3 == 0:
                queue.comm.Probe(status=status)
                assert (status.tag, status.count) == (tag, sizes[tag])
            if tag % 2:
                queue.comm.Recv(buffer.array, source, status=status)
            else:
                queue.comm.Irecv(buffer.array, source).Wait(status)
            assert (status.source, status.tag, status.count) == (0, tag, sizes[tag])
        queue.stream.synchronize()
        for seed, buffer in enumerate(buffers):
            buffer.check(pattern(sizes[seed], seed))


@pytest.mark.needs("eager sends")
@pytest.mark.mpi(env=NO_DELAY, timeout=120)
@pytest.mark.parametrize(("count", "size"), [(3000, 8), (300, 64 * KIB)], ids=["fit", "overflow"])
def test_small_sends_are_received_last_first(comm, count, size):
    """Those that do not fit in the ring go as on any communicator, which may need their match."""
    from mpi4py import MPI

    with Queue(comm) as queue:
        arrays, requests = [queue.array(size) for _ in range(1 if size == 8 else count)], []
        array = arrays[0]
        queue.stream.delay(0.3)
        for tag in range(count if comm.rank == 0 else 0):
            queue.fill(array := arrays[tag % len(arrays)], tag % 200)
            if size == 8:
                queue.comm.Send(array, 1, tag)
            else:
                requests.append(queue.comm.Isend(array, 1, tag))
        comm.Barrier()
        for tag in reversed(range(count if comm.rank else 0)):
            queue.comm.Recv(array, 0, tag)
            queue.expect(array, tag % 200)
        MPI.Request.Waitall(requests)


@pytest.mark.needs("one node")
@pytest.mark.mpi
def test_earlier_sends_do_not_wait_for_what_is_queued_after_them(comm):
    with Queue(comm) as queue:
        array = queue.array(8)
        with held(queue.stream):
            for tag in range(200 if comm.rank == 0 else 0):
                queue.fill(array, tag)
                queue.comm.Send(array, 1, tag)
        with held(queue.stream if comm.rank == 0 else cuda.Stream()):
            if comm.rank == 0:
                queue.comm.Send(array, 1, 200)
            comm.Barrier()
            for tag in range(200 if comm.rank else 0):
                queue.comm.Recv(array, 0, tag)
                queue.expect(array, tag)
            if comm.rank:
                queue.check()
            comm.Barrier()
        if comm.rank:
            queue.comm.Recv(array, 0, 200)


@pytest.mark.mpi(env=NO_OVERRUN)
@pytest.mark.parametrize("kind", ["host", "device"])
def test_truncation_and_cancellation(comm, kind):
    from mpi4py import MPI

    with Queue(comm) as queue:
        for size in SIZES:
            if comm.rank == 0:
                queue.comm.Send((buffer := Buffer(size, seed=1)).array, 1)
                continue
            with pytest.raises(MPI.Exception) as caught:
                queue.comm.Recv((buffer := Buffer(4, kind)).array, 0)
            assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
            buffer.check(pattern(size, 1)[:4])
        request, status = queue.comm.Irecv(Buffer(8, kind).array, tag=9), MPI.Status()
        request.Cancel()
        request.Wait(status)
        assert status.Is_cancelled()


@pytest.mark.mpi
def test_host_buffers_objects_and_scans_work_as_ever(comm):
    from mpi4py import MPI

    with Queue(comm) as queue:
        own, other = queue.comm, 1 - comm.rank
        mixed = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.INT, MPI.DOUBLE]).Commit()
        record = np.dtype([("i", "i4"), ("d", "f8")], align=True)
        sent, received = np.array([(comm.rank, 0.5)], record), np.zeros(1, record)
        requests = [own.Recv_init([received, mixed], other), own.Send_init([sent, mixed], other)]
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        assert received.tolist() == [(other, 0.5)]
        for each in (*requests, mixed):
            each.Free()
        request = own.irecv(bytearray(200), other)
        own.send({"rank": comm.rank}, other)
        assert request.wait() == {"rank": other}
        arrays = own.allgather(gpucomm.to_device(np.full(3, comm.rank)))
        assert [array.to_numpy().tolist() for array in arrays] == [[0] * 3, [1] * 3]
        for size in (1, MIB):
            mine = Buffer(size, "host" if comm.rank else "device", seed=comm.rank)
            own.Allreduce(MPI.IN_PLACE, mine.array, MPI.BXOR)
            queue.stream.synchronize()
            mine.check(pattern(size, 0) ^ pattern(size, 1))
            own.Allreduce(MPI.IN_PLACE, total := np.ones(size))
            assert (total == 2).all()
        ones, prefix = queue.array(8), queue.array(8)
        queue.fill(ones, 1)
        own.Scan(ones, prefix)
        queue.expect(prefix, comm.rank + 1)


def run_everything(comm):
    grid = comm.Create_cart([comm.size], periods=[True])
    with Queue(grid) as queue:
        for size, step in ((8, 1), (100 * KIB, 2)):
            arrays = [queue.array(n * size, step=step) for n in (1, 1, comm.size, comm.size, 2)]
            *arrays, halos = arrays
            for number, exchange in enumerate(exchanges(queue, *arrays[:2])):
                queue.stream.delay(0.001 * (number % 3 == queue.rank))
                queue.fill(arrays[0], 10 * number + queue.rank)
                exchange()
                queue.fill(arrays[0], STALE)
                queue.expect(arrays[1], 10 * number + queue.left)
            neighbours = "Neighbor_allgather", (arrays[0], halos), halos
            for number, (name, arguments, result, blocks) in enumerate(
                [*collectives(queue, *arrays), (*neighbours, [queue.left + 1, queue.right + 1])]
            ):
                queue.stream.delay(0.003 * (number % 3 == queue.rank))
                for source in arrays[::2]:
                    queue.fill(source, queue.rank + 1)
                call_in_form(queue.comm, name, ("blocking", "nonblocking")[number % 2], arguments)
                queue.expect(result, *blocks)
                for source in arrays[::2]:
                    queue.fill(source, STALE)
    grid.Free()


@pytest.mark.emulator
@pytest.mark.mpi(ranks=3, fresh=True)
@pytest.mark.parametrize("ranks", [(1,), (0, 1, 2)])
@pytest.mark.parametrize(
    "symbol",
    ["cuIpcGetEventHandle", "cuIpcOpenEventHandle", "cuIpcOpenMemHandle", "cuModuleLoadData"],
)
def test_a_refusal_costs_only_the_running_ahead(comm, symbol, ranks):
    if comm.rank in ranks:
        cuda.inject_fault(symbol, NOT_SUPPORTED)
    run_everything(comm)
    assert gpucomm.stats()["fallbacks"] or comm.rank not in ranks


@pytest.mark.mpi(ranks=3)
@pytest.mark.parametrize(
    "env", [TWO_NODES, {"GPUCOMM_ROUTES": "inline,local,staged"}], ids=["two nodes", "no ipc"]
)
def test_peers_that_are_out_of_reach(comm, env):
    run_everything(comm)


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_stream_of_another_gpu(comm):
    cuda.use_device(1)
    stream = cuda.Stream()
    cuda.use_device(0)
    own = comm.Dup_on_stream(stream.handle)
    for size in SIZES:
        sent, received = Buffer(size, seed=comm.rank), Buffer(size)
        stream.delay(0.01)
        own.Sendrecv(sent.array, 1 - comm.rank, 0, received.array)
        own.Bcast(received.array)
        received.check_seed(1)
    own.Free()


@pytest.mark.mpi
def test_a_wait_on_another_thread_does_not_take_its_default_stream_for_the_starters(comm):
    cuda.use_device(0)
    with Queue(comm, cuda.per_thread_stream()) as queue:
        sent, received = queue.array(MIB), queue.array(MIB)
        queue.stream.delay(0.05)
        queue.fill(sent, 1 + queue.rank)
        request = queue.comm.Iallreduce(sent, received)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(request.Wait).result()
        assert (cuda.read(received.start, MIB) == 3).all()


@pytest.mark.mpi
def test_a_capture_is_refused_and_left_intact(comm):
    with Queue(comm) as queue:
        small, large = queue.array(8), queue.array(MIB)
        queue.stream.delay(0.05)
        request = queue.comm.Iallreduce(large, queue.array(MIB))
        with queue.stream.capturing():
            for array in (small, large):
                with pytest.raises(gpucomm.UnsupportedError, match="capture"):
                    queue.comm.Send(array, queue.right)
                with pytest.raises(gpucomm.UnsupportedError, match="capture"):
                    queue.comm.Bcast(array)
            request.Wait()


@pytest.mark.mpi
def test_what_it_takes_and_what_comes_of_it(comm):
    from mpi4py import MPI

    stream = gpucomm.cuda.Stream()
    for each in (stream, stream.handle, type("Stream", (), {"ptr": stream.handle})()):
        own = MPI.COMM_WORLD.Dup_on_stream(each)
        assert own.Compare(comm) == MPI.CONGRUENT
        view, duplicate = own.nosync(), own.Dup()
        own.Free()
        assert not view
        with held(cuda.Stream(handle=stream.handle)):
            duplicate.Bcast(np.zeros(1))
        duplicate.Free()
    with pytest.raises(TypeError, match="expected a CUDA stream"):
        comm.Dup_on_stream("default")
    with pytest.raises(gpucomm.GpucommError, match="plain"):
        comm.plain().Dup_on_stream(stream)


@pytest.mark.mpi
def test_an_arrays_own_stream_comes_first(comm):
    with Queue(comm) as queue:
        producer, memory, received = cuda.Stream(), queue.array(MIB), queue.array(MIB)
        for size in SIZES:
            sent = export("cai", memory.start, size, "u1", stream=producer.handle)
            for byte, call in enumerate((queue.comm.Allreduce, queue.comm.Alltoall), size % 7):
                producer.delay(0.01)
                producer.fill(memory.start, byte, size)
                call(sent, export("cai", received.start, size, "u1"))
                queue.stream.synchronize()
                factor = 2 if call == queue.comm.Allreduce else 1
                assert (cuda.read(received.start, size) == factor * byte).all()
            producer.delay(0.01)
            producer.fill(memory.start, 77, size)
            queue.comm.Sendrecv(sent, queue.right, 0, received, queue.left)
            queue.stream.synchronize()
            assert (cuda.read(received.start, size) == 77).all()
