"""Creating, extending, resuming and taking over runs, on SQLite and PostgreSQL."""

import errno
import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.fake_clock import FakeClock
from tests.support.stored_runs import (
    PROJECT,
    TOOLCHAIN_SPEC,
    count_table_rows,
    create_job,
    create_pair,
    create_test_job,
    finish_job,
    read_all_results,
    save_batch,
    start_run,
    update_all_rows,
    wrap_jobs,
)
from tvmci.common.clock import Stopwatch
from tvmci.model.comparison import Change, Comparison, Verdict
from tvmci.model.result import Latency
from tvmci.model.run import RunKind, RunState
from tvmci.model.side import BySide
from tvmci.store import schema
from tvmci.store.database import Database
from tvmci.store.plans import MAX_CHUNK_SIZE, read_planned_jobs, read_planned_toolchains
from tvmci.store.run_writer import reopen_run
from tvmci.store.runs import find_requested_run, find_run, get_run, request_cancel
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.metrics import Metric
from tvmci_worker.protocol.status import Status


def list_remaining_jobs(database, run_id):
    writer, jobs = reopen_run(database, run_id, Stopwatch.start())
    with writer:
        return jobs


def make_unavailable(database, monkeypatch):
    def refuse_transaction(**options):
        raise InfrastructureError("unavailable")

    monkeypatch.setattr(database, "transaction", refuse_transaction)


def fill_disk(monkeypatch, failure_count):
    """Make the next `failure_count` writes to the spool fail."""
    call_numbers = itertools.count(1)

    def sync_file(descriptor):
        if next(call_numbers) <= failure_count:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", sync_file)


def test_a_job_has_one_result_and_resume_reopens_those_that_did_not_run(database):
    jobs = [create_job(number) for number in (1, 2, 3)]
    with start_run(database, jobs) as writer:
        crashed_job = finish_job(writer, jobs[0], status=Status.CRASH)
        save_batch(writer, crashed_job, finish_job(writer, jobs[1], status=Status.LOST, log="log"))
        save_batch(writer, finish_job(writer, jobs[0], status=Status.PASS))
        assert len(read_all_results(database, writer.run_id)) == 2
        with pytest.raises(UsageError, match="still going"):
            reopen_run(database, writer.run_id, Stopwatch.start())

    assert [result.status for result in read_all_results(database, writer.run_id)] == [
        "crash",
        "lost",
        "cancelled",
    ]
    assert list_remaining_jobs(database, writer.run_id) == wrap_jobs(jobs[1:])
    assert count_table_rows(database, schema.logs) == 0
    assert read_planned_toolchains(database, writer.run_id) == BySide(head=TOOLCHAIN_SPEC)


def test_resume_reopens_both_sides_if_either_did_not_run(database):
    pairs = [create_pair(create_job(number, f"w{number}")) for number in (1, 3, 5)]
    statuses = [(Status.LOST, Status.PASS), (Status.PASS, Status.PASS), (Status.PASS, Status.UNSCHEDULABLE)]
    comparison = Comparison(Change(Verdict.SAME), build_changes={Metric.COMPILE_TIME: Change(Verdict.SAME)})
    with start_run(database, pairs) as writer:
        for pair, (base_status, head_status) in zip(pairs, statuses, strict=True):
            base = finish_job(writer, pair.base, status=base_status)
            save_batch(writer, base, finish_job(writer, pair.head, status=head_status, comparison=comparison))

    assert list_remaining_jobs(database, writer.run_id) == [pairs[0], pairs[2]]
    assert count_table_rows(database, schema.results) == 2
    assert count_table_rows(database, schema.build_changes) == 1


def test_jobs_can_be_added_while_a_run_is_going(database):
    first_job = create_job(1)
    added_jobs = wrap_jobs([create_job(2, "added"), create_test_job(3)])
    with start_run(database, [first_job]) as writer:
        save_batch(writer, finish_job(writer, first_job))
        with pytest.raises(ValueError, match="expected job number 2, got 3"):
            writer.add_jobs(added_jobs[1:])
        writer.add_jobs(added_jobs, {"llvm": "renamed", "cpu": "cpu"})
        assert writer.job_count == 3

    run = get_run(database, writer.run_id)
    assert run.state is RunState.INTERRUPTED
    assert run.job_count == 3
    assert run.target_names == {"llvm": "llvm", "cpu": "cpu"}
    writer, remaining_jobs = reopen_run(database, run.id, Stopwatch.start())
    assert remaining_jobs == added_jobs
    with writer:
        save_batch(writer, *(finish_job(writer, sides.head) for sides in remaining_jobs))
    assert get_run(database, run.id).state is RunState.FINISHED


def test_a_large_plan_is_read_across_its_chunks(database):
    jobs = [create_job(number) for number in range(1, MAX_CHUNK_SIZE + 3)]
    with start_run(database, jobs) as writer:
        assert count_table_rows(database, schema.plan_chunks) == 2
    job_numbers = [1, MAX_CHUNK_SIZE, MAX_CHUNK_SIZE + 1]
    expected_jobs = wrap_jobs(jobs[number - 1] for number in job_numbers)
    assert read_planned_jobs(database, writer.run_id, job_numbers) == expected_jobs


