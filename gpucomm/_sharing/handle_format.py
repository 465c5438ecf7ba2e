"""The bytes of a handle. Programs store them, so a change here is a new version. So is one in
`wire` or `layout`, unless it only adds a kind of reply.

Every version starts with the same header and ends with the same checksum. That is how a damaged
version number is told from a newer one.
"""

import struct
import zlib

from gpucomm._base.errors import DamagedHandleError, HandleVersionError, TruncatedHandleError

VERSION = 1
FIELD_SIZE = 16

_MAGIC = b"GCSH"
_HEADER = struct.Struct("<4sHH")
_BODY = struct.Struct(f"<{FIELD_SIZE}s{FIELD_SIZE}s{FIELD_SIZE}s")
_CHECKSUM_SIZE = 4
_SIZE = _HEADER.size + _BODY.size + _CHECKSUM_SIZE


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_SIZE, "little")


def encode(machine: bytes, exporter: bytes, token: bytes) -> bytes:
    content = _HEADER.pack(_MAGIC, VERSION, _SIZE) + _BODY.pack(machine, exporter, token)
    return content + _checksum(content)


def decode(data: bytes) -> tuple[bytes, bytes, bytes]:
    """The machine, the exporter and the token."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise DamagedHandleError(
            f"the bytes are damaged or no gpucomm handle: they do not start with {_MAGIC!r}"
        )
    if len(data) < _HEADER.size:
        raise TruncatedHandleError(f"the handle is truncated: {len(data)} of {_SIZE} bytes arrived")
    _, version, size = _HEADER.unpack_from(data)
    expected = _SIZE if version == VERSION else size
    if len(data) < expected:
        raise TruncatedHandleError(
            f"the handle is truncated: {len(data)} of {expected} bytes arrived"
        )
    if len(data) > expected:
        raise DamagedHandleError(f"the handle is damaged: it has {len(data)} bytes, not {expected}")
    if size != expected or data[-_CHECKSUM_SIZE:] != _checksum(data[:-_CHECKSUM_SIZE]):
        raise DamagedHandleError("the handle is damaged: its checksum does not match")
    if version != VERSION:
        raise HandleVersionError(
            f"the handle has format version {version}, and this gpucomm reads version {VERSION}: "
            "install the same gpucomm in both programs"
        )
    machine, exporter, token = _BODY.unpack_from(data, _HEADER.size)
    return machine, exporter, token
