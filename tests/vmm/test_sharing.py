"""Sharing VMM memory, and the socket that carries it. Every socket here is the test's own."""

import os
import signal

import numpy as np
import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import MIB, eventually, held, pattern
from tests.vmm.memory import PIECE, bytes_in, read

EXPORT = """
from tests.vmm.memory import PIECE, bytes_in
pieces = cuda.Pieces(3)
export = gpucomm.share(bytes_in(pieces, 5, 2 * PIECE, 1))
"""


def test_a_view_is_the_same_memory_in_another_process_and_in_this_one(consumer):
    pieces, offset, size = cuda.Pieces(5), PIECE + 3, 2 * PIECE
    with gpucomm.share(bytes_in(pieces, offset, size, 1)) as export:
        consumer.run("gpucomm.trim(); view = handle.open()", handle=export.handle)
        assert consumer.run("gpucomm.stats()['ipc_cache']['mapped_bytes']") == 3 * PIECE
        assert np.array_equal(consumer.run("view.to_numpy()"), pattern(size, 1))
        consumer.run("view[...] = values; view.close()", values=pattern(size, 2))
        assert export.handle.open().address == pieces.address + offset
    assert export.wait_closed(20)
    assert np.array_equal(read(pieces, offset, size), pattern(size, 2))
    assert consumer.run("gpucomm.stats()['ipc_cache']['mappings']") == 0
    pieces.free()


def test_an_export_depends_on_no_piece_but_its_own(consumer):
    pieces = cuda.Pieces(3)
    gpucomm.share(bytes_in(pieces, 0, 3 * PIECE)).revoke()
    with gpucomm.share(bytes_in(pieces, PIECE, MIB, 1)) as export:
        pieces.unmap(0)
        pieces.map(2)
        arrived = consumer.run("handle.open().to_numpy()", handle=export.handle)
    assert np.array_equal(arrived, pattern(MIB, 1))
    pieces.free()


def test_a_replaced_piece_is_seen_by_a_new_export_and_refused_to_an_old_one(consumer):
    pieces = cuda.Pieces(2)
    with gpucomm.share(bytes_in(pieces, 0, 2 * PIECE, 1)) as old:
        pieces.map(1)
        with gpucomm.share(bytes_in(pieces, 0, 2 * PIECE, 2)) as new:
            arrived = consumer.run("handle.open().to_numpy()", handle=new.handle)
        with pytest.raises(gpucomm.SharingError, match=r"cannot be mapped.*Stale"):
            consumer.run("handle.open()", handle=old.handle)
        with pytest.raises(gpucomm.SharingError, match="freed while it was shared"):
            old.handle.open()
    assert np.array_equal(arrived, pattern(2 * PIECE, 2))
    pieces.free()


def test_a_tree_maps_each_piece_once_and_none_that_it_does_not_touch(consumer):
    pieces, big = cuda.Pieces(8), cuda.Pieces(1, 20 * MIB)
    places = {n: (pieces, n * 30_001, 30_001) for n in range(200)}
    places |= {"far": (pieces, 7 * PIECE, 100), "low": (big, 0, 100), "high": (big, 19 * MIB, 100)}
    tree = {key: bytes_in(*place, seed) for seed, (key, place) in enumerate(places.items())}
    with gpucomm.share(tree) as export:
        pieces.unmap(5)
        consumer.run("gpucomm.trim(); views = handle.open()", handle=export.handle)
    cache = consumer.run("gpucomm.stats()['ipc_cache']")
    assert (cache["mappings"], cache["mapped_bytes"]) == (3, 4 * PIECE + 20 * MIB)
    arrived = consumer.run("[view.to_numpy() for view in views.values()]")
    for seed, (values, (_, _, size)) in enumerate(zip(arrived, places.values(), strict=True)):
        assert np.array_equal(values, pattern(size, seed))


