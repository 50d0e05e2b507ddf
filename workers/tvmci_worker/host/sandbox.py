"""The host's end of a sandbox: a runner that keeps one toolchain imported, and runs one task at a time.

A sandbox runs the user's code, so its messages and its output files are not trusted.
`tvmci_worker.protocol.messages` describes the exchange.
"""

import asyncio
import contextlib
import json
import os
import socket
import stat
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tvmci_worker.host.isolation.base import LOG_NAME
from tvmci_worker.host.isolation.factory import create_isolation
from tvmci_worker.host.redaction import redact_secrets
from tvmci_worker.host.scratch import remove_tree
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import DecodeError, JsonObject, decode, encode_line
from tvmci_worker.protocol.messages import (
    INPUT_DIRECTORY_NAME,
    SOCKET_NAME,
    WORK_DIRECTORY_NAME,
    ReadyMessage,
    RunTaskMessage,
    SandboxMessage,
    SandboxResult,
    SandboxRole,
)
from tvmci_worker.protocol.resources import Gpu
from tvmci_worker.protocol.toolchain import Toolchain

_MAX_MESSAGE_BYTES = 1 << 24
_MAX_LOG_TAIL_BYTES = 1_500
_MAX_ATTEMPTS_PER_TASK = 2  # the runner repeats a task that died in a shared process

# Takes the payload of a task's event, and returns the reply.
type ReplyToEvent = Callable[[JsonObject], Awaitable[JsonObject]]


class MalformedMessageError(InfrastructureError):
    """A sandbox sent JSON that the protocol does not allow."""

    def __init__(self, message: str = "the sandbox gave a malformed answer") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class SandboxTimeouts:
    """How long the host waits for a sandbox."""

    start_timeout_s: float = 300
    start_poll_interval_s: float = 0.5  # between checks that a starting runner is still alive
    reply_grace_s: float = 60  # on top of a task's own timeout, which the runner enforces
    stop_timeout_s: float = 2


@dataclass(frozen=True)
class SandboxConfig:
    """What is fixed at a sandbox's start. A task can reuse a sandbox whose configuration equals its own."""

    toolchain: Toolchain | None
    role: SandboxRole
    gpu: Gpu | None = None  # only for a container; a process selects its GPU for each task


