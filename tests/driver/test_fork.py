"""What a forked child makes of its parent's host pools and their locks."""

import pytest

from tests.sharing.peer import Peer

pytestmark = pytest.mark.emulator

PRELUDE = """
import ctypes, signal
from gpucomm._base import counters
from gpucomm._memory import pinned
from gpucomm._memory import host_buffers
from tests.sharing.cache import Fault, _context, _function, byref, c_char_p, c_int, c_void_p

_take_slot = _function(pinned, "take_slot", c_void_p, c_int, c_void_p, c_void_p)
take_slot = lambda pool, context: _take_slot(pool, context, byref(c_int()))
return_slot = _function(pinned, "return_slot", None, c_void_p)
context = _context(cuda.use_device(0), byref(Fault()))

def status_of_child(action):
    child = os.fork()
    if child == 0:
        signal.alarm(5)
        try:
            os._exit(action() or 0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]
"""


@pytest.fixture
def peer():
    started = Peer()
    started.run(PRELUDE)
    yield started
    started.discard()


def test_trim_spares_what_a_child_has_mapped_where_a_pinned_block_was(peer):
    peer.run(
        """
        import mmap
        slot = take_slot(0, context)
        address = c_void_p.from_address(slot).value
        return_slot(slot)
        map_at = ctypes.CDLL(None).mmap
        map_at.restype = c_void_p

        def map_and_trim():
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            assert map_at(c_void_p(address), 4096, mmap.PROT_READ, flags, -1, 0) == address
            assert gpucomm.stats()["pinned"]["bytes"] == 0
            gpucomm.trim()
            return ctypes.string_at(address, 1)[0]
        """
    )
    assert peer.run("status_of_child(map_and_trim)") == 0
    assert peer.run("gpucomm.stats()['pinned']['bytes']") > 0


def test_a_child_finds_no_lock_held(peer):
    peer.run(
        """
        take_recv_buffer = _function(host_buffers, "take_recv_buffer", c_void_p, ctypes.c_size_t)
        return_recv_buffer = _function(
            host_buffers, "return_recv_buffer", None, c_void_p, ctypes.c_size_t
        )
        count = _function(counters, "count_fallback", None, c_int, c_char_p, c_void_p)
        count_fallback = lambda text: count(0, text, None)
        # Many long reasons make each count hold the lock for a while.
        for number in range(1000):
            count_fallback(b"%4000d" % number)
        is_over = threading.Event()

        def use_locks():
            return_slot(take_slot(0, context))
            return_recv_buffer(take_recv_buffer(1), 0)
            count_fallback(b"%4000d" % 999)

        def keep_using_locks():
            while not is_over.is_set():
                use_locks()
                gpucomm.trim()

        def in_child():
            gpucomm.trim()
            count_fallback(b"in the child")

        thread = threading.Thread(target=keep_using_locks)
        thread.start()
        has_failed = any(status_of_child(in_child) for _ in range(30))
        is_over.set()
        thread.join()
        """
    )
    assert not peer.run("has_failed")
