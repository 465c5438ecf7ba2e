"""Runs on every rank the test functions that job.py sends, until that hangs up."""

import faulthandler
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

import pytest


def forget_last_test(world):
    import gpucomm

    world.Barrier()
    gc.collect()
    gpucomm.trim()
    gpucomm.reset_stats()
    world.Barrier()


def share_one_node():
    """Whatever MPI says: most tests need the routes within a node."""
    from gpucomm._comm import agreement

    survey = agreement._survey
    agreement._survey = lambda private: ([0] * private.size, survey(private)[1])


def run(world, module_name, function_name, arguments):
    import gpucomm
    from tests.support.environment import LACKS_THREADS

    function = getattr(importlib.import_module(module_name), function_name)
    if "comm" in arguments:
        arguments["comm"] = gpucomm.wrap(world)
    function(**arguments)
    if LACKS_THREADS and "comm" in arguments and not sys.modules["mpi4py.MPI"].Is_finalized():
        world.Barrier()  # a peer may need this rank's progress still
    sys.stdout.flush()


def main(socket_path):
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    sys.path[0] = str(Path(__file__).parents[2])
    from mpi4py.MPI import COMM_WORLD

    from tests.support.environment import RANKS_ARE_APART

    if RANKS_ARE_APART:
        share_one_node()
    if os.environ.get("NO_POLL_HOOK"):
        importlib.import_module("gpucomm._mpi.table").forget_poll_hook()

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as parent:
        parent.connect(socket_path)
        try:
            for turn, call in enumerate(iter(lambda: parent.recv(1 << 17), b"")):
                if turn:
                    forget_last_test(COMM_WORLD)
                try:
                    run(COMM_WORLD, *pickle.loads(call))
                    parent.send(b".")
                except pytest.skip.Exception as skipped:
                    parent.send(f"s{skipped}".encode())
        except BaseException:
            print(f"rank {COMM_WORLD.rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            time.sleep(0.2)  # an abort discards output that the launcher has not yet forwarded
            COMM_WORLD.Abort(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
