"""A board that freezes, behind TVM's real tracker."""

import asyncio
import os
import signal

import pytest

from tests.support.boards import BoardFarm
from tvmci_worker.host.board_pool import BoardPool, BoardTimeouts
from tvmci_worker.host.board_runner import BoardRunner
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.resources import Board, Limits
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import Task, make_failed_outcome
from tvmci_worker.protocol.toolchain_tasks import ProbeRequest

SHORT_TIMEOUTS = BoardTimeouts(absent_board_timeout_s=0.2, session_grace_s=0.2, poll_interval_s=0.2)


def test_a_frozen_board_is_lost_and_the_next_task_does_not_wait_for_it(tmp_path):
    with BoardFarm(tmp_path) as farm:
        [server] = farm.add_boards("pi")
        task = Task(ProbeRequest("cpu"), None, Limits(60, 0), board=Board(farm.tracker_address, "pi"))
        pool = BoardPool(tmp_path, tmp_path, inspect_toolchain=None, timeouts=SHORT_TIMEOUTS)
        runner = BoardRunner(pool, tmp_path)

        async def freeze_board(task, channels):
            os.killpg(server.process.pid, signal.SIGSTOP)
            return make_failed_outcome(Status.TIMEOUT, "")

        with pytest.raises(InfrastructureError, match="it has stopped answering"):
            asyncio.run(runner.run_task(task, freeze_board))
        with pytest.raises(InfrastructureError, match="no board left"):
            asyncio.run(runner.run_task(task, freeze_board))