@pytest.mark.emulator
def test_closing_a_view_waits_for_the_work_on_it(new_peer):
    """Unmapping alone would not, and the fill would fault."""
    exporter, stream = new_peer(), cuda.Stream()
    exporter.run(EXPORT)
    with exporter.run("export.handle").open() as view:
        stream.delay(0.1)
        stream.fill(view.address, 9, view.nbytes)
    assert exporter.run("export.wait_closed(20) and set(cuda.read(pieces.address + 5, PIECE))") == {
        9
    }
    exporter.run("pieces.free()")
    assert exporter.run("cuda.counters()['held_bytes']") == 0


def test_sharing_waits_for_no_stream_after_the_first_use(consumer):
    pieces, stream = cuda.Pieces(2), cuda.Stream()
    gpucomm.share(bytes_in(pieces, 0, 8)).revoke()
    with held(stream):
        stream.fill(pieces.address + PIECE, 3, 1000)
        export = gpucomm.share(bytes_in(pieces, PIECE, 1000, stream=stream.handle), opens=1)
        consumer.start("set(handle.open().to_numpy())", handle=export.handle)
    assert consumer.result() == {3}


def test_memory_that_was_not_created_exportable_needs_a_copy(consumer):
    array = bytes_in(cuda.Pieces(1, handle_types=0), 0, 1000, 1)
    with pytest.raises(gpucomm.BufferAccessError, match=r"not created exportable.*copy=True"):
        gpucomm.share(array)
    with gpucomm.share(array, copy=True) as export:
        arrived = consumer.run("handle.open().to_numpy()", handle=export.handle)
    assert np.array_equal(arrived, pattern(1000, 1))


def test_a_consumer_with_no_descriptor_says_so_and_can_try_again(new_peer):
    peer, pieces = new_peer(), cuda.Pieces(2)
    with gpucomm.share(bytes_in(pieces, 0, 2 * PIECE, 1)) as export:
        peer.run("from tests.vmm.memory import *; handle.open().close()", handle=export.handle)
        with pytest.raises(gpucomm.SharingError, match="Too many open files"):
            peer.run("with spare_descriptors(1): handle.open()")
        peer.run("with spare_descriptors(2): view = handle.open()")
        assert np.array_equal(peer.run("view.to_numpy()"), pattern(2 * PIECE, 1))


def passed_on(new_peer, **environment):
    """An owner of VMM memory, another process's handle for it, and a third process."""
    owner, middle, last = new_peer(), new_peer(), new_peer(**environment)
    owner.run(EXPORT)
    middle.run("second = gpucomm.share(handle.open())", handle=owner.run("export.handle"))
    last.run("gpucomm.empty(1, 'u1').close()", handle=middle.run("second.handle"))
    return owner, last


def test_a_stopped_owner_times_out_and_the_wait_can_be_interrupted(new_peer):
    owner, last = passed_on(new_peer, GPUCOMM_OPEN_TIMEOUT="1.5")
    owner.pause()
    with pytest.raises(gpucomm.SharingError, match="timed out"):
        last.run("handle.open()")
    last.run(
        """
        import signal
        def ring(*_): raise ZeroDivisionError
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            handle.open()
        except ZeroDivisionError as error:
            context = error.__context__
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        """
    )
    assert last.run("context is None")
    last.start("handle.open().to_numpy()")
    owner.resume()
    assert np.array_equal(last.result(), pattern(2 * PIECE, 1))


def test_a_forked_child_does_not_stand_in_for_a_dead_owner(new_peer):
    owner, last = passed_on(new_peer)
    child = owner.run("os.fork() or time.sleep(60) or os._exit(0)")
    try:
        eventually(lambda: len(os.listdir(f"/proc/{child}/task")) == 1)
        owner.kill()
        with pytest.raises(gpucomm.ExporterGoneError, match="owns the memory"):
            last.run("handle.open()")
    finally:
        os.kill(child, signal.SIGKILL)
