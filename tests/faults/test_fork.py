"""A forked child must not wait for a lock that one of its parent's threads held."""

import pytest

from tests.sharing.peer import Peer


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("module", "name"), [("samples", "acquire_sample"), ("ring", "acquire_ring")]
)
def test_a_child_can_trim_while_its_parent_allocates(module, name):
    peer = Peer()
    try:
        peer.run(
            f"""
            import signal, threading
            from gpucomm._memory import {module}
            from tests.sharing import cache
            from tests.sharing.cache import Fault, byref, c_void_p
            from tests.support.messages import eventually
            acquire = cache._function({module}, "{name}", c_void_p, c_void_p, c_void_p)
            context = cache._context(cuda.use_device(0), byref(Fault()))
            latch = cuda.Stream().hold()
            cuda.reset_counters()
            thread = threading.Thread(target=acquire, args=(context, byref(Fault())))
            thread.start()
            eventually(lambda: cuda.counters()["cuMemAlloc"])
            child = os.fork()
            if child == 0:
                signal.alarm(5)
                gpucomm.trim()
                os._exit(0)
            latch.release()
            thread.join()
            """
        )
        assert peer.run("os.waitpid(child, 0)[1]") == 0
    finally:
        peer.discard()