def test_a_runs_duration_includes_its_request_and_adds_up_over_resumptions(database):
    clock = FakeClock()
    stopwatch = Stopwatch.start(clock)
    clock.block_thread(5)
    with start_run(database, [create_job(1)], stopwatch) as writer:
        clock.block_thread(2)
    clock.block_thread(1_000)
    resumed_writer, _ = reopen_run(database, writer.run_id, Stopwatch.start(clock))
    with resumed_writer:
        clock.block_thread(3)
    assert get_run(database, writer.run_id).duration_s == pytest.approx(10)


def test_only_the_last_requested_manual_run_with_a_label_continues(database):
    clock = FakeClock()
    stopwatches = []
    for _ in range(4):
        stopwatches.append(Stopwatch.start(clock))
        clock.block_thread(1)
    second = start_run(database, [], stopwatches[1], label="a")
    night = start_run(database, [], stopwatches[3], label="a", kind=RunKind.NIGHT, request_key="7")
    assert save_batch(second)
    third = start_run(database, [], stopwatches[2], label="a")
    first = start_run(database, [], stopwatches[0], label="a")

    assert [save_batch(writer) for writer in (first, second, third, night)] == [False, False, True, True]
    assert find_requested_run(database, "a", "7").id == night.run_id
    assert find_requested_run(database, "a", "8") is None


def test_the_baseline_of_tests_is_the_newest_finished_run_of_them_all(database):
    job = create_test_job(1)
    for is_partial in (False, True):
        with start_run(database, [job], project=PROJECT, is_partial=is_partial) as writer:
            save_batch(writer, finish_job(writer, job))
    for _ in range(2):
        with start_run(database, [job], project=PROJECT) as writer:
            assert get_run(database, writer.run_id).project.baseline_run_id == 1


def test_a_driver_that_was_replaced_cannot_write(database):
    job = create_job(1)
    writer = start_run(database, [job])
    assert save_batch(writer)
    request_cancel(database, writer.run_id)
    assert not save_batch(writer)

    update_all_rows(database, schema.runs, driver='["elsewhere", 1, 0]')
    with pytest.raises(InfrastructureError, match="taken"):
        save_batch(writer, finish_job(writer, job))
    with pytest.raises(InfrastructureError, match="taken"):
        writer.add_jobs(wrap_jobs([create_job(2)]))
    assert count_table_rows(database, schema.results) == 0
    assert count_table_rows(database, schema.jobs) == 1
    assert find_run(database, "last").state is RunState.RUNNING

    update_all_rows(database, schema.runs, heartbeat_at=datetime.now(UTC) - timedelta(hours=1))
    assert find_run(database, "last").state is RunState.INTERRUPTED


def test_several_drivers_create_and_fill_one_database(database_url):
    def drive_run(index):
        jobs = [create_job(number, f"w{number}") for number in range(1, 601)]
        with Database(database_url) as database:
            with start_run(database, jobs) as writer:
                for batch_jobs in itertools.batched(jobs, 50, strict=True):
                    save_batch(writer, *(finish_job(writer, job, worker="w") for job in batch_jobs))
            return [result.status for result in read_all_results(database, writer.run_id)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(drive_run, range(3))) == [["pass"] * 600] * 3


def test_the_process_that_spooled_results_can_resume_its_run(database, monkeypatch):
    jobs = [create_job(1, "a"), create_job(2, "b")]
    writer = start_run(database, jobs)
    with monkeypatch.context() as patch, pytest.raises(InfrastructureError, match="tvmci resume"), writer:
        make_unavailable(database, patch)
        assert save_batch(writer, finish_job(writer, jobs[0], worker="w", latency=Latency([1.0], {})))

    assert get_run(database, writer.run_id).state is RunState.INTERRUPTED
    resumed_writer, remaining_jobs = reopen_run(database, writer.run_id, Stopwatch.start())
    with resumed_writer:
        assert get_run(database, writer.run_id).state is RunState.RUNNING
    assert remaining_jobs == wrap_jobs(jobs[1:])
    assert read_all_results(database, writer.run_id)[0].latency.samples_s == [1.0]


def test_results_wait_for_disk_space_until_the_timeout(database, monkeypatch):
    jobs = [create_job(1, "a"), create_job(2, "b")]
    clock = FakeClock()
    writer = start_run(database, jobs, Stopwatch.start(clock))
    with monkeypatch.context() as patch:
        make_unavailable(database, patch)
        fill_disk(patch, failure_count=2)
        assert save_batch(writer, finish_job(writer, jobs[0]))
        fill_disk(patch, failure_count=1_000_000)
        stopwatch = Stopwatch.start(clock)
        with pytest.raises(InfrastructureError, match=r"No space.*\n.*tvmci resume"), writer:
            save_batch(writer, finish_job(writer, jobs[1]))
        assert stopwatch.elapsed_s == pytest.approx(writer.full_disk_timeout_s, abs=0.2)

    assert save_batch(writer)
    assert writer.outage is None
    assert [result.status for result in read_all_results(database, writer.run_id)] == ["pass", "cancelled"]
