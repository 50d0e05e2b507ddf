"""Starts, and replaces, the sessions that run one toolchain's tests of one device class."""

import asyncio
import contextlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from tvmci.common.text import format_count, to_single_line
from tvmci.execution.context import ExecutionContext
from tvmci.execution.pytest_jobs.collection import Collection
from tvmci.execution.pytest_jobs.result_tracker import TestResultTracker
from tvmci.execution.pytest_jobs.scheduler import TestScheduler, WorkerQueue
from tvmci.execution.pytest_jobs.session import XdistSession
from tvmci.execution.pytest_jobs.tracked_test import TestGroup, TrackedTest, get_file_path
from tvmci.model.job import DeviceClass
from tvmci.model.pytest_project import PytestProject
from tvmci.planning.limits import get_default_limits
from tvmci_worker.protocol.errors import InfrastructureError, UnschedulableError, UsageError
from tvmci_worker.protocol.pytest_session import PROJECT_BLOB_NAME, PytestRequest, TestOutcome
from tvmci_worker.protocol.resources import ANY_GPU, TOOL_LIMITS, Limits, ResourceRequest
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import EmptyResponse, Task
from tvmci_worker.protocol.toolchain import Toolchain

# The pool looks for free slots after each change, but not more often than the first interval. Workers join
# and other pools release slots without notice, so it also looks at least as often as the second.
_MIN_POLL_INTERVAL_S = 0.02
_MAX_POLL_INTERVAL_S = 0.5
_MAX_NAMED_EXTRA_TESTS = 3

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SharedPoolState:
    """What all the pools of a run share. Pools of one device class compete for the same slots."""

    context: ExecutionContext
    project: PytestProject
    side_count: int
    sessions: dict[DeviceClass, set[XdistSession]] = field(default_factory=lambda: defaultdict(set))


class CollectionCallback(Protocol):
    """Registers a toolchain's first collection, and passes each pool its groups with `set_groups`."""

    async def __call__(self, collection: Collection, *, max_failure_count: int, worker: str) -> None: ...


