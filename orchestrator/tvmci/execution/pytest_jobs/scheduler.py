"""Chooses which tests each xdist process runs next. It does no I/O."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from tvmci.execution.pytest_jobs.tracked_test import TestGroup, TrackedTest

# A test that failed within this many of its results runs first.
_RECENT_RESULT_COUNT = 10
# A process has this much work queued, so that it never waits for the driver.
_PREFETCH_S = 0.2
# A test is long if it takes this many seconds, and also this fraction of one process's share of the work.
_LONG_TEST_S = 1
_LONG_TEST_FRACTION = 0.05
_MIN_KNOWN_DURATION_S = 0.001
_MIN_ESTIMATED_DURATION_S = 0.005


@dataclass(eq=False)
class FileShard:
    """The unassigned groups of one file, in order. A process stays with a shard, to reuse its fixtures."""

    groups: deque[TestGroup]
    estimated_test_s: float = _PREFETCH_S  # for a test without a history; it follows the file's other tests


@dataclass(slots=True, frozen=True)
class ScheduledTest:
    """A test in a process's queue."""

    test: TrackedTest
    estimated_s: float
    is_last_of_group: bool


@dataclass(eq=False)
class WorkerQueue:
    """The tests that one xdist process has been assigned and has not completed. The first is running."""

    tests: deque[ScheduledTest] = field(default_factory=deque)
    estimated_s: float = 0
    shard: FileShard | None = None
    is_closed: bool = False  # the process gets no more tests, and exits after these


