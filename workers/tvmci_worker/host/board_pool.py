"""Leases boards from RPC trackers, deploys runtimes to them, and opens sessions on them."""

import asyncio
import contextlib
import logging
import math
import os
import shlex
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tvmci_worker.host import trackers
from tvmci_worker.host.commands import run_command
from tvmci_worker.host.trackers import Address, Connection, ServerGrant, UnreachableError
from tvmci_worker.host.worker_config import WORKER_CONFIG_NAME, read_worker_config
from tvmci_worker.protocol.errors import InfrastructureError, UnschedulableError
from tvmci_worker.protocol.resources import Board
from tvmci_worker.protocol.task import Task
from tvmci_worker.protocol.toolchain import Toolchain, ToolchainInspection

# Runs a command and prints its last line. Its output goes through the file $0, since a server that it
# leaves running would keep a pipe open.
_DEPLOY_SCRIPT = '"$@" >"$0" 2>&1 && tail -n 1 "$0" || { cat "$0" >&2; exit 1; }'
_PRIVATE_VARIABLE_PREFIXES = ("TVMCI_", "RAY_")  # these may hold the database's and the cluster's credentials
_SECONDS_PER_HOUR = 3_600
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BoardTimeouts:
    """How long the host waits for trackers, boards and `deploy` commands."""

    reply_timeout_s: float = trackers.REPLY_TIMEOUT_S  # for a tracker's or a server's handshake
    absent_board_timeout_s: float = 20  # for a board to come back, when its key has no other
    busy_board_timeout_s: float = 7_200  # for a board that others hold
    warning_interval_s: float = 60  # between warnings during that wait
    deploy_timeout_s: float = 600
    session_grace_s: float = 10  # a session outlasts its task's timeout, since a sandbox may have to start
    poll_interval_s: float = 1


@dataclass(frozen=True, eq=False)
class BoardConnection:
    """An open session on a board."""

    board: Board
    # The server that the tracker granted. After a `deploy` it only reserves the board; another runs the job.
    leased_server: Address
    connection: Connection
    deadline_s: float  # when the server will end it, on the event loop's clock


class _Queue(NamedTuple):
    """The boards that one tracker lists under one key."""

    tracker: str
    key: str


class _Deployment(NamedTuple):
    """Identifies one run of a `deploy` command."""

    leased_server: Address
    command: tuple[str, ...]
    runtime_digest: str


