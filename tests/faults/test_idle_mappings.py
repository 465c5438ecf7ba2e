"""A close waits for the device and holds up copies, so it must come seldom, and not too late."""

import os
import time

import pytest

import gpucomm
from tests.sharing.peer import Peer
from tests.support import cuda
from tests.support.messages import MIB, Buffer, eventually, held

pytestmark = pytest.mark.emulator


def mappings():
    return gpucomm.stats()["ipc_cache"]["mappings"]


def send_or_receive(comm, buffer):
    (comm.Recv if comm.rank else comm.Send)(buffer.array, 1 - comm.rank)


def idle_barrier(comm):
    request = comm.Ibarrier()
    eventually(request.Test, 30)


@pytest.mark.mpi(ranks=4, env={"GPUCOMM_IPC_IDLE_TIMEOUT": ""})
def test_only_freed_memory_is_let_go_and_within_ten_seconds(comm):
    """Two pairs share the wait. One frees an array; the other's GPU waits for a later message."""
    pair, frees = comm.Split(comm.rank // 2), comm.rank < 2
    kept, other = (Buffer(4 * MIB, seed=None if pair.rank else 1) for _ in range(2))
    send_or_receive(pair, kept)
    send_or_receive(pair, other)
    if frees:
        if pair.rank == 0:
            other.free()
            assert cuda.counters()["held_bytes"] >= 4 * MIB
            eventually(lambda: cuda.counters()["held_bytes"] == 0, 10)
        else:
            eventually(lambda: mappings() == 1, 10)
            time.sleep(0.5)
        idle_barrier(comm)
    else:
        with held(cuda.Stream()):
            idle_barrier(comm)
            send_or_receive(pair, kept)
    assert mappings() == (0, 1, 0, 2)[comm.rank]
    kept.check_seed(1)


@pytest.mark.mpi(env={"GPUCOMM_IPC_IDLE_TIMEOUT": "0.2"})
def test_no_close_begins_while_the_default_stream_is_busy(comm):
    stream, busy = cuda.Stream(), cuda.legacy_stream()
    buffer = Buffer(MIB, seed=None if comm.rank else 1, stream=stream)
    send_or_receive(comm, buffer)
    with held(busy):
        send_or_receive(comm, buffer)
        time.sleep(0.6)
        assert mappings() == comm.rank
        send_or_receive(comm, buffer)
    eventually(lambda: mappings() == 0)
    buffer.check_seed(1)


@pytest.mark.slow
def test_the_memory_of_an_exporter_that_has_died_is_let_go():
    exporter, importer = Peer(), Peer({"GPUCOMM_IPC_IDLE_TIMEOUT": ""})
    try:
        for peer in (exporter, importer):
            peer.run("from tests.sharing.cache import *")
        exported = exporter.run("answer_importers() or export(cuda.Allocation(1 << 21).address)")
        child = exporter.run("os.fork() or (time.sleep(40), os._exit(0))")
        try:
            importer.run("use(exported)", exported=exported)
            exporter.pause()
            time.sleep(8)
            assert importer.run("figures('mappings')") == (1,), "a suspended exporter freed nothing"
            exporter.kill()
            eventually(lambda: importer.run("figures('mappings')") == (0,), 10)
        finally:
            os.kill(child, 9)
        assert importer.exit() == ""
    finally:
        exporter.discard()
        importer.discard()
