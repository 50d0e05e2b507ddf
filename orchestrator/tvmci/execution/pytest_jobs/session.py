"""The driver's side of one session of pytest-xdist. `protocol.pytest_session` defines the messages."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tvmci.execution.context import ExecutionContext
from tvmci.execution.pytest_jobs.collection import Collection
from tvmci.execution.pytest_jobs.scheduler import WorkerQueue
from tvmci.execution.pytest_jobs.tracked_test import TrackedTest
from tvmci.model.job import DeviceClass
from tvmci.model.result import Result
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.json_codec import JsonObject, decode, to_json_value
from tvmci_worker.protocol.pytest_session import (
    Assignment,
    CollectionFinished,
    CollectorReported,
    ProcessExited,
    ProcessReady,
    SessionEvent,
    SessionReply,
    SessionUpdate,
    TestFinished,
    TestOutcome,
    TestsCollected,
)
from tvmci_worker.protocol.status import Phase, Status
from tvmci_worker.protocol.task import TaskEvent

if TYPE_CHECKING:
    from tvmci.execution.pytest_jobs.session_pool import SessionPool

_NOT_COLLECTED_OUTCOME = TestOutcome(
    Status.ERROR, phase=Phase.COLLECT, message="another session of pytest did not collect it"
)
_NO_DEVICE_MESSAGE = "every test of this GPU session was skipped, and TVM finds no CUDA device on the worker"


class XdistSession:
    """Applies one session's events to its pool's scheduler and tracker, and replies with the next tests.

    Attributes:
        process_count: The number that the pool asked for, until the session reports how many it has.
        result_count: The number of attempts that it has completed, of tests that needed one.
        was_assigned_tests: Whether any of its processes was given a test.
        was_asked_to_stop: Whether any of its processes was told to exit.
    """

    def __init__(self, context: ExecutionContext, pool: SessionPool, worker: str, process_count: int) -> None:
        self.worker = worker
        self.process_count = process_count
        self.result_count = 0
        self.was_assigned_tests = False
        self.was_asked_to_stop = False
        self._context = context
        self._pool = pool
        self._collection = Collection()
        self._queues: dict[int, WorkerQueue] = {}  # by process number
        self._ready_process_count = 0
        self._started_s: float | None = None
        # In a GPU session without a device, skips are withheld until some test shows that it can run.
        self._should_withhold_skips = False
        self._withheld_skips: list[tuple[TrackedTest, Result]] = []

    @property
    def starting_process_count(self) -> int:
        """The number of processes that have not yet asked for a test."""
        return max(self.process_count - self._ready_process_count, 0)

    @property
    def active_process_count(self) -> int:
        """The number of processes that will take more tests."""
        return self.starting_process_count + sum(not queue.is_closed for queue in self._queues.values())

    async def handle_update(self, task_event: TaskEvent) -> JsonObject:
        """Apply a `SessionUpdate`, and return a `SessionReply`. This is the task's `EventHandler`.

        Raises:
            InfrastructureError: The update is malformed, or names an unknown test or process.
        """
        now_s = self._context.clock.read_monotonic_s()
        if self._started_s is None:
            self._started_s = now_s
        try:
            update = decode(SessionUpdate, task_event.payload)
            self.process_count = update.process_count
            for event in update.events:
                await self._handle_event(event, elapsed_s=now_s - self._started_s)
        except (LookupError, ValueError) as error:
            raise InfrastructureError(f"pytest's session said something malformed: {error!r}") from None
        reply = self._create_reply(should_stop=task_event.is_preemption_requested)
        self._pool.notify_change()
        encoded_reply: JsonObject = to_json_value(reply)
        return encoded_reply

    def handle_exit(self, error_message: str | None) -> None:
        """Requeue the tests that have no result. `error_message` is None if the session ended normally."""
        for test, skip in self._withheld_skips:
            message = f"{_NO_DEVICE_MESSAGE}\nIt was skipped with: {skip.message}"
            error = replace(skip, status=Status.ERROR, phase=Phase.SETUP, message=message)
            self._pool.tracker.finish_test(test, error)
        for queue in self._queues.values():
            if error_message and queue.tests:
                self._record_lost_attempt(queue.tests[0].test, error_message)
            self._pool.scheduler.remove_queue(queue)

    async def _handle_event(self, event: SessionEvent, elapsed_s: float) -> None:
        match event:
            case TestFinished():
                test = self._pool.get_test(self._collection.get_node_id(event.test_index))
                self._complete_test(self._queues[event.process_number], test, event.outcome)
            case TestsCollected():
                self._collection.add_tests(event.tests)
            case CollectorReported():
                self._collection.collector_outcomes[event.node_id] = event.outcome
            case CollectionFinished():
                self._should_withhold_skips = self._pool.device_class is DeviceClass.GPU and not event.has_gpu
                await self._pool.handle_collection(
                    self._collection,
                    max_failure_count=event.max_failure_count,
                    worker=self.worker,
                    startup_s=elapsed_s,
                )
            case ProcessReady():
                self._queues[event.process_number] = WorkerQueue()
                self._ready_process_count += 1
            case ProcessExited():
                if queue := self._queues.pop(event.process_number, None):
                    self._pool.scheduler.remove_queue(queue)

    def _create_reply(self, *, should_stop: bool) -> SessionReply:
        assignments = []
        stopping_processes = []
        for process_number, queue in self._queues.items():
            if queue.is_closed:
                continue
            queue.is_closed = should_stop
            if test_indices := self._fill_queue(queue):
                assignments.append(Assignment(process_number, test_indices))
                self.was_assigned_tests = True
            if queue.is_closed:
                stopping_processes.append(process_number)
                self.was_asked_to_stop = True
        return SessionReply(assignments=assignments, stopping_processes=stopping_processes)

    def _fill_queue(self, queue: WorkerQueue) -> list[int]:
        """Assign tests to `queue`, and return their indices. A test that this session lacks fails at once."""
        test_indices = []
        while tests := self._pool.assign_tests(queue):
            for test in tests:
                test_index = self._collection.find_index(test.node_id)
                if test_index is None:
                    outcome = self._collection.find_collector_outcome(test.node_id) or _NOT_COLLECTED_OUTCOME
                    self._complete_test(queue, test, outcome)
                else:
                    test_indices.append(test_index)
        return test_indices

    def _complete_test(self, queue: WorkerQueue, test: TrackedTest, outcome: TestOutcome) -> None:
        tracker = self._pool.tracker
        scheduler = self._pool.scheduler
        entry = scheduler.mark_test_complete(queue, test, outcome.duration_s or 0)
        if not test.is_finished:
            self.result_count += 1
        test.kills_process = outcome.killed_process
        result = tracker.create_result(test.node_id, outcome, self.worker)
        if self._should_withhold_skips and result.status is Status.SKIPPED:
            self._withheld_skips.append((test, result))
            return
        self._release_withheld_skips()
        tracker.record_attempt(test, result)
        if entry.is_last_of_group:
            scheduler.requeue_tests([test.group])

    def _release_withheld_skips(self) -> None:
        self._should_withhold_skips = False
        for test, skip in self._withheld_skips:
            self._pool.tracker.record_attempt(test, skip)
        self._withheld_skips.clear()

    def _record_lost_attempt(self, test: TrackedTest, error_message: str) -> None:
        """Count the session's failure against the running `test`, which is `lost` after too many of them."""
        retry_policy = self._context.retry_policy
        test.lost_attempt_count += 1
        if not retry_policy.allows_retry(test.lost_attempt_count):
            test.kills_process = True
            message = retry_policy.describe_failure(error_message, retry_policy.max_attempt_count)
            self._pool.tracker.abandon_tests([test], TestOutcome(Status.LOST, message=message))