class BoardPool:
    """Remembers which runtimes are deployed and which boards have stopped responding, across tasks."""

    def __init__(
        self,
        home: Path,
        scratch_directory: Path,
        inspect_toolchain: Callable[[Toolchain], Awaitable[ToolchainInspection]],
        *,
        timeouts: BoardTimeouts,
    ) -> None:
        self.timeouts = timeouts
        self._home = home
        self._scratch_directory = scratch_directory
        self._inspect_toolchain = inspect_toolchain
        self._deployed_servers: dict[_Deployment, Address] = {}
        # A tracker goes on listing a board that has frozen or lost power.
        self._unresponsive_servers: set[Address] = set()
        self._empty_since_s: dict[_Queue, float] = {}
        self._last_warning_s = -math.inf

    async def open_sessions(
        self, tasks: Sequence[Task[Any]], cleanup: contextlib.ExitStack
    ) -> list[BoardConnection | None]:
        """Return a session for each of `tasks` that has a board. They stay open until `cleanup` closes.

        Tasks with the same tracker and key share a board, and a session too unless they deploy different
        runtimes. Raises `UnschedulableError` if no board can ever be had, and `InfrastructureError` if
        another attempt may succeed.
        """
        for task in tasks:
            self._check_permission(task)
        boards = {index: task.board for index, task in enumerate(tasks) if task.board}
        duration_s = tasks[0].limits.timeout_s + self.timeouts.session_grace_s
        deploy_count = sum(1 for board in boards.values() if board.deploy)
        lease_duration_s = duration_s + deploy_count * self.timeouts.deploy_timeout_s

        sessions: list[BoardConnection | None] = [None] * len(tasks)
        # Boards are leased in one order, so that two comparisons cannot deadlock.
        for queue in sorted(set(map(_get_queue, boards.values()))):
            queue_boards = {index: board for index, board in boards.items() if _get_queue(board) == queue}
            leased_server, connection = await self._lease_board(queue, lease_duration_s, cleanup)
            first_board = next(iter(queue_boards.values()))
            session_by_server = {
                leased_server: BoardConnection(
                    first_board, leased_server, connection, _read_time_s() + duration_s
                )
            }
            deployed_servers = await self._deploy_runtimes(tasks, queue_boards, leased_server)
            for index, board in queue_boards.items():
                server = deployed_servers.get(index, leased_server)
                if server not in session_by_server:
                    connection = await self._connect_to_deployed_server(server, duration_s, cleanup)
                    session_by_server[server] = BoardConnection(
                        board, leased_server, connection, _read_time_s() + duration_s
                    )
                sessions[index] = session_by_server[server]
        return sessions

    def mark_unresponsive(self, session: BoardConnection) -> None:
        """Stop counting on the board of `session`, until it accepts a session again."""
        self._unresponsive_servers.add(session.leased_server)

    async def is_listed(self, session: BoardConnection) -> bool:
        """Return whether the tracker still lists the board of `session`. Raises `UnreachableError`."""
        servers_by_key = await self._list_servers(session.board.tracker)
        return session.leased_server in servers_by_key.get(session.board.key, ())

    async def check_deployed_server(self, session: BoardConnection) -> None:
        """Raise `UnreachableError` unless the server of the ended `session` accepts another."""
        host, port, *_ = session.connection.writer.get_extra_info("peername")
        with contextlib.ExitStack() as cleanup:
            await self._connect_to_deployed_server(
                Address(host, port), self.timeouts.session_grace_s, cleanup
            )

    def _check_permission(self, task: Task[Any]) -> None:
        """A job in a container may use only the trackers and `deploy` commands that worker.toml lists."""
        board = task.board
        if not (board and task.toolchain and task.toolchain.image):
            return
        config = read_worker_config(self._home)
        if board.tracker not in config.trackers:
            missing_entry = f"{board.tracker!r} to `trackers`"
        elif board.deploy and board.deploy not in map(shlex.split, config.deploys):
            missing_entry = f"{shlex.join(board.deploy)!r} to `deploys`"
        else:
            return
        raise UnschedulableError(
            "a board reaches outside the job's container; "
            f"to allow it, add {missing_entry} in {self._home / WORKER_CONFIG_NAME}"
        )

    async def _list_servers(self, tracker: str) -> dict[str, list[Address]]:
        return await trackers.list_servers(tracker, timeout_s=self.timeouts.reply_timeout_s)

    async def _lease_board(
        self, queue: _Queue, duration_s: float, cleanup: contextlib.ExitStack
    ) -> tuple[Address, Connection]:
        grant = await self._wait_for_grant(queue)
        self._unresponsive_servers.add(grant.address)  # stays if the session does not open
        connection = await trackers.open_session(
            grant, duration_s, cleanup, timeout_s=self.timeouts.reply_timeout_s
        )
        self._unresponsive_servers.discard(grant.address)
        return grant.address, connection

    async def _wait_for_grant(self, queue: _Queue) -> ServerGrant:
        """A tracker lets a client wait forever, even for a key without servers, so poll its listing too."""
        try:
            servers_by_key = await self._list_servers(queue.tracker)
        except UnreachableError as error:
            raise UnschedulableError(str(error)) from None
        if queue.key not in servers_by_key:
            known_keys = (
                ", ".join(sorted(key for key, servers in servers_by_key.items() if servers)) or "none"
            )
            raise UnschedulableError(
                f"the RPC tracker at {queue.tracker} has no board with the key {queue.key!r}; "
                f"it has {known_keys}"
            )
        started_s = _read_time_s()
        requesting = asyncio.create_task(
            trackers.request_server(queue.tracker, queue.key, timeout_s=self.timeouts.reply_timeout_s)
        )
        try:
            while True:
                self._check_waiting_time(queue, started_s)
                self._check_queue_has_boards(queue, servers_by_key.get(queue.key, []))
                await asyncio.wait([requesting], timeout=self.timeouts.poll_interval_s)
                if requesting.done():
                    return requesting.result()
                servers_by_key = await self._list_servers(queue.tracker)
        finally:
            requesting.cancel()

    def _check_waiting_time(self, queue: _Queue, started_s: float) -> None:
        now_s = _read_time_s()
        if now_s > max(started_s, self._last_warning_s) + self.timeouts.warning_interval_s:
            self._last_warning_s = now_s
            _logger.warning("Waiting for a board with the key %s, at %s", queue.key, queue.tracker)
        if now_s > started_s + self.timeouts.busy_board_timeout_s:
            timeout_hours = self.timeouts.busy_board_timeout_s / _SECONDS_PER_HOUR
            raise UnschedulableError(
                f"no board with the key {queue.key!r} came free in {timeout_hours:g} hours"
            )

    def _check_queue_has_boards(self, queue: _Queue, listed_servers: list[Address]) -> None:
        """The time counts across tasks, so that they do not each wait for a board that is gone."""
        if not self._unresponsive_servers.issuperset(listed_servers):
            self._empty_since_s.pop(queue, None)
            return
        empty_since_s = self._empty_since_s.setdefault(queue, _read_time_s())
        if _read_time_s() > empty_since_s + self.timeouts.absent_board_timeout_s:
            raise InfrastructureError(
                f"the RPC tracker at {queue.tracker} has no board left with the key {queue.key!r}"
            )

    async def _deploy_runtimes(
        self, tasks: Sequence[Task[Any]], board_by_index: dict[int, Board], leased_server: Address
    ) -> dict[int, Address]:
        """Return, by a task's index, the server of its runtime, for the tasks whose board has a `deploy`."""
        deployment_by_index = {}
        server_by_index = {}
        for index, board in board_by_index.items():
            if not board.deploy:
                continue
            toolchain = tasks[index].toolchain
            assert toolchain
            inspection = await self._inspect_toolchain(toolchain)
            deployment = _Deployment(leased_server, tuple(board.deploy), inspection.runtime_digest)
            if deployment not in self._deployed_servers:
                server = await self._run_deploy_command(deployment, toolchain, inspection)
                self._forget_server(server)  # the new runtime has replaced any other on that port
                self._deployed_servers[deployment] = server
            deployment_by_index[index] = deployment
            server_by_index[index] = self._deployed_servers[deployment]
        for index, deployment in deployment_by_index.items():
            if self._deployed_servers.get(deployment) != server_by_index[index]:
                raise UnschedulableError(
                    "`deploy` must give each runtime a port of its own; TVMCI_RUNTIME tells them apart"
                )
        return server_by_index

    async def _run_deploy_command(
        self, deployment: _Deployment, toolchain: Toolchain, inspection: ToolchainInspection
    ) -> Address:
        """Return the server that the command's last line names, as PORT or HOST:PORT."""
        board_host = deployment.leased_server.host
        env = _create_deploy_env(board_host, toolchain, inspection)
        error_message = f"the board's `deploy` failed for {toolchain.name}"
        timeout_s = self.timeouts.deploy_timeout_s
        try:
            with tempfile.NamedTemporaryFile(dir=self._scratch_directory) as log:
                command = ["sh", "-c", _DEPLOY_SCRIPT, log.name, *deployment.command]
                async with asyncio.timeout(timeout_s):
                    last_line = await run_command(command, error_message=error_message, env=env)
            return trackers.parse_address(last_line if ":" in last_line else f"{board_host}:{last_line}")
        except TimeoutError:
            raise InfrastructureError(f"{error_message}: it took more than {timeout_s:g} s") from None
        except ValueError:
            raise InfrastructureError(
                f"{error_message}: its last line must be the RPC server's port"
            ) from None

    async def _connect_to_deployed_server(
        self, server: Address, duration_s: float, cleanup: contextlib.ExitStack
    ) -> Connection:
        grant = ServerGrant(server, match_key="")  # no tracker guards it
        try:
            return await trackers.open_session(
                grant, duration_s, cleanup, timeout_s=self.timeouts.reply_timeout_s
            )
        except UnreachableError:
            self._forget_server(server)  # so that the next attempt deploys again
            raise

    def _forget_server(self, server: Address) -> None:
        self._deployed_servers = {
            deployment: address for deployment, address in self._deployed_servers.items() if address != server
        }


def _create_deploy_env(
    board_host: str, toolchain: Toolchain, inspection: ToolchainInspection
) -> dict[str, str]:
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(_PRIVATE_VARIABLE_PREFIXES)
    }
    env.update(
        TVMCI_BOARD=board_host,
        TVMCI_RUNTIME=inspection.runtime_digest[:12],
        TVMCI_PYTHON=toolchain.python,
        TVMCI_TVM_VERSION=inspection.version,
        TVMCI_COMMIT=inspection.commit or "",
        TVMCI_IMAGE=toolchain.image or "",
    )
    return env


def _get_queue(board: Board) -> _Queue:
    return _Queue(board.tracker, board.key)


def _read_time_s() -> float:
    return asyncio.get_running_loop().time()
