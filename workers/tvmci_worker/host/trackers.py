"""A client of TVM's RPC trackers and servers. It speaks their protocols as far as opening a session."""

import asyncio
import contextlib
import json
import socket
import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvmci_worker.protocol.errors import InfrastructureError

# These four are TVM's, in tvm.rpc.base.
_TRACKER_MAGIC = 0x2F271
_SERVER_MAGIC = 0xFF271
_TRACKER_CODE_REQUEST = 4
_TRACKER_CODE_SUMMARY = 6

REPLY_TIMEOUT_S = 10
_INT32 = struct.Struct("<i")
_REQUEST_PRIORITY = 1
_KEEPALIVE_INTERVAL_S = 3
_DEAD_PEER_TIMEOUT_MS = 15_000
_READ_BUFFER_BYTES = 1 << 20
_MAX_MESSAGE_BYTES = 1 << 24
_MAX_PORT = 65_535


class UnreachableError(InfrastructureError):
    """A tracker or a server did not reply, or replied with something other than TVM's protocol."""


class Address(NamedTuple):
    """A TCP endpoint. Its string form is HOST:PORT."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Connection:
    """An open TCP connection."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


@dataclass(frozen=True)
class ServerGrant:
    """A free server, and the key that it accepts from one client within the next few seconds."""

    address: Address
    match_key: str


def parse_address(text: str) -> Address:
    """Parse HOST:PORT, where an IPv6 host may be in brackets. Raises `ValueError` if `text` is not that."""
    host, _, port = text.rpartition(":")
    host = host.strip("[]")
    with contextlib.suppress(ValueError):  # from the encoding, which a socket would apply too
        is_host = bool(host.encode("idna")) and host.isprintable() and " " not in host
        is_port = port.isascii() and port.isdecimal() and 0 < int(port) <= _MAX_PORT
        if is_host and is_port:
            return Address(host, int(port))
    raise ValueError(f"{text!r} should look like HOST:PORT")


async def list_servers(tracker: str, *, timeout_s: float = REPLY_TIMEOUT_S) -> dict[str, list[Address]]:
    """Return the current servers of each key that `tracker` has ever had a server for.

    Raises `UnreachableError`.
    """
    summary = await _query_tracker(
        tracker, [_TRACKER_CODE_SUMMARY], connect_timeout_s=timeout_s, reply_timeout_s=timeout_s
    )
    servers_by_key: dict[str, list[Address]] = {key: [] for key in summary["queue_info"]}
    for server in summary["server_info"]:
        key = server["key"].removeprefix("server:")
        host, port = server.get("addr") or ("", 0)  # a server that is still registering has no address
        servers_by_key.setdefault(key, []).append(Address(host, port))
    return servers_by_key


async def request_server(tracker: str, key: str, *, timeout_s: float = REPLY_TIMEOUT_S) -> ServerGrant:
    """Wait, without a limit, for `tracker` to grant a server of `key`. `timeout_s` is for connecting.

    Raises `UnreachableError`.
    """
    request = [_TRACKER_CODE_REQUEST, key, "tvmci", _REQUEST_PRIORITY]
    host, port, match_key = await _query_tracker(
        tracker, request, connect_timeout_s=timeout_s, reply_timeout_s=None
    )
    return ServerGrant(Address(host, port), match_key)


async def open_session(
    grant: ServerGrant,
    duration_s: float,
    cleanup: contextlib.ExitStack,
    *,
    timeout_s: float = REPLY_TIMEOUT_S,
) -> Connection:
    """Open an RPC session, which lasts until `cleanup` closes or the server ends it after `duration_s`.

    The server takes no other client meanwhile. Raises `UnreachableError`.
    """
    client_key = f"client:{grant.match_key} -timeout={duration_s:.0f}"
    async with _expect_reply(f"the RPC server at {grant.address}", timeout_s):
        connection = await _connect_to_peer(grant.address, _SERVER_MAGIC, client_key.encode(), cleanup)
        await _read_message(connection.reader)  # the server's key
    return connection


async def _query_tracker(
    tracker: str, request: object, *, connect_timeout_s: float, reply_timeout_s: float | None
) -> Any:
    peer_name = f"the RPC tracker at {tracker}"
    with contextlib.ExitStack() as cleanup:
        async with _expect_reply(peer_name, connect_timeout_s):
            connection = await _connect_to_peer(parse_address(tracker), _TRACKER_MAGIC, b"", cleanup)
        async with _expect_reply(peer_name, reply_timeout_s):
            connection.writer.write(_frame_message(json.dumps(request).encode()))
            reply = json.loads(await _read_message(connection.reader))
            return reply[1]  # after the status code


@contextlib.asynccontextmanager
async def _expect_reply(peer_name: str, timeout_s: float | None) -> AsyncIterator[None]:
    """Turn a timeout, a network error or a malformed reply in the block into an `UnreachableError`."""
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except EOFError:
        raise UnreachableError(f"cannot reach {peer_name}: it hung up") from None
    except (OSError, ValueError, TypeError, LookupError) as error:
        reason = str(error) or "it does not answer"
        raise UnreachableError(f"cannot reach {peer_name}: {reason}") from None


async def _connect_to_peer(
    address: Address, magic: int, client_key: bytes, cleanup: contextlib.ExitStack
) -> Connection:
    """Connect, and exchange the `magic` number. The connection is aborted when `cleanup` closes."""
    reader, writer = await asyncio.open_connection(address.host, address.port, limit=_READ_BUFFER_BYTES)
    cleanup.callback(writer.transport.abort)
    _enable_keepalive(writer.get_extra_info("socket"))
    handshake = _INT32.pack(magic)
    if client_key:
        handshake += _frame_message(client_key)
    writer.write(handshake)
    if await _read_int32(reader) != magic:
        raise ValueError("it is something else, or expects another key")
    return Connection(reader, writer)


def _enable_keepalive(connection: socket.socket) -> None:
    """A board that loses power does not close its connections, so have the kernel probe them."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_INTERVAL_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_INTERVAL_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_PEER_TIMEOUT_MS)


def _frame_message(message: bytes) -> bytes:
    return _INT32.pack(len(message)) + message


async def _read_int32(reader: asyncio.StreamReader) -> int:
    value: int = _INT32.unpack(await reader.readexactly(_INT32.size))[0]
    return value


async def _read_message(reader: asyncio.StreamReader) -> bytes:
    size_bytes = await _read_int32(reader)
    if size_bytes > _MAX_MESSAGE_BYTES:
        raise ValueError("its answer is too long")
    return await reader.readexactly(size_bytes)
