"""Who keeps the memory, through revocation, death, fork and exit."""

import weakref

import numpy as np
import pytest

import gpucomm
from tests.sharing.arrays import Foreign
from tests.sharing.peer import eventually

MAPPINGS = "gpucomm.stats()['ipc_cache']['mappings']"
EXPORT = "export = gpucomm.share(gpucomm.to_device(np.arange(4)))"


def export_and_watch():
    """The export alone holds the array; the reference dies when the export lets go."""
    array = Foreign(np.arange(4))
    weakref.finalize(array, array.memory.free).atexit = False
    return gpucomm.share(array), weakref.ref(array)


def test_views_outlive_the_producers_array_and_its_revocation(consumer):
    export, array = export_and_watch()
    consumer.run("view = handle.open()", handle=export.handle)
    export.revoke()
    export.revoke()
    assert not export.wait_closed(0.01)
    assert array() is not None
    assert consumer.run("view.to_numpy().tolist()") == [0, 1, 2, 3]
    with pytest.raises(gpucomm.RevokedHandleError, match="revoked"):
        consumer.run("handle.open()")
    assert consumer.run("view.to_numpy().tolist()") == [0, 1, 2, 3]
    consumer.run("view.close(); view.close()")
    assert consumer.run(MAPPINGS) == 0
    eventually(lambda: array() is None)


def test_revoking_frees_an_export_that_was_never_opened(consumer):
    export, array = export_and_watch()
    assert export.wait_closed(0)
    assert array() is not None
    export.revoke()
    assert array() is None
    with pytest.raises(gpucomm.RevokedHandleError):
        consumer.run("handle.open()", handle=export.handle)


def test_a_consumer_survives_a_killed_producer(consumer, new_peer):
    exporter, latecomer = new_peer(), new_peer()
    exporter.run(EXPORT)
    handle = exporter.run("export.handle")
    consumer.run("view = handle.open()", handle=handle)
    assert consumer.run("view.exporter_alive()")
    exporter.kill()
    assert not consumer.run("view.exporter_alive()")
    for peer in (consumer, latecomer):
        with pytest.raises(gpucomm.ExporterGoneError, match="has ended"):
            peer.run("handle.open()", handle=handle)
    assert not consumer.run("view.exporter_alive()")
    consumer.run("view.close()")
    assert consumer.run(MAPPINGS) == 0


def test_the_producer_is_killed_during_an_open(consumer, new_peer):
    exporter = new_peer()
    exporter.run("array = gpucomm.empty(4, 'int8'); latch = cuda.legacy_stream().hold()")
    exporter.run("export = gpucomm.share(array)")
    consumer.start("handle.open()", handle=exporter.run("export.handle"))
    eventually(lambda: not exporter.run("export.wait_closed(0)"))
    exporter.kill()
    with pytest.raises(gpucomm.ExporterGoneError):
        consumer.result()


def test_a_killed_consumer_releases_its_hold(new_peer):
    victim = new_peer()
    export, array = export_and_watch()
    victim.run("views = [handle.open(), handle.open()]", handle=export.handle)
    export.revoke()
    assert not export.wait_closed(0)
    victim.kill()
    assert export.wait_closed(20)
    assert array() is None


def test_a_handle_outlives_its_export_object(consumer):
    handle = gpucomm.share(gpucomm.to_device(np.arange(2))).handle
    assert consumer.run("handle.open().to_numpy().tolist()", handle=handle) == [0, 1]


def test_revoking_one_export_leaves_the_others_open(consumer):
    array = gpucomm.to_device(np.arange(3))
    exports = [gpucomm.share(array[n]) for n in range(3)]
    consumer.run("views = [h.open() for h in handles]", handles=[e.handle for e in exports])
    for revoked, export in enumerate(exports):
        export.revoke()
        for n in reversed(range(3)):
            if n > revoked:
                assert consumer.run(f"handles[{n}].open().to_numpy()") == n
            else:
                with pytest.raises(gpucomm.RevokedHandleError):
                    consumer.run(f"handles[{n}].open()")


