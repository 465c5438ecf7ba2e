"""Handles, and both directions of sharing's socket. Every socket here is the test's own."""

import contextlib
import json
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
                            wire.send_reply(endpoint, kind, number, content)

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
    _, genuine = export._offer.exported.reply
    record = layout.decode(wire.GRANTED, genuine).placements[0].allocation
    before, _, after = genuine.partition(record)

    def replies():
        while True:
            kind = random.choice([wire.GRANTED] * 12 + [None, 0, 2, 3, 4, 6, 7, 255])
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


def any_node(random, depth=0):
    """Mostly sound, with a wrong tag, number or length here and there."""
    choice = random.randrange(12 if depth < 4 else 8)
    if choice < 3:
        return ["array", random.choice((0, 0, 0, 1, 1, 1, 2, -1, True, 0.0, "0", 2**70))]
    if choice < 6:
        return random.choice((None, "text", 1.5, True, ["int", "ff"], ["complex", 1.0, 2.0]))
    if choice < 7:
        return random.choice(
            (["bytes", "00"], ["bytes", "0"], ["int", ""], [], {}, 7, ["dict", 1.0])
        )
    if choice < 8:
        return "x" * random.choice((1, wire.MAX_REPLY_SIZE))
    items = [any_node(random, depth + 1) for _ in range(random.choice((0, 2, 2, 4)))]
    return [random.choice(("list", "list", "tuple", "dict")), *items]


@inputs(2000)
def test_trees_for_a_consumer(export, random, count):
    """Long ones come in a file. No other exporter is named, so none is ever asked for."""
    record = export._offer.exported.reply[1]

    def replies():
        while True:
            text = json.dumps([any_node(random), [], random.random() < 0.5]).encode()
            text = random.choice([text] * 8 + [mutated(random, text), b"[" * 100_000])
            text = random.choice(
                [text] * 20 + [b'[["list"' + b',["list"' * 70 + b"]" * 71 + b",[],0]"]
            )
            whole = b"".join(struct.pack("<I", len(part)) + part for part in (text, record, record))
            cut = random.choice([len(whole)] * 9 + [random.randrange(len(whole))])
            yield wire.GRANTED_TREE, whole[:cut] + random.choice([b""] * 9 + [random.randbytes(5)])

    def check(node):
        if isinstance(node, gpucomm.DeviceArray):
            assert node.shape == (4, 6)
        elif isinstance(node, dict | list | tuple):
            for item in [*node, *node.values()] if isinstance(node, dict) else node:
                check(item)
        else:
            assert node is None or type(node) in (str, bytes, bool, int, float, complex)

    opened, before = 0, len(os.listdir("/proc/self/fd"))
    with mock_exporter(replies()) as name:
        for _ in range(count):
            data = handle_format.encode(wire.THIS_MACHINE, name, os.urandom(16))
            with contextlib.suppress(gpucomm.SharingError):
                check(gpucomm.SharedHandle.from_bytes(data).open())
                opened += 1
    assert 0 < opened < count and len(os.listdir("/proc/self/fd")) <= before + 2
