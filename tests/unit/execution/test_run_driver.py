"""Driving a stored run: concurrency, batches, cancellation, outages, and a plan that grows."""

import asyncio
import itertools
from dataclasses import dataclass, field, replace

import pytest

from tests.support.fake_executor import (
    LLVM_TARGET,
    answer_execute,
    create_context,
    create_job,
    create_toolchain,
    create_workload,
)
from tests.support.records import create_result
from tvmci.execution.run_driver import RunDriver
from tvmci.execution.workload_runner import WorkloadJobRunner
from tvmci.model import job as job_model
from tvmci.model.job import DeviceClass, JobKind
from tvmci.model.progress import RunEnded, RunProgressed, RunStarted
from tvmci.model.side import BySide
from tvmci_worker.protocol.errors import InfrastructureError
from tvmci_worker.protocol.failure import TaskFailure
from tvmci_worker.protocol.status import Status
from tvmci_worker.protocol.task import TaskKind

RUN_ID = 5


@dataclass
class FakeRunWriter:
    """Records batches with their times. It asks to stop from `cancel_at_s`, and is down until `outage_end_s`."""

    clock: object
    job_count: int = 0
    run_id: int = RUN_ID
    cancel_at_s: float = float("inf")
    outage_end_s: float = 0
    outage: InfrastructureError | None = None
    added_numbers: list = field(default_factory=list)
    saved_numbers: list = field(default_factory=list)
    save_times_s: list = field(default_factory=list)

    def add_jobs(self, jobs):
        numbers = [job.number for sides in jobs for job in sides]
        assert numbers == list(range(self.job_count + 1, self.job_count + 1 + len(numbers)))
        self.added_numbers.extend(numbers)
        self.job_count += len(numbers)

    def save_results(self, batch, toolchains, workers):
        for job, result in batch:
            assert job.number <= self.job_count, "a result was saved before its job"
            assert (result.toolchain, result.worker) in toolchains
            self.saved_numbers.append(job.number)
        self.save_times_s.append(self.clock.elapsed_s)
        is_down = self.clock.elapsed_s < self.outage_end_s
        self.outage = InfrastructureError("the database is down") if is_down else None
        return self.clock.elapsed_s < self.cancel_at_s


class PassingTestRunner:
    """A `JobRunner` that passes each test, the last first."""

    async def run_jobs(self, run_id, jobs, on_result):
        for sides in reversed(jobs):
            on_result(sides, BySide(head=create_result(sides.head.number, run_id=run_id)))


@pytest.fixture
def writer(clock):
    return FakeRunWriter(clock)


@pytest.fixture
def events():
    return []


@pytest.fixture
def drive_run(executor, clock, writer, events):
    """Returns the coroutine that drives a run whose stored plan is `jobs`."""

    async def drive_planned_jobs(jobs, producer=None):
        context = create_context(executor, clock, on_progress=events.append)
        toolchains = BySide(head=create_toolchain())
        runners = {
            JobKind.WORKLOAD: WorkloadJobRunner(context, toolchains),
            JobKind.TEST: PassingTestRunner(),
        }
        writer.job_count = len(jobs)
        await RunDriver(context, writer, toolchains, runners).drive_run(jobs, producer)

    return drive_planned_jobs


def create_jobs(numbers, **fields):
    """Create jobs whose workloads are named after their numbers."""
    return [
        BySide(head=create_job(number, workload=create_workload(str(number)), **fields)) for number in numbers
    ]


def create_test_job(number):
    job = job_model.TestJob(
        number=number, project_name="p", node_id=f"t.py::{number}", device_class=DeviceClass.CPU
    )
    return BySide(head=job)


def set_run_durations(executor, get_duration_s):
    """Make the `execute` task of each job take `get_duration_s(job_number)`."""

    async def execute_slowly(task):
        await asyncio.sleep(get_duration_s(int(task.label)))
        return answer_execute(task)

    executor.set_handler(TaskKind.EXECUTE, execute_slowly)


def test_jobs_of_every_kind_are_saved_once_and_reported(executor, clock, writer, events, drive_run):
    crash = TaskFailure(Status.CRASH, "it died")
    executor.set_handler(TaskKind.EXECUTE, lambda task: crash if task.label == "2" else answer_execute(task))
    clock.run(drive_run([*create_jobs([1, 2, 3]), create_test_job(4), create_test_job(5)]))
    assert sorted(writer.saved_numbers) == [1, 2, 3, 4, 5]
    assert (writer.added_numbers, executor.run_id) == ([], RUN_ID)
    assert events[0] == RunStarted(RUN_ID, job_count=5)
    assert events[-2:] == [
        RunProgressed(RUN_ID, job_count=5, done_count=5, finding_count=1),
        RunEnded(RUN_ID),
    ]


def test_a_run_without_jobs_ends_at_once(clock, events, drive_run):
    clock.run(drive_run([]))
    assert (events[-1], clock.elapsed_s) == (RunEnded(RUN_ID), 0)


def test_two_jobs_are_in_flight_for_each_slot(executor, clock, drive_run):
    set_run_durations(executor, lambda number: 10)
    clock.run(drive_run(create_jobs(range(1, 13))))
    assert clock.elapsed_s == pytest.approx(3 * 10)