@pytest.mark.parametrize(
    "derive",
    [
        "view[1:]",
        "view.__dlpack__(max_version=(1, 0))",
        "(view, view.__cuda_array_interface__)",
        "handle.open()",
    ],
)
def test_what_is_made_from_a_view_keeps_it_mapped(consumer, derive):
    export, array = export_and_watch()
    consumer.run(
        f"""
        with handle.open() as view:
            address, made = view.address, {derive}
        del view
        """,
        handle=export.handle,
    )
    export.revoke()
    assert not export.wait_closed(0)
    assert consumer.run("cuda.read(address, 32).view(np.int64).tolist()") == [0, 1, 2, 3]
    consumer.run("del made")
    assert export.wait_closed(0)
    assert array() is None


@pytest.mark.parametrize("ending", ["view.close()", "del view"])
def test_the_hold_lasts_until_the_consumers_queued_work_ends(consumer, ending):
    array = gpucomm.to_device(np.zeros(4096, np.uint8))
    with gpucomm.share(array) as export:
        consumer.run("view = handle.open(); stream = cuda.Stream()", handle=export.handle)
    consumer.start(f"stream.delay(0.1); stream.fill(view.address, 8, 4096); {ending}")
    assert export.wait_closed(20)
    assert (array.to_numpy() == 8).all()
    consumer.result()


def test_a_view_dropped_by_another_thread_does_not_make_that_thread_wait(consumer):
    with gpucomm.share(gpucomm.empty(4, "int8")) as export:
        consumer.run("views = [handle.open()]", handle=export.handle)
    consumer.run(
        """
        latch = cuda.Stream().hold()
        thread = threading.Thread(target=views.clear)
        thread.start()
        thread.join()
        """
    )
    assert not export.wait_closed(0)
    assert not consumer.run("latch.timed_out")
    consumer.run("latch.release()")
    assert export.wait_closed(20)


def test_opens_race_revocations_and_the_collector(consumer):
    """Views die in cycles, so finalizers run inside gpucomm's own locks."""
    exports = [gpucomm.share(gpucomm.to_device(np.full(4, n))) for n in range(12)]
    consumer.run(
        """
        class Cycle:
            def __init__(self, view):
                self.view, self.cycle = view, self
                self.export = gpucomm.share(own)
                self.own_view = self.export.handle.open()
            def __del__(self):
                self.export.revoke()
                self.view.close()

        def churn():
            for number, handle in enumerate(handles):
                try:
                    while True:
                        view = Cycle(handle.open()).view[...]
                        seen.add((number, *view.to_numpy().tolist()))
                except gpucomm.RevokedHandleError:
                    pass

        own, seen, thresholds = gpucomm.empty(1, "int8"), set(), gc.get_threshold()
        gc.set_threshold(7, 2, 2)
        threads = [threading.Thread(target=churn) for _ in range(3)]
        for thread in threads:
            thread.start()
        """,
        handles=[export.handle for export in exports],
    )
    for number, export in enumerate(exports):
        eventually(lambda number=number: consumer.run(f"{(number,) * 5} in seen"))
        export.revoke()
    consumer.run(
        "[thread.join() for thread in threads]; gc.set_threshold(*thresholds); gc.collect()"
    )
    assert consumer.run("seen") == {(number,) * 5 for number in range(12)}
    assert all(export.wait_closed(20) for export in exports)
    assert consumer.run(MAPPINGS) == 0


def test_an_interrupted_open_holds_nothing(consumer, new_peer):
    exporter = new_peer()
    exporter.run(EXPORT)
    consumer.run("handle.open().close()", handle=exporter.run("export.handle"))
    exporter.pause()
    consumer.run(
        """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            handle.open()
        except KeyboardInterrupt as error:
            kept = error
        """
    )
    exporter.resume()
    assert exporter.run("export.wait_closed(20)")
    assert consumer.run("handle.open().to_numpy().tolist()") == [0, 1, 2, 3]


# Fork

FORK_AND_LINGER = """
    ready, announce = os.pipe()
    if os.fork() == 0:
        os.write(announce, b"!")
        import select
        select.select([0], [], [], 60)  # until the test closes the parent's standard input
        os._exit(0)
    os.read(ready, 1)
"""


