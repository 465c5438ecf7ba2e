"""Sharing when an array, a thread or the exporter lets it down."""

import errno
import os
import socket
import threading

import numpy as np
import pytest

import gpucomm
from gpucomm._base import log, settings
from gpucomm._sharing import background, handle_format, wire
from tests.support import cuda
from tests.support.exporters import export


def test_an_exports_own_process_is_told_of_a_revocation():
    offer = gpucomm.share(gpucomm.to_device([1, 2]))
    assert "on offer" in repr(offer) and offer.handle != bytes(offer.handle)
    first, second = offer.handle.open(), offer.handle.open()
    offer.revoke()
    assert "revoked" in repr(offer)
    with pytest.raises(gpucomm.RevokedHandleError):
        offer.handle.open()
    first.close()
    with pytest.raises(gpucomm.BufferAccessError, match="closed"):
        first.exporter_alive()
    assert second.exporter_alive() and second.to_numpy().tolist() == [1, 2]
    second.close()
    assert offer.wait_closed(20)


def test_a_record_with_too_many_fields():
    array = gpucomm.empty(1, [(f"field{number}", "u1") for number in range(1000)])
    with pytest.raises(gpucomm.BufferTypeError, match="too many fields"):
        gpucomm.share(array)


def test_an_array_that_exports_only_copies():
    def as_copy(managed):
        managed.flags = 2

    memory = gpucomm.to_device(np.arange(4, dtype="i4"))
    array = export("dlpack", memory.address, 4, "i4")
    array.edit_tensor = as_copy
    with pytest.raises(gpucomm.BufferAccessError, match="pass copy=True"):
        gpucomm.share(array)
    with gpucomm.share(array, copy=True) as offer, offer.handle.open() as view:
        assert view.to_numpy().tolist() == [0, 1, 2, 3]


def test_a_clean_up_that_fails_does_not_stop_the_next(monkeypatch):
    warnings, done = [], threading.Event()
    monkeypatch.setattr(log, "warning", warnings.append)
    background.start()
    background.submit(lambda: 1 / 0)
    background.submit(lambda: done.set() or True)
    assert done.wait(20)
    assert len(warnings) == 1 and "a clean-up failed: ZeroDivisionError" in warnings[0]


@pytest.fixture
def deaf_exporter():
    """A handle whose exporter accepts nobody, and the name of its socket."""
    name = os.urandom(16)
    with wire.new_socket() as server:
        server.bind(wire.socket_name(name))
        server.listen(0)
        encoded = handle_format.encode(wire.THIS_MACHINE, name, bytes(16))
        yield gpucomm.SharedHandle.from_bytes(encoded), wire.socket_name(name)


def test_an_exporter_whose_backlog_is_full_times_out(deaf_exporter, monkeypatch):
    handle, name = deaf_exporter
    monkeypatch.setattr(settings, "OPEN_TIMEOUT", 0.05)
    with wire.new_socket() as earlier:
        earlier.connect(name)
        with pytest.raises(gpucomm.SharingError, match=r"not answered.*GPUCOMM_OPEN_TIMEOUT"):
            handle.open()


def test_a_connection_that_the_system_forbids(deaf_exporter, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect_ex", lambda self, name: errno.EACCES)
    with pytest.raises(gpucomm.SharingError, match=f"cannot reach .*{os.strerror(errno.EACCES)}"):
        deaf_exporter[0].open()


def test_an_exporter_of_another_user_is_refused(deaf_exporter, monkeypatch):
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    with pytest.raises(gpucomm.ForeignHandleError, match="another user"):
        deaf_exporter[0].open()


def test_no_thread_to_spare_and_an_exporter_that_dies_during_an_open(new_peer, monkeypatch):
    from gpucomm._sharing import layout

    exporter = new_peer()
    exporter.run("offers = [gpucomm.share(gpucomm.to_device([n])) for n in (1, 2)]")
    first, second = exporter.run("[offer.handle for offer in offers]")

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(background, "_worker", background._Worker())
        patch.setattr(threading.Thread, "start", refuse)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="new thread"):
                first.open()
    with first.open() as view:
        assert view.to_numpy().tolist() == [1]
    gpucomm.trim()

    if cuda.EMULATED:  # what a driver does with a dead process's handle is undefined
        decode = layout.decode
        monkeypatch.setattr(layout, "decode", lambda *reply: exporter.kill() or decode(*reply))
        with pytest.raises(gpucomm.ExporterGoneError):
            second.open()