class Sandbox:
    """One runner, with a new directory under `scratch_directory`. Methods raise `InfrastructureError`."""

    def __init__(self, config: SandboxConfig, scratch_directory: Path, timeouts: SandboxTimeouts) -> None:
        self.config = config
        self.cpus: list[int] = []  # where it last ran
        self.stamp: str | None = None  # changes whenever the toolchain's files do
        self._timeouts = timeouts
        self._directory = Path(tempfile.mkdtemp(dir=scratch_directory))
        self._isolation = create_isolation(config.toolchain, self._directory, config.gpu)
        self._reader: asyncio.StreamReader | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._input_paths: list[str] = []
        self._open_outputs = contextlib.ExitStack()

    @property
    def is_alive(self) -> bool:
        return self._reader is not None and not self._reader.at_eof()

    async def start(self, cpus: list[int]) -> None:
        """Start the runner on `cpus`, and wait until it has imported the toolchain."""
        self.cpus = cpus
        toolchain = self.config.toolchain
        subject = f"the toolchain {toolchain.name}" if toolchain else "the reference sandbox"
        error_message = f"{subject} did not start"
        with self._create_listener() as listener:
            await self._isolation.start_runner(cpus, self.config.role)
            connection = await self._accept_connection(listener, error_message)
        self._reader, self._writer = await asyncio.open_unix_connection(
            sock=connection, limit=_MAX_MESSAGE_BYTES
        )
        ready = await self._receive_message(ReadyMessage, self._timeouts.start_timeout_s, error_message)
        self.stamp = ready.stamp

    async def run_task(
        self, message: RunTaskMessage, input_paths: Iterable[str], reply_to_event: ReplyToEvent | None
    ) -> SandboxResult:
        """Send `message`, and wait for the result.

        The task sees the files at `input_paths`, under their base names, and nothing else of the cache.
        """
        assert self._writer
        self.cpus = message.cpus
        await self._isolation.apply_limits(message.cpus, message.limits)
        self._open_outputs.close()
        self._link_inputs(input_paths)
        self._writer.write(encode_line(message))
        timeout_s = _MAX_ATTEMPTS_PER_TASK * message.limits.timeout_s + self._timeouts.reply_grace_s
        while True:
            reply = await self._receive_message(SandboxMessage, timeout_s, "the sandbox stopped answering")
            if reply.result:
                return reply.result
            if reply.event is None or not reply_to_event:
                raise MalformedMessageError
            self._writer.write(encode_line(await reply_to_event(reply.event)))

    def get_input_path(self, file_name: str) -> str:
        """Return the path of the very file that the last task was given as `file_name`."""
        return f"{self._directory}/{INPUT_DIRECTORY_NAME}/{file_name}"

    def open_output(self, file_name: str) -> str:
        """Return a path to the last task's output `file_name`, which is valid until the next task.

        The path goes through a descriptor, so the sandbox cannot swap the file for a link to a host's file.
        """
        path = self._directory / WORK_DIRECTORY_NAME / os.path.basename(file_name)
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except ValueError:  # a NUL or a surrogate in the name
            raise MalformedMessageError from None
        self._open_outputs.callback(os.close, descriptor)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise InfrastructureError("a task's output is not a regular file")
        return f"/proc/self/fd/{descriptor}"

    async def stop(self) -> None:
        """End the runner, and remove the sandbox's directory."""
        if self._reader and self._writer:
            # At EOF the runner kills the processes that its jobs have detached, so give it time to.
            with contextlib.suppress(OSError, TimeoutError):
                self._writer.write_eof()
                await asyncio.wait_for(self._reader.read(), self._timeouts.stop_timeout_s)
            self._writer.close()
        self._open_outputs.close()
        await self._isolation.kill_runner()
        remove_tree(self._directory)

    @contextlib.contextmanager
    def _create_listener(self) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as listener:
            # A socket's path must be short, and the directory's may not be.
            directory_descriptor = os.open(self._directory, os.O_RDONLY)
            try:
                listener.bind(f"/proc/self/fd/{directory_descriptor}/{SOCKET_NAME}")
            finally:
                os.close(directory_descriptor)
            listener.listen(1)
            listener.setblocking(False)
            yield listener

    async def _accept_connection(self, listener: socket.socket, error_message: str) -> socket.socket:
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + self._timeouts.start_timeout_s
        accepting = asyncio.ensure_future(loop.sock_accept(listener))
        try:
            while True:
                await asyncio.wait([accepting], timeout=self._timeouts.start_poll_interval_s)
                if accepting.done():
                    connection, _ = accepting.result()
                    return connection
                if loop.time() > deadline_s or not await self._isolation.is_running():
                    raise self._create_error_with_log(error_message)
        finally:
            accepting.cancel()

    def _link_inputs(self, source_paths: Iterable[str]) -> None:
        """Hard-link the inputs anew for each task, since the cache may have replaced a damaged file."""
        while self._input_paths:
            os.unlink(self._input_paths.pop())
        for source_path in set(source_paths):
            input_path = self.get_input_path(os.path.basename(source_path))
            os.link(source_path, input_path)
            self._input_paths.append(input_path)

    async def _receive_message[M](self, message_type: type[M], timeout_s: float, error_message: str) -> M:
        """`error_message` is for a runner that has died, hangs, or sends something other than JSON."""
        assert self._reader
        try:
            async with asyncio.timeout(timeout_s):
                value = json.loads(await self._reader.readline())
        except TimeoutError, ConnectionError, ValueError, RecursionError:
            raise self._create_error_with_log(error_message) from None
        if not isinstance(value, dict):
            raise self._create_error_with_log(error_message)
        try:
            return decode(message_type, value)
        except DecodeError as error:
            raise MalformedMessageError from error

    def _create_error_with_log(self, message: str) -> InfrastructureError:
        log_tail = ""
        with contextlib.suppress(OSError), open(self._directory / LOG_NAME, "rb") as log:
            size_bytes = log.seek(0, os.SEEK_END)
            log.seek(max(size_bytes - _MAX_LOG_TAIL_BYTES, 0))
            log_tail = log.read().decode(errors="replace").strip()
        if log_tail:
            message += f":\n{redact_secrets(log_tail, self.config.toolchain)}"
        return InfrastructureError(message)
