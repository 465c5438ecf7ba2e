"""A producer passes frames to a consumer through a ring of shared GPU buffers.

    python examples/frame_ring.py
    GPUCOMM_DRIVER=emulated python examples/frame_ring.py    # without a GPU

The buffers are shared and opened once. After that only slot numbers cross the pipe, neither host
waits for its GPU, and two events for each slot order the GPU's work. A wait covers only the records
issued before it, so each side records first and then tells the other, who waits only after hearing.

Delete either wait, and on the emulator with GPUCOMM_EMULATOR_DELAY_US=5000 the frames are wrong.
"""

import multiprocessing
from multiprocessing.connection import Connection

import numpy as np

import gpucomm
from gpucomm.cuda import Event, Stream

SLOTS = 3
FRAMES = 200
SHAPE = (120, 160, 3)


def produce(pipe: Connection) -> None:
    ring = gpucomm.empty((SLOTS, *SHAPE), np.uint8)
    filled = [Event(interprocess=True) for _ in range(SLOTS)]
    emptied = [Event(interprocess=True) for _ in range(SLOTS)]
    stream = Stream(non_blocking=True)  # with a framework, the stream that runs your kernels

    with gpucomm.share(ring) as export:
        pipe.send((export.handle, filled, emptied))
        for number in range(FRAMES):
            slot = number if number < SLOTS else pipe.recv()
            emptied[slot].wait(stream)
            ring[slot].fill(number, stream)  # stands for the kernel that renders a frame
            filled[slot].record(stream)
            pipe.send(slot)
        pipe.send(None)
        while pipe.recv() is not None:
            pass
    # The memory and the events belong to this process, so it must outlast their use.
    export.wait_closed()


def consume(pipe: Connection) -> None:
    handle, filled, emptied = pipe.recv()
    with handle.open() as ring:
        stream = Stream(device=ring.device, non_blocking=True)
        film = gpucomm.empty((FRAMES, *SHAPE), np.uint8, device=ring.device)
        for number, slot in enumerate(iter(pipe.recv, None)):
            filled[slot].wait(stream)
            film[number].copy_from(ring[slot], stream)  # stands for the kernel that uses it
            emptied[slot].record(stream)
            pipe.send(slot)
        stream.synchronize()
    pipe.send(None)
    wrong = sum((frame != number).any() for number, frame in enumerate(film.to_numpy()))
    if wrong:
        raise SystemExit(f"{wrong} of {FRAMES} frames are wrong")
    print(f"{FRAMES} frames arrived intact through {SLOTS} shared buffers")


def main() -> None:
    # A child that is forked after CUDA has started cannot use it.
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    consumer = context.Process(target=consume, args=(there,), daemon=True)
    consumer.start()
    there.close()  # so that the consumer's death ends a recv here
    produce(here)
    consumer.join()
    raise SystemExit(consumer.exitcode)


if __name__ == "__main__":
    main()