def test_more_jobs_start_when_workers_join(executor, clock, drive_run):
    async def add_slots(driver):
        await asyncio.sleep(2.5)
        executor.slot_count = 6

    set_run_durations(executor, lambda number: 100)
    clock.run(drive_run(create_jobs(range(1, 13)), add_slots))
    assert clock.elapsed_s == pytest.approx(103)


def test_jobs_that_wait_for_a_scarce_worker_do_not_block_others(executor, clock, writer, drive_run):
    set_run_durations(executor, lambda number: 100 if number <= 8 else 1)
    scarce_jobs = create_jobs(range(1, 9), target=replace(LLVM_TARGET, text="cuda"))
    clock.run(drive_run([*scarce_jobs, *create_jobs([9, 10])]))
    assert writer.saved_numbers[:2] == [9, 10]


def test_results_are_batched_and_a_quiet_run_sends_heartbeats(executor, clock, writer, drive_run):
    set_run_durations(executor, lambda number: 5 if number == 1 else 0.01)
    clock.run(drive_run(create_jobs(range(1, 92))))
    times_s = writer.save_times_s
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    assert len(times_s) < 12
    assert max(gaps_s) == pytest.approx(1.1)


def test_cancelling_saves_what_had_finished_and_returns(executor, clock, writer, events, drive_run):
    async def cancel_after_first_results():
        driving = asyncio.create_task(drive_run(create_jobs(range(1, 10))))
        await asyncio.sleep(0.05)  # within the interval between two batches
        driving.cancel()
        await driving

    set_run_durations(executor, lambda number: 0.001 * number if number <= 5 else 600)
    clock.run(cancel_after_first_results())
    assert writer.saved_numbers == [1, 2, 3, 4, 5]
    assert (events[-1], clock.elapsed_s) == (RunEnded(RUN_ID), pytest.approx(0.05))


def test_a_request_to_cancel_in_the_database_stops_the_jobs(executor, clock, writer, drive_run):
    writer.cancel_at_s = 3
    set_run_durations(executor, lambda number: 1 if number == 1 else 600)
    clock.run(drive_run(create_jobs([1, 2])))
    assert writer.saved_numbers == [1]
    assert clock.elapsed_s < 5


def test_a_bug_in_one_job_ends_the_run_with_its_own_exception(executor, clock, writer, events, drive_run):
    async def raise_in_second_job(task):
        await asyncio.sleep({"1": 1, "2": 2, "3": 600}[task.label])
        if task.label == "2":
            raise KeyError("a bug")
        return answer_execute(task)

    executor.set_handler(TaskKind.EXECUTE, raise_in_second_job)
    with pytest.raises(KeyError):
        clock.run(drive_run(create_jobs([1, 2, 3])))
    assert (writer.saved_numbers, events[-1]) == ([1], RunEnded(RUN_ID))
    assert clock.elapsed_s < 600


def test_an_error_while_saving_stops_the_jobs(executor, clock, writer, drive_run):
    def raise_takeover(*arguments):
        raise InfrastructureError("another driver has taken the run over")

    writer.save_results = raise_takeover
    set_run_durations(executor, lambda number: 600)
    with pytest.raises(InfrastructureError, match="another driver"):
        clock.run(drive_run(create_jobs([1])))
    assert clock.elapsed_s < 600


@pytest.mark.parametrize(("outage_end_s", "end_s", "is_still_down"), [(30, 30, False), (1_000, 120, True)])
def test_a_finished_run_waits_for_its_database_until_the_timeout(
    clock, writer, drive_run, outage_end_s, end_s, is_still_down
):
    writer.outage_end_s = outage_end_s
    clock.run(drive_run(create_jobs([1])))
    assert clock.elapsed_s == pytest.approx(end_s, abs=1)
    assert (writer.outage is not None) is is_still_down


def test_a_plan_grows_from_the_results_of_its_own_jobs(executor, clock, writer, events, drive_run):
    async def add_generations(driver):
        """Like a tuner: wait for one job's result before choosing the next."""
        for _ in range(3):
            finished = asyncio.Event()
            await driver.add_jobs(
                create_jobs([driver.next_job_number]), lambda *_, event=finished: event.set()
            )
            await finished.wait()
        await driver.add_jobs([create_test_job(driver.next_job_number)])

    set_run_durations(executor, lambda number: 10)
    clock.run(drive_run(create_jobs([1]), add_generations))
    assert writer.added_numbers == [2, 3, 4, 5]
    assert sorted(writer.saved_numbers) == [1, 2, 3, 4, 5]
    assert events[0] == RunStarted(RUN_ID, job_count=1)
    assert events[-2] == RunProgressed(RUN_ID, job_count=5, done_count=5, finding_count=0)
    assert clock.elapsed_s == pytest.approx(30)


def test_added_jobs_share_the_concurrency_limit(executor, clock, drive_run):
    async def add_four_jobs(driver):
        await driver.add_jobs(create_jobs(range(5, 9)))

    set_run_durations(executor, lambda number: 10)
    clock.run(drive_run(create_jobs(range(1, 5)), add_four_jobs))
    assert clock.elapsed_s == pytest.approx(20)