class TestScheduler:
    """Assigns groups of tests to queues.

    Groups that failed recently go first, then long ones, the longest first, and then whole files, the longest
    first. Requeued groups precede all of those.

    Attributes:
        pending_count: The number of groups that are in no queue.
    """

    def __init__(self, groups: list[TestGroup], process_count: int) -> None:
        """`process_count` is the number of processes that can be expected to share `groups`."""
        self.pending_count = len(groups)
        self._pending_known_s = sum(group.known_duration_s for group in groups)
        self._pending_without_history_count = sum(not group.has_history for group in groups)
        self._queued_s = 0.0

        min_long_s = math.inf
        if process_count > 1:
            min_long_s = max(_LONG_TEST_S, _LONG_TEST_FRACTION * self._pending_known_s / process_count)
        failed_groups = []
        long_groups = []
        groups_by_file = defaultdict[str, deque[TestGroup]](deque)
        for group in groups:
            if group.results_since_failure < _RECENT_RESULT_COUNT:
                failed_groups.append(group)
            elif group.known_duration_s >= min_long_s:
                long_groups.append(group)
            else:
                groups_by_file[group.file_path].append(group)
        failed_groups.sort(key=lambda group: (group.results_since_failure, group.known_duration_s))
        long_groups.sort(key=lambda group: group.known_duration_s, reverse=True)
        shards = [FileShard(file_groups) for file_groups in groups_by_file.values()]
        if process_count > 1:
            shards.sort(key=lambda shard: sum(group.known_duration_s for group in shard.groups), reverse=True)

        self._priority_groups = deque(failed_groups + long_groups)
        self._unstarted_shards = deque(shards)
        self._started_shards: list[FileShard] = []

    def should_add_process(self, process_count: int, startup_s: float) -> bool:
        """Return whether a process that takes `startup_s` to start would help `process_count` others."""
        if not self.pending_count:
            return False
        if self._pending_without_history_count or not process_count:
            return True
        return self._pending_known_s > process_count * startup_s

    def assign_tests(
        self, queue: WorkerQueue, *, process_count: int, starting_process_count: int
    ) -> list[TrackedTest]:
        """Fill `queue`, and return the tests that were added. Close it if it is to get no more.

        `process_count` counts the processes that take tests, and `starting_process_count` those of them that
        have no queue yet.
        """
        assigned_tests = []
        while self.pending_count and not queue.is_closed and not self._is_full(queue, process_count):
            if self.pending_count <= starting_process_count and queue.estimated_s >= _PREFETCH_S:
                queue.is_closed = True  # the processes that are starting take the rest
            elif group := self._take_group(queue, process_count):
                assigned_tests += self._enqueue_group(queue, group)
            else:
                queue.is_closed = True
        if not self.pending_count:
            queue.is_closed = True
        return assigned_tests

    def mark_test_complete(self, queue: WorkerQueue, test: TrackedTest, duration_s: float) -> ScheduledTest:
        """Remove `test` from `queue`, and return its entry. Raises `KeyError` if it is not there."""
        entry = next((entry for entry in queue.tests if entry.test is test), None)
        if entry is None:
            raise KeyError(test.node_id)
        queue.tests.remove(entry)
        queue.estimated_s -= entry.estimated_s
        self._queued_s -= entry.estimated_s
        if queue.shard and not test.history:
            decayed_s = queue.shard.estimated_test_s / 2
            queue.shard.estimated_test_s = max(duration_s, decayed_s, _MIN_ESTIMATED_DURATION_S)
        return entry

    def requeue_tests(self, groups: Iterable[TestGroup]) -> None:
        """Put each of `groups` that has an unfinished test ahead of all pending groups."""
        for group in groups:
            if not group.is_finished:
                self._priority_groups.appendleft(group)
                self._update_pending_totals(group, +1)

    def remove_queue(self, queue: WorkerQueue) -> None:
        """Requeue the tests of a process that has exited, in their order."""
        self.requeue_tests(entry.test.group for entry in reversed(queue.tests) if entry.is_last_of_group)
        self._queued_s -= queue.estimated_s
        queue.tests.clear()
        queue.estimated_s = 0
        queue.is_closed = True

    def _is_full(self, queue: WorkerQueue, process_count: int) -> bool:
        # xdist starts a test only once it knows the next one, or that there is none.
        if len(queue.tests) < 2:
            return False
        if queue.estimated_s >= _LONG_TEST_S:
            return True
        is_near_end = self.pending_count <= 2 * process_count
        return queue.estimated_s >= _PREFETCH_S and (len(queue.tests) > 2 or is_near_end)

    def _take_group(self, queue: WorkerQueue, process_count: int) -> TestGroup | None:
        """Remove and return the next group for `queue`, or None if other processes should take the rest."""
        # A priority group does not wait behind a long test.
        if self._priority_groups and (queue.estimated_s < _LONG_TEST_S or process_count == 1):
            return self._priority_groups.popleft()
        if not (queue.shard and queue.shard.groups):
            queue.shard = self._choose_shard()
        if queue.shard:
            return queue.shard.groups.popleft()
        # Only priority groups remain. Take the last, unless the others would finish all of them sooner.
        other_work_s = self._pending_known_s + self._queued_s - queue.estimated_s
        will_others_finish_first = other_work_s / (process_count - 1) <= queue.estimated_s
        if will_others_finish_first and not self._pending_without_history_count:
            return None
        return self._priority_groups.pop()

    def _choose_shard(self) -> FileShard | None:
        """Return the next unstarted shard or, once all have started, the one with the most groups left."""
        self._started_shards = [shard for shard in self._started_shards if shard.groups]
        if self._unstarted_shards:
            shard = self._unstarted_shards.popleft()
            self._started_shards.append(shard)
            return shard
        return max(self._started_shards, key=lambda shard: len(shard.groups), default=None)

    def _enqueue_group(self, queue: WorkerQueue, group: TestGroup) -> list[TrackedTest]:
        self._update_pending_totals(group, -1)
        tests = group.list_tests_to_run()
        for test in tests:
            estimated_s = _estimate_duration_s(test, queue.shard)
            queue.tests.append(ScheduledTest(test, estimated_s, is_last_of_group=test is tests[-1]))
            queue.estimated_s += estimated_s
            self._queued_s += estimated_s
        return tests

    def _update_pending_totals(self, group: TestGroup, sign: int) -> None:
        """Add `group` to the totals of the pending groups if `sign` is +1, and subtract it if -1."""
        self.pending_count += sign
        self._pending_known_s += sign * group.known_duration_s
        if not group.has_history:
            self._pending_without_history_count += sign


def _estimate_duration_s(test: TrackedTest, shard: FileShard | None) -> float:
    if test.history:
        return max(test.history.duration_s, _MIN_KNOWN_DURATION_S)
    return shard.estimated_test_s if shard else _PREFETCH_S
