"""Tracks the tests of one toolchain from their collection to the one final result that each gets."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tvmci.analysis.causes import get_failure_cause
from tvmci.common.text import format_count, to_single_line
from tvmci.execution.pytest_jobs.collection import Collection
from tvmci.execution.pytest_jobs.tracked_test import TestGroup, TrackedTest
from tvmci.model.job import DeviceClass, JobKey, is_collector_id
from tvmci.model.pytest_project import TestHistory
from tvmci.model.result import NEUTRAL_STATUSES, SUCCESS_STATUSES, FailureReason, Result
from tvmci_worker.protocol.pytest_session import TestOutcome
from tvmci_worker.protocol.status import Phase, Status

_MAX_LOGGED_FAILURES = 20
_STATUSES_WITHOUT_CAUSE = frozenset((*SUCCESS_STATUSES, Status.SKIPPED, Status.XFAIL, Status.XPASS))
# A failure in teardown may come from an earlier test's fixture, which a retry would not use.
_PHASES_WITHOUT_RETRY = (Phase.TEARDOWN, Phase.COLLECT)
_MAXFAIL_OUTCOME = TestOutcome(Status.CANCELLED, message="--maxfail was reached")
_NOT_COLLECTED_OUTCOME = TestOutcome(Status.SKIPPED, message="pytest does not collect it")

_logger = logging.getLogger(__name__)


class TestResultTracker:
    """Turns the attempts of each test into its final result, which it passes to `on_result` exactly once.

    Tests start before their run is stored, so a result's `run_id` and `job_number` are still 0.

    Attributes:
        collection: The first one, which defines the tests. None until a session has reported it.
        device_classes: Of every job so far, by node id: the tests, and the collectors that have an outcome.
        selected_node_ids: The only tests that get a result, or None for all.
    """

    def __init__(
        self,
        *,
        toolchain_name: str,
        retry_count: int,
        known_statuses: Mapping[str, Status],
        selected_node_ids: frozenset[str] | None,
        on_result: Callable[[Result], None],
        should_log_failures: bool,
    ) -> None:
        self.collection: Collection | None = None
        self.device_classes: dict[str, DeviceClass] = {}
        self.selected_node_ids = selected_node_ids
        self._toolchain_name = toolchain_name
        self._retry_count = retry_count
        self._known_statuses = known_statuses
        self._on_result = on_result
        self._should_log_failures = should_log_failures
        self._unfinished_tests: dict[str, TrackedTest] = {}
        self._failure_count = 0
        self._max_failure_count = 0  # 0 is unlimited

    @property
    def can_delegate_maxfail(self) -> bool:
        """Whether a new session's processes may apply `--maxfail` themselves, which stops them sooner.

        That is so only in the first session, and only if every failure that a process sees will count.
        """
        return not (self.collection or self._retry_count or self._known_statuses or self.selected_node_ids)

    def register_collection(
        self,
        collection: Collection,
        *,
        max_failure_count: int,
        histories: Mapping[str, TestHistory],
        worker: str,
    ) -> dict[DeviceClass, list[TestGroup]]:
        """Start tracking the first `collection`, which `worker` made, and return the groups to schedule."""
        self.collection = collection
        if self.selected_node_ids is None:
            self._max_failure_count = max_failure_count
        groups_by_class: dict[DeviceClass, list[TestGroup]] = {DeviceClass.CPU: [], DeviceClass.GPU: []}
        for group in self._create_groups(collection, histories):
            needs_gpu = any(collection.tests[test.node_id].needs_gpu for test in group.tests)
            device_class = DeviceClass.GPU if needs_gpu else DeviceClass.CPU
            if not group.is_finished:
                groups_by_class[device_class].append(group)
            for test in group.tests:
                if not test.is_finished:
                    self.device_classes[test.node_id] = device_class
                    self._unfinished_tests[test.node_id] = test
        for node_id, outcome in collection.collector_outcomes.items():
            if self._is_selected(node_id):
                self.device_classes[node_id] = DeviceClass.CPU
                self._publish_result(self.create_result(node_id, outcome, worker))
        return groups_by_class

    def register_planned_test(self, node_id: str, device_class: DeviceClass) -> None:
        """Give a planned job its result if this toolchain did not collect it. The other side may have."""
        if self.collection is None or node_id in self.device_classes:
            return
        self.device_classes[node_id] = device_class
        outcome = self.collection.find_collector_outcome(node_id)
        if outcome is None:
            # A file is a job only because it failed to be collected elsewhere, and here it did not fail.
            outcome = TestOutcome(Status.PASS) if is_collector_id(node_id) else _NOT_COLLECTED_OUTCOME
        self._publish_result(self.create_result(node_id, outcome))

    def create_result(self, node_id: str, outcome: TestOutcome, worker: str | None = None) -> Result:
        """Convert the `outcome` of one attempt."""
        # A test that runs only for its group has no device class, and its results are discarded.
        device_class = self.device_classes.get(node_id, DeviceClass.CPU)
        return Result(
            run_id=0,
            job_number=0,
            key=JobKey.for_test(node_id, device_class),
            toolchain=self._toolchain_name,
            status=outcome.status,
            known_status=self._known_statuses.get(node_id),
            worker=worker,
            phase=outcome.phase,
            message=outcome.message,
            signal=outcome.signal,
            traceback=outcome.traceback,
            log=outcome.log,
            phases_s={} if outcome.duration_s is None else {Phase.RUN.value: float(outcome.duration_s)},
        )

    def record_attempt(self, test: TrackedTest, result: Result) -> None:
        """Record the `result` of one attempt. Afterwards `test` is finished, unless it is to be retried."""
        if test.is_finished:  # it ran only for its group
            return
        test.attempt_count += 1
        can_retry = test.attempt_count <= self._retry_count and result.phase not in _PHASES_WITHOUT_RETRY
        if result.is_new_failure and can_retry:
            test.first_failure = test.first_failure or result
            return
        if test.first_failure:
            if result.status in SUCCESS_STATUSES:
                result = _create_flaky_result(test, test.first_failure)
            elif result.status in NEUTRAL_STATUSES or result.phase is Phase.COLLECT:
                result = test.first_failure  # a retry that was skipped must not hide the failure
        self.finish_test(test, result)

    def finish_test(self, test: TrackedTest, result: Result) -> None:
        """Make `result` the final one of `test`, unless it has one already."""
        if test.is_finished:
            return
        test.is_finished = True
        test.first_failure = None
        self._unfinished_tests.pop(test.node_id, None)
        self._publish_result(result, attempt_count=test.attempt_count + test.lost_attempt_count)

    def abandon_tests(
        self, tests: Iterable[TrackedTest], outcome: TestOutcome, reason: FailureReason | None = None
    ) -> None:
        """Finish `tests`, which cannot run, with `outcome`. One that awaits a retry keeps its failure."""
        for test in list(tests):
            result = test.first_failure or replace(self.create_result(test.node_id, outcome), reason=reason)
            self.finish_test(test, result)

    def _is_selected(self, node_id: str) -> bool:
        return self.selected_node_ids is None or node_id in self.selected_node_ids

    def _create_groups(self, collection: Collection, histories: Mapping[str, TestHistory]) -> list[TestGroup]:
        """Group the selected tests. Other members of a named group are kept, as already finished."""
        groups = []
        named_groups: dict[str, TestGroup] = {}
        for node_id, collected_test in collection.tests.items():
            group_name = collected_test.group_name
            if not (group_name or self._is_selected(node_id)):
                continue
            group = named_groups.setdefault(group_name, TestGroup()) if group_name else TestGroup()
            if not group.tests:
                groups.append(group)
            test = group.add_test(node_id, histories.get(node_id))
            test.is_finished = not self._is_selected(node_id)
        return groups

    def _publish_result(self, result: Result, attempt_count: int = 0) -> None:
        cause = None if result.status in _STATUSES_WITHOUT_CAUSE else get_failure_cause(result)
        self._on_result(replace(result, attempt_count=attempt_count, cause=cause))
        if not result.is_new_failure:
            return
        self._failure_count += 1
        if self._should_log_failures and self._failure_count <= _MAX_LOGGED_FAILURES:
            _logger.warning(
                "%s", to_single_line(f"{result.status}: {result.workload}: {result.message}", 300)
            )
        if self._failure_count == self._max_failure_count:
            self.abandon_tests(
                self._unfinished_tests.values(), _MAXFAIL_OUTCOME, FailureReason.MAXFAIL_REACHED
            )


def _create_flaky_result(test: TrackedTest, first_failure: Result) -> Result:
    """Describe a test that has passed on a retry: by its first failure, and by how often it is flaky."""
    flaky_count = 1
    run_count = 1
    if test.history:
        flaky_count += test.history.flaky_count
        run_count += test.history.result_count
    flaky_rate = f"flaky in {flaky_count:,} of {format_count(run_count, 'run')}"
    message = f"{first_failure.message}\n(passed on try {test.attempt_count}; {flaky_rate})"
    return replace(first_failure, status=Status.FLAKY, message=message)
