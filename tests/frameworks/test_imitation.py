"""Runs the scenario of the real frameworks without them, so that it is sound before a GPU run."""

import pytest

from tests.frameworks import scenarios
from tests.support import cuda
from tests.support.exporters import export


@pytest.mark.mpi
@pytest.mark.emulator
@pytest.mark.parametrize(
    ("kind", "routes"),
    [
        ("device", scenarios.EXPORTABLE),
        ("vmm", scenarios.EXPORTABLE),
        ("pool", scenarios.NOT_EXPORTABLE),
    ],
)
def test_messages_follow_the_current_stream(comm, kind, routes):
    stream = cuda.Stream()

    def allocate(nbytes):
        address = cuda.Allocation(nbytes, kind).address
        return export("torch", address, nbytes, "u1", stream=stream.handle), address

    scenarios.check_stream_order(comm, allocate, stream.handle, routes)
