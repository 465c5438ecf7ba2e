"""Faults in sharing that the sweep cannot stage, since they need driver calls of the test's own."""

import pytest

import gpucomm
from tests.support import cuda
from tests.support.messages import KIB, Buffer, filled


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_close_outlasts_queued_writes_though_a_call_fails(comm):
    stream, peer = cuda.Stream(), 1 - comm.rank
    for symbol in ("cuCtxSynchronize", "cuCtxGetCurrent", "cuCtxGetId"):
        source = Buffer(KIB)
        with gpucomm.share(source.array) as export:
            with comm.sendrecv(export.handle, peer).open() as view:
                comm.Barrier()
                stream.delay(0.1)
                stream.fill(view.__cuda_array_interface__["data"][0], 7, KIB)
                cuda.inject_fault(symbol, 999, nth=1)
            del view
            cuda.clear_faults()
            assert export.wait_closed(10)
        source.check(filled(KIB, 7))
