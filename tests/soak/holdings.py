"""What a process holds, and whether that has stopped growing."""

import contextlib
import ctypes
import gc
import os
import re
import sys
from pathlib import Path

import gpucomm
from tests.support import cuda
from tests.support.messages import eventually

# How far each may rise after the warm-up. Pools keep their high-water mark, which an unusual
# burst still lifts; a leak of one item per round goes far past these.
SLACK = {
    "private KiB": 4096,
    "shared KiB": 8192,  # MPI's queues and the pools become resident as they are first touched
    "heap KiB": 256,
    "Python blocks": 1000,
    "files": 2,
    "threads": 2,
    "memory maps": 96,
    "events": 128,
    "streams": 2,
    "device KiB": 4096,
    "communicators": 0,
}


def heap_bytes():
    class Figures(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CFUNCTYPE(Figures)(("mallinfo2", ctypes.CDLL(None)))
    figures = mallinfo().values
    return figures[4] + figures[7]  # in mappings of their own, and in arenas


def count_threads():
    """Not the emulator's, which linger after a stream's last work. Streams are counted apart."""
    count = 0
    for name in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            count += (name / "comm").read_text() != "emulated stream\n"
    return count


def at_rest(world):
    """Without `trim`, which would hide a cache that has no bound."""
    gc.collect()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    eventually(lambda: gpucomm.stats()["communicators"]["closing"] == 0)
    # A mapping stays for as long as its allocation does, so what the peers hold is the bound.
    own = cuda.counters()["device_bytes"]
    peers = world.allreduce(own) - own
    eventually(lambda: cuda.counters()["mapped_bytes"] <= peers)
    ctypes.CDLL(None).malloc_trim(0)
    status, counters = Path("/proc/self/status").read_text(), cuda.counters()
    return {
        "private KiB": int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
        "shared KiB": int(re.search(r"RssShmem:\s*(\d+)", status)[1]),
        "heap KiB": heap_bytes() >> 10,
        "Python blocks": sys.getallocatedblocks(),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": count_threads(),
        "memory maps": Path("/proc/self/maps").read_text().count("\n"),
        "events": counters["events"],
        "streams": counters["streams"],
        "IPC mappings": counters["open_mappings"],
        "device KiB": counters["device_bytes"] >> 10,
        "communicators": gpucomm.stats()["communicators"]["open"],
    }


def check_no_mapping_is_in_use():
    gpucomm.trim()
    eventually(lambda: cuda.counters()["open_mappings"] == 0)


def check_flat(history):
    for name, slack in SLACK.items():
        values = [sample[name] for sample in history]
        assert min(values[-2:]) <= values[0] + slack, f"{name} grew: {values}"
