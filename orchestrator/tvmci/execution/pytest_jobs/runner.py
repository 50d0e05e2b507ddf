"""The `JobRunner` for a run's pytest tests."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from typing import Self

from tvmci.analysis.verdicts import get_status_verdict
from tvmci.execution.context import ExecutionContext
from tvmci.execution.job_runner import ResultCallback
from tvmci.execution.pytest_jobs.collection import Collection
from tvmci.execution.pytest_jobs.result_tracker import TestResultTracker
from tvmci.execution.pytest_jobs.session_pool import SessionPool, SharedPoolState
from tvmci.model.comparison import Change, Comparison, Verdict
from tvmci.model.job import DeviceClass, Job, TestJob
from tvmci.model.pytest_project import PytestProject, TestHistory
from tvmci.model.result import Result
from tvmci.model.side import BySide, Side
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.toolchain import Toolchain


class PytestJobRunner:
    """Runs the tests of `project` on each side's toolchain.

    It is an async context manager. Entering it starts the collection, and tests run as soon as they are
    collected. That is before the run is stored, so results are buffered until `run_jobs` is called.

    Args:
        known_statuses: The expected failures, by node id.
        selected_node_ids: The only tests to run, or None for all.
        histories: By node id. It is awaited once for each side, so it must be a future or a task.
    """

    def __init__(
        self,
        context: ExecutionContext,
        project: PytestProject,
        *,
        toolchains: BySide[Toolchain],
        known_statuses: Mapping[str, Status],
        selected_node_ids: frozenset[str] | None,
        histories: Awaitable[Mapping[str, TestHistory]],
    ) -> None:
        self._shared = SharedPoolState(context=context, project=project, side_count=len(toolchains))
        self._toolchains = toolchains
        self._selected_node_ids = selected_node_ids
        self._histories = histories
        self._trackers = {
            side: TestResultTracker(
                toolchain_name=toolchains[side].name,
                retry_count=project.retry_count,
                known_statuses=known_statuses,
                selected_node_ids=selected_node_ids,
                on_result=functools.partial(self._buffer_result, side),
                should_log_failures=side is None,  # in a comparison, one side's failure is not yet a finding
            )
            for side in toolchains.sides
        }
        self._buffered_results: dict[str, dict[Side | None, Result]] = defaultdict(dict)  # by node id
        self._completed_node_ids: list[str] = []  # that have a buffered result for every side
        self._pool_tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        for side, tracker in self._trackers.items():
            self._start_side(self._toolchains[side], tracker)
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        for task in self._pool_tasks:
            task.cancel()
        await asyncio.gather(*self._pool_tasks, return_exceptions=True)

    async def collect_tests(self) -> dict[str, DeviceClass]:
        """Wait for every side's collection, and return the tests that any side has, by node id.

        Raises:
            UsageError: pytest rejects its arguments, or collects nothing.
            InfrastructureError: No session could collect the tests.
        """
        while any(tracker.collection is None for tracker in self._trackers.values()):
            await self._wait_for_change()
        device_classes: dict[str, DeviceClass] = {}
        for tracker in self._trackers.values():
            device_classes.update(tracker.device_classes)
        if not device_classes and self._selected_node_ids is None:
            source = " ".join(self._shared.project.args) or "this directory"
            raise UsageError(f"pytest collects no test from: {source}")
        return device_classes

    async def run_jobs(self, run_id: int, jobs: Sequence[BySide[Job]], on_result: ResultCallback) -> None:
        """Pass each test's results to `on_result` as they come. Call it once, with all the `TestJob`s."""
        await self.collect_tests()
        pending_jobs = {}
        for sides in jobs:
            job = sides.head
            assert isinstance(job, TestJob)
            pending_jobs[job.node_id] = sides
            for tracker in self._trackers.values():
                tracker.register_planned_test(job.node_id, job.device_class)
        while True:
            self._raise_pool_errors()
            for node_id in self._take_completed_node_ids():
                sides = pending_jobs.pop(node_id)
                on_result(sides, _bind_results(run_id, sides, self._buffered_results.pop(node_id)))
            if all(task.done() for task in self._pool_tasks):
                return
            await self._wait_for_change()

    def _start_side(self, toolchain: Toolchain, tracker: TestResultTracker) -> None:
        """Start the CPU pool of one side. Its GPU pool starts once the tests are known."""

        async def distribute_tests(collection: Collection, *, max_failure_count: int, worker: str) -> None:
            histories = await self._histories
            groups_by_class = tracker.register_collection(
                collection, max_failure_count=max_failure_count, histories=histories, worker=worker
            )
            for device_class, groups in groups_by_class.items():
                pools[device_class].set_groups(groups)
            self._start_pool(pools[DeviceClass.GPU])
            self._changed.set()

        pools = {
            device_class: SessionPool(
                self._shared,
                device_class=device_class,
                toolchain=toolchain,
                tracker=tracker,
                on_first_collection=distribute_tests,
            )
            for device_class in DeviceClass
        }
        self._start_pool(pools[DeviceClass.CPU])

    def _start_pool(self, pool: SessionPool) -> None:
        task = asyncio.create_task(pool.run_sessions())
        task.add_done_callback(lambda finished_task: self._changed.set())
        self._pool_tasks.append(task)

    def _buffer_result(self, side: Side | None, result: Result) -> None:
        node_id = result.workload
        results = self._buffered_results[node_id]
        results[side] = result
        if len(results) == len(self._trackers):
            self._completed_node_ids.append(node_id)
            self._changed.set()

    def _take_completed_node_ids(self) -> list[str]:
        node_ids = self._completed_node_ids
        self._completed_node_ids = []
        return node_ids

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        self._raise_pool_errors()

    def _raise_pool_errors(self) -> None:
        for task in self._pool_tasks:
            if task.done():
                task.result()


def _bind_results(run_id: int, jobs: BySide[Job], results: Mapping[Side | None, Result]) -> BySide[Result]:
    """Give one test's `results` the identities of its `jobs` and, in a comparison, their verdict."""

    def bind_result(job: Job) -> Result:
        return replace(
            results[job.side],
            run_id=run_id,
            job_number=job.number,
            key=job.key,
            side=job.side,
            peer_number=job.peer_number,
        )

    bound_results = jobs.map_values(bind_result)
    base = bound_results.base
    head = bound_results.head
    if base is None:
        return bound_results
    # Tests are not timed against each other, so only their statuses can differ.
    verdict = get_status_verdict(base.status, head.status) or Verdict.SAME
    return BySide(base=base, head=replace(head, comparison=Comparison(Change(verdict))))
