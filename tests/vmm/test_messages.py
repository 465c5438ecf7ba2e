"""Messages from VMM memory: one copy, never stale, and nothing held once its owner lets go."""

import contextlib

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import KIB, MIB, Buffer, eventually, held, pattern, routes_used
from tests.vmm.memory import PIECE, bytes_in, descriptors, opens, read, reasons, spare_descriptors

NOT_SUPPORTED, OUT_OF_MEMORY = 801, 2
SMALL_RING = {"GPUCOMM_BOUNCE_SIZE": "4M"}

pytestmark = pytest.mark.needs("one node")


def carry(comm, pieces, offset, size, seed):
    """From rank 0's pieces to rank 1. Returns the route."""
    if comm.rank == 0:
        comm.Send(bytes_in(pieces, offset, size, seed), 1)
    else:
        comm.Recv((received := Buffer(size)).array, 0)
        received.check_seed(seed)
        received.free()
    (route,) = (name for name, use in gpucomm.stats()["routes"].items() if use["messages"])
    return route


def routes_of(comm, pieces, seeds, size=2 * PIECE):
    routes = []
    for seed in seeds:
        gpucomm.reset_stats()
        routes.append(carry(comm, pieces, 5, size, seed))
    return routes


def at_sender(comm, *arguments, **options):
    return cuda.Pieces(*arguments, **options) if comm.rank == 0 else None


@pytest.mark.compact
@pytest.mark.mpi(env=SMALL_RING)
def test_a_buffer_may_begin_and_end_anywhere(comm):
    cuda.use_device(comm.rank % cuda.device_count())
    pieces = at_sender(comm, 8, spare=3)
    places = [
        (7, 100 * KIB),
        (PIECE - 1, 100 * KIB),
        (2 * PIECE, PIECE),
        (3 * PIECE + 9, 4 * PIECE),
    ]
    for seed, (offset, size) in enumerate([*places, (0, 8 * PIECE), *places]):
        assert carry(comm, pieces, offset, size, seed) == "ipc"
    assert not reasons()


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING)
@pytest.mark.parametrize("handle_types", [cuda.DESCRIPTOR, cuda.FABRIC])
def test_one_copy_and_on_a_repeat_no_export_or_import(comm, handle_types):
    pieces, size = at_sender(comm, 53, handle_types=handle_types), 51 * PIECE
    array = bytes_in(pieces, MIB, size, 1) if pieces else (received := Buffer(size)).array
    for imports in (52, 0):
        comm.Barrier()
        cuda.reset_counters()
        (comm.Recv if comm.rank else comm.Send)(array, 1 - comm.rank)
        counted = cuda.counters()
        assert (counted["copies_d2d"], counted["bytes_d2d"]) == (comm.rank, comm.rank * size)
        assert counted["bytes_d2h"] == counted["bytes_h2d"] == 0
        assert counted["cuMemImportFromShareableHandle"] == imports * comm.rank
        # The first piece is tried once more, before the offer.
        assert counted["cuMemExportToShareableHandle"] == (not comm.rank) * (imports and 53)
    if comm.rank:
        received.check_seed(1)
    # Part of what is mapped needs nothing new either.
    gpucomm.reset_stats()
    assert (carry(comm, pieces, 7 * PIECE, 3 * PIECE, 2), opens()) == ("ipc", 0)


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING | {"GPUCOMM_EMULATOR_MEMORY_MIB": "65536"})
def test_an_arena_of_60_gib_is_mapped_once_and_stays(comm):
    """Though it is far over the cache's limit, and other memory is sent in between."""
    arena, other = at_sender(comm, 1, 60 << 30), Buffer(MIB, seed=1)
    for seed, offset in enumerate((0, (59 << 30) + 3, 33 << 30, (60 << 30) - MIB)):
        assert carry(comm, arena, offset, MIB, seed) == "ipc"
        (comm.Recv if comm.rank else comm.Send)(other.array, 1 - comm.rank)
    assert (opens(), reasons()) == (2 * comm.rank, "")


@pytest.mark.compact
@pytest.mark.mpi(env=SMALL_RING)
def test_a_replaced_piece_gives_the_new_bytes(comm):
    pieces = at_sender(comm, 5)
    for seed, piece in enumerate((None, 0, 2, 4, 2, 2, 1, 3)):
        if pieces and piece is not None:
            pieces.map(piece)
        assert carry(comm, pieces, 100, 5 * PIECE - 200, seed) == "ipc"
    assert opens() == 8 * comm.rank and not reasons()


@pytest.mark.mpi(env=SMALL_RING)
def test_random_buffers_among_pieces_that_come_and_go(comm):
    random, pieces = np.random.default_rng(17), at_sender(comm, 6)
    for seed in range(40):
        if (piece := int(random.integers(12))) < 6 and pieces:
            pieces.map(piece)
        size = int(random.integers(100 * KIB, 2 * PIECE))
        carry_at = int(random.integers(6 * PIECE - size))
        gpucomm.reset_stats()
        # A longer span that has lost another piece cannot be mapped anew, and is given up.
        assert carry(comm, pieces, carry_at, size, seed) == "ipc" or "Stale" in reasons()


