"""What a message costs in driver calls, once everything is set up."""

import pytest

from tests.support import cuda
from tests.support.messages import MIB, Buffer, unintercepted

POLLS = ("cuEventQuery", "cuStreamQuery")
ROUNDS = 10


@pytest.mark.emulator
@pytest.mark.mpi
def test_a_message_takes_at_most_sixteen_driver_calls(comm):
    transfer = comm.Recv if comm.rank else comm.Send
    buffers = [Buffer(size, seed=None if comm.rank else 1) for size in (8, 16 * MIB)]
    for context in (cuda.current_context(), 0):
        cuda.call("cuCtxSetCurrent", context)
        for buffer in buffers:
            transfer(buffer.array, 1 - comm.rank)
            unintercepted(comm).Barrier()
            # On a busy machine the progress thread may take over a step, and enter the context too.
            batches = []
            for _ in range(5):
                cuda.reset_counters()
                for _ in range(ROUNDS):
                    transfer(buffer.array, 1 - comm.rank)
                counters = cuda.counters()
                batches.append(counters["calls"] - sum(counters[name] for name in POLLS))
            both = unintercepted(comm).allreduce(min(batches)) / ROUNDS
            if comm.rank == 0:
                print(f"{buffer.size} bytes, {'a' if context else 'no'} context: {both} calls")
            assert both <= 16, {name: n for name, n in counters.items() if n}
            assert cuda.current_context() == context
            buffer.check_seed(1)
