"""Handles, and both directions of sharing's socket. Every socket here is the test's own."""

import contextlib
import os
import socket
import struct
import threading
import zlib

import numpy as np
import pytest

import gpucomm
from gpucomm._sharing import handle_format, layout, wire
from tests.fuzz.inputs import inputs, mutated


@pytest.fixture
def export():
    with gpucomm.share(gpucomm.to_device(np.arange(24).reshape(4, 6))) as export:
        yield export


@inputs(20_000)
def test_handle_bytes(random, count):
    """They are only read, never opened."""
    for _ in range(count):
        original = handle_format.encode(*(random.randbytes(16) for _ in range(3)))
        data = mutated(random, original)
        is_resealed = random.random() < 0.5
        if is_resealed:
            data = data[:-4] + struct.pack("<I", zlib.crc32(data[:-4]))
        try:
            handle = gpucomm.SharedHandle.from_bytes(data)
        except (gpucomm.DamagedHandleError, gpucomm.HandleVersionError):
            assert data != original
        else:
            assert bytes(handle) == data and (is_resealed or data == original)


@inputs(5000)
def test_requests_to_the_listener(export, random, count):
    _, exporter, token = handle_format.decode(bytes(export.handle))
    kinds, granted = (wire.OPEN, wire.RESUME, wire.RELEASE), 0
    for _ in range(count // 5):
        with wire.new_socket() as endpoint:
            endpoint.settimeout(20)
            endpoint.connect(wire.socket_name(exporter))
            has_shown_token = False
            with contextlib.suppress(ConnectionError):
                for number in range(5):
                    shown = random.choice((token, random.randbytes(16)))
                    request = wire.REQUEST.pack(random.choice(kinds), number, number % 2, shown)
                    request = mutated(random, request) if random.random() < 0.4 else request
                    has_shown_token |= token in request
                    endpoint.send(request, socket.MSG_NOSIGNAL)
                endpoint.shutdown(socket.SHUT_WR)
                while reply := endpoint.recv(wire.MAX_REPLY_SIZE):
                    assert has_shown_token or reply[0] == wire.REFUSED
                    granted += reply[0] == wire.GRANTED
    assert granted and export.wait_closed(20)
    with export.handle.open() as view:
        assert view.to_numpy().sum() == 276


@contextlib.contextmanager
def mock_exporter(replies):
    """Its name. It answers each request with the next of `replies`, a kind and its content.

    With None for a kind, it sends less than a header and hangs up.
    """

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with entrance.accept()[0] as endpoint, contextlib.suppress(ConnectionError):
                    accepted.append(endpoint)
                    while request := endpoint.recv(wire.REQUEST.size):
                        kind, number, _, _ = wire.REQUEST.unpack(request)
                        if kind != wire.RELEASE:
                            kind, content = next(replies)
                            if kind is None:
                                endpoint.send(b"?")
                                break
                            endpoint.send(wire.REPLY.pack(kind, number) + content)

    name, accepted = os.urandom(handle_format.FIELD_SIZE), []
    with wire.new_socket() as entrance:
        entrance.setblocking(True)
        entrance.bind(wire.socket_name(name))
        entrance.listen()
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield name
        finally:
            for endpoint in (entrance, *accepted):
                with contextlib.suppress(OSError):
                    endpoint.shutdown(socket.SHUT_RDWR)
            thread.join(20)


@inputs(3000)
def test_replies_to_a_consumer(export, random, count):
    genuine = layout.encode(export._offer.source)
    record = layout.decode(genuine).allocation
    before, _, after = genuine.partition(record)

    def replies():
        while True:
            kind = random.choice([wire.GRANTED] * 12 + [None, 0, 2, 3, 4, 6, 255])
            # The allocation's record is the driver's to read, and names a process: it stays whole.
            head = mutated(random, before) if random.random() < 0.7 else before
            head = head[: len(before)].ljust(len(before), b"\0")
            name = random.choice((after, mutated(random, after), b"[(", b"[1]", b"O", b"V0"))
            whole = head + record + name
            yield kind, whole if random.random() < 0.9 else whole[: random.randrange(len(whole))]

    opened = 0
    with mock_exporter(replies()) as name:
        for _ in range(count):
            data = handle_format.encode(wire.THIS_MACHINE, name, os.urandom(16))
            try:
                view = gpucomm.SharedHandle.from_bytes(data).open()
            except gpucomm.SharingError:
                continue
            with view:
                opened += 1
                if view.nbytes:  # raises if the view leaves its allocation
                    assert gpucomm.pointer_info(view).kind == "device"
    assert 0 < opened < count
