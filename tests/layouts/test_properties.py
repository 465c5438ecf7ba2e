"""Random datatypes against MPI_Pack, and random views against NumPy.

Both ranks draw every case from the same seed, so each knows what the other has.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
import pytest

import gpucomm
from tests.layouts.generate import Types, packed_positions, random_view
from tests.layouts.memory import NO_KERNELS, Arena
from tests.support.messages import KIB, RTS_SIZE, routes_used

ROUTES = ("ipc", "bounce", "staged", "local")
ENDS = [("device", "device")] * 4 + [("device", "host"), ("host", "device")] * 2
ENDS += [("host", "host"), ("managed", "pool"), ("vmm", "managed")]
LARGEST_ARENA = 2048 * KIB


def environment(route, extra):
    return {
        "GPUCOMM_ROUTES": f"inline,{route}" + (",staged" if route != "staged" else ""),
        "GPUCOMM_BOUNCE_SIZE": "4M",
        "GPUCOMM_INLINE_LIMIT": "8K",
        "GPUCOMM_EMULATOR_DELAY_US": "30",
        **extra,
    }


@dataclass
class End:
    arena: Arena
    spec: object
    positions: np.ndarray  # of each byte in the arena, in the order of travel


def transfer(comm, rng, sent, received, size, alone, what):
    """Moves the first `size` bytes by one of the calls, and checks all memory at both ends."""
    from mpi4py import MPI

    sends, receives = alone or comm.rank == 0, alone or comm.rank == 1
    peer, status = comm.rank if alone else 1 - comm.rank, MPI.Status()
    style = rng.choice(["blocking", "nonblocking", "persistent", "nosync"])
    comm = comm.nosync() if style == "nosync" else comm
    if style == "blocking":
        source, dest = (peer if flag else MPI.PROC_NULL for flag in (receives, sends))
        comm.Sendrecv(sent.spec, dest, 0, received.spec, source, 0, status)
    else:
        persists = style == "persistent"
        calls = (comm.Recv_init, comm.Send_init) if persists else (comm.Irecv, comm.Isend)
        requests = [calls[0](received.spec, peer)] if receives else []
        requests += [calls[1](sent.spec, peer)] if sends else []
        if persists:
            type(requests[0]).Startall(requests)
        type(requests[0]).Waitall(requests, [status])
        for request in requests:
            request.free()
    if receives:
        assert status.count == size, what
        received.arena.expected[received.positions[:size]] = sent.arena.expected[
            sent.positions[:size]
        ]
    for end in (sent, received):
        end.arena.check(what)
        end.arena.free()
    return status if receives else None


def typed_end(MPI, rng, datatype, count, kind, seed):
    origin = (max(-datatype.true_lb, 0) + 15) // 16 * 16 + rng.choice([0, 8, kind != "host"])
    size = origin + max((count - 1) * datatype.extent + datatype.true_ub, 0) + 16
    arena = Arena(size, kind, seed)
    # As Heat does: an address, with a length that says nothing.
    spec = [MPI.buffer.fromaddress(arena.address + origin, 0), count, datatype]
    return End(arena, spec, packed_positions(MPI, datatype, count, origin, size))


def check_datatypes(comm, seed, alone):
    from mpi4py import MPI

    rng = random.Random(seed)
    kinds = rng.choice(ENDS)
    makers = [Types(MPI, seed, rng.random(), 8 if kind == "host" else 1) for kind in kinds]
    depth = rng.randint(1, 3)
    datatypes = [maker.make(depth).Commit() for maker in makers]
    item_size = datatypes[0].size
    most = LARGEST_ARENA // max(datatype.extent for datatype in datatypes)
    count = max(min(rng.choice([1, 2000, 6000, 20_000, 20_000]) // item_size, most), 1)
    spare = rng.choice([0, 0, 1, 3])
    if most:
        sent = typed_end(MPI, rng, datatypes[0], count, kinds[0], 1)
        received = typed_end(MPI, rng, datatypes[1], count + spare, kinds[1], 2)
        size = count * item_size
        if kinds[1] != "host" and rng.random() < 0.3:
            # Plain bytes, which may end anywhere.
            sent.arena.free()
            size, arena = rng.randint(1, size), Arena(size, kinds[0], 3)
            sent = End(arena, arena.like(arena.expected[:size]), np.arange(size))
        status = transfer(comm, rng, sent, received, size, alone, f"datatypes, seed {seed}")
        if status is not None and size == count * item_size:
            assert status.Get_count(datatypes[1]) == count
    for maker in makers:
        maker.free()


def view_end(rng, count, dtype, kind, seed):
    shape, order, index = random_view(rng, count)
    arena = Arena(math.prod(shape) * dtype.itemsize, kind, seed)
    model = arena.model(shape, dtype, order)[index]
    elements = np.arange(math.prod(shape)).reshape(shape, order=order)[index].ravel(order)
    positions = (elements[:, None] * dtype.itemsize + np.arange(dtype.itemsize)).ravel()
    return End(arena, arena.like(model, rng.choice(["cai", "cupy", "torch", "dlpack"])), positions)


def check_views(comm, seed, alone):
    rng = random.Random(seed)
    dtype, kinds = np.dtype(rng.choice(["u1", "i2", "f4", "f8", "c16"])), rng.choice(ENDS)
    count = rng.choice([6, 60, RTS_SIZE // dtype.itemsize, 1440, 5040, 12_000 // dtype.itemsize])
    sent = view_end(rng, count, dtype, kinds[0], 1)
    received = view_end(rng, count * rng.choice([1, 1, 2]), dtype, kinds[1], 2)
    if rng.random() < 0.3:
        count = rng.randint(1, count)
        sent.spec = [sent.spec, count]
        received.spec = [received.spec, count + rng.choice([0, 1]) * (count < 6)]
    transfer(comm, rng, sent, received, count * dtype.itemsize, alone, f"views, seed {seed}")


def check_several_chunks(comm, alone):
    source, target = (Arena(6000 * KIB, seed=seed) for seed in (1, 2))
    sent, received = source.model((1200, 1280), "i4")[:, 3:1003], target.model((1000, 1536), "i4")
    received, peer = received[:, 7:1207], comm.rank if alone else 1 - comm.rank
    comm.Sendrecv(source.like(sent), peer, 0, target.like(received), peer, 0)
    received[...] = sent.reshape(received.shape)
    target.check()


@pytest.mark.mpi(timeout=120)
@pytest.mark.parametrize(
    "env",
    [
        pytest.param(environment(route, extra), id=f"{route}-{name}")
        for route in ROUTES
        for name, extra in (("kernels", {}), ("copies", NO_KERNELS))
    ],
)
def test_random_layouts(comm, env):
    route, has_kernels = env["GPUCOMM_ROUTES"].split(",")[1], not NO_KERNELS.keys() <= env.keys()
    first = 1000 * (2 * ROUTES.index(route) + has_kernels)
    if route == "local":
        first += 500 * comm.rank
    for seed in range(first, first + 40):
        check_datatypes(comm, seed, route == "local")
        check_views(comm, seed, route == "local")
    check_several_chunks(comm, route == "local")
    fallbacks = [reason for reason in gpucomm.stats()["fallbacks"] if "kernel" in reason]
    assert bool(fallbacks) != has_kernels, fallbacks
    used = routes_used()
    assert used[route] >= 5 and used["inline"] >= 5, used


@pytest.mark.mpi(ranks=1)
def test_decoding_agrees_with_mpi_pack():
    from mpi4py import MPI

    from gpucomm._message.flattening import layout_of, runs_of

    compared = 0
    for seed in range(600):
        maker = Types(MPI, seed, -seed - 1)
        datatype = maker.make(1 + seed % 4).Commit()
        origin = max(-datatype.true_lb, 0)
        size = origin + max(datatype.extent + datatype.true_ub, 1)
        if size < 200 * KIB:
            offsets, lengths = runs_of(layout_of(datatype).repeated(2, datatype.extent)).T
            ours = np.repeat(offsets - np.cumsum(lengths) + lengths, lengths) + np.arange(
                lengths.sum()
            )
            assert np.array_equal(
                origin + ours, packed_positions(MPI, datatype, 2, origin, size)
            ), seed
            compared += 1
        maker.free()
    assert compared > 500
