"""A transfer whose first use of something waits for the device holds up no other transfer."""

import time

import pytest

from tests.support import cuda
from tests.support.messages import KIB, Buffer, eventually, held, routes_used

pytestmark = pytest.mark.emulator
SIZE, SMALL = 300 * KIB, 1000


def pass_a_waiting_receive(comm, cold, call):
    """Rank 1's receive into `cold` stays in that driver call while two later messages arrive."""
    seed = None if comm.rank else 1
    warm = [Buffer(size, seed=seed) for size in (SIZE, SMALL)]
    move = (lambda array: comm.Recv(array, 0, 2)) if comm.rank else lambda a: comm.Send(a, 1, 2)
    for buffer in warm:
        move(buffer.array)
    comm.Barrier()
    if comm.rank == 0:
        for buffer in warm:
            buffer.write(Buffer(buffer.size, "host", seed=2).array)
        request = comm.Isend(cold.array, 1, 1)
        for buffer in warm:
            move(buffer.array)
        request.Wait()
        return
    if call == "cuIpcOpenMemHandle":
        cuda.make_opens_wait()
    routes_used()
    with held(cuda.Stream()):
        cuda.reset_counters()
        request = comm.Irecv(cold.array, 0, 1)
        eventually(lambda: cuda.counters()[call])
        for buffer in warm:
            move(buffer.array)
        assert routes_used() == {"ipc": 1, "inline": 1}
        assert not request.Test()
    request.Wait()
    cold.check_seed(3)
    for buffer in warm:
        buffer.check_seed(2)


@pytest.mark.compact
@pytest.mark.mpi
def test_messages_pass_the_first_open_of_a_mapping(comm):
    cuda.use_device(0)
    pass_a_waiting_receive(comm, Buffer(SIZE, seed=None if comm.rank else 3), "cuIpcOpenMemHandle")


@pytest.mark.mpi
def test_messages_pass_the_growth_of_a_pinned_pool(comm):
    cuda.use_device(0)
    cold = Buffer(SIZE) if comm.rank else Buffer(SIZE, "host", seed=3)
    pass_a_waiting_receive(comm, cold, "cuMemHostRegister")


@pytest.mark.mpi
def test_messages_pass_the_peer_check(comm):
    cuda.use_device(comm.rank)
    cold = Buffer(SIZE, seed=None if comm.rank else 3)
    cuda.use_device(0)
    pass_a_waiting_receive(comm, cold, "cuMemAlloc")


@pytest.mark.mpi(ranks=6, env={"GPUCOMM_EMULATOR_DEVICES": "6", "GPUCOMM_ROUTES": "ipc"})
def test_more_peer_checks_than_workers_all_end(comm):
    """Rank 0 must show its own pattern while a check of each peer's is held up."""
    cuda.use_device(comm.rank)
    sent, received = Buffer(SIZE, seed=comm.rank), [Buffer(SIZE) for _ in range(comm.size)]
    if comm.rank:
        comm.Sendrecv(sent.array, 0, 0, received[0].array, 0, 0)
        received[0].check_seed(0)
        return
    peers = range(1, comm.size)
    cuda.make_opens_wait()
    with held(cuda.Stream()):
        requests = [comm.Irecv(received[peer].array, peer) for peer in peers]
        time.sleep(1)
        sending = [comm.Isend(sent.array, peer) for peer in peers]
        time.sleep(0.2)
    for request in sending:
        request.Wait()
    for peer, request in zip(peers, requests, strict=True):
        request.Wait()
        received[peer].check_seed(peer)