@pytest.mark.mpi(env=SMALL_RING)
def test_a_persistent_send_checks_its_pieces_at_every_start(comm):
    pieces, received = at_sender(comm, 3), Buffer(3 * PIECE)
    array = bytes_in(pieces, 0, 3 * PIECE) if pieces else received.array
    request = (comm.Recv_init if comm.rank else comm.Send_init)(array, 1 - comm.rank)
    for seed in range(3):
        if pieces:
            pieces.map(seed)
            bytes_in(pieces, 0, 3 * PIECE, seed)
        request.Start()
        request.Wait()
        if comm.rank:
            received.check_seed(seed)
    assert routes_used() == {"ipc": 3}


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING)
def test_released_pieces_come_back_while_another_is_in_steady_use(comm):
    pieces, received = at_sender(comm, 4), Buffer(MIB)
    carry(comm, pieces, 0, 4 * PIECE, 1)
    for piece in (1, 2, 3) if pieces else ():
        pieces.unmap(piece)
    assert cuda.counters()["held_bytes"] == (3 * PIECE if pieces else 0)
    array = bytes_in(pieces, 0, MIB, 2) if pieces else received.array

    def has_come_back():
        (comm.Recv if comm.rank else comm.Send)(array, 1 - comm.rank)
        return comm.bcast(cuda.counters()["held_bytes"] == 0)

    eventually(has_come_back)
    if comm.rank:
        received.check_seed(2)
    if pieces:
        pieces.free()
    eventually(lambda: cuda.counters()["held_bytes"] == cuda.counters()["mapped_bytes"] == 0)


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING)
def test_a_mapping_is_held_until_its_copy_is_done(comm):
    """Unmapping waits for nothing, so a copy behind a busy stream would fault."""
    pieces, stream = at_sender(comm, 2), cuda.Stream()
    carry(comm, pieces, 0, 2 * PIECE, 1)
    if comm.rank == 0:
        comm.Send(bytes_in(pieces, 0, 2 * PIECE, 2), 1)
        return
    received = Buffer(2 * PIECE)
    with held(stream):
        comm.on_stream(stream.handle).Recv(received.array, 0)
        gpucomm._memory.ipc_cache._trim()
        assert gpucomm.stats()["ipc_cache"]["mappings"] == 1
    stream.synchronize()
    received.check_seed(2)


@pytest.mark.mpi(env=SMALL_RING, fresh=True)
def test_descriptors_do_not_pile_up(comm):
    pieces = at_sender(comm, 30)
    carry(comm, pieces, 0, PIECE, 0)
    comm.Barrier()
    before = descriptors()
    for piece in range(1, 30):
        assert carry(comm, pieces, piece * PIECE - 100 * KIB, 200 * KIB, piece) == "ipc"
    assert carry(comm, pieces, 0, 30 * PIECE, 30) == "ipc"
    eventually(lambda: descriptors() <= before + 1)


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING)
@pytest.mark.parametrize("poor_rank", [0, 1])
def test_few_descriptors_cost_speed_and_never_data(comm, poor_rank):
    """The ring is mapped beforehand, which on the emulator takes a descriptor."""
    pieces, pool = at_sender(comm, 21), Buffer(MIB, "pool")
    (comm.Recv if comm.rank else comm.Send)(pool.array, 1 - comm.rank)
    routes_of(comm, pieces, [0], PIECE // 2)
    for spare, route in ((0, "bounce"), (1, None), (2, "ipc")):
        comm.Barrier()
        with spare_descriptors(spare if comm.rank == poor_rank else 10):
            comm.Barrier()
            assert route in (None, *routes_of(comm, pieces, [spare], (18 + spare) * PIECE))
            comm.Barrier()
        if route == "bounce" and comm.rank == 0:
            assert "Too many open files" in reasons()


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING)
def test_a_refusal_leaves_the_message_to_bounce_and_other_memory_to_ipc(comm):
    calls = {
        0: ("cuMemCreate", "cuMemGetAddressRange", "cuMemExportToShareableHandle"),
        1: ("cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"),
    }
    for rank, symbol in [(each, symbol) for each in calls for symbol in calls[each]]:
        pieces, fresh, plain = at_sender(comm, 3), comm.Dup(), Buffer(MIB, seed=1)
        if comm.rank == rank:
            cuda.inject_fault(symbol, NOT_SUPPORTED)
        assert routes_of(fresh, pieces, [1]) == ["bounce"]
        if comm.rank == 0:
            assert f"ipc: {symbol} failed with CUDA_ERROR_NOT_SUPPORTED" in reasons()
        cuda.clear_faults()
        # An importer's refusal is remembered, which spares each later message the attempt.
        assert routes_of(fresh, pieces, [2]) == ["bounce" if rank else "ipc"]
        gpucomm.reset_stats()
        (fresh.Recv if comm.rank else fresh.Send)(plain.array, 1 - comm.rank)
        assert routes_used() == {"ipc": 1}
        fresh.Free()
    gpucomm.trim()
    assert cuda.counters()["open_mappings"] == 0


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING)
def test_lack_of_memory_in_the_middle_of_a_span_passes(comm):
    pieces = at_sender(comm, 3)
    if comm.rank:
        cuda.inject_fault("cuMemMap", OUT_OF_MEMORY, 2)
    assert routes_of(comm, pieces, [1, 2]) == ["bounce", "ipc"]


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING | {"GPUCOMM_EMULATOR_FAULTS": "reused-vmm-ids"})
def test_a_driver_that_reuses_ids_gets_no_mapping(comm):
    pieces = at_sender(comm, 3)
    for seed in range(3):
        if pieces:
            pieces.map(1)
        assert routes_of(comm, pieces, [seed]) == ["bounce"]
    if comm.rank == 0:
        assert reasons() == "ipc: this driver does not show when VMM memory is replaced"