class SessionPool:
    """Keeps sessions running on the eligible workers while there are tests for them.

    The CPU pool starts first, with one session, whose collection it passes to `on_first_collection`.
    """

    def __init__(
        self,
        shared: SharedPoolState,
        *,
        device_class: DeviceClass,
        toolchain: Toolchain,
        tracker: TestResultTracker,
        on_first_collection: CollectionCallback,
    ) -> None:
        self.device_class = device_class
        self.tracker = tracker
        self.scheduler = TestScheduler([], process_count=1)
        self._shared = shared
        self._executor = shared.context.executor
        self._toolchain = toolchain
        self._on_first_collection = on_first_collection
        self._tests: dict[str, TrackedTest] = {}
        self._remaining_tests: list[TrackedTest] = []  # finished tests are removed lazily, from the end
        self._session_tasks: dict[XdistSession, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._failure_scores = Counter[str]()  # by worker; see `_update_failure_score`
        self._last_error_message = ""
        self._startup_s = 0.0  # the time that the newest session took to collect
        self._has_warned_of_extra_tests = False

    def set_groups(self, groups: list[TestGroup]) -> None:
        """Give the pool its tests."""
        self.scheduler = TestScheduler(groups, process_count=self._executor.slot_count)
        self._tests = {test.node_id: test for group in groups for test in group.tests}
        self._remaining_tests = list(self._tests.values())

    async def run_sessions(self) -> None:
        """Run sessions until every test of the pool is finished.

        Raises:
            UsageError: pytest rejects its arguments.
            InfrastructureError: No session could collect the tests.
        """
        try:
            while not self._is_finished():
                self._changed.clear()
                self._reap_session_tasks()
                await self._start_sessions()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _MAX_POLL_INTERVAL_S)
                await asyncio.sleep(_MIN_POLL_INTERVAL_S)
            # Sessions that ran tests end normally, for their teardown and plugins. The others are cancelled.
            await asyncio.gather(
                *(task for session, task in self._session_tasks.items() if session.was_assigned_tests)
            )
        finally:
            for task in self._session_tasks.values():
                task.cancel()
            await asyncio.gather(*self._session_tasks.values(), return_exceptions=True)

    # What the pool's sessions call

    def get_test(self, node_id: str) -> TrackedTest:
        """Raises `KeyError` if `node_id` is not a test of this pool."""
        return self._tests[node_id]

    def assign_tests(self, queue: WorkerQueue) -> list[TrackedTest]:
        """Fill or close `queue`, and return the tests that were added."""
        if self._is_finished():
            queue.is_closed = True
        return self.scheduler.assign_tests(
            queue,
            process_count=max(self._count_active_processes(), 1),
            starting_process_count=self._count_starting_processes(),
        )

    async def handle_collection(
        self, collection: Collection, *, max_failure_count: int, worker: str, startup_s: float
    ) -> None:
        """Take the `collection` that a session on `worker` finished `startup_s` after its start."""
        self._startup_s = startup_s
        if self.tracker.collection is None:
            await self._on_first_collection(collection, max_failure_count=max_failure_count, worker=worker)
            await self._start_sessions()
        elif not (self._has_warned_of_extra_tests or self.tracker.selected_node_ids):
            self._warn_of_extra_tests(self.tracker.collection, collection, worker)

    def notify_change(self) -> None:
        """Make `run_sessions` check whether it is finished, or needs another session."""
        self._changed.set()

    # Starting sessions

    async def _start_sessions(self) -> None:
        """Start sessions on the free slots. If none runs and none can start, abandon the tests."""
        if not self._needs_more_processes():
            return
        try:
            slot_counts = await self._executor.list_eligible_workers(self._create_task())
        except UnschedulableError as error:
            if not self._session_tasks:
                self._abandon_tests(Status.UNSCHEDULABLE, str(error))
            return
        free_counts = self._count_free_processes(slot_counts)
        if not (free_counts or self._session_tasks):
            self._abandon_tests(Status.LOST, self._last_error_message)
            return
        allowed_count = self._count_allowed_processes()
        for worker in sorted(free_counts, key=lambda name: (self._failure_scores[name], -free_counts[name])):
            process_count = min(free_counts[worker], allowed_count)
            if self.device_class is DeviceClass.GPU:
                process_count = min(process_count, 1)  # a task leases one GPU
            if process_count > 0 and self._needs_more_processes():
                self._start_session(worker, process_count)
                allowed_count -= process_count

    def _needs_more_processes(self) -> bool:
        if self.tracker.collection is None:
            return not self._session_tasks
        if self._is_finished():
            return False
        return self.scheduler.should_add_process(self._count_active_processes(), self._startup_s)

    def _count_free_processes(self, slot_counts: Mapping[str, int]) -> dict[str, int]:
        """Count the processes that each worker still has room for, omitting those that failed too often."""
        max_failure_score = self._shared.context.retry_policy.max_attempt_count**2
        free_counts = {}
        for worker, slot_count in slot_counts.items():
            if self._failure_scores[worker] >= max_failure_score:
                continue
            if self.device_class is DeviceClass.GPU:
                free_counts[worker] = len(self._executor.workers[worker].gpus)
            else:
                free_counts[worker] = max(slot_count // self._shared.project.thread_count, 1)
        for session in self._shared.sessions[self.device_class]:
            if session.worker in free_counts:
                free_counts[session.worker] -= session.process_count
        return free_counts

    def _count_allowed_processes(self) -> int:
        """Count the processes to start now: within the run's slots, and no more than there is work for."""
        max_count = max(self._executor.slot_count // self._shared.project.thread_count, 1)
        running_count = sum(session.process_count for session in self._shared.sessions[self.device_class])
        if self.tracker.collection is None:
            # Each side needs a session to collect its tests, so each takes only its share.
            useful_count = math.ceil(max_count / self._shared.side_count)
        else:
            useful_count = self.scheduler.pending_count - self._count_starting_processes()
        return min(max_count - running_count, useful_count)

    def _start_session(self, worker: str, process_count: int) -> None:
        session = XdistSession(self._shared.context, self, worker, process_count)
        running_sessions = self._shared.sessions[self.device_class]
        running_sessions.add(session)

        def release_slots(finished_task: asyncio.Task[None]) -> None:
            running_sessions.discard(session)
            self.notify_change()

        task = asyncio.create_task(self._run_session(session))
        task.add_done_callback(release_slots)
        self._session_tasks[session] = task

    async def _run_session(self, session: XdistSession) -> None:
        task = self._create_task(self._list_files_to_collect())
        max_cpus = session.process_count * task.resources.threads
        task = replace(task, resources=replace(task.resources, worker=session.worker, max_cpus=max_cpus))
        error_message = None
        try:
            outcome = await self._executor.run_task(task, session.handle_update)
        except InfrastructureError as error:
            error_message = str(error)
        else:
            if failure := outcome.failure:
                if failure.status is Status.INVALID and self.tracker.collection is None:
                    raise UsageError(failure.message)
                error_message = f"pytest's session ended with {failure.status}: {failure.message}"
        session.handle_exit(error_message)
        self._update_failure_score(session, error_message)

    def _list_files_to_collect(self) -> list[str]:
        """List the files that a new session needs, or none if it must collect the whole suite."""
        unfinished_tests = [test for test in self._remaining_tests if not test.is_finished]
        retried_count = sum(test.attempt_count > 0 for test in unfinished_tests)
        if 0 < self.scheduler.pending_count <= retried_count:  # only retries remain
            node_ids = {member.node_id for test in unfinished_tests for member in test.group.tests}
        else:
            node_ids = set(self.tracker.selected_node_ids or ())
        return sorted({get_file_path(node_id) for node_id in node_ids})

    def _create_task(self, file_paths: list[str] | None = None) -> Task[EmptyResponse]:
        """Create the task of a session on any worker. Without `file_paths`, it collects the whole suite."""
        project = self._shared.project
        needs_gpu = self.device_class is DeviceClass.GPU
        min_worker_bytes = min(inventory.memory_bytes for inventory in self._executor.workers.values())
        memory_bytes = project.memory_bytes or get_default_limits(min_worker_bytes).memory_bytes
        request = PytestRequest(
            root=project.root,
            cwd=project.cwd,
            args=project.args,
            targets=project.targets,
            thread_count=project.thread_count,
            test_limits=Limits(timeout_s=project.timeout_s, memory_bytes=memory_bytes),
            needs_gpu=needs_gpu,
            should_apply_maxfail=self.tracker.can_delegate_maxfail,
            file_paths=file_paths or [],
        )
        resources = ResourceRequest(
            threads=project.thread_count,
            devices={"cuda": ANY_GPU} if needs_gpu else {},
            labels=project.worker_labels,
            avoid_gpu_workers=not needs_gpu,
            is_lightweight=needs_gpu,
        )
        return Task(
            request=request,
            toolchain=self._toolchain,
            # Every update restarts this timeout. The session itself enforces the timeout of each test.
            limits=Limits(timeout_s=TOOL_LIMITS.timeout_s, memory_bytes=memory_bytes),
            blobs={PROJECT_BLOB_NAME: project.snapshot_digest} if project.snapshot_digest else {},
            resources=resources,
            label=project.name,
        )

    # Bookkeeping

    def _is_finished(self) -> bool:
        while self._remaining_tests and self._remaining_tests[-1].is_finished:
            self._remaining_tests.pop()
        return self.tracker.collection is not None and not self._remaining_tests

    def _count_active_processes(self) -> int:
        return sum(session.active_process_count for session in self._session_tasks)

    def _count_starting_processes(self) -> int:
        return sum(session.starting_process_count for session in self._session_tasks)

    def _reap_session_tasks(self) -> None:
        """Forget the sessions that have ended, and raise any exception of theirs."""
        for session, task in list(self._session_tasks.items()):
            if task.done():
                del self._session_tasks[session]
                task.result()

    def _update_failure_score(self, session: XdistSession, error_message: str | None) -> None:
        """Score a worker whose session has ended. With N attempts allowed, it is excluded at N squared.

        Any result resets the score. A session without one adds 1 if it had tests, since a test may be at
        fault and has its own N attempts. Otherwise the worker is at fault, and it adds N.
        """
        was_not_needed = session.was_asked_to_stop and not (session.was_assigned_tests or error_message)
        if session.result_count:
            self._failure_scores[session.worker] = 0
        elif not was_not_needed:
            max_attempt_count = self._shared.context.retry_policy.max_attempt_count
            self._failure_scores[session.worker] += 1 if session.was_assigned_tests else max_attempt_count
            self._last_error_message = error_message or "pytest's session ended before it ran a test"

    def _abandon_tests(self, status: Status, message: str) -> None:
        if self.tracker.collection is None:
            raise InfrastructureError(f"cannot collect the tests: {message}")
        self.tracker.abandon_tests(self._remaining_tests, TestOutcome(status, message=message))

    def _warn_of_extra_tests(self, first_collection: Collection, collection: Collection, worker: str) -> None:
        extra_node_ids = sorted(collection.tests.keys() - first_collection.tests.keys())
        if not extra_node_ids:
            return
        self._has_warned_of_extra_tests = True
        message = (
            f"{worker} collects {format_count(len(extra_node_ids), 'test')} that the first collection "
            f"lacked, which do not run: {', '.join(extra_node_ids[:_MAX_NAMED_EXTRA_TESTS])}"
        )
        _logger.warning("%s", to_single_line(message, 400))
