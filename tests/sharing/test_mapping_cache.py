"""The cache of mappings that messages and sharing both use. This process exports."""

import numpy as np
import pytest

import gpucomm
from tests.sharing import cache
from tests.sharing.peer import eventually
from tests.support import cuda

SIZE = 2 << 20


@pytest.fixture
def allocate():
    """Makes an allocation that starts with the given byte, and returns it and its export."""
    made = []

    def make(byte, size=SIZE):
        made.append(cuda.Allocation(size))
        made[-1].write(np.uint8([byte]))
        return made[-1], cache.export(made[-1].address)

    yield make
    for memory in made:
        memory.free()


@pytest.fixture
def importer(allocate, new_peer):
    """Asks for `allocate` so that importers end before the memory is freed."""

    def start(**env):
        peer = new_peer(**env)
        peer.run("from tests.sharing.cache import *")
        return peer

    return start


@pytest.mark.emulator
def test_a_hit_costs_no_driver_call(allocate, importer):
    peer, (memory, exported) = importer(), allocate(1)
    assert peer.run("use(exported)", exported=exported) == 1
    cuda.reset_counters()
    assert cache.export(memory.address + 100) == exported
    assert cuda.counters()["cuIpcGetMemHandle"] == 0
    peer.run("cuda.reset_counters(); [release(acquire(exported)) for _ in range(50)]")
    calls = {name for name, count in peer.run("cuda.counters()").items() if count}
    # These two are the test's own look-up of its context.
    assert {name for name in calls if name.startswith("cu")} <= {"cuCtxGetCurrent", "cuCtxGetId"}
    assert peer.run("figures('hits', 'opens', 'idle_bytes')") == (50, 1, SIZE)
    peer.run("gpucomm.trim()")
    assert peer.run("figures('mappings', 'mapped_bytes', 'idle_bytes', 'closes')") == (0, 0, 0, 1)


def test_a_new_allocation_at_an_old_address_gives_the_new_bytes(allocate, importer):
    peer, addresses = importer(), set()
    for byte in range(8):
        memory, exported = allocate(byte)
        addresses.add(memory.address)
        assert peer.run("use(exported)", exported=exported) == byte
        memory.free()
    assert peer.run("figures('mappings', 'opens')") == (len(addresses), 8)


def test_the_limit_spares_the_latest_and_evicts_the_least_recently_used(allocate, importer):
    peer = importer(GPUCOMM_IPC_CACHE_LIMIT=str(2 * SIZE))
    peer.run(
        "[use(exported[n]) for n in (0, 1, 2, 0, 3)]", exported=[allocate(0)[1] for _ in "0123"]
    )
    eventually(lambda: peer.run("figures('closes')") == (1,))
    peer.run("[use(exported[n]) for n in (2, 0, 3)]")
    assert peer.run("figures('opens', 'closes', 'idle_bytes')") == (4, 1, 3 * SIZE)

    assert peer.run("use(large), use(large)", large=allocate(7, 8 * SIZE)[1]) == (7, 7)
    eventually(lambda: peer.run("figures('opens', 'idle_bytes')") == (5, 10 * SIZE))


def test_mappings_over_the_limit_close_by_themselves_and_others_stay(allocate, importer):
    peer = importer(GPUCOMM_IPC_CACHE_LIMIT="0")
    peer.run(
        "held = acquire(exported); use(latest)", exported=allocate(1)[1], latest=allocate(0)[1]
    )
    for byte in (2, 3):  # the second finds the eviction thread asleep
        assert peer.run("use(exported)", exported=allocate(byte)[1]) == byte
        eventually(lambda: peer.run("figures('mappings', 'idle_bytes')") == (2, SIZE))
    peer.run("gpucomm.trim()")
    assert peer.run("first_byte(held)") == 1
    peer.run("release(held); gpucomm.trim()")
    assert peer.run("figures('mapped_bytes', 'opens', 'closes')") == (0, 4, 4)
    assert peer.exit() == ""


@pytest.mark.emulator
@pytest.mark.parametrize("code", [2, 208], ids=["out of memory", "already mapped"])
def test_a_message_leaves_what_is_in_its_way_to_be_closed_later(allocate, importer, code):
    peer = importer()
    peer.run("use(idle); held = acquire(busy)", idle=allocate(1)[1], busy=allocate(2)[1])
    peer.run(f"cuda.inject_fault('cuIpcOpenMemHandle_v2', {code}, 1); latch = cuda.Stream().hold()")
    with pytest.raises(gpucomm.DriverError) as caught:
        peer.run("use(exported, may_close=False)", exported=allocate(3)[1])
    assert caught.value.code == code
    assert not peer.run("latch.release() or latch.timed_out")
    eventually(lambda: peer.run("figures('closes')") == (1,))
    assert peer.run("use(exported, may_close=False), first_byte(held)") == (3, 2)


