"""Which outcomes are reused, and how equal tasks wait for each other."""

import asyncio
import os
from dataclasses import replace

import pytest

from tests.support.fake_clock import FakeClock
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.host.task_memo import IdentifiedOutcome, TaskMemo
from tvmci_worker.protocol.build_tasks import LinkRequest, LinkResponse
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.resources import TOOL_LIMITS, Limits
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import CachePolicy, Task, TaskOutcome, make_failed_outcome

TASK = Task(LinkRequest(["ld"]), None, TOOL_LIMITS, cache_policy=CachePolicy.REUSE)
REFRESHING_TASK = replace(TASK, cache_policy=CachePolicy.REFRESH)
SUCCESS = TaskOutcome(response=LinkResponse(artifact_bytes=7))


class CountingMemo:
    """A memo whose tasks take one second to give `outcome`, under the first of their identities."""

    def __init__(self, directory):
        self.cache = BlobCache(directory, 1 << 20)
        self.outcome = SUCCESS
        self.execution_count = 0
        self._memo = TaskMemo(self.cache)

    async def run_task(self, task=TASK, identities=("a",)):
        async def execute():
            self.execution_count += 1
            await asyncio.sleep(1)
            if isinstance(self.outcome, Exception):
                raise self.outcome
            return IdentifiedOutcome(self.outcome, identities[0])

        return await self._memo.run_task(task, identities, execute)

    def run_in_order(self, *tasks):
        return [FakeClock().run(self.run_task(task)).outcome for task in tasks]

    def run_concurrently(self, *tasks):
        async def main():
            return await asyncio.gather(*map(self.run_task, tasks), return_exceptions=True)

        return FakeClock().run(main())


@pytest.fixture
def memo(tmp_path):
    return CountingMemo(tmp_path)


def test_a_second_run_gets_the_typed_outcome_marked_as_cached(memo):
    assert memo.run_in_order(TASK, TASK) == [SUCCESS, replace(SUCCESS, is_cached=True)]
    assert memo.execution_count == 1


@pytest.mark.parametrize(
    ("changes", "is_reused"),
    [
        ({"request": LinkRequest(["g++"])}, False),
        ({"blobs": {"objects": "digest"}}, False),
        ({"cache_policy": CachePolicy.REFRESH}, False),
        ({"label": "another name", "limits": Limits(1, 1)}, True),
    ],
)
def test_the_key_covers_the_request_and_its_blobs(memo, changes, is_reused):
    _, second = memo.run_in_order(TASK, replace(TASK, **changes))
    assert second.is_cached == is_reused


@pytest.mark.parametrize(
    ("outcome", "is_reused"),
    [
        (make_failed_outcome(Status.ERROR, ""), True),
        (make_failed_outcome(Status.UNSUPPORTED, ""), True),
        (make_failed_outcome(Status.INVALID, ""), True),
        (make_failed_outcome(Status.CRASH, ""), False),
        (make_failed_outcome(Status.TIMEOUT, ""), False),
        (make_failed_outcome(Status.OUT_OF_MEMORY, ""), False),
        (replace(SUCCESS, is_reusable=False), False),
    ],
)
def test_only_deterministic_outcomes_are_reused(memo, outcome, is_reused):
    memo.outcome = outcome
    _, second = memo.run_in_order(TASK, TASK)
    assert second.is_cached == is_reused


def test_an_outcome_is_reused_under_any_of_the_given_identities(memo):
    memo.run_in_order(TASK)
    result = FakeClock().run(memo.run_task(identities=("b", "a")))
    assert result.identity == "a"
    assert result.outcome.is_cached
    assert not FakeClock().run(memo.run_task(identities=("b",))).outcome.is_cached


def test_an_outcome_that_has_lost_a_blob_is_not_reused(memo):
    digest = memo.cache.add_bytes(b"artifact")
    memo.outcome = replace(SUCCESS, blobs={"artifact": digest})
    memo.run_in_order(TASK, TASK)
    assert memo.execution_count == 1

    os.unlink(memo.cache.get_path(digest))
    memo.run_in_order(TASK)
    assert memo.execution_count == 2


def test_an_outcome_in_another_versions_format_is_not_reused(memo, tmp_path):
    memo.run_in_order(TASK)
    [key] = os.listdir(tmp_path / "outcomes")
    memo.cache.write_outcome(key, b'{"status": null, "data": {}}\n')
    assert memo.run_in_order(TASK) == [SUCCESS]


@pytest.mark.parametrize("task", [TASK, REFRESHING_TASK])
def test_concurrent_equal_tasks_run_once(memo, task):
    results = memo.run_concurrently(task, task, task)
    assert [result.outcome.is_cached for result in results] == [False, True, True]


def test_a_waiting_task_runs_by_itself_after_an_infrastructure_error(memo):
    memo.outcome = InfrastructureError("the sandbox died")
    assert memo.run_concurrently(TASK, TASK) == [memo.outcome] * 2
    assert memo.execution_count == 2
