"""When the clients of a port last sent anything, from the kernel's socket diagnostics."""

import socket
import struct
from collections.abc import Iterator

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ESTABLISHED, _INET_DIAG_INFO = 1, 2
_HEADER = struct.Struct("=IHH8x")  # Its length, its type and its flags.
_QUESTION = struct.Struct("=BBBxI48x")  # The family, the protocol, the attributes and the states that are wanted.
_SOCKET = struct.Struct("!4xH66x")  # The local port. Attributes follow.
_ATTRIBUTE = struct.Struct("=HH")  # Its length and its type.
_TCP_INFO = struct.Struct("=52xI72xQ")  # The milliseconds since data was last received, and the bytes received.


def seconds_since_requests(port: int) -> list[float]:
    """Return this for each connection that has sent something. Raises OSError where the kernel does not tell."""
    ages = []
    for family in (socket.AF_INET, socket.AF_INET6):
        for message in _established(family):
            if _SOCKET.unpack_from(message) == (port,):
                milliseconds, received = _TCP_INFO.unpack_from(_tcp_info(message[_SOCKET.size :]))
                if received:
                    ages.append(milliseconds / 1000)
    return ages


def _established(family: int) -> Iterator[bytes]:
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, 1 << _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.send(_HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + question)
        while data := link.recv(2**16):
            while data:
                length, kind, _ = _HEADER.unpack_from(data)
                if kind != _SOCK_DIAG_BY_FAMILY:  # The last message holds an error's number, or zero.
                    if number := struct.unpack_from("=i", data, _HEADER.size)[0]:
                        raise OSError(-number, "the kernel has no socket diagnostics")
                    return
                yield data[_HEADER.size : length]
                data = data[_aligned(length) :]


def _tcp_info(attributes: bytes) -> bytes:
    while attributes:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == _INET_DIAG_INFO:
            return attributes[_ATTRIBUTE.size : length]
        attributes = attributes[_aligned(length) :]
    return bytes(_TCP_INFO.size)


def _aligned(length: int) -> int:
    return (length + 3) & ~3
