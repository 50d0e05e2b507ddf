"""Runs tasks on boards, and decides whether a lost session is the job's fault or the board's.

The host holds each RPC session and relays it into the sandbox, so a job needs no network.
"""

import asyncio
import contextlib
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from tvmci_worker.host.board_pool import BoardConnection, BoardPool
from tvmci_worker.host.relay import DisconnectReason, start_relay
from tvmci_worker.host.task_runner import TaskChannels, create_pipe_path
from tvmci_worker.protocol.errors import InfrastructureError, UnschedulableError
from tvmci_worker.protocol.messages import BoardSession
from tvmci_worker.protocol.pair_tasks import MeasurePairsRequest, MeasurePairsResponse, PairOutcome, PairTask
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import Task, TaskOutcome, make_failed_outcome

_MAX_CALLS_PER_PAIR = 8
_SESSION_END_POLL_COUNT = 3

type RunInSandbox[R] = Callable[[Task[R], TaskChannels], Awaitable[TaskOutcome[R]]]
type _Relays = dict[asyncio.Task[DisconnectReason], BoardConnection]


class _SessionFailedError(Exception):
    """The job has failed without an outcome from its sandbox: it got no board, or its process there died."""

    def __init__(self, outcome: TaskOutcome[Any]) -> None:
        super().__init__(outcome)
        self.outcome = outcome


class BoardRunner:
    """Opens a task's sessions, and monitors them. Methods raise `InfrastructureError` for a lost board."""

    def __init__(self, pool: BoardPool, scratch_directory: Path) -> None:
        self._pool = pool
        self._timeouts = pool.timeouts
        self._scratch_directory = scratch_directory

    async def run_task[R](self, task: Task[R], run_in_sandbox: RunInSandbox[R]) -> TaskOutcome[R]:
        """Run `task` with a session on its board."""
        try:
            return await self._run_with_sessions(task, [task], run_in_sandbox)
        except _SessionFailedError as error:
            return error.outcome

    async def run_pair(
        self, pair: PairTask, run_in_sandbox: RunInSandbox[MeasurePairsResponse]
    ) -> PairOutcome:
        """Run a pair with a board on either side. A server takes one client, so one task times both."""
        pair = _extend_timeouts(pair)
        try:
            outcome = await self._run_with_sessions(pair.merge(), pair.sides, run_in_sandbox)
        except _SessionFailedError as error:
            return PairOutcome.from_shared_failure(error.outcome)
        return PairOutcome.from_merged(outcome)

    async def _run_with_sessions[R](
        self, task: Task[R], sides: Sequence[Task[Any]], run_in_sandbox: RunInSandbox[R]
    ) -> TaskOutcome[R]:
        """Run `task` with a session for each of `sides` that has a board."""
        with contextlib.ExitStack() as cleanup:
            try:
                sessions = await self._pool.open_sessions(sides, cleanup)
            except UnschedulableError as error:
                raise _SessionFailedError(make_failed_outcome(Status.UNSCHEDULABLE, str(error))) from None
            channels, relays = self._start_relays(sessions, cleanup)
            running = asyncio.ensure_future(run_in_sandbox(task, channels))
            try:
                outcome = await self._wait_for_outcome(running, relays)
            finally:
                running.cancel()
                await asyncio.wait([running])
            if outcome.status is Status.TIMEOUT:
                await self._wait_for_session_end(relays)
        return outcome

    def _start_relays(
        self, sessions: list[BoardConnection | None], cleanup: contextlib.ExitStack
    ) -> tuple[TaskChannels, _Relays]:
        """Relay each distinct session through a pair of named pipes."""
        pipe_directory = cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._scratch_directory))
        pipe_paths = {}
        relays: _Relays = {}
        descriptions: dict[BoardConnection, BoardSession] = {}
        for index, session in enumerate(sessions):
            if session is None or session in descriptions:
                continue
            description = BoardSession(
                str(session.leased_server), incoming_pipe=f"from{index}", outgoing_pipe=f"to{index}"
            )
            descriptions[session] = description
            pipe_paths[description.incoming_pipe] = create_pipe_path(pipe_directory)
            pipe_paths[description.outgoing_pipe] = create_pipe_path(pipe_directory)
            relay = start_relay(
                session.connection,
                incoming_path=pipe_paths[description.incoming_pipe],
                outgoing_path=pipe_paths[description.outgoing_pipe],
                cleanup=cleanup,
            )
            relays[relay] = session
        board_sessions = [descriptions[session] if session else None for session in sessions]
        return TaskChannels(pipe_paths, board_sessions), relays

    async def _wait_for_outcome[R](
        self, running: asyncio.Future[TaskOutcome[R]], relays: _Relays
    ) -> TaskOutcome[R]:
        """Wait for the task, unless one of its sessions ends under it."""
        awaited: list[asyncio.Future[Any]] = [running, *relays]
        done, _ = await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if running in done:
            return running.result()
        # A task that succeeds closes its session just before it reports its outcome.
        await asyncio.wait([running], timeout=self._timeouts.poll_interval_s)
        if running.done() and not running.result().failure:
            return running.result()
        ended_relay = next(relay for relay in relays if relay.done())
        await self._raise_session_error(relays[ended_relay], ended_relay.result())

    async def _raise_session_error(self, session: BoardConnection, reason: DisconnectReason) -> NoReturn:
        """If the server has outlived the session, the job crashed. Anything else is the board's fault."""
        address = session.leased_server
        if asyncio.get_running_loop().time() > session.deadline_s - self._timeouts.poll_interval_s:
            raise InfrastructureError(
                f"the session on the board {address} ran out of time before its job did"
            )
        is_listed = await self._pool.is_listed(session)
        if reason is DisconnectReason.UNRESPONSIVE or not is_listed:
            self._pool.mark_unresponsive(session)
            raise InfrastructureError(
                f"lost the board {address}. If every attempt does, the job crashes its server"
            )
        if session.board.deploy:
            await self._pool.check_deployed_server(session)
        message = f"its process on the board {address} died"
        raise _SessionFailedError(make_failed_outcome(Status.CRASH, message, Phase.RUN))

    async def _wait_for_session_end(self, relays: _Relays) -> None:
        """After a timeout, a healthy server ends the session. Disconnecting first can kill TVM's server."""
        timeout_s = self._timeouts.session_grace_s + _SESSION_END_POLL_COUNT * self._timeouts.poll_interval_s
        ended_relays, _ = await asyncio.wait(relays, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if not ended_relays:
            session = next(iter(relays.values()))
            self._pool.mark_unresponsive(session)
            raise InfrastructureError(f"lost the board {session.leased_server}: it has stopped answering")


def _extend_timeouts(pair: PairTask) -> PairTask:
    """Give both sides the time for one pair: a job's timeout, and the calls of the slower side."""
    base_request = pair.base.get_request(MeasurePairsRequest)
    head_request = pair.head.get_request(MeasurePairsRequest)
    slower_run_s = max(base_request.run_s, head_request.run_s)
    timeout_s = base_request.job_timeout_s + _MAX_CALLS_PER_PAIR * slower_run_s
    base, head = (replace(side, limits=replace(side.limits, timeout_s=timeout_s)) for side in pair.sides)
    return PairTask(base, head)
