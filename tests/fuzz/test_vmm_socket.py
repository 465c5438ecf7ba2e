"""Both directions of the socket for VMM memory. Every socket here is the test's own."""

import contextlib
import os
import socket
import struct
import threading

import pytest

import gpucomm
from gpucomm._sharing import layout, wire
from tests.fuzz.inputs import EDGES, inputs, mutated
from tests.sharing import cache
from tests.support import cuda
from tests.support.messages import eventually
from tests.vmm.memory import PIECE, bytes_in, descriptors

# An IpcHandle of a span: secret, piece count, process, id, base, size.
HANDLE = struct.Struct("<16sq40xQQQQ")
REQUEST = struct.Struct("<QQ16s")  # span, offset, secret
REPLY = struct.Struct("<qQii64x")  # code and call, size, handle type, descriptor


@pytest.fixture
def span():
    pieces = cuda.Pieces(3)
    with gpucomm.share(bytes_in(pieces, 0, 3 * PIECE, 1)) as export:
        yield HANDLE.unpack(layout.decode(*export._offer.exported.reply).placements[0].allocation)
    pieces.free()


def name_of(process):
    return f"\0gpucomm-vmm-{process:016x}"


def connect(process):
    endpoint = wire.new_socket()
    endpoint.settimeout(20)
    endpoint.connect(name_of(process))
    return endpoint


def fetch(endpoint, request, gifts=()):
    """The descriptors that come in answer."""
    with contextlib.suppress(ConnectionError):
        socket.send_fds(endpoint, [request], gifts)
        return socket.recv_fds(endpoint, REPLY.size, 4)[1]
    return []


@inputs(3000)
def test_requests_for_pieces(span, random, count):
    secret, _, process, number, _, _ = span
    sound = [REQUEST.pack(number, piece * PIECE, secret) for piece in range(3)]
    before, granted = descriptors(), 0
    for _ in range(count // 5):
        with connect(process) as endpoint:
            for _ in range(5):
                request = random.choice(sound)
                request = mutated(random, request) if random.random() < 0.6 else request
                for descriptor in fetch(endpoint, request, [2] * random.choice((0, 0, 1, 3))):
                    assert request in sound
                    granted += 1
                    os.close(descriptor)
    assert granted
    eventually(lambda: descriptors() <= before)


def test_silent_connections_stall_nobody_and_are_bounded(span):
    secret, _, process, number, _, _ = span
    with contextlib.ExitStack() as sockets:
        silent = [sockets.enter_context(connect(process)) for _ in range(270)]
        (descriptor,) = fetch(silent[-1], REQUEST.pack(number, 0, secret))
        os.close(descriptor)
        assert silent[0].recv(1) == b""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing(span):
    secret, _, process, number, _, _ = span
    os.seteuid(65534)
    try:
        endpoint = connect(process)
    finally:
        os.seteuid(0)
    with endpoint:
        assert not fetch(endpoint, REQUEST.pack(number, 0, secret))


@pytest.mark.emulator  # a real driver is not given descriptors that are not its own
@inputs(1000)
def test_replies_to_an_importer(span, random, count):
    """The mock passes on this process's own pieces, in damaged replies."""
    secret, pieces, process, number, base, size = span

    def answer(endpoint):
        while request := endpoint.recv(REQUEST.size):
            with connect(process) as genuine:
                given = fetch(genuine, REQUEST.pack(number, REQUEST.unpack(request)[1], secret))
            reply, sent = REPLY.pack(0, PIECE, cuda.DESCRIPTOR, 1), given
            if random.random() < 0.3:
                odd_size = REPLY.pack(0, random.choice(EDGES) % 2**64, cuda.DESCRIPTOR, 1)
                reply = random.choice((reply, mutated(random, reply), odd_size))
                sent = random.choice((given, given, [], [2], given * 2))
            try:
                socket.send_fds(endpoint, [reply], sent)
            finally:
                for descriptor in given:
                    os.close(descriptor)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with entrance.accept()[0] as endpoint, contextlib.suppress(ConnectionError):
                    answer(endpoint)

    gpucomm.trim()
    mock, mapped, before = random.getrandbits(63), 0, descriptors()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as entrance:
        entrance.bind(name_of(mock))
        entrance.listen()
        (thread := threading.Thread(target=serve, daemon=True)).start()
        for _ in range(count):
            with contextlib.suppress(gpucomm.DriverError):
                assert cache.use(HANDLE.pack(secret, pieces, mock, number, base, size)) == int(
                    cuda.read(base, 1)[0]
                )
                mapped += 1
            gpucomm.trim()
        entrance.shutdown(socket.SHUT_RDWR)
        thread.join(20)
    assert 0 < mapped < count and cuda.counters()["open_mappings"] == 0
    eventually(lambda: descriptors() <= before)
