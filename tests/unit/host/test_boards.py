"""Leasing boards and attributing lost sessions, against a fake tracker in virtual time."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.samples import write_file
from tvmci_worker.host import board_pool, trackers
from tvmci_worker.host.board_pool import BoardPool, BoardTimeouts
from tvmci_worker.host.board_runner import BoardRunner
from tvmci_worker.host.trackers import Address, Connection, ServerGrant, UnreachableError
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.pair_tasks import (
    MeasurePairsRequest,
    MeasurePairsResponse,
    PairOptions,
    PairSubject,
    PairTask,
)
from tvmci_worker.protocol.resources import Board, Limits
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import Task, TaskOutcome, make_failed_outcome
from tvmci_worker.protocol.toolchain import Toolchain

BOARD = Board("tracker:9190", "pi")
DEPLOYING_BOARD = replace(BOARD, deploy=["deploy.sh"])
SERVER = Address("board", 9090)
SUCCESS = TaskOutcome(MeasurePairsResponse(base=MeasurePairsResponse()))
OPTIONS = PairOptions(PairSubject.RUN, max_pair_count=1, budget_s=1, seed=0, max_ratio_spread=1)


def create_task(board=BOARD, toolchain_name="head", *, image=None, run_s=0):
    request = MeasurePairsRequest(OPTIONS, side_index=0, job_timeout_s=60, run_s=run_s)
    return Task(request, Toolchain(toolchain_name, "python", image=image), Limits(60, 0), board=board)


class FakeFarm:
    """A tracker with one board, and a sandbox that runs `on_run`. A toolchain's name is its runtime's digest."""

    def __init__(self, directory, monkeypatch, timeouts):
        self.clock = FakeClock()
        self.servers_by_key = {"pi": [SERVER]}
        self.is_busy = False
        self.port_by_runtime = {"base": "7001", "head": "7002"}
        self.deployed_runtimes = []
        self.readers = []  # one for each session
        self.sandbox_calls = []
        self.on_run = self._succeed
        monkeypatch.setattr(trackers, "list_servers", self._list_servers)
        monkeypatch.setattr(trackers, "request_server", self._request_server)
        monkeypatch.setattr(trackers, "open_session", self._open_session)
        monkeypatch.setattr(board_pool, "run_command", self._run_deploy)
        pool = BoardPool(directory, directory, self._inspect_toolchain, timeouts=timeouts)
        self._runner = BoardRunner(pool, directory)

    def run_task(self, task):
        return self.clock.run(self._runner.run_task(task, self._run_in_sandbox))

    def run_pair(self, base, head):
        return self.clock.run(self._runner.run_pair(PairTask(base, head), self._run_in_sandbox))

    async def close_session_and_hang(self):
        self.readers[-1].feed_eof()
        await asyncio.sleep(3_600)

    async def _succeed(self):
        return SUCCESS

    async def _run_in_sandbox(self, task, channels):
        self.sandbox_calls.append((task, channels))
        return await self.on_run()

    async def _list_servers(self, tracker, timeout_s):
        if self.servers_by_key is None:
            raise UnreachableError("cannot reach the tracker")
        return self.servers_by_key

    async def _request_server(self, tracker, key, timeout_s):
        if self.is_busy or not self.servers_by_key[key]:
            await asyncio.Event().wait()
        return ServerGrant(SERVER, "match")

    async def _open_session(self, grant, duration_s, cleanup, timeout_s):
        self.readers.append(asyncio.StreamReader())
        return Connection(self.readers[-1], writer=None)

    async def _inspect_toolchain(self, toolchain):
        return SimpleNamespace(runtime_digest=toolchain.name, version="0.27.0", commit=None)

    async def _run_deploy(self, command, error_message, env):
        assert "TVMCI_HOME" not in env
        self.deployed_runtimes.append(env["TVMCI_RUNTIME"])
        return self.port_by_runtime[env["TVMCI_RUNTIME"]]


@pytest.fixture
def farm(tmp_path, monkeypatch):
    return FakeFarm(tmp_path, monkeypatch, BoardTimeouts())


@pytest.mark.parametrize(
    ("servers_by_key", "expected_message"),
    [(None, "cannot reach the tracker"), ({"other": [SERVER], "gone": []}, "key 'pi'; it has other")],
)
def test_an_unreachable_tracker_or_an_unknown_key_is_unschedulable(farm, servers_by_key, expected_message):
    farm.servers_by_key = servers_by_key
    failure = farm.run_task(create_task()).failure
    assert failure.status is Status.UNSCHEDULABLE
    assert failure.message.endswith(expected_message)


def test_a_board_that_stays_busy_is_unschedulable_after_warnings(tmp_path, monkeypatch, caplog):
    farm = FakeFarm(tmp_path, monkeypatch, BoardTimeouts(poll_interval_s=100))
    farm.is_busy = True
    failure = farm.run_task(create_task()).failure
    assert failure.message == "no board with the key 'pi' came free in 2 hours"
    assert "Waiting for a board with the key pi" in caplog.text


def test_only_the_first_task_waits_for_a_key_that_has_lost_its_boards(farm):
    farm.servers_by_key = {"pi": []}
    for _ in range(2):
        with pytest.raises(InfrastructureError, match="no board left"):
            farm.run_task(create_task())
        assert farm.clock.elapsed_s == 21


def test_a_session_that_ends_while_its_server_lives_is_the_jobs_crash(farm):
    farm.on_run = farm.close_session_and_hang
    failure = farm.run_task(create_task()).failure
    assert failure.status is Status.CRASH
    assert failure.message == "its process on the board board:9090 died"


def test_a_crash_during_a_pair_is_shared_by_both_sides(farm):
    farm.on_run = farm.close_session_and_hang
    outcome = farm.run_pair(create_task(), create_task())
    assert outcome.is_failure_shared
    assert outcome.head.status is Status.CRASH


def test_a_session_that_ends_with_its_server_is_a_lost_board(farm):
    async def lose_server():
        farm.servers_by_key = {"pi": []}
        await farm.close_session_and_hang()

    farm.on_run = lose_server
    with pytest.raises(InfrastructureError, match="lost the board"):
        farm.run_task(create_task())


def test_a_connection_that_times_out_is_a_lost_board_even_if_it_is_still_listed(farm):
    async def time_out_connection():
        farm.readers[-1].set_exception(TimeoutError())
        await asyncio.sleep(3_600)

    farm.on_run = time_out_connection
    with pytest.raises(InfrastructureError, match="lost the board"):
        farm.run_task(create_task())


def test_a_task_may_close_its_session_before_it_reports_success(farm):
    async def close_then_succeed():
        farm.readers[-1].feed_eof()
        await asyncio.sleep(0.5)
        return SUCCESS

    farm.on_run = close_then_succeed
    assert farm.run_task(create_task()) == SUCCESS


def test_a_timeout_is_the_jobs_only_if_the_server_ends_the_session(farm):
    async def time_out():
        return make_failed_outcome(Status.TIMEOUT, "too slow")

    async def time_out_on_healthy_server():
        asyncio.get_running_loop().call_later(10, farm.readers[-1].feed_eof)
        return await time_out()

    farm.on_run = time_out_on_healthy_server
    assert farm.run_task(create_task()).status is Status.TIMEOUT
    farm.on_run = time_out
    with pytest.raises(InfrastructureError, match="it has stopped answering"):
        farm.run_task(create_task())


def test_a_pair_is_one_task_with_one_session_and_time_for_the_slower_side(farm):
    farm.run_pair(create_task(run_s=1), create_task(run_s=5))
    [(task, channels)] = farm.sandbox_calls
    base_session, head_session = channels.board_sessions
    assert base_session == head_session
    assert set(channels.pipe_paths) == {base_session.incoming_pipe, base_session.outgoing_pipe}
    assert task.limits.timeout_s == 100


def test_a_side_without_a_board_has_no_session(farm):
    farm.run_pair(create_task(board=None), create_task())
    [(_, channels)] = farm.sandbox_calls
    assert channels.board_sessions[0] is None
    assert channels.board_sessions[1].address == "board:9090"


def test_each_runtime_is_deployed_once_and_gets_its_own_session(farm):
    for _ in range(2):
        farm.run_pair(create_task(DEPLOYING_BOARD, "base"), create_task(DEPLOYING_BOARD, "head"))
    assert farm.deployed_runtimes == ["base", "head"]
    _, channels = farm.sandbox_calls[-1]
    assert len(set(channels.board_sessions)) == 2


def test_two_runtimes_on_one_port_are_unschedulable(farm):
    farm.port_by_runtime = {"base": "7001", "head": "7001"}
    outcome = farm.run_pair(create_task(DEPLOYING_BOARD, "base"), create_task(DEPLOYING_BOARD, "head"))
    assert outcome.is_failure_shared
    assert "a port of its own" in outcome.head.failure.message


def test_a_deploy_that_prints_no_port_is_an_infrastructure_error(farm):
    farm.port_by_runtime = {"head": "done"}
    with pytest.raises(InfrastructureError, match="its last line must be the RPC server's port"):
        farm.run_task(create_task(DEPLOYING_BOARD))


def test_a_container_needs_its_tracker_and_deploy_in_worker_toml(farm, tmp_path):
    task = create_task(DEPLOYING_BOARD, image="id")
    assert "add 'tracker:9190' to `trackers`" in farm.run_task(task).failure.message
    write_file(tmp_path / "worker.toml", 'trackers = ["tracker:9190"]')
    assert "add 'deploy.sh' to `deploys`" in farm.run_task(task).failure.message
    assert farm.deployed_runtimes == []

    write_file(tmp_path / "worker.toml", 'trackers = ["tracker:9190"]\ndeploys = ["deploy.sh"]')
    assert farm.run_task(task) == SUCCESS
