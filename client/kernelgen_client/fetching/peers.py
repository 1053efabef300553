"""Which local user is at the other end of a connection.

Any user may listen on a loopback port, so a client with no public key asks Linux who accepted its connection. It asks
about that very connection, so nobody can take the port between the check and its use.
"""

import contextlib
import os
import select
import socket
import struct
import sys
import time
from ipaddress import IPv6Address, ip_address
from typing import Any

from kernelgen_client.errors import TrustError

_TABLES = ("/proc/self/net/tcp", "/proc/self/net/tcp6")
_LOOKS = 6  # for a socket that is in neither table: a reader can miss a line while they change
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.1
_UNMAPPED = 65534  # how a user namespace shows all the users that it lacks
_ADVICE = "Pass the service's public_key or set KERNELGEN_PUBLIC_KEY; `kernelgen key` prints it where the service runs"

Endpoint = tuple[IPv6Address, int]  # an IPv4 address is mapped into IPv6, as a socket for both families shows it


def require_own(connection: socket.socket, origin: str, deadline: float) -> None:
    """Raises TrustError unless the peer is this user's or root's, and OSError if it does not take the connection."""
    if connection.family == socket.AF_UNIX:
        credentials = struct.Struct("iII")
        _, user, _ = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
        if user not in (0, os.geteuid()):
            raise TrustError(f"another user (uid {user}) has taken the socket of {origin}")
        return
    user = _accepting_user(connection, deadline)
    if user is None or (user == _UNMAPPED and not _maps_all_users()):
        raise TrustError(
            f"cannot tell which user runs {origin}, as when its port is forwarded to a container or a virtual machine. "
            f"{_ADVICE}"
        )
    if user not in (0, os.geteuid()):
        raise TrustError(
            f"{origin} is run by another user (uid {user}), and a client with no key trusts only its own user's "
            f"service or root's. {_ADVICE}"
        )


def _accepting_user(connection: socket.socket, deadline: float) -> int | None:
    """The user who accepted the connection, or None if its other end is no socket of this network namespace.

    A socket has no inode before it is accepted and after it is closed, and may then show root as its owner.
    """
    ends = _endpoint(connection.getpeername()), _endpoint(connection.getsockname())
    events = select.poll()
    events.register(connection, select.POLLIN)
    misses = 0
    pause = _FIRST_PAUSE
    while misses < _LOOKS:
        match _look_up(*ends):
            case None:
                misses += 1
            case user, inode if inode:
                return user
        if events.poll(1000 * pause):
            raise ConnectionError("it closed the connection, or answered before the request")
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        pause = min(2 * pause, _LONGEST_PAUSE)
    return None


def _look_up(local: Endpoint, remote: Endpoint) -> tuple[int, int] | None:
    """The owner and the inode of the TCP socket with these ends."""
    port = f":{remote[1]:04X} "
    for table in _TABLES:
        with contextlib.suppress(OSError), open(table) as lines:
            for fields in (line.split() for line in lines if port in line):
                if (_parsed(fields[1]), _parsed(fields[2])) == (local, remote):
                    return int(fields[7]), int(fields[9])
    return None


def _parsed(text: str) -> Endpoint:
    """Linux prints an address as 32-bit words in the host's byte order."""
    address, port = text.split(":")
    words = [int(address[start : start + 8], 16) for start in range(0, len(address), 8)]
    return _endpoint((b"".join(word.to_bytes(4, sys.byteorder) for word in words), int(port, 16)))


def _endpoint(name: Any) -> Endpoint:
    address = ip_address(name[0])
    if not isinstance(address, IPv6Address):
        address = IPv6Address(f"::ffff:{address}")
    return address, name[1]


def _maps_all_users() -> bool:
    with contextlib.suppress(OSError), open("/proc/self/uid_map") as file:
        return file.read().split() == ["0", "0", str(2**32 - 1)]
    return False