@pytest.mark.mpi(env=SMALL_RING)
def test_memory_that_was_not_created_exportable_is_bounced(comm):
    for handle_types, route in ((0, "bounce"), (cuda.DESCRIPTOR, "ipc"), (0, "bounce")):
        assert routes_of(comm, at_sender(comm, 3, handle_types=handle_types), [1]) == [route]
        if comm.rank == 0 and route == "bounce":
            assert reasons() == "ipc: this VMM memory was not created exportable"


@pytest.mark.mpi(env=SMALL_RING)
def test_a_view_of_shared_memory_is_sent_and_spoils_nothing(comm):
    pieces, received = cuda.Pieces(2), Buffer(PIECE)
    with gpucomm.share(bytes_in(pieces, 0, PIECE, comm.rank)) as export:
        with comm.sendrecv(export.handle, 1 - comm.rank).open() as view:
            comm.Sendrecv(view, 1 - comm.rank, recvbuf=received.array)
        comm.Barrier()
    received.check_seed(comm.rank)
    assert routes_of(comm, pieces, [3], PIECE) == ["ipc"]


@pytest.mark.mpi(ranks=1)
@pytest.mark.parametrize("kind", ["device", "pool", "vmm", "managed"])
def test_local_copies_between_two_gpus_of_one_process(comm, kind):
    if cuda.device_count() < 2:
        return
    cuda.use_device(1)
    sent = Buffer(MIB, kind, seed=1)
    cuda.use_device(0)
    for target_kind in ("device", "pool", "vmm", "managed"):
        comm.Sendrecv(sent.array, 0, recvbuf=(received := Buffer(MIB, target_kind)).array)
        received.check_seed(1)
        assert not reasons() and routes_used() == {"local": 2}


@pytest.mark.mpi(env=SMALL_RING)
def test_both_ends_in_vmm_memory_and_inside_streams(comm):
    pieces, stream, peer = cuda.Pieces(4), cuda.Stream(), 1 - comm.rank
    sent, received = bytes_in(pieces, 3, PIECE, comm.rank), bytes_in(pieces, 2 * PIECE + 5, PIECE)
    comm.Sendrecv(sent, peer, recvbuf=received)
    assert np.array_equal(read(pieces, 2 * PIECE + 5, PIECE), pattern(PIECE, peer))
    stream.delay(0.05)
    stream.fill(pieces.address + 3, 7 + comm.rank, PIECE)
    comm.on_stream(stream.handle).Sendrecv(sent, peer, recvbuf=received)
    stream.synchronize()
    assert (read(pieces, 2 * PIECE + 5, PIECE) == 7 + peer).all() and not reasons()


@pytest.mark.mpi(env=SMALL_RING | {"GPUCOMM_IPC_CACHE_LIMIT": "40M"})
def test_tensors_that_share_pieces_fit_the_cache_as_their_bytes_do(comm):
    pieces, size = at_sender(comm, 18), 3 * PIECE // 4
    for _ in range(2):
        gpucomm.reset_stats()
        for index in range(24):
            assert carry(comm, pieces, index * size, size, index) == "ipc"
    assert opens() == 0


@pytest.mark.emulator
@pytest.mark.mpi(env=SMALL_RING, fresh=True)
def test_a_first_send_with_one_descriptor_left_is_bounced_at_once(comm):
    pieces, pool = at_sender(comm, 3), Buffer(MIB, "pool")
    (comm.Recv if comm.rank else comm.Send)(pool.array, 1 - comm.rank)
    with spare_descriptors(1) if comm.rank == 0 else contextlib.nullcontext():
        assert routes_of(comm, pieces, [1]) == ["bounce"]
    assert routes_of(comm, pieces, [2]) == ["ipc"]


@pytest.mark.mpi(env={"GPUCOMM_ROUTES": "inline,ipc"})
def test_a_released_piece_beside_the_buffer_does_not_refuse_it(comm):
    pieces = at_sender(comm, 3)
    carry(comm, pieces, 0, 3 * PIECE, 1)
    gpucomm.trim()
    if comm.rank == 0:
        pieces.unmap(2)
    assert carry(comm, pieces, 0, PIECE, 2) == "ipc"
