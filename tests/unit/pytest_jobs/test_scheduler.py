"""The scheduler, against simulated processes that behave as xdist's do."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvmci.execution.pytest_jobs.scheduler import TestScheduler, WorkerQueue
from tvmci.execution.pytest_jobs.tracked_test import TestGroup, TrackedTest
from tvmci.model.pytest_project import TestHistory

TESTS_PER_FILE = 5


class Attempt(NamedTuple):
    test: TrackedTest
    queue: WorkerQueue
    has_crashed: bool


@dataclass
class SimulatedProcess:
    queue: WorkerQueue = field(default_factory=WorkerQueue)
    elapsed_s: float = 0


class Simulation(NamedTuple):
    duration_s: float
    attempts: list[Attempt]

    @property
    def test_numbers(self):
        return [get_test_number(attempt.test) for attempt in self.attempts]


def get_test_number(test):
    return int(test.node_id.partition("::")[2])


def create_groups(durations_s, *, has_history=True, failed_numbers=(), group_size=1):
    """Create one test for each duration, numbered from 0."""
    groups = []
    for number, duration_s in enumerate(durations_s):
        if number % group_size == 0:
            groups.append(TestGroup())
        history = TestHistory(
            duration_s=duration_s,
            result_count=1,
            flaky_count=0,
            results_since_failure=0 if number in failed_numbers else None,
        )
        groups[-1].add_test(f"file{number // TESTS_PER_FILE}::{number}", history if has_history else None)
    return groups


def simulate_session(groups, durations_s, process_count, crashing_attempts=()):
    """Run `groups`. The attempts numbered in `crashing_attempts` lose their process, which is replaced."""
    scheduler = TestScheduler(groups, process_count)
    processes = [SimulatedProcess() for _ in range(process_count)]
    attempts = []

    def fill_queue(process, starting_process_count=0):
        active_count = sum(not other.queue.is_closed for other in processes)
        scheduler.assign_tests(
            process.queue, process_count=max(active_count, 1), starting_process_count=starting_process_count
        )

    def get_running_duration_s(process):
        return durations_s[get_test_number(process.queue.tests[0].test)]

    for index, process in enumerate(processes):
        fill_queue(process, starting_process_count=process_count - index - 1)
    while busy_processes := [process for process in processes if process.queue.tests]:
        process = min(busy_processes, key=lambda busy: busy.elapsed_s + get_running_duration_s(busy))
        queue = process.queue
        if len(queue.tests) == 1:
            assert queue.is_closed, "xdist would wait for the next test before it starts this one"
        test = queue.tests[0].test
        duration_s = get_running_duration_s(process)
        process.elapsed_s += duration_s
        has_crashed = len(attempts) + 1 in crashing_attempts
        attempts.append(Attempt(test, queue, has_crashed))
        if has_crashed:
            scheduler.remove_queue(queue)
            process.queue = WorkerQueue()
        else:
            scheduler.mark_test_complete(queue, test, duration_s)
            test.is_finished = True
        fill_queue(process)
    assert scheduler.pending_count == 0
    return Simulation(max(process.elapsed_s for process in processes), attempts)


def simulate_durations(durations_s, process_count, **group_options):
    return simulate_session(create_groups(durations_s, **group_options), durations_s, process_count)


DURATIONS = st.lists(st.sampled_from([0.001, 0.05, 0.5, 3, 40]), min_size=1, max_size=60)
PROCESS_COUNTS = st.integers(1, 5)
GROUP_SIZES = st.integers(1, 4)


@given(DURATIONS, PROCESS_COUNTS, st.booleans(), GROUP_SIZES)
def test_each_test_runs_exactly_once_without_crashes(durations_s, process_count, has_history, group_size):
    simulation = simulate_durations(
        durations_s, process_count, has_history=has_history, group_size=group_size
    )
    assert sorted(simulation.test_numbers) == list(range(len(durations_s)))


@given(DURATIONS, PROCESS_COUNTS, st.booleans(), GROUP_SIZES, st.sets(st.integers(1, 40), max_size=4))
def test_a_crash_repeats_only_its_own_group_which_ends_in_one_process(
    durations_s, process_count, has_history, group_size, crashing_attempts
):
    groups = create_groups(durations_s, has_history=has_history, group_size=group_size)
    attempts = simulate_session(groups, durations_s, process_count, crashing_attempts).attempts
    for group in groups:
        group_attempts = [attempt for attempt in attempts if attempt.test.group is group]
        crash_count = sum(attempt.has_crashed for attempt in group_attempts)
        assert sum(attempt.test is group.tests[0] for attempt in group_attempts) == 1 + crash_count
        last_queue = group_attempts[-1].queue
        assert [attempt.test for attempt in group_attempts if attempt.queue is last_queue] == group.tests
        assert group.is_finished


@given(st.lists(st.integers(5, 60), min_size=1, max_size=4), st.integers(50, 600), st.integers(4, 8))
def test_a_few_long_tests_end_near_the_optimum(long_durations_s, short_count, process_count):
    durations_s = [0.2] * short_count + long_durations_s
    optimum_s = max(sum(durations_s) / process_count, *long_durations_s)
    assert simulate_durations(durations_s, process_count).duration_s <= 1.1 * optimum_s


def test_a_recent_failure_runs_before_a_long_test():
    simulation = simulate_durations([9] + [1] * 20, process_count=2, failed_numbers=[13])
    assert simulation.test_numbers[0] == 13


def test_one_process_keeps_the_order_of_the_collection():
    durations_s = [0.1] * 7 + [30] + [0.5] * 7
    assert simulate_durations(durations_s, process_count=1).test_numbers == list(range(15))


def test_two_tests_without_a_history_do_not_share_a_process():
    assert simulate_durations([5, 5], process_count=2, has_history=False).duration_s == 5


def test_no_test_waits_behind_the_longest():
    assert simulate_durations([10, 5, 5], process_count=2).duration_s == 10


def test_a_restarted_group_omits_the_test_that_killed_its_process():
    [group] = create_groups([1, 1, 1, 1], group_size=4)
    first, crashed, unfinished, last = group.tests
    for test in (first, crashed, last):
        test.is_finished = True
    crashed.kills_process = True
    assert group.list_tests_to_run() == [first, unfinished]


def test_a_process_is_added_only_if_the_work_outlasts_its_startup():
    scheduler = TestScheduler(create_groups([1, 1, 1]), process_count=2)
    assert scheduler.should_add_process(process_count=1, startup_s=2)
    assert not scheduler.should_add_process(process_count=1, startup_s=4)
    assert scheduler.should_add_process(process_count=0, startup_s=4)
    unknown_scheduler = TestScheduler(create_groups([1], has_history=False), process_count=2)
    assert unknown_scheduler.should_add_process(process_count=1, startup_s=4)


def test_completing_a_test_that_is_not_queued_is_an_error():
    [group] = create_groups([1])
    with pytest.raises(KeyError):
        TestScheduler([group], process_count=1).mark_test_complete(WorkerQueue(), group.tests[0], 1)