def test_a_child_forked_after_import_can_share(new_peer):
    peer = new_peer()
    with gpucomm.share(gpucomm.to_device(np.arange(4))) as export:
        peer.run(
            """
            child = os.fork()
            if child == 0:
                with handle.open() as view, gpucomm.share(gpucomm.empty(1, "int8")):
                    view[0] = 9
                os._exit(0)
            """,
            handle=export.handle,
        )
        assert peer.run("os.waitpid(child, 0)[1]") == 0
        assert peer.run("handle.open().to_numpy().tolist()") == [9, 1, 2, 3]


def test_a_childs_exit_leaves_the_parents_views_and_exports_alone(new_peer):
    peer = new_peer()
    with gpucomm.share(gpucomm.to_device(np.arange(4))) as export:
        peer.run("view = handle.open()", handle=export.handle)
    peer.run(EXPORT)
    with peer.run("export.handle").open() as view:
        peer.run(
            """
            child = os.fork()
            if child == 0:
                view.close()
                export.revoke()
                assert export.wait_closed()
                gpucomm.trim()
                sys.exit(0)
            """
        )
        assert peer.run("os.waitpid(child, 0)[1]") == 0
        assert peer.run("view.to_numpy().tolist()") == [0, 1, 2, 3]
        assert not export.wait_closed(0)
        assert view.exporter_alive()
        assert peer.run("export.handle").open().to_numpy().tolist() == [0, 1, 2, 3]
    assert "Warning: this process is exiting" not in peer.exit()


def test_a_killed_consumers_child_keeps_no_hold(new_peer):
    victim = new_peer()
    with gpucomm.share(gpucomm.empty(4, "int8")) as export:
        victim.run("view = handle.open()", handle=export.handle)
    victim.run(FORK_AND_LINGER)
    victim.kill()
    assert export.wait_closed(20)


def test_a_killed_exporters_child_does_not_hide_the_death(consumer, new_peer):
    exporter = new_peer()
    exporter.run(EXPORT)
    consumer.run("view = handle.open()", handle=exporter.run("export.handle"))
    exporter.run(FORK_AND_LINGER)
    exporter.kill()
    assert not consumer.run("view.exporter_alive()")
    with pytest.raises(gpucomm.ExporterGoneError):
        consumer.run("handle.open()")


# Exit


def test_an_exporter_that_exits_with_views_open_warns(consumer, new_peer):
    exporter = new_peer()
    exporter.run(EXPORT)
    consumer.run("view = handle.open()", handle=exporter.run("export.handle"))
    assert "RuntimeWarning: this process is exiting while" in exporter.exit()
    assert not consumer.run("view.exporter_alive()")


def test_a_forked_worker_that_exits_with_views_open_warns(consumer, new_peer):
    parent = new_peer()
    parent.run(
        """
        import multiprocessing
        def work():
            handles.put(gpucomm.share(gpucomm.empty(4, "int8")).handle)
            done.wait()
        context = multiprocessing.get_context("fork")
        handles, done = context.Queue(), context.Event()
        worker = context.Process(target=work, daemon=True)
        worker.start()
        """
    )
    consumer.run("view = handle.open()", handle=parent.run("handles.get()"))
    parent.run("done.set(); worker.join()")
    assert "RuntimeWarning: this process is exiting while" in parent.exit()


def test_exit_is_quiet_otherwise(consumer, new_peer):
    peer = new_peer()
    peer.run(EXPORT)
    consumer.run("handle.open().close()", handle=peer.run("export.handle"))
    with gpucomm.share(gpucomm.empty(4, "int8")) as export:
        peer.run("views = handle.open(), export.handle.open()", handle=export.handle)
    assert peer.exit() == ""
    assert export.wait_closed(20)


@pytest.mark.emulator
def test_a_graph_capture_puts_off_the_release(consumer):
    with gpucomm.share(gpucomm.empty(4, "int8")) as export:
        consumer.run("view = handle.open()", handle=export.handle)
    consumer.run("capture = cuda.Stream().capturing(); capture.__enter__(); view.close()")
    assert not export.wait_closed(0)
    with pytest.raises(AssertionError, match="cuStreamEndCapture"):
        consumer.run(
            """
            try:
                capture.__exit__(None, None, None)
            except cuda.CudaError as error:
                raise AssertionError(str(error)) from None
            """
        )
    assert export.wait_closed(20)
