"""What a consumer and an exporter say to each other.

The socket keeps message boundaries, so a send is atomic and needs no lock. Its name is abstract,
so a killed exporter leaves no file behind. The consumer numbers its requests and its leases.
"""

import ctypes
import os
import socket
import struct

from gpucomm._base.errors import SharingError
from gpucomm._sharing.handle_format import FIELD_SIZE

# Kind, request number, lease number, token. Nothing longer is ever read from a consumer.
REQUEST = struct.Struct(f"<BQQ{FIELD_SIZE}s")
OPEN = 1  # takes the lease, or confirms one that is held, unless the export is revoked
RESUME = 2  # asks again about a lease that was PENDING
RELEASE = 3  # has no reply

# Kind, request number. GRANTED goes on with the array's description.
REPLY = struct.Struct("<BQ")
GRANTED = 1
PENDING = 2  # the lease is held, but the work queued before `share` has not ended
REFUSED = 3
FAILED = 4  # goes on with the exporter's error as text
EXITING = 5  # also unasked, after which no reply may ever come
REVOKED = 6  # unasked: some export that this consumer holds is revoked
GRANTED_TREE = 7  # for all that GRANTED cannot describe
# The content of a longer one is in a file, whose descriptor comes with it.
MAX_REPLY_SIZE = 65536

_CREDENTIALS = struct.Struct("iII")
_DESCRIPTOR = struct.Struct("i")
_MFD_CLOEXEC = 1
_DESCRIPTOR_LOST = int(socket.MSG_CTRUNC)  # an enum's `&` takes a microsecond


def new_socket() -> socket.socket:
    try:
        endpoint = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    except OSError as error:
        raise SharingError(f"cannot make a socket: {error.strerror}") from error
    endpoint.setblocking(False)
    return endpoint


def socket_name(exporter: bytes) -> str:
    return f"\0gpucomm-{exporter.hex()}"


def _credentials(endpoint: socket.socket) -> tuple[int, int, int]:
    return _CREDENTIALS.unpack(
        endpoint.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )


def is_same_user(endpoint: socket.socket) -> bool:
    return _credentials(endpoint)[1] == os.geteuid()


def pid_of_peer(endpoint: socket.socket) -> int:
    """0 if this process cannot see that one's pid namespace."""
    return _credentials(endpoint)[0]


def _new_memory_file() -> int:
    """Through the C library, since some of conda-forge's Pythons lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"gpucomm-tree", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def send_reply(endpoint: socket.socket, kind: int, request: int, content: bytes) -> None:
    if REPLY.size + len(content) <= MAX_REPLY_SIZE:
        endpoint.send(REPLY.pack(kind, request) + content, socket.MSG_NOSIGNAL)
        return
    try:
        with open(_new_memory_file(), "wb") as file:
            file.write(content)
            file.flush()
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(file.fileno())
            endpoint.sendmsg([REPLY.pack(kind, request)], [rights], socket.MSG_NOSIGNAL)
    except OSError as error:
        send_reply(endpoint, FAILED, request, f"it cannot send the description: {error}".encode())


def receive_reply(endpoint: socket.socket, most: int) -> tuple[bytes, bool]:
    """The message with up to `most` bytes of its file, and whether a descriptor was lost."""
    message, ancillary, flags, _ = endpoint.recvmsg(
        MAX_REPLY_SIZE, socket.CMSG_LEN(_DESCRIPTOR.size), socket.MSG_CMSG_CLOEXEC
    )
    for _, _, rights in ancillary:
        (descriptor,) = _DESCRIPTOR.unpack(rights)
        try:
            message += os.pread(descriptor, min(os.fstat(descriptor).st_size, most), 0)
        except OSError as error:  # if it is no file, the reply is found to be empty
            if error.errno is None:  # a signal handler's, such as TimeoutError
                raise
        finally:
            os.close(descriptor)
    return message, flags & _DESCRIPTOR_LOST != 0


def _boot_id() -> bytes:
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            name = bytes.fromhex(file.read().replace("-", ""))
    except (OSError, ValueError):
        name = os.fsencode(os.uname().nodename)
    return name[:FIELD_SIZE].ljust(FIELD_SIZE, b"\0")


# It only chooses the error for an exporter that is not found.
THIS_MACHINE = _boot_id()