def test_threads_churn_a_tiny_cache_while_one_allocation_is_shared(allocate, importer):
    peer = importer(GPUCOMM_IPC_CACHE_LIMIT="1")
    shared = gpucomm.to_device(np.zeros(SIZE, np.uint8))
    exported = [cache.export(shared.address), *(allocate(byte)[1] for byte in range(1, 20))]
    with gpucomm.share(shared[5:9]) as export:
        peer.run(
            """
            from concurrent.futures import ThreadPoolExecutor
            view = handle.open()
            order = np.random.default_rng(0).integers(20, size=200).tolist()
            with ThreadPoolExecutor(4) as pool:
                seen = list(pool.map(use, [exported[n] for n in order]))
            """,
            handle=export.handle,
            exported=exported,
        )
    assert peer.run("seen == order")
    peer.run("gpucomm.trim(); view[...] = 6")
    assert shared.to_numpy()[4:10].tolist() == [0, 6, 6, 6, 6, 0]
    peer.run("held = acquire(exported[0]); view.close()")
    assert export.wait_closed(0)
    assert peer.run("(first_byte(held), *figures('mappings'))") == (0, 1)
    peer.run("release(held); gpucomm.trim()")
    opens, closes = peer.run("figures('opens', 'closes')")
    assert opens == closes >= 20
    if cuda.EMULATED:
        counters = peer.run("cuda.counters()")
        assert (counters["cuIpcCloseMemHandle"], counters["open_mappings"]) == (opens, 0)


@pytest.mark.emulator
@pytest.mark.parametrize("code", [2, 208], ids=["out of memory", "already mapped"])
def test_a_refused_open_makes_room_and_tries_again(allocate, importer, code):
    peer = importer()
    peer.run("use(idle); held = acquire(busy)", idle=allocate(1)[1], busy=allocate(2)[1])
    peer.run(f"cuda.inject_fault('cuIpcOpenMemHandle_v2', {code}, 1)")
    assert peer.run("use(exported), first_byte(held)", exported=allocate(3)[1]) == (3, 2)
    assert peer.run("figures('opens', 'closes')") == (3, 1)

    peer.run(f"cuda.inject_fault('cuIpcOpenMemHandle_v2', {code})")
    with pytest.raises(gpucomm.DriverError) as caught:
        peer.run("use(idle)")
    assert (caught.value.call, caught.value.code) == ("cuIpcOpenMemHandle", code)
    assert peer.run("cuda.clear_faults(), use(idle)") == (None, 1)


@pytest.mark.emulator
def test_a_close_that_waits_for_the_gpu_holds_up_no_hit(allocate, importer):
    peer = importer()
    peer.run("use(idle); held = acquire(busy)", idle=allocate(1)[1], busy=allocate(2)[1])
    peer.run("latch = cuda.Stream().hold(); trim = threading.Thread(target=gpucomm.trim)")
    peer.run("trim.start()")
    eventually(lambda: peer.run("cuda.counters()['cuIpcCloseMemHandle']"))
    # The driver itself holds up copies meanwhile, so the byte is read afterwards.
    peer.run("again = acquire(busy)")
    assert peer.run("trim.is_alive(), latch.timed_out") == (True, False)
    peer.run("latch.release(); trim.join()")
    assert peer.run("first_byte(again), figures('opens', 'closes')") == (2, (2, 1))


def test_a_forked_child_forgets_the_mappings(allocate, importer):
    peer = importer()
    peer.run("use(idle); held = acquire(busy)", idle=allocate(1)[1], busy=allocate(2)[1])
    peer.run(
        """
        child = os.fork()
        if child == 0:
            release(held)
            gpucomm.trim()
            sys.exit(sum(gpucomm.stats()["ipc_cache"].values()))
        """
    )
    assert peer.run("os.waitpid(child, 0)[1]") == 0
    assert peer.run("(use(idle), first_byte(held), *figures('opens', 'closes'))") == (1, 2, 2, 0)


def test_a_mapping_dies_with_its_context(allocate, importer):
    peer = importer()
    peer.run("context = cuda.create_context()", exported=allocate(4)[1])
    peer.run("with cuda.pushed(context): use(exported)")
    peer.run("cuda.call('cuCtxDestroy_v2', context); held = acquire(exported); gpucomm.trim()")
    assert peer.run("(first_byte(held), *figures('mappings'))") == (4, 1)
    if cuda.EMULATED:
        assert peer.run("cuda.counters()['cuIpcCloseMemHandle']") == 0
    assert peer.exit() == ""
