"""Relays a TCP connection through two named pipes, so that a sandbox without a network can use it."""

import asyncio
import contextlib
import enum
import os
from collections.abc import Awaitable, Callable

from tvmci_worker.host.trackers import Connection

_CHUNK_BYTES = 1 << 20


class DisconnectReason(enum.Enum):
    """Why a relayed connection ended."""

    CLOSED = enum.auto()  # the peer closed or reset it
    UNRESPONSIVE = enum.auto()  # it timed out, or the peer became unreachable


def start_relay(
    connection: Connection, *, incoming_path: str, outgoing_path: str, cleanup: contextlib.ExitStack
) -> asyncio.Task[DisconnectReason]:
    """Create the pipes and relay data until `cleanup` closes. The returned task ends with the connection.

    The sandbox reads what the peer sends from `incoming_path`, and writes its replies to `outgoing_path`.
    """
    incoming_pipe = _NamedPipe(incoming_path, cleanup)
    outgoing_pipe = _NamedPipe(outgoing_path, cleanup)

    async def send_chunk(chunk: bytes) -> None:
        connection.writer.write(chunk)
        await connection.writer.drain()

    async def receive_chunk() -> bytes:
        return await connection.reader.read(_CHUNK_BYTES)

    sending = asyncio.create_task(_copy_chunks(outgoing_pipe.read_chunk, send_chunk))
    cleanup.callback(sending.cancel)
    receiving = asyncio.create_task(_copy_chunks(receive_chunk, incoming_pipe.write_chunk))
    cleanup.callback(receiving.cancel)
    return receiving


async def _copy_chunks(
    read_chunk: Callable[[], Awaitable[bytes]], write_chunk: Callable[[bytes], Awaitable[None]]
) -> DisconnectReason:
    try:
        while chunk := await read_chunk():
            await write_chunk(chunk)
    except ConnectionError:
        return DisconnectReason.CLOSED
    except OSError:
        return DisconnectReason.UNRESPONSIVE
    return DisconnectReason.CLOSED


class _NamedPipe:
    """A new FIFO. It is open for reading and writing, so it neither blocks on opening nor reaches EOF."""

    def __init__(self, path: str, cleanup: contextlib.ExitStack) -> None:
        os.mkfifo(path)
        self._file = cleanup.enter_context(open(path, "r+b", buffering=0))  # noqa: SIM115
        self._descriptor = self._file.fileno()
        os.set_blocking(self._descriptor, False)
        self._loop = asyncio.get_running_loop()

    async def read_chunk(self) -> bytes:
        while True:
            if chunk := self._file.read(_CHUNK_BYTES):
                return chunk
            await self._wait_until_ready(self._loop.add_reader, self._loop.remove_reader)

    async def write_chunk(self, chunk: bytes) -> None:
        unwritten = memoryview(chunk)
        while True:
            written_bytes = self._file.write(unwritten) or 0  # None if the pipe is full
            unwritten = unwritten[written_bytes:]
            if not unwritten:
                return
            await self._wait_until_ready(self._loop.add_writer, self._loop.remove_writer)

    async def _wait_until_ready(
        self, add_callback: Callable[..., None], remove_callback: Callable[[int], object]
    ) -> None:
        ready = asyncio.Event()
        add_callback(self._descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            remove_callback(self._descriptor)
